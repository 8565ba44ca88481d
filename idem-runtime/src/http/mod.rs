//! The axum front end: what [`#[idempotent]`](crate::idempotent) does around a handler's body.

mod body;
pub(crate) mod buffering;
mod caller;
mod content;
pub(crate) mod detach;
mod encoding;
pub(crate) mod exchange;
mod fingerprint;
mod format1;
#[cfg(fuzzing)]
pub mod fuzz;
pub(crate) mod handover;
pub(crate) mod head;
mod headers;
pub(crate) mod ignored;
mod key;
mod layer;
mod no_effect;
pub(crate) mod problem;
pub(crate) mod recording;
mod stream;
mod with_store;

use axum::http::HeaderName;

pub use self::layer::{Callers, Protect, ProtectLayer};
pub use self::no_effect::NoEffect;
pub use self::problem::Problem;
pub use self::recording::is_hop_by_hop;
pub use self::with_store::WithStore;
pub use crate::axum::blind::CallerBlind;
pub use crate::axum::version::{ETag, IfMatch};

/// The header that marks a replayed response, with the value `true`.
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
