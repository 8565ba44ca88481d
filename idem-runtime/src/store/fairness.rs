//! Keeps one caller from using up a limit that all share.
//!
//! A caller is refused once it holds eight times what is still free. So one alone can have eight
//! ninths of a limit, and those who hold little are served until all of it is spent.

use std::sync::atomic::AtomicU64;

use crate::identity::Caller;

/// Whether a caller who holds `held` may take more while `free` is left.
pub(crate) fn may_take(held: u64, free: u64) -> bool {
    held < free.saturating_mul(8)
}

/// How much each caller holds.
pub(crate) struct ByCaller(Box<[AtomicU64]>);

impl Default for ByCaller {
    fn default() -> Self {
        Self((0..Caller::GROUPS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl ByCaller {
    pub(crate) fn of(&self, caller: Caller) -> &AtomicU64 {
        &self.0[caller.group()]
    }

    #[cfg(feature = "moka")]
    pub(crate) fn all(&self) -> impl Iterator<Item = &AtomicU64> {
        self.0.iter()
    }
}
