//! Reading an HTTP body into one buffer, without a copy when it comes in one piece.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::HeaderMap;
use bytes::Bytes;
use futures_util::stream;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

/// What cut a read short: data that there was no room for, or an error.
type Stray = Result<Bytes, axum::Error>;

/// Reads data for as long as `has_room` accepts its total. With it come the trailers, if the body
/// ended well.
pub(super) async fn read(
    body: &mut Body,
    mut has_room: impl FnMut(usize) -> bool,
) -> (Bytes, Result<Option<HeaderMap>, Stray>) {
    // A client's word for the size spares the copies of a growing buffer, but only so far.
    let expected = body.size_hint().lower().min(4 << 20) as usize;
    let (mut only, mut joined) = (Bytes::new(), Vec::new());
    let end = loop {
        let frame = if body.is_end_stream() { None } else { body.frame().await };
        let held = only.len() + joined.len();
        match frame.map(|frame| frame.map(Frame::into_data)) {
            None => break Ok(None),
            Some(Ok(Ok(data))) if !has_room(held + data.len()) => break Err(Ok(data)),
            Some(Ok(Ok(data))) if held == 0 => only = data,
            Some(Ok(Ok(data))) => {
                joined.reserve(expected.saturating_sub(joined.len()));
                joined.extend_from_slice(&std::mem::take(&mut only));
                joined.extend_from_slice(&data);
            }
            Some(Ok(Err(trailers))) => break Ok(trailers.into_trailers().ok()),
            Some(Err(error)) => break Err(Err(error)),
        }
    };
    (if joined.is_empty() { only } else { joined.into() }, end)
}

/// With trailers, its size is left unknown, since HTTP/1.1 sends them only after chunks.
pub(super) fn whole(data: Bytes, trailers: Option<HeaderMap>) -> Body {
    let Some(trailers) = trailers else { return data.into() };
    let frames = [Frame::data(data), Frame::trailers(trailers)];
    Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))))
}
