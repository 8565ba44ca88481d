//! Renews the leases of a running body, and stops the body at its time limit.

use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::task::unconstrained;

use super::Claim;

/// Polls one body together with [`Claim::renew`] for each of its claims and locks.
///
/// The renewals are a trait object, so that they are compiled once for all bodies.
pub(crate) struct LeaseKeeper<'c> {
    claims: &'c [Box<Claim<'c>>],
    /// Made when the body first has to wait, so a body that finishes at once sets no timer.
    renewals: Option<BoxFuture<'c, ()>>,
}

impl<'c> LeaseKeeper<'c> {
    /// Marks the body as started under each of `claims`. With no claim, it has no time limit.
    pub(crate) fn new(claims: &'c mut [Box<Claim<'_>>]) -> Self {
        claims.iter_mut().for_each(|claim| claim.start());
        Self { claims, renewals: None }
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
    pub(crate) fn over<T>(
        mut self,
        mut body: impl Future<Output = T> + Unpin,
    ) -> impl Future<Output = Option<T>> {
        std::future::poll_fn(move |cx| self.poll(cx, |cx| body.poll_unpin(cx)))
    }

    /// Sends the renewals that are due, and returns whether the time limit has passed. They are
    /// `unconstrained`, so they go out even if the body has spent its task's cooperative budget.
    fn is_overdue(&mut self, cx: &mut Context<'_>) -> bool {
        let renewals = self.renewals.get_or_insert_with(|| match self.claims {
            [] => Box::pin(std::future::pending()),
            [claim] if claim.lock.is_none() => Box::pin(unconstrained(claim.renew())),
            claims => {
                let locks = claims.iter().filter_map(|claim| claim.lock.as_ref());
                let renewals = join_all(claims.iter().chain(locks).map(|claim| claim.renew()));
                Box::pin(unconstrained(renewals).map(drop))
            }
        });
        renewals.poll_unpin(cx).is_ready()
    }
}
