//! The framework, when it is axum.

use axum::RequestExt;
pub use axum::body::Body;
use axum::extract::{FromRequestParts, MatchedPath, NestedPath, OriginalUri, RawPathParams};
pub use axum::response::IntoResponse;
use futures_util::FutureExt;
use http::request::Parts;
use http::{Extensions, Uri};

use super::Request;
use crate::store::BoxError;

pub(crate) type BodyError = axum::Error;

/// A route's template, such as `/orders/{id}`.
pub(crate) type Template = MatchedPath;

/// The prefix under which a service is nested.
pub(crate) type Mount = NestedPath;

pub(crate) fn body_error(cause: &'static str) -> BodyError {
    axum::Error::new(cause)
}

pub(crate) fn boxed_error(error: BodyError) -> BoxError {
    error.into_inner()
}

pub(crate) fn template(request: &Extensions) -> Option<&Template> {
    request.get()
}

pub(crate) fn mount(request: &Extensions) -> Option<&Mount> {
    request.get()
}

/// The URI as the outermost router got it.
pub(crate) fn original_uri(request: &Parts) -> &Uri {
    request.extensions.get().map_or(&request.uri, |OriginalUri(original)| original)
}

/// The values that a route captured.
pub(crate) struct Parameters(RawPathParams);

impl Parameters {
    pub(crate) fn of(request: &mut Parts) -> Option<Self> {
        // This extractor only reads an extension, so it is ready at once.
        RawPathParams::from_request_parts(request, &()).now_or_never()?.ok().map(Self)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(_, value)| value)
    }
}

/// Limits the request's HTTP body to the `DefaultBodyLimit` in force.
pub(crate) fn with_default_limit(request: Request) -> Request {
    request.with_limited_body()
}
