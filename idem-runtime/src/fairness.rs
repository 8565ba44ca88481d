//! Keeps one caller from using up a limit that all share.
//!
//! A caller is refused once it holds eight times what is still free. So one alone can have eight
//! ninths of a limit, and those who hold little are served until all of it is spent.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use foldhash::quality::RandomState;

use crate::observe;

/// Callers are counted in this many groups, so that the counts take a fixed amount of memory.
const GROUPS: usize = 4096;

/// The group that a caller falls in. It differs in each process, so no caller can choose it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Caller(u16);

impl Caller {
    pub(crate) fn of<T: Hash>(identity: impl IntoIterator<Item = T>) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let hash = identity.into_iter().fold(0, |hash, part| HASHER.hash_one((hash, part)));
        Self((hash % GROUPS as u64) as u16)
    }
}

/// Whether a caller who holds `held` may take more while `free` is left.
pub(crate) fn may_take(held: u64, free: u64) -> bool {
    held < free.saturating_mul(8)
}

/// How much each caller holds.
pub(crate) struct ByCaller(Box<[AtomicU64]>);

impl Default for ByCaller {
    fn default() -> Self {
        Self((0..GROUPS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl ByCaller {
    pub(crate) fn of(&self, caller: Caller) -> &AtomicU64 {
        &self.0[usize::from(caller.0)]
    }

    #[cfg(feature = "moka")]
    pub(crate) fn all(&self) -> impl Iterator<Item = &AtomicU64> {
        self.0.iter()
    }
}

/// Something that is limited, such as running bodies or buffered bytes.
pub(crate) struct Usage {
    /// The name under which `total` is reported.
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
        observe::adjust(self.usage.gauge, more as f64);
        self.amount += more;
        let free = (limit as u64).saturating_sub(total);
        more <= free && may_take(held, free)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.usage.total.fetch_sub(self.amount, Relaxed);
        self.usage.by_caller.of(self.caller).fetch_sub(self.amount, Relaxed);
        observe::adjust(self.usage.gauge, -(self.amount as f64));
    }
}
