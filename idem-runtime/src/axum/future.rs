//! The future that an annotated handler returns.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::response::Response;
use futures_util::FutureExt;
use tokio::time::{Instant, Sleep, sleep_until};

use super::handler::HandlerResponse;
use crate::http::detach::DetachOnDrop;
use crate::http::problem;

/// Runs a handler so that dropping it does not cancel it, and answers 202 after `accept_after`.
///
/// Only the `Future` impl asks for `Send + 'static`. So a generic handler is checked where it is
/// routed, with its types known, just as it is without the attribute.
#[must_use = "a handler does nothing unless awaited"]
pub struct HandlerFuture<F> {
    unstarted: Option<Pin<Box<F>>>,
    started: Started,
}

/// The part of a [`HandlerFuture`] that is compiled once for all handlers.
struct Started {
    work: Option<DetachOnDrop<Response>>,
    accept: Option<Accept>,
    timer: Option<Pin<Box<Sleep>>>,
}

/// The `accept_after` option of one request.
#[derive(Clone, Debug)]
pub struct Accept {
    at: Instant,
    is_allowed: Arc<AtomicBool>,
}

impl Accept {
    pub fn after(time: Duration) -> Option<Self> {
        Some(Self { at: Instant::now() + time, is_allowed: Arc::default() })
    }

    /// Says that the body has started under a key, with which a retry can collect its result.
    pub(super) fn allow(&self) {
        self.is_allowed.store(true, Relaxed);
    }
}

impl<F> HandlerFuture<F> {
    pub fn new(accept: Option<Accept>, future: impl FnOnce(Option<Accept>) -> F) -> Self {
        let unstarted = Some(Box::pin(future(accept.clone())));
        Self { unstarted, started: Started { work: None, accept, timer: None } }
    }
}

impl<R, F: Future<Output = HandlerResponse<R>> + Send + 'static> Future for HandlerFuture<F> {
    type Output = HandlerResponse<R>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<HandlerResponse<R>> {
        if let Some(future) = self.unstarted.take() {
            self.started.work = Some(DetachOnDrop::new(future));
        }
        self.started.poll(cx).map(HandlerResponse::new)
    }
}

impl Started {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Response> {
        let Some(work) = &mut self.work else { return Poll::Pending };
        let poll = work.poll_unpin(cx);
        if poll.is_pending()
            && let Some(accept) =
                self.accept.as_ref().filter(|accept| accept.is_allowed.load(Relaxed))
            && self
                .timer
                .get_or_insert_with(|| Box::pin(sleep_until(accept.at)))
                .poll_unpin(cx)
                .is_ready()
        {
            // Dropping the work moves it to a task of its own.
            self.work = None;
            return Poll::Ready(problem::accepted());
        }
        poll
    }
}

impl<F> fmt::Debug for HandlerFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HandlerFuture").finish_non_exhaustive()
    }
}
