//! Seeing the request on its way to a handler's last extractor.

use std::error::Error;

use axum::RequestExt;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, MatchedPath, OriginalUri, Request};
use axum::http::{HeaderMap, Method, StatusCode, Uri, request::Parts};
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError};

use crate::{Idempotency, ambient};

/// A handler's last extractor, with what idem needs of the request. Wrapping takes none of axum's
/// sixteen places. With `BUFFER` off the body is not read.
pub struct Seen<T, const BUFFER: bool>(pub T, pub Head);

/// What identifies a request.
pub struct Head {
    pub(super) method: Method,
    /// As the client sent it, before `nest` stripped any prefix.
    pub(super) uri: Uri,
    pub(super) route: Option<MatchedPath>,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    pub(super) layered: Option<Idempotency>,
}

impl Head {
    pub(super) fn new(parts: &Parts, headers: HeaderMap, body: Bytes) -> Self {
        let original = parts.extensions.get::<OriginalUri>();
        Self {
            method: parts.method.clone(),
            uri: original.map_or(&parts.uri, |original| &original.0).clone(),
            route: parts.extensions.get().cloned(),
            headers,
            body,
            layered: parts.extensions.get().cloned().inspect(ambient::layered),
        }
    }

    /// The method and the route's template, without the names of its parameters.
    pub(super) fn operation(&self) -> String {
        let mut rest = self.route.as_ref().map_or("", MatchedPath::as_str);
        let mut operation = String::with_capacity(8 + rest.len());
        operation.extend([self.method.as_str(), " "]);
        while let Some((literal, tail)) = rest.split_once('{') {
            let (mark, tail) = match (tail.strip_prefix('{'), tail.split_once('}')) {
                (Some(tail), _) => ("{{", tail),
                (None, Some((name, tail))) => {
                    (if name.starts_with('*') { "{*}" } else { "{}" }, tail)
                }
                (None, None) => ("{", tail),
            };
            operation.extend([literal, mark]);
            rest = tail;
        }
        operation + rest
    }
}

/// Marks the impl for extractors that do not read the body.
#[derive(Debug)]
pub enum ViaParts {}

/// Marks the impl for extractors that do.
#[derive(Debug)]
pub enum ViaBody {}

impl<S: Send + Sync, T: FromRequestParts<S> + Send, const BUFFER: bool> FromRequest<S, ViaParts>
    for Seen<T, BUFFER>
{
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        // It may be the one that authenticates, so it runs before any of the body is read.
        let (mut parts, body) = request.into_parts();
        let headers = parts.headers.clone();
        let value =
            T::from_request_parts(&mut parts, state).await.map_err(IntoResponse::into_response)?;
        let (parts, body) = if BUFFER {
            buffer(Request::from_parts(parts, body)).await?
        } else {
            (parts, Bytes::new())
        };
        Ok(Self(value, Head::new(&parts, headers, body)))
    }
}

impl<S: Send + Sync, T: FromRequest<S>, const BUFFER: bool> FromRequest<S, ViaBody>
    for Seen<T, BUFFER>
{
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let (parts, body, bytes) = if BUFFER {
            let (parts, bytes) = buffer(request).await?;
            (parts, Body::from(bytes.clone()), bytes)
        } else {
            let (parts, body) = request.into_parts();
            (parts, body, Bytes::new())
        };
        let head = Head::new(&parts, parts.headers.clone(), bytes);
        let value = T::from_request(Request::from_parts(parts, body), state).await;
        Ok(Self(value.map_err(IntoResponse::into_response)?, head))
    }
}

/// Reads the body, within `DefaultBodyLimit`, and fails as axum's own extractors do.
pub(super) async fn buffer(request: Request) -> Result<(Parts, Bytes), Response> {
    let (parts, body) = request.with_limited_body().into_parts();
    match body.collect().await {
        Ok(collected) => Ok((parts, collected.to_bytes())),
        Err(error) => {
            let mut causes =
                std::iter::successors(Some(&error as &dyn Error), |cause| (*cause).source());
            let too_large = causes.any(|cause| cause.is::<LengthLimitError>());
            let status =
                if too_large { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::BAD_REQUEST };
            Err((status, format!("Failed to buffer the request body: {error}")).into_response())
        }
    }
}

/// A head holds credentials, so it is never printed.
impl std::fmt::Debug for Head {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Head").finish_non_exhaustive()
    }
}

impl<T: std::fmt::Debug, const BUFFER: bool> std::fmt::Debug for Seen<T, BUFFER> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
