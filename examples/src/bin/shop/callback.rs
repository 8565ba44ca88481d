//! A payment provider's callback, which is redelivered with a new timestamp and signature each time.

use axum::Json;
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use hmac::{Hmac, KeyInit, Mac};
use idem_runtime::idempotent;
use serde::Deserialize;
use sqlx::AnyConnection;

use crate::data::{Failure, PAID};
use crate::{Shop, orders};

const SECRET: &[u8] = b"demo-secret";

#[derive(Deserialize)]
pub struct Callback {
    order_no: String,
    cents: u64,
    timestamp: u64,
    /// HMAC-SHA256 of `order_no.cents.timestamp`, in hexadecimal.
    signature: String,
}

/// Checked in an extractor, so that a forged callback neither gets a replay nor uses up the key.
impl<S: Send + Sync> FromRequest<S> for Callback {
    type Rejection = StatusCode;

    async fn from_request(request: Request, state: &S) -> Result<Self, StatusCode> {
        let Json(callback) = Json::<Self>::from_request(request, state)
            .await
            .map_err(|rejection| rejection.status())?;
        let signed = format!("{}.{}.{}", callback.order_no, callback.cents, callback.timestamp);
        let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET).map(|mac| mac.chain_update(signed));
        let is_genuine = mac.is_ok_and(|mac| {
            mac.verify_slice(&hex::decode(&callback.signature).unwrap_or_default()).is_ok()
        });
        if is_genuine { Ok(callback) } else { Err(StatusCode::UNAUTHORIZED) }
    }
}

#[idempotent(key = callback.order_no, fingerprint = callback.cents, scope = global, ttl = "7d", transaction = tx, store = shop.ledger)]
pub async fn payment(
    tx: &mut AnyConnection,
    State(shop): State<Shop>,
    callback: Callback,
) -> Result<&'static str, Failure> {
    orders::advance(tx, &callback.order_no, PAID).await?;
    Ok("received\n")
}
