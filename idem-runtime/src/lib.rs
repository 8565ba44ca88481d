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
//!
//! The manual is in [`guide`]. It begins with [one payment endpoint, from nothing to
//! production](guide::getting_started), which also lists the [Cargo features](guide::getting_started#cargo-features).

#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(docsrs, feature(doc_cfg))]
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
// Its examples need more crates than this one has, so they are doctests of `idem-tests`.
#[cfg(all(doc, not(doctest)))]
pub mod guide;
#[cfg(feature = "http")]
pub mod http;
mod identity;
mod payload;
pub mod store;

/// Runs an axum handler's body at most once per key, and replays its response to retries.
///
/// ```
/// use axum::{Extension, Json};
/// use idem_runtime::idempotent;
///
/// #[derive(Clone)]
/// struct User {
///     id: u64,
/// }
///
/// #[idempotent(key = header("X-Idempotency-Key"), ttl = "30m", scope = user.id)]
/// async fn pay(Extension(user): Extension<User>, Json(cents): Json<u64>) -> String {
///     format!("charged user {} {cents}", user.id)
/// }
/// ```
///
/// The extractors run on every request. Checks inside the body are skipped on a replay.
///
/// The guide has [every option](guide::options), and [what a retry gets](guide::responses).
#[cfg(feature = "axum")]
pub use idem_macros::idempotent;
/// Runs an async function's body at most once per key, and returns its result to later calls.
///
/// ```
/// use idem_runtime::{Error, idempotent_fn};
///
/// #[idempotent_fn(key = order, on_error = retry, name = "ship")]
/// async fn ship(order: u64, address: &str) -> Result<String, Error> {
///     Ok(format!("parcel {order} to {address}"))
/// }
/// ```
///
/// The function returns `Result<T, E>`, with `E: From<idem_runtime::Error>` and a `T` that serde can
/// write and read. A call that is dropped in its body counts as a crash.
///
/// The guide has [its options](guide::functions).
pub use idem_macros::idempotent_fn;

#[cfg(feature = "axum")]
pub use crate::axum::blind::CallerBlind;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub use crate::axum::openapi;
pub use crate::call::Outcome;
pub use crate::call::attempt::{Attempt, Recovery};
pub use crate::call::handle::Idempotency;
pub use crate::call::operation::Operation;
pub use crate::engine::{Error, InvalidSecrets, Limits, Secrets};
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
