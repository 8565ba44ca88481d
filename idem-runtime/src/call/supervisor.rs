//! Polling a running body.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use tracing::Span;

use super::observe;
use crate::engine::LeaseKeeper;

/// Gives the body's output, or `None` if it was interrupted.
#[expect(missing_debug_implementations)]
pub struct Supervised<'e, F> {
    pub(super) supervisor: Supervisor<'e>,
    pub(super) body: Pin<&'e mut F>,
}

impl<F: Future> Future for Supervised<'_, F> {
    type Output = Option<F::Output>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { supervisor, body } = &mut *self;
        supervisor.poll(cx, &mut |cx| body.as_mut().poll(cx))
    }
}

/// Polls a body in its call's span, while its leases are kept.
pub(super) struct Supervisor<'e> {
    pub(super) lease_keeper: LeaseKeeper<'e>,
    pub(super) span: &'e Span,
    pub(super) catches_panics: bool,
}

impl Supervisor<'_> {
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        let poll_body = |cx: &mut Context<'_>| {
            let _entered = observe::enter(self.span);
            match self.catches_panics {
                true => catch_unwind(AssertUnwindSafe(|| body(cx).map(Some)))
                    .unwrap_or(Poll::Ready(None)),
                // The panic drops the claim, which marks the crash.
                false => body(cx).map(Some),
            }
        };
        self.lease_keeper.poll(cx, poll_body).map(Option::flatten)
    }
}
