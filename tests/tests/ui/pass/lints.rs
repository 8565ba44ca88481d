//! The attribute adds no lint, and hides none.

#![forbid(unsafe_code, unreachable_code, unused_mut, unused_braces, unused_parens)]
#![deny(warnings, missing_docs, unused_qualifications, unused_results, clippy::pedantic)]

use axum::extract::{Json, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Router, routing::post};
use idem_runtime::{Attempt, Idempotency, Recovery, idempotent};

/// One expression.
#[idempotent(key = header("X-Idempotency-Key"), ttl = "1h30m",)]
pub async fn short(Json(cents): Json<u32>) -> String {
    cents.to_string()
}

#[idempotent]
async fn empty() {}

#[idempotent(
    key = id + 1, scope = credentials, fingerprint = none, optional, wait = "0s", lease = "5s",
    on_error = retry_if(|response| response.status().is_server_error()),
    on_crash = recover(Recovery::Done(attempt.key().to_owned())),
    name = "all", store = idem, crate = idem_runtime
)]
async fn all(
    State(idem): State<Idempotency>,
    Path(id): Path<u8>,
    attempt: Attempt,
    _headers: HeaderMap,
) -> Result<impl IntoResponse, StatusCode> {
    const LIMIT: u8 = 9;
    if id > LIMIT {
        return Err(StatusCode::NOT_FOUND);
    }
    Ok(())
}

#[idempotent]
async fn linted(#[expect(unused_variables)] unused: String) {
    #![expect(clippy::cast_possible_truncation, unused_must_use)]
    u8::try_from(u64::from(std::process::id()) as u16);
}

#[idempotent(key = token(header("Token")), scope = id, lock = id, accept_after = "2s", transaction = tx)]
async fn guarded(tx: &mut sqlx::PgConnection, Path(id): Path<u8>) -> Result<(), StatusCode> {
    sqlx::Connection::ping(tx).await.map_err(|_| StatusCode::BAD_GATEWAY)
}

#[idem_runtime::idempotent_fn(key = id, on_error = retry)]
async fn function((id, _): (u8, u8), note: &str) -> Result<usize, idem_runtime::Error> {
    Ok(note.len())
}

fn main() {
    drop(function((1, 2), ""));
    let handlers = post(short).put(empty).patch(all).delete(linted).get(guarded);
    let router: Router = Router::new().route("/{id}", handlers).with_state(Idempotency::memory());
    assert!(router.has_routes());
}
