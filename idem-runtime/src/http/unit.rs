//! Makes claim, body and save one unit that cannot be cancelled.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::handler::Answer;

/// Polls a future in place, and moves it to a task of its own if it is dropped unfinished.
///
/// Only the `Future` impl asks for `Send + 'static`. So a generic handler is checked where it is
/// routed, with its types known, just as it is without the attribute.
#[must_use = "a handler does nothing unless awaited"]
pub struct Unit<F> {
    future: Option<Pin<Box<F>>>,
    /// Set once the future has started. `Drop` could not name the bounds that spawning needs.
    spawn: Option<fn(Pin<Box<F>>)>,
    accept: Option<Accept>,
}

/// Lets a future tell its unit to answer 202, and to leave it running.
#[derive(Clone, Debug)]
pub struct Accept {
    at: Instant,
    is_due: Arc<AtomicBool>,
}

impl Accept {
    pub fn after(time: Duration) -> Option<Self> {
        Some(Self { at: Instant::now() + time, is_due: Arc::default() })
    }

    /// `body`, which also tells the unit when it has run for too long.
    pub(super) fn during<T>(
        accept: Option<&Self>,
        mut body: impl Future<Output = T> + Unpin,
    ) -> impl Future<Output = T> + Unpin {
        let mut timer = accept.map(|accept| (&accept.is_due, Box::pin(sleep_until(accept.at))));
        poll_fn(move |cx| {
            let poll = body.poll_unpin(cx);
            if poll.is_pending()
                && let Some((is_due, timer)) = &mut timer
            {
                is_due.store(timer.poll_unpin(cx).is_ready(), Relaxed);
            }
            poll
        })
    }
}

impl<F> Unit<F> {
    pub fn new(accept: Option<Accept>, future: impl FnOnce(Option<Accept>) -> F) -> Self {
        Self { future: Some(Box::pin(future(accept.clone()))), spawn: None, accept }
    }

    fn detach(&mut self) {
        if let (Some(future), Some(spawn)) = (self.future.take(), self.spawn) {
            spawn(future);
        }
    }
}

impl<R, F: Future<Output = Answer<R>> + Send + 'static> Future for Unit<F> {
    type Output = Answer<R>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer<R>> {
        // Taken out meanwhile, so that a future which panics is not spawned.
        let Some(mut future) = self.future.take() else { return Poll::Pending };
        if let answer @ Poll::Ready(_) = future.as_mut().poll(cx) {
            return answer;
        }
        self.future = Some(future);
        self.spawn = Some(|future| spawn(future));
        if !self.accept.as_ref().is_some_and(|accept| accept.is_due.load(Relaxed)) {
            return Poll::Pending;
        }
        self.detach();
        Poll::Ready(Answer::new(super::problem::accepted()))
    }
}

/// Spawns a trait object, so that tokio's task code is not compiled again for every handler.
fn spawn<R>(future: Pin<Box<impl Future<Output = R> + Send + 'static>>) {
    fn spawn(future: futures_util::future::BoxFuture<'static, ()>) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(future.in_current_span());
        }
    }
    spawn(Box::pin(async { drop(future.await) }));
}

impl<F> Drop for Unit<F> {
    fn drop(&mut self) {
        self.detach();
    }
}

impl<F> std::fmt::Debug for Unit<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Unit").finish_non_exhaustive()
    }
}
