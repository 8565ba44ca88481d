//! `bank DATABASE_URL PORT`: transfers in transactions, for tests to kill and cut off.

use std::io::Write;
use std::task::Poll;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header::RETRY_AFTER};
use axum::{BoxError, Router, routing::post};
use idem_runtime::http::Callers;
use idem_runtime::store::SqlStore;
use idem_runtime::{Attempt, Idempotency, idempotent, idempotent_fn};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe};

type Failure = (StatusCode, [(axum::http::HeaderName, &'static str); 1]);

fn try_again<E>(_: E) -> Failure {
    (StatusCode::BAD_GATEWAY, [(RETRY_AFTER, "1")])
}

type Transfer = (u32, u8, u8, i32);

/// No table has a unique index on `id`, so only idem stops a second transfer.
#[idempotent(transaction = tx)]
async fn transfer(
    tx: &mut AnyConnection,
    Path(transfer): Path<Transfer>,
) -> Result<String, Failure> {
    apply(tx, transfer).await.map_err(try_again)
}

#[idempotent_fn(key = transfer.0, transaction = tx)]
async fn transfer_in_function(
    tx: &mut AnyConnection,
    transfer: Transfer,
) -> Result<String, BoxError> {
    Ok(apply(tx, transfer).await?)
}

/// Unlike a handler, a function can be dropped. Half of these calls are, at any of their awaits.
async fn impatient(Path(transfer): Path<Transfer>) -> Result<String, Failure> {
    let mut polls_left: u32 = if rand::random() { rand::random_range(1..12) } else { u32::MAX };
    let mut call = Box::pin(transfer_in_function(transfer));
    let result = std::future::poll_fn(|cx| match call.as_mut().poll(cx) {
        Poll::Pending if polls_left == 0 => Poll::Ready(Err("dropped".into())),
        poll => {
            polls_left = polls_left.saturating_sub(1);
            poll
        }
    });
    result.await.map_err(try_again)
}

async fn apply(tx: &mut AnyConnection, (id, from, to, cents): Transfer) -> sqlx::Result<String> {
    let mut moves = [(from, -cents), (to, cents)];
    moves.sort_unstable();
    let updates = moves.map(|(account, cents)| {
        format!("UPDATE accounts SET cents = cents + {cents} WHERE id = {account}")
    });
    let receipt: i64 = rand::random_range(0..1 << 60);
    for sql in
        updates.into_iter().chain([format!("INSERT INTO transfers VALUES ({id}, {receipt})")])
    {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *tx).await?;
    }
    Ok(receipt.to_string())
}

/// Appends `line` to `./ledger`, and waits for `./release`.
async fn hold(line: &str) {
    let mut ledger = std::fs::OpenOptions::new().create(true).append(true).open("ledger").unwrap();
    ledger.write_all(format!("{line}\n").as_bytes()).unwrap();
    while !std::path::Path::new("release").exists() {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}

/// The ledger stands for a provider, and gets the key that it would deduplicate on.
#[idempotent(transaction = _tx)]
async fn charge(_tx: &mut AnyConnection, attempt: Attempt) -> Result<(), Failure> {
    hold(&attempt.derive_key("charge")).await;
    Ok(())
}

#[idempotent(transaction = tx)]
async fn book(tx: &mut AnyConnection) -> Result<(), Failure> {
    sqlx::raw_sql("INSERT INTO booked VALUES (1)").execute(tx).await.map_err(try_again)?;
    hold("booking").await;
    Ok(())
}

/// Writes `value` under a fence. A value of 1 first waits for `./release`.
#[idempotent(lock = "stock", lease = "1s", scope = global)]
async fn fenced(
    State(pool): State<AnyPool>,
    Path(value): Path<u8>,
    attempt: Attempt,
) -> StatusCode {
    if value == 1 {
        hold(attempt.key()).await;
    }
    let fence = attempt.fence().unwrap();
    let sql = format!("UPDATE stock SET value = {value}, fence = {fence} WHERE fence < {fence}");
    let written = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&pool).await.unwrap().rows_affected();
    if written == 1 { StatusCode::OK } else { StatusCode::PRECONDITION_FAILED }
}

#[tokio::main]
async fn main() {
    let [_, url, port] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: bank DATABASE_URL PORT")
    };
    sqlx::any::install_default_drivers();
    let pool = AnyPool::connect_lazy(url).unwrap();
    let store =
        idem_tests::eventually("the database", async || SqlStore::open(pool.clone()).await.ok())
            .await;
    let idem = Idempotency::new(store);
    let app = Router::new()
        .route("/layered", post(book))
        .route_layer(idem.protect(Callers::credentials()))
        .route("/charge", post(charge))
        .route("/transfer/{id}/{from}/{to}/{cents}", post(transfer))
        .route("/impatient/{id}/{from}/{to}/{cents}", post(impatient))
        .route("/fenced/{value}", post(fenced));
    let app = app.layer(idem).with_state(pool);
    axum::serve(idem_tests::app::listen(port.parse().unwrap()), app).await.unwrap();
}
