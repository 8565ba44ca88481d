//! Polling a running body.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll};

use tracing::Span;

use super::{Ending, Recorded, observe};
use crate::engine::LeaseKeeper;

/// Polls a body in its call's span, while its leases are kept.
pub(super) struct Supervisor<'e> {
    pub(super) lease_keeper: LeaseKeeper<'e>,
    pub(super) span: &'e Span,
    pub(super) catches_panics: bool,
}

impl Supervisor<'_> {
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn FnMut(&mut Context<'_>) -> Poll<Ending<T, Recorded>>,
    ) -> Poll<Ending<T, Recorded>> {
        let poll_body = |cx: &mut Context<'_>| {
            let _entered = observe::enter(self.span);
            match self.catches_panics {
                true => catch_unwind(AssertUnwindSafe(|| body(cx)))
                    .unwrap_or(Poll::Ready(Ending::Interrupted)),
                // The panic drops the claim, which marks the crash.
                false => body(cx),
            }
        };
        self.lease_keeper.poll(cx, poll_body).map(|ending| ending.unwrap_or(Ending::Interrupted))
    }
}
