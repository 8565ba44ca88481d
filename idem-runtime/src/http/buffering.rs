//! Buffering a request's HTTP body, within the limit on bytes in flight.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError};

use super::head::Head;
use super::{body, problem};
use crate::call::{ambient, observe};
use crate::engine::Buffer;
use crate::{Error, Idempotency};

/// Gives `head` the request's body, whose size is limited already, and leaves the request able to
/// give it again.
pub(crate) fn buffer_in_place<'r>(
    request: &'r mut Request,
    head: &'r mut Head,
) -> BoxFuture<'r, Result<(), Unread>> {
    Box::pin(async {
        let mut buffer = None;
        let mut reserve = |size: usize| match store(head) {
            Some(idem) if size > Buffer::FREE_SIZE => {
                buffer.get_or_insert_with(|| head.new_buffer(idem)).grow_to(size)
            }
            _ => Ok(()),
        };
        // Asking for the declared size refuses a request before any of it is read.
        let declared = request.body().size_hint().lower().min(u32::MAX.into());
        let mut reserved = reserve(declared as usize);
        let mut read = (Bytes::new(), Ok(None));
        if reserved.is_ok() {
            let has_room = |size| {
                reserved = reserve(size);
                reserved.is_ok()
            };
            read = body::read(request.body_mut(), has_room).await;
        }
        if let Err(error) = reserved {
            discard(std::mem::take(request.body_mut()));
            return Err(Unread::NoRoom(error));
        }
        let (data, trailers) = match read {
            (_, Err(Err(error))) => return Err(Unread::Failed(error)),
            (data, end) => (data, end.ok().flatten()),
        };
        if let Some(buffer) = buffer {
            _ = head.buffer.set(buffer);
        }
        head.body = data.clone();
        *request.body_mut() = body::whole(data, trailers);
        Ok(())
    })
}

/// Reads the rest of a refused request in the background. Closing its connection with bytes unread
/// would reset it, and the client might never see the refusal.
fn discard(mut body: Body) {
    let rest = async move { while let Some(Ok(_)) = body.frame().await {} };
    ambient::spawn(None, async { _ = tokio::time::timeout(Duration::from_secs(30), rest).await });
}

/// The store whose limit holds. An attribute's own `store` is not known until its extractors have run.
fn store(head: &Head) -> Option<&Idempotency> {
    head.layered.as_ref().or_else(|| ambient::existing())
}

/// Why a request's body was not read.
pub(crate) enum Unread {
    NoRoom(Error),
    Failed(axum::Error),
}

impl Unread {
    fn has_cause<E: std::error::Error + 'static>(&self, is_it: impl Fn(&E) -> bool) -> bool {
        let Self::Failed(error) = self else { return false };
        let first: &dyn std::error::Error = error;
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
                (status, format!("Failed to buffer the request body: {error}")).into_response()
            }
            Self::NoRoom(error) => {
                observe::refusal(&tracing::Span::none(), head.label(), &error);
                problem::render(store(head), error.into())
            }
        }
    }
}
