//! Keeps a request from being cancelled between its claim and its save, as when its client hangs up.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::Idempotency;
use crate::call::ambient;

/// Polls a future in place, and moves it to a task of its own if it is dropped unfinished.
#[must_use = "it does nothing until it is polled"]
pub struct DetachOnDrop<T: 'static> {
    work: Option<Pin<Box<dyn Work<T>>>>,
    /// Whether the work has been polled and must go on. Until then, dropping it cancels it.
    must_finish: bool,
    detaches: bool,
    /// The store of the functions that the body calls. It must not change if the work moves.
    scoped: Option<Idempotency>,
}

/// A future whose output becomes a `T`, so that all handlers share one `DetachOnDrop`.
pub(crate) trait Work<T>: Send {
    fn advance(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T>;
}

impl<T, F: Future<Output: Into<T>> + Send> Work<T> for F {
    fn advance(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.poll(cx).map(Into::into)
    }
}

impl<T> DetachOnDrop<T> {
    pub(crate) fn new(work: Pin<Box<dyn Work<T>>>) -> Self {
        Self { work: Some(work), must_finish: false, detaches: true, scoped: None }
    }

    /// Makes it an ordinary future, which dropping cancels.
    pub(super) fn cancellable(mut self) -> Self {
        self.detaches = false;
        self
    }
}

impl<T> Future for DetachOnDrop<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out meanwhile, so that a future which panics is not spawned.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let poll = work.as_mut().advance(cx);
        if poll.is_pending() {
            self.work = Some(work);
            self.must_finish = self.detaches;
            self.scoped = self.scoped.take().or_else(ambient::scoped);
        }
        poll
    }
}

impl<T> Drop for DetachOnDrop<T> {
    fn drop(&mut self) {
        if let Some(mut work) = self.work.take().filter(|_| self.must_finish) {
            let work = poll_fn(move |cx| work.as_mut().advance(cx).map(drop));
            ambient::spawn(self.scoped.take(), work);
        }
    }
}

impl<T> fmt::Debug for DetachOnDrop<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DetachOnDrop").finish_non_exhaustive()
    }
}
