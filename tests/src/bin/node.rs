//! `node STORE_URL PORT`: a service with default settings, for tests to kill and freeze.
//!
//! Each body appends its key to `./ledger`, and answers with a number that no other run would.

use std::io::Write;

use axum::{Router, routing::post};
use idem_runtime::{Attempt, Idempotency, idempotent};

fn effect(attempt: &Attempt) -> String {
    let mut ledger = std::fs::OpenOptions::new().create(true).append(true).open("ledger").unwrap();
    ledger.write_all(format!("{}\n", attempt.key()).as_bytes()).unwrap();
    rand::random::<u64>().to_string()
}

#[idempotent]
async fn pay(attempt: Attempt) -> String {
    effect(&attempt)
}

/// Finishes once `./release` exists.
#[idempotent]
async fn held(attempt: Attempt) -> String {
    let receipt = effect(&attempt);
    while !std::path::Path::new("release").exists() {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    receipt
}

#[idempotent]
async fn panics(attempt: Attempt) -> String {
    panic!("after {}", effect(&attempt))
}

#[idempotent]
async fn huge(attempt: Attempt) -> Vec<u8> {
    effect(&attempt);
    vec![b'x'; 20 << 20]
}

/// A retry soon learns that its process was killed.
#[idempotent(lease = "2s")]
async fn slow(attempt: Attempt) -> String {
    let receipt = effect(&attempt);
    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    receipt
}

/// Its records expire within a soak.
#[idempotent(ttl = "40s")]
async fn brief(attempt: Attempt) -> String {
    let receipt = effect(&attempt);
    tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    receipt
}

#[tokio::main]
async fn main() {
    let [_, store, port] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: node STORE_URL PORT")
    };
    // Like a supervisor, try again while the store fails over.
    let idem =
        idem_tests::eventually("the store", async || Idempotency::connect(store).await.ok()).await;
    let secrets = std::env::var("IDEM_SECRETS").map(|secrets| secrets.parse().unwrap());
    idem.secrets(secrets.unwrap_or_default()).install().unwrap();
    let app = Router::new()
        .route("/pay", post(pay))
        .route("/held", post(held))
        .route("/panics", post(panics))
        .route("/huge", post(huge))
        .route("/slow", post(slow))
        .route("/brief", post(brief));
    axum::serve(idem_tests::app::listen(port.parse().unwrap()), app).await.unwrap();
}
