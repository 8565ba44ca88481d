//! What the HTTP front end takes from the web framework: a boxed body, and what is known of a route.

mod axum;
pub(crate) mod body;

pub use self::axum::*;

/// A request with the framework's boxed HTTP body.
pub type Request = http::Request<Body>;

/// A response with the framework's boxed HTTP body.
pub type Response = http::Response<Body>;
