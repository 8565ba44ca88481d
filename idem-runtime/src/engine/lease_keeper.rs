//! Renews the leases of a running body, and stops the body at its time limit.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, join};
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout_at};

use super::{Claim, Lock, TransactionClaim};

/// Polls a body together with [`Claim::renew`] for its key and its lock. They share the body's task,
/// so a process that is frozen or dead renews nothing.
#[derive(Default)]
pub(crate) struct LeaseKeeper<'c> {
    key: Option<&'c Claim>,
    lock: Option<&'c Claim>,
    /// `None` for a body that holds nothing.
    time_limit: Option<Instant>,
    /// Ends at the time limit. It is made when the body first has to wait, so a body that finishes at
    /// once sets no timer.
    renewals: Option<BoxFuture<'c, ()>>,
}

impl<'c> LeaseKeeper<'c> {
    pub(crate) fn of_key(claim: &'c Claim) -> Self {
        Self { key: Some(claim), time_limit: Some(claim.time_limit()), ..Self::default() }
    }

    /// A transaction has a time limit, and no lease.
    pub(crate) fn of_transaction(claim: &TransactionClaim) -> Self {
        Self { time_limit: Some(claim.claim.time_limit()), ..Self::default() }
    }

    /// The time spent waiting for the lock does not count against the body.
    pub(crate) fn and_lock(self, Lock(claim): &'c Lock) -> Self {
        Self { lock: Some(claim), time_limit: Some(claim.time_limit()), ..self }
    }

    /// Polls `body`, and gives `None` once it has passed its time limit.
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        let is_first = self.renewals.is_none();
        if !is_first && self.is_overdue(cx) {
            return Poll::Ready(None);
        }
        match body(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending if is_first && self.is_overdue(cx) => Poll::Ready(None),
            Poll::Pending => Poll::Pending,
        }
    }

    /// Like `poll`, as a future.
    pub(crate) async fn over<T>(mut self, body: impl Future<Output = T>) -> Option<T> {
        let mut body = pin!(body);
        poll_fn(|cx| self.poll(cx, |cx| body.as_mut().poll(cx))).await
    }

    /// Sends the renewals that are due, and returns whether the time limit has passed.
    fn is_overdue(&mut self, cx: &mut Context<'_>) -> bool {
        let Self { key, lock, time_limit: Some(time_limit), .. } = *self else { return false };
        let renewals = self.renewals.get_or_insert_with(|| {
            let renew_forever = async move {
                let renew = |claim: Option<&'c Claim>| OptionFuture::from(claim.map(Claim::renew));
                join(renew(key), renew(lock)).await;
                pending::<()>().await;
            };
            // Renewals must go out even if the body has spent its task's cooperative budget.
            Box::pin(unconstrained(timeout_at(time_limit, renew_forever)).map(drop))
        });
        renewals.poll_unpin(cx).is_ready()
    }
}
