//! Reading an HTTP body into one buffer, without a copy when it comes in one piece.

use std::convert::Infallible;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::StreamBody;

use super::{Body, BodyError};

/// How a read ended.
pub(crate) enum End {
    /// With the end of the body, and its trailers if it has any.
    Whole(Option<HeaderMap>),
    /// With this data, for which there was no room.
    NoRoom(Bytes),
    Failed(BodyError),
}

/// Reads data for as long as `has_room` accepts its total.
pub(crate) fn read(
    body: &mut Body,
    mut has_room: impl FnMut(usize) -> bool,
) -> impl Future<Output = (Bytes, End)> {
    let mut data = Data::default();
    poll_fn(move |cx| data.poll_read(cx, body, &mut has_room).map(|end| (data.take(), end)))
}

/// What has been read so far.
#[derive(Default)]
struct Data {
    /// The first piece, while it is the only one.
    only: Bytes,
    joined: Vec<u8>,
}

impl Data {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut Body,
        has_room: &mut dyn FnMut(usize) -> bool,
    ) -> Poll<End> {
        while !body.is_end_stream() {
            let held = self.only.len() + self.joined.len();
            let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(cx)) else { break };
            match frame.map(Frame::into_data) {
                Ok(Ok(data)) if !has_room(held + data.len()) => {
                    return Poll::Ready(End::NoRoom(data));
                }
                Ok(Ok(data)) if held == 0 => self.only = data,
                Ok(Ok(data)) => {
                    // A client's word for the size spares the copies of a growing buffer, but only so far.
                    let to_come = body.size_hint().lower().min(4 << 20) as usize;
                    self.joined.reserve(self.only.len() + data.len() + to_come);
                    self.joined.extend_from_slice(&mem::take(&mut self.only));
                    self.joined.extend_from_slice(&data);
                }
                Ok(Err(trailers)) => return Poll::Ready(End::Whole(trailers.into_trailers().ok())),
                Err(error) => return Poll::Ready(End::Failed(error)),
            }
        }
        Poll::Ready(End::Whole(None))
    }

    fn take(&mut self) -> Bytes {
        let Self { only, joined } = mem::take(self);
        if joined.is_empty() { only } else { joined.into() }
    }
}

/// With trailers, its size is left unknown, since HTTP/1.1 sends them only after chunks.
pub(crate) fn whole(data: Bytes, trailers: Option<HeaderMap>) -> Body {
    let Some(trailers) = trailers else { return data.into() };
    let frames = [Frame::data(data), Frame::trailers(trailers)];
    Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))))
}
