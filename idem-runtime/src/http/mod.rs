//! Protection for HTTP services: the tower layer, refusals as responses, and versions in headers.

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
mod ignored;
mod key;
mod layer;
mod no_effect;
pub(crate) mod problem;
mod protect;
mod stream;
mod with_store;

pub use self::detach::DetachOnDrop;
pub use self::layer::{Callers, ProtectLayer};
pub use self::no_effect::NoEffect;
pub use self::problem::Problem;
pub use self::protect::Protect;
pub use self::with_store::WithStore;
#[cfg(feature = "axum")]
pub use crate::axum::{
    blind::CallerBlind,
    version::{ETag, IfMatch, IfMatchRejection},
};
pub use crate::framework::{Body, IntoResponse};
pub use crate::payload::response::{REPLAYED, is_hop_by_hop};
