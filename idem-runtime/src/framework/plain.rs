//! The framework, when there is only tower. It has no routes, so a key belongs to a method.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, Uri};
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};

use super::{Request, Response};
use crate::store::BoxError;

/// An HTTP body of any type. With the `axum` feature, this is axum's.
#[derive(Debug, Default)]
pub struct Body(UnsyncBoxBody<Bytes, BodyError>);

impl Body {
    /// Boxes `body`.
    pub fn new(
        body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        Self(body.map_err(Into::into).boxed_unsync())
    }

    /// A body with no data.
    pub fn empty() -> Self {
        Self::default()
    }
}

impl From<Bytes> for Body {
    fn from(data: Bytes) -> Self {
        Self::new(Full::new(data))
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

/// What can be sent as a response. With the `axum` feature, this is axum's.
pub trait IntoResponse {
    /// The response, with its HTTP body boxed.
    fn into_response(self) -> Response;
}

impl<B> IntoResponse for http::Response<B>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn into_response(self) -> Response {
        self.map(Body::new)
    }
}

pub(crate) type BodyError = BoxError;
pub(crate) type Template = String;
pub(crate) type Mount = String;

pub(crate) fn body_error(cause: &'static str) -> BodyError {
    cause.into()
}

pub(crate) fn boxed_error(error: BodyError) -> BoxError {
    error
}

pub(crate) fn template(_: &Extensions) -> Option<&Template> {
    None
}

pub(crate) fn mount(_: &Extensions) -> Option<&Mount> {
    None
}

pub(crate) fn original_uri(request: &Parts) -> &Uri {
    &request.uri
}

pub(crate) enum Parameters {}

impl Parameters {
    pub(crate) fn of(_: &mut Parts) -> Option<Self> {
        None
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }
}

pub(crate) fn with_default_limit(request: Request) -> Request {
    request.map(|body| Body::new(Limited::new(body, 2 << 20)))
}
