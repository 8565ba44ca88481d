//! Recording a streamed response as it passes.
//!
//! A task of its own reads the stream and relays it to the client, so the recording neither waits
//! for a slow client nor ends with one that hangs up. Duplicates wait as they do for a running body.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::Response;
use bytes::Bytes;
use http_body::{Body as _, Frame};
use tokio::sync::mpsc;

use super::recording::{self, Recorder, Recording};
use crate::Error;
use crate::call::ambient;
use crate::call::options::Payload;
use crate::engine::{Buffer, Claim, LeaseKeeper};

type FrameResult = Result<Frame<Bytes>, axum::Error>;

/// Whether `response` has no known size, and may yet end within `limit`.
pub(super) fn is_recordable(response: &Response, limit: usize) -> bool {
    let size = response.body().size_hint();
    let is_event_stream = || {
        let media =
            response.headers().get(CONTENT_TYPE).and_then(|media| media.as_bytes().get(..17));
        media.is_some_and(|media| media.eq_ignore_ascii_case(b"text/event-stream"))
    };
    size.exact().is_none()
        && size.lower() <= limit as u64
        && !response.status().is_informational()
        && !is_event_stream()
}

/// Returns the response to send. `claim` is settled when its stream ends. Only a commit can fail.
pub(super) async fn record(
    mut claim: Box<Claim<'_>>,
    response: Response,
    limit: usize,
) -> Result<Response, Error> {
    let (parts, body) = recording::unmarked(response).into_parts();
    let unrecorded = claim.request().result(&Recording::unrecorded(parts.status).parts());
    claim.await_result(unrecorded.clone()).await?;

    let (client, pieces) = mpsc::unbounded_channel();
    let length =
        parts.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let reader = Reader {
        body,
        client,
        limit,
        buffer: claim.engine.buffer(claim.caller()),
        length,
        data: Vec::new(),
        held: None,
    };
    let relay = relay(claim.into_owned(), reader, Recorder::new(&parts), unrecorded);
    ambient::spawn(ambient::scoped(), relay);
    Ok(Response::from_parts(parts, Body::new(Relayed { pieces, rest: None })))
}

async fn relay(
    mut claim: Box<Claim<'static>>,
    mut reader: Reader,
    recorder: Recorder,
    unrecorded: Bytes,
) {
    let lease_keeper = LeaseKeeper::new(std::slice::from_mut(&mut claim));
    let is_whole = lease_keeper.over(poll_fn(|cx| reader.poll(cx))).await == Some(true);
    let Reader { body, client, data, held, .. } = reader;
    let result = if is_whole {
        let trailers = held.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref());
        claim.request().result(&recorder.finish(data.into(), trailers).parts())
    } else {
        unrecorded
    };
    // Any transaction has been committed, so this cannot fail.
    _ = claim.finish(result).await;
    let rest = if is_whole { Body::empty() } else { body };
    for piece in held.map(Piece::Frame).into_iter().chain([Piece::Rest(rest)]) {
        _ = client.send(piece);
    }
}

enum Piece {
    Frame(FrameResult),
    /// What is left of the stream once the recording has ended.
    Rest(Body),
}

struct Reader {
    body: Body,
    /// `limit` bounds what it can hold.
    client: mpsc::UnboundedSender<Piece>,
    limit: usize,
    buffer: Buffer,
    /// The `Content-Length`, at which the client takes the response for complete.
    length: Option<usize>,
    data: Vec<u8>,
    /// The frame read last. If it ends the stream, it waits for the save.
    held: Option<FrameResult>,
}

impl Reader {
    /// Relays frames until the recording ends, and returns whether it has the whole stream.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        loop {
            let frame = match Pin::new(&mut self.body).poll_frame(cx) {
                Poll::Ready(Some(frame)) => frame,
                Poll::Ready(None) => return Poll::Ready(true),
                Poll::Pending => {
                    if self.length.is_none_or(|length| self.data.len() < length) {
                        self.hold(None);
                    }
                    return Poll::Pending;
                }
            };
            let is_whole = match frame.as_ref().map(Frame::data_ref) {
                Ok(Some(data)) if data.is_empty() => continue,
                Ok(Some(data)) if self.has_room(self.data.len() + data.len()) => {
                    self.data.extend_from_slice(data);
                    None
                }
                Ok(Some(_)) | Err(_) => Some(false),
                // Trailers come last.
                Ok(None) => Some(true),
            };
            self.hold(Some(frame));
            if let Some(is_whole) = is_whole {
                return Poll::Ready(is_whole);
            }
        }
    }

    fn has_room(&mut self, size: usize) -> bool {
        size <= self.limit && (size <= Buffer::FREE_SIZE || self.buffer.grow_to(size).is_ok())
    }

    /// Sends the held frame, unless the client has gone, and holds `next` in its place.
    fn hold(&mut self, next: Option<FrameResult>) {
        if let Some(frame) = std::mem::replace(&mut self.held, next) {
            _ = self.client.send(Piece::Frame(frame));
        }
    }
}

/// The client's end of the relay.
struct Relayed {
    pieces: mpsc::UnboundedReceiver<Piece>,
    rest: Option<Body>,
}

impl http_body::Body for Relayed {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<FrameResult>> {
        loop {
            if let Some(rest) = &mut self.rest {
                return Pin::new(rest).poll_frame(cx);
            }
            match ready!(self.pieces.poll_recv(cx)) {
                Some(Piece::Frame(frame)) => return Poll::Ready(Some(frame)),
                Some(Piece::Rest(rest)) => self.rest = Some(rest),
                None => {
                    self.rest = Some(Body::empty());
                    return Poll::Ready(Some(Err(axum::Error::new(
                        "the response's stream panicked",
                    ))));
                }
            }
        }
    }
}
