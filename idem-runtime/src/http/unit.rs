//! Makes claim, body and save one unit that cannot be cancelled.

use std::pin::Pin;
use std::task::{Context, Poll};

use tracing::Instrument;

/// Polls a future in place, and moves it to a task of its own if it is dropped unfinished.
///
/// Only the `Future` impl asks for `Send + 'static`. So a generic handler is checked where it is
/// routed, with its types known, just as it is without the attribute.
#[must_use = "a handler does nothing unless awaited"]
pub struct Unit<F> {
    future: Option<Pin<Box<F>>>,
    /// Set once the future has started. `Drop` could not name the bounds that spawning needs.
    spawn: Option<fn(Pin<Box<F>>)>,
}

impl<F> Unit<F> {
    pub fn new(future: F) -> Self {
        Self { future: Some(Box::pin(future)), spawn: None }
    }
}

impl<F: Future + Send + 'static> Future for Unit<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out meanwhile, so that a future which panics is not spawned.
        let Some(mut future) = self.future.take() else { return Poll::Pending };
        let poll = future.as_mut().poll(cx);
        if poll.is_pending() {
            self.future = Some(future);
            self.spawn = Some(|future| {
                if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                    runtime.spawn(async { drop(future.await) }.in_current_span());
                }
            });
        }
        poll
    }
}

impl<F> Drop for Unit<F> {
    fn drop(&mut self) {
        if let (Some(future), Some(spawn)) = (self.future.take(), self.spawn) {
            spawn(future);
        }
    }
}

impl<F> std::fmt::Debug for Unit<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Unit").finish_non_exhaustive()
    }
}
