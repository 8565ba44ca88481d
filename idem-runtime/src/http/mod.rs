//! The axum front end: what [`#[idempotent]`](crate::idempotent) does around a handler's body.

mod blind;
mod body;
mod buffering;
mod caller;
mod content;
#[doc(hidden)]
pub(crate) mod detach;
mod encoding;
mod exchange;
#[doc(hidden)]
pub(crate) mod extract;
mod fingerprint;
mod format1;
#[cfg(fuzzing)]
pub mod fuzz;
#[doc(hidden)]
pub(crate) mod handler;
mod handover;
#[doc(hidden)]
mod head;
mod headers;
pub(crate) mod ignored;
mod key;
mod layer;
mod no_effect;
pub(crate) mod problem;
pub(crate) mod recording;
mod stream;
mod version;
mod with_store;

use axum::http::HeaderName;

pub use self::blind::CallerBlind;
pub use self::layer::{Callers, Protect, ProtectLayer};
pub use self::no_effect::NoEffect;
pub use self::problem::Problem;
pub use self::recording::is_hop_by_hop;
pub use self::version::{ETag, IfMatch};
pub use self::with_store::WithStore;

/// The header that marks a replayed response, with the value `true`.
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
