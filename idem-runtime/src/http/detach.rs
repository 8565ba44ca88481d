//! Keeps a request from being cancelled between its claim and its save, as when its client hangs up.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use crate::Idempotency;
use crate::axum::handler::HandlerResponse;
use crate::call::ambient;

/// Polls a future in place, and moves it to a task of its own if it is dropped unfinished.
///
/// Only the `Future` impl asks for `Send + 'static`. So a generic handler is checked where it is
/// routed, with its types known, just as it is without the attribute.
#[must_use = "a handler does nothing unless awaited"]
pub struct DetachOnDrop<F> {
    unstarted: Option<Pin<Box<F>>>,
    started: Started,
}

/// The part of a [`DetachOnDrop`] that is compiled once for all handlers.
struct Started {
    work: Option<Pin<Box<dyn Work>>>,
    accept: Option<Accept>,
    /// The store of the functions that the body calls. It must not change if the work moves.
    scoped: Option<Idempotency>,
}

trait Work: Send {
    fn advance(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Response>;
}

impl<R, F: Future<Output = HandlerResponse<R>> + Send> Work for F {
    fn advance(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Response> {
        Poll::Ready(ready!(self.poll(cx)).into_response())
    }
}

/// Lets a future tell the [`DetachOnDrop`] around it to answer 202, and to leave it running.
#[derive(Clone, Debug)]
pub struct Accept {
    at: Instant,
    is_due: Arc<AtomicBool>,
}

impl Accept {
    pub fn after(time: Duration) -> Option<Self> {
        Some(Self { at: Instant::now() + time, is_due: Arc::default() })
    }

    /// Sleeps until the time has come, and then sets `is_due`.
    pub(crate) fn alarm(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            sleep_until(self.at).await;
            self.is_due.store(true, Relaxed);
        })
    }
}

impl<F> DetachOnDrop<F> {
    pub fn new(accept: Option<Accept>, future: impl FnOnce(Option<Accept>) -> F) -> Self {
        let unstarted = Some(Box::pin(future(accept.clone())));
        Self { unstarted, started: Started { work: None, accept, scoped: None } }
    }
}

impl<R, F: Future<Output = HandlerResponse<R>> + Send + 'static> Future for DetachOnDrop<F> {
    type Output = HandlerResponse<R>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<HandlerResponse<R>> {
        let this = &mut *self;
        if let Some(future) = this.unstarted.take() {
            this.started.work = Some(future);
        }
        Poll::Ready(HandlerResponse::new(ready!(this.started.poll(cx))))
    }
}

impl Started {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Response> {
        // Taken out meanwhile, so that a future which panics is not spawned.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        if let response @ Poll::Ready(_) = work.as_mut().advance(cx) {
            return response;
        }
        self.work = Some(work);
        self.scoped = self.scoped.take().or_else(ambient::scoped);
        if !self.accept.as_ref().is_some_and(|accept| accept.is_due.load(Relaxed)) {
            return Poll::Pending;
        }
        self.detach();
        Poll::Ready(super::problem::accepted())
    }

    fn detach(&mut self) {
        if let Some(mut work) = self.work.take() {
            let work = poll_fn(move |cx| work.as_mut().advance(cx).map(drop));
            ambient::spawn(self.scoped.take(), work);
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.detach();
    }
}

impl<F> fmt::Debug for DetachOnDrop<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DetachOnDrop").finish_non_exhaustive()
    }
}
