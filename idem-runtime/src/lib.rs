//! Safe retries for axum: with default settings a body never runs twice for one key, and no
//! caller gets another's answer.
//!
//! ```
//! use axum::{Json, Router, routing::post};
//! use idem_runtime::idempotent;
//!
//! #[idempotent(key = header("X-Idempotency-Key"), ttl = "30m")]
//! async fn pay(Json(cents): Json<u64>) -> String {
//!     format!("charged {cents}")
//! }
//!
//! let app: Router = Router::new().route("/payments", post(pay));
//! ```
//!
//! Records live in this process until you [connect](Idempotency::connect) another [`store`].

#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(not(feature = "axum"), allow(dead_code))]

pub mod admin;
#[cfg(feature = "axum")]
mod axum;
mod backends;
pub mod call;
mod engine;
#[cfg(feature = "http")]
mod framework;
mod function;
mod guards;
#[cfg(feature = "http")]
pub mod http;
mod identity;
mod payload;
pub mod store;

#[cfg(feature = "axum")]
pub use idem_macros::idempotent;
pub use idem_macros::idempotent_fn;

#[cfg(feature = "axum")]
pub use crate::axum::blind::CallerBlind;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub use crate::axum::openapi;
pub use crate::call::Outcome;
pub use crate::call::attempt::{Attempt, Recovery};
pub use crate::call::handle::Idempotency;
pub use crate::call::operation::Operation;
pub use crate::engine::{Error, Limits};
#[cfg(feature = "sql")]
pub use crate::guards::sql;
pub use crate::guards::{Lock, Moved, StateMachine, Versioned};
#[cfg(feature = "http")]
pub use crate::http::NoEffect;
pub use crate::identity::{Id, InvalidId};
pub use crate::store::SetupError;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

/// Makes property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 512,
        ..Default::default()
    }
}
