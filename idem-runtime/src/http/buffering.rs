//! Buffering a request's HTTP body, within the limit on bytes in flight.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError};

use super::head::Head;
use super::headers::Headers;
use super::ignored::Ignored;
use super::{caller, problem};
use crate::call::{ambient, observe};
use crate::engine::Buffer;
use crate::framework::body::{self, End};
use crate::framework::{self, Body, Response};
use crate::store::BoxError;
use crate::{Error, Idempotency};

/// Gives `head` all of `body`, whose size is limited already, and leaves `body` able to give it again.
pub(crate) async fn buffer_in_place(body: &mut Body, head: &mut Head) -> Result<(), Unread> {
    // Asking for the declared size refuses a request before any of it is read.
    let declared = body.size_hint().lower().min(u32::MAX.into());
    let mut reserved = reserve(head, declared as usize);
    let read = match reserved {
        Ok(()) => {
            let has_room = |size| {
                reserved = reserve(head, size);
                reserved.is_ok()
            };
            body::read(body, has_room).await
        }
        Err(_) => (Bytes::new(), End::Whole(None)),
    };
    keep(body, head, reserved.map(|()| read))
}

fn reserve(head: &mut Head, size: usize) -> Result<(), Error> {
    let Head { layered, buffer, headers, .. } = head;
    store(layered).map_or(Ok(()), |idem| count(buffer, headers, idem, size))
}

/// Counts `size` bytes of a request against `idem`'s limit on buffered bytes.
pub(super) fn count(
    buffer: &mut Buffer,
    headers: &Headers,
    idem: &Idempotency,
    size: usize,
) -> Result<(), Error> {
    buffer.grow_to(idem.engine(), || caller::for_limits(headers, Ignored::of(idem)), size)
}

fn keep(body: &mut Body, head: &mut Head, read: Result<(Bytes, End), Error>) -> Result<(), Unread> {
    match read {
        Err(error) => {
            discard(std::mem::take(body));
            Err(Unread::NoRoom(error))
        }
        Ok((_, End::Failed(error))) => Err(Unread::Failed(framework::boxed_error(error))),
        Ok((data, end)) => {
            let trailers = if let End::Whole(trailers) = end { trailers } else { None };
            head.body = data.clone();
            *body = body::whole(data, trailers);
            Ok(())
        }
    }
}

/// Reads the rest of a refused request in the background. Closing its connection with bytes unread
/// would reset it, and the client might never see the refusal.
fn discard(mut body: Body) {
    let rest = async move { while let Some(Ok(_)) = body.frame().await {} };
    ambient::spawn(None, async { _ = tokio::time::timeout(Duration::from_secs(30), rest).await });
}

/// The store whose limit holds. An attribute's own `store` is not known until its extractors have run.
fn store(layered: &Option<Idempotency>) -> Option<&Idempotency> {
    layered.as_ref().or_else(|| ambient::existing())
}

/// Why a request's body was not read.
pub(crate) enum Unread {
    NoRoom(Error),
    Failed(BoxError),
}

impl Unread {
    fn has_cause<E: std::error::Error + 'static>(&self, is_it: impl Fn(&E) -> bool) -> bool {
        let Self::Failed(error) = self else { return false };
        let first: &dyn std::error::Error = &**error;
        let mut causes = std::iter::successors(Some(first), |cause| (*cause).source());
        causes.any(|cause| cause.downcast_ref().is_some_and(&is_it))
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.has_cause(|_: &LengthLimitError| true)
    }

    /// A failure is rejected in the words of axum's own extractors.
    pub(crate) fn reject(self, head: &Head) -> Response {
        let status = if self.is_too_large() {
            StatusCode::PAYLOAD_TOO_LARGE
        } else if self.has_cause(|cause: &io::Error| cause.kind() == io::ErrorKind::TimedOut) {
            StatusCode::REQUEST_TIMEOUT
        } else {
            StatusCode::BAD_REQUEST
        };
        match self {
            Self::Failed(error) => {
                let text = format!("Failed to buffer the request body: {error}");
                problem::response(status, "text/plain; charset=utf-8", text)
            }
            Self::NoRoom(error) => {
                observe::early_refusal(head.label(&head.operation), &error);
                problem::render(store(&head.layered), error.into())
            }
        }
    }
}
