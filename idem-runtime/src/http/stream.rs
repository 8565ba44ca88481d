//! Recording a streamed response as it passes.
//!
//! A task of its own reads the stream and relays it to the client, so the recording neither waits
//! for a slow client nor ends with one that hangs up. Duplicates wait as they do for a running body.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http_body::{Body as _, Frame};
use tokio::sync::mpsc;
use tracing::Instrument;

use crate::Idempotency;
use crate::call::{PendingResult, Recorded, ambient};
use crate::engine::Buffer;
use crate::framework::{self, Body, BodyError, Response};
use crate::identity::Caller;
use crate::payload::Payload;
use crate::payload::response::{Recorder, unmarked};

type FrameResult = Result<Frame<Bytes>, BodyError>;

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

/// Returns the response to send, and the result, which is saved when the stream ends.
pub(super) fn record(response: Response, idem: &Idempotency, limit: usize) -> (Response, Recorded) {
    let (parts, body) = unmarked(response).into_parts();
    let (client, pieces) = mpsc::unbounded_channel();
    let length =
        parts.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let recorder = Recorder::new(&parts);
    let idem = idem.clone();
    let finish = Box::new(move |pending: PendingResult| {
        let reader = Reader {
            body,
            client,
            limit,
            idem,
            caller: pending.claim.caller,
            buffer: Buffer::default(),
            length,
            data: Vec::new(),
            held: None,
        };
        let span = pending.span.clone();
        ambient::spawn(ambient::scoped(), relay(pending, reader, recorder).instrument(span));
    });
    let recorded = Recorded::Later { fallback: Payload::unrecorded(parts.status), finish };
    (Response::from_parts(parts, Body::new(Relayed { pieces, rest: None })), recorded)
}

async fn relay(pending: PendingResult, mut reader: Reader, recorder: Recorder) {
    let mut is_whole = false;
    let result = async {
        is_whole = poll_fn(|cx| reader.poll(cx)).await;
        let trailers = reader.held.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref());
        is_whole.then(|| recorder.finish(std::mem::take(&mut reader.data).into(), trailers))
    };
    pending.save(result).await;
    let Reader { body, client, held, .. } = reader;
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
    idem: Idempotency,
    caller: Caller,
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
        size <= self.limit && self.buffer.grow_to(self.idem.engine(), || self.caller, size).is_ok()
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
    type Error = BodyError;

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
                    return Poll::Ready(Some(Err(framework::body_error(
                        "the response's stream panicked",
                    ))));
                }
            }
        }
    }
}
