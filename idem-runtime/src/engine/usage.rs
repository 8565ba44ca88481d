//! Counts what calls hold in this process, and refuses them past a limit or their caller's share of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Engine;
use crate::Error;
use crate::identity::Caller;
use crate::store::StoreError;
use crate::store::fairness::{ByCaller, may_take};

/// Something that is limited, such as running bodies or buffered bytes.
pub(crate) struct Usage {
    /// The name under which `total` is reported.
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    gauge: &'static str,
    total: AtomicU64,
    by_caller: ByCaller,
}

/// What one call holds of a [`Usage`], until dropped.
pub(crate) struct Share {
    usage: Arc<Usage>,
    caller: Caller,
    amount: u64,
}

impl Usage {
    pub(crate) fn new(gauge: &'static str) -> Arc<Self> {
        Arc::new(Self { gauge, total: AtomicU64::new(0), by_caller: ByCaller::default() })
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    fn report(&self, change: f64) {
        #[cfg(feature = "metrics")]
        metrics::gauge!(self.gauge).increment(change);
    }

    /// A share with nothing in it yet.
    pub(crate) fn share(self: &Arc<Self>, caller: Caller) -> Share {
        Share { usage: Arc::clone(self), caller, amount: 0 }
    }

    /// Takes one place, if `limit` leaves the caller one.
    pub(crate) fn admit(self: &Arc<Self>, caller: Caller, limit: usize) -> Option<Share> {
        let mut share = self.share(caller);
        share.grow_to(1, limit).then_some(share)
    }
}

impl Share {
    /// Returns whether `limit` allows the share to be `amount`. If not, drop it. More than a caller
    /// can have counts as all that it can have, or it could never be had.
    pub(crate) fn grow_to(&mut self, amount: usize, limit: usize) -> bool {
        let amount = amount.min(limit / 9 * 8 + 1);
        let more = (amount as u64).saturating_sub(self.amount);
        if more == 0 {
            return true;
        }
        let total = self.usage.total.fetch_add(more, Relaxed);
        let held = self.usage.by_caller.of(self.caller).fetch_add(more, Relaxed);
        self.usage.report(more as f64);
        self.amount += more;
        let free = (limit as u64).saturating_sub(total);
        more <= free && may_take(held, free)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.usage.total.fetch_sub(self.amount, Relaxed);
        self.usage.by_caller.of(self.caller).fetch_sub(self.amount, Relaxed);
        self.usage.report(-(self.amount as f64));
    }
}

/// Counts the bytes that one request or stream holds in memory.
#[derive(Default)]
pub(crate) struct Buffer(Option<Share>);

impl Buffer {
    /// An HTTP body this small is not counted: `Limits::running` bounds those.
    const FREE_SIZE: usize = 1024;

    /// Fails if `engine`'s limit has no room for `caller` to hold `size` bytes here.
    pub(crate) fn grow_to(
        &mut self,
        engine: &Engine,
        caller: impl FnOnce() -> Caller,
        size: usize,
    ) -> Result<(), Error> {
        if size <= Self::FREE_SIZE {
            return Ok(());
        }
        let share = self.0.get_or_insert_with(|| engine.local.buffered.share(caller()));
        if share.grow_to(size, engine.limits.buffered) {
            return Ok(());
        }
        self.0 = None;
        Err(StoreError::refused("too many bytes are buffered; see `Limits::buffered`").into())
    }
}
