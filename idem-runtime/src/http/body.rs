//! Reading a body into one buffer, without a copy when it comes in one piece.

use axum::body::Body;
use bytes::Bytes;
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;

/// Reads data until the body ends, or up to a frame that is an error, trailers, or past `limit`.
pub(super) async fn read(
    body: &mut Body,
    limit: usize,
) -> (Bytes, Option<Result<Frame<Bytes>, axum::Error>>) {
    let (mut only, mut joined) = (Bytes::new(), Vec::new());
    let stray = loop {
        let frame = if body.is_end_stream() { None } else { body.frame().await };
        let held = only.len() + joined.len();
        match frame.map(|frame| frame.map(Frame::into_data)) {
            None => break None,
            Some(Ok(Ok(data))) if data.len() > limit - held => break Some(Ok(Frame::data(data))),
            Some(Ok(Ok(data))) if held == 0 => only = data,
            Some(Ok(Ok(data))) => {
                joined.extend_from_slice(&std::mem::take(&mut only));
                joined.extend_from_slice(&data);
            }
            Some(Ok(Err(trailers))) => break Some(Ok(trailers)),
            Some(Err(error)) => break Some(Err(error)),
        }
    };
    (if joined.is_empty() { only } else { joined.into() }, stray)
}
