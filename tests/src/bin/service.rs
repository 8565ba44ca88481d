//! `service STORE_URL PORT`: writes each kind of record. `tests/upgrade` also builds this file against
//! the last release, so it may use only what that release has.
//!
//! Each effect appends a line to `./ledger`, and gives a number that no other would.

use std::io::Write;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use idem_runtime::http::{Callers, Problem};
use idem_runtime::{Attempt, Error, Idempotency, idempotent, idempotent_fn};

fn effect(line: &str) -> String {
    let mut ledger = std::fs::OpenOptions::new().create(true).append(true).open("ledger").unwrap();
    ledger.write_all(format!("{line}\n").as_bytes()).unwrap();
    rand::random::<u64>().to_string()
}

async fn released() {
    while !std::path::Path::new("release").exists() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[idempotent]
async fn pay(attempt: Attempt) -> impl IntoResponse {
    (StatusCode::CREATED, [("x-receipt", "1")], Json(effect(attempt.key())))
}

#[idempotent]
async fn huge() -> Vec<u8> {
    effect("huge");
    vec![b'x'; 3 << 20]
}

#[idempotent(lease = "1s", lock = "stock")]
async fn locked(attempt: Attempt, holds: String) -> String {
    effect(attempt.key());
    if !holds.is_empty() {
        released().await;
    }
    attempt.fence().unwrap().to_string()
}

#[idempotent(lease = "1s", on_crash = retry)]
async fn steps(attempt: Attempt) -> Result<String, Problem> {
    let derived = attempt.derive_key("charge");
    let charge = async { Ok::<_, Error>((effect("charge"), derived.clone())) };
    let (_, first_derived) = attempt.step("charge", charge).await?;
    effect("between the steps");
    released().await;
    attempt.step("mail", async { Ok::<_, Error>(effect("mail")) }).await?;
    Ok(format!("attempt {}, same key: {}", attempt.number(), first_derived == derived))
}

async fn issue(State(idem): State<Idempotency>) -> Result<String, Problem> {
    Ok(idem.issue_token(&2, Duration::from_secs(3600)).await?)
}

#[idempotent(key = token(header("Idempotency-Key")), scope = 1 + 1)]
async fn submit() -> String {
    effect("token")
}

#[idempotent_fn(key = order.0, on_error = retry, name = "ship")]
async fn ship(order: (u8, Option<u8>, f64)) -> Result<String, Error> {
    Ok(effect("ship"))
}

#[tokio::main]
async fn main() {
    let [_, store, port] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: service STORE_URL PORT")
    };
    let idem = Idempotency::connect(store).await.unwrap();
    idem.install().unwrap();
    let app = Router::new()
        .route("/layer", post(async || effect("layer")))
        .route_layer(idem.protect(Callers::credentials()))
        .route("/pay/{order}", post(pay))
        .route("/head", get(pay))
        .route("/huge", post(huge))
        .route("/locked", post(locked))
        .route("/steps", post(steps))
        .route("/issue", post(issue))
        .route("/submit", post(submit))
        .route("/function", post(async || ship((1, None, 2.0)).await.map_err(Problem::from)))
        .with_state(idem);
    axum::serve(idem_tests::app::listen(port.parse().unwrap()), app).await.unwrap();
}
