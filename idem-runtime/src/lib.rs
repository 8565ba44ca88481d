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
mod ambient;
mod attempt;
mod connect;
#[doc(hidden)]
mod engine;
mod error;
mod fairness;
#[doc(hidden)]
mod front;
#[doc(hidden)]
mod function;
mod guards;
#[cfg(feature = "axum")]
pub mod http;
mod idempotency;
mod identity;
mod json;
mod limits;
mod observe;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub mod openapi;
mod shape;
#[cfg(feature = "sql")]
pub mod sql;
pub mod store;

pub use attempt::{Attempt, Recovery};
pub use error::{Error, SetupError};
#[doc(inline)]
pub use function::{Operation, Outcome};
pub use guards::{Lock, Moved, StateMachine, Versioned};
#[cfg(feature = "axum")]
pub use http::{CallerBlind, NoEffect};
#[cfg(feature = "axum")]
pub use idem_macros::idempotent;
pub use idem_macros::idempotent_fn;
pub use idempotency::Idempotency;
pub use identity::Id;
pub use limits::Limits;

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
