//! Seeing the request on its way to a handler's last extractor.

use axum::RequestExt;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use crate::http::buffering::buffer_in_place;
use crate::http::handover::Handover;
use crate::http::head::Head;

/// A handler's last extractor, with what idem needs of the request. Wrapping takes none of axum's
/// sixteen places.
///
/// With `BUFFER` off the body is not read. `KEY` is the length of the key header's name, which is
/// as much of a string as a type can carry, and enough to leave most headers uncopied.
#[derive(Debug)]
pub struct Seen<T, const BUFFER: bool, const KEY: usize, const OPTIONAL: bool>(
    pub T,
    pub Box<Head>,
);

/// A handler's first extractor, if it has several. It tells the protecting layer of the handler before
/// any can reject the request, which the layer would record.
#[derive(Debug)]
pub struct First<T, const OPTIONAL: bool>(pub T);

impl<S: Sync, T: FromRequestParts<S>, const OPTIONAL: bool> FromRequestParts<S>
    for First<T, OPTIONAL>
{
    type Rejection = T::Rejection;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, T::Rejection> {
        Handover::reach(&parts.extensions, OPTIONAL);
        T::from_request_parts(parts, state).await.map(Self)
    }
}

/// Marks the impl for extractors that do not read the body.
#[derive(Debug)]
pub enum ViaParts {}

/// Marks the impl for extractors that do.
#[derive(Debug)]
pub enum ViaBody {}

impl<S, T, const BUFFER: bool, const KEY: usize, const OPTIONAL: bool> FromRequest<S, ViaParts>
    for Seen<T, BUFFER, KEY, OPTIONAL>
where
    S: Send + Sync,
    T: FromRequestParts<S> + Send,
{
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let mut head = Head::new(&mut parts, KEY, OPTIONAL);
        // It may be the one that authenticates, so it runs before any of the body is read.
        let value =
            T::from_request_parts(&mut parts, state).await.map_err(IntoResponse::into_response)?;
        if BUFFER {
            let mut request = Request::from_parts(parts, body).with_limited_body();
            buffer_in_place(request.body_mut(), &mut head)
                .await
                .map_err(|unread| unread.reject(&head))?;
        }
        Ok(Self(value, head))
    }
}

impl<S, T, const BUFFER: bool, const KEY: usize, const OPTIONAL: bool> FromRequest<S, ViaBody>
    for Seen<T, BUFFER, KEY, OPTIONAL>
where
    S: Send + Sync,
    T: FromRequest<S>,
{
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let (mut request, mut head) = see(request, BUFFER, KEY, OPTIONAL);
        if BUFFER {
            buffer_in_place(request.body_mut(), &mut head)
                .await
                .map_err(|unread| unread.reject(&head))?;
        }
        match T::from_request(request, state).await {
            Ok(value) => Ok(Self(value, head)),
            Err(rejection) => Err(rejection.into_response()),
        }
    }
}

fn see(
    request: Request,
    buffers: bool,
    key_length: usize,
    is_optional: bool,
) -> (Request, Box<Head>) {
    let (mut parts, body) = request.into_parts();
    let head = Head::new(&mut parts, key_length, is_optional);
    let request = Request::from_parts(parts, body);
    (if buffers { request.with_limited_body() } else { request }, head)
}
