//! What the HTTP front end takes from the web framework: a boxed body, and what is known of a route.
//!
//! With the `axum` feature these are axum's, so that its middleware fits on both sides of the layer.
//! Without it they are stand-ins with the same names.

#[cfg(feature = "axum")]
mod axum;
pub(crate) mod body;
#[cfg(not(feature = "axum"))]
mod plain;

#[cfg(feature = "axum")]
pub use self::axum::*;
#[cfg(not(feature = "axum"))]
pub use self::plain::*;

/// A request with the framework's boxed HTTP body.
pub type Request = http::Request<Body>;

/// A response with the framework's boxed HTTP body.
pub type Response = http::Response<Body>;
