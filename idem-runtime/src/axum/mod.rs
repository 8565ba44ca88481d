//! What [`#[idempotent]`](crate::idempotent) needs of axum: its extractors and its responses.

pub(crate) mod blind;
pub(crate) mod extract;
pub(crate) mod future;
pub(crate) mod handler;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub mod openapi;
pub(crate) mod version;
