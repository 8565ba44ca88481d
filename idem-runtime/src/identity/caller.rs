//! Callers, as limits count them.

use std::hash::{BuildHasher, Hash};
use std::sync::LazyLock;

use foldhash::quality::RandomState;

/// The group that a caller falls in. It differs in each process, so no caller can choose it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Caller(u16);

impl Caller {
    /// Callers are counted in this many groups, so that the counts take a fixed amount of memory.
    pub(crate) const GROUPS: usize = 4096;

    pub(crate) fn of<T: Hash>(identity: impl IntoIterator<Item = T>) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let hash = identity.into_iter().fold(0, |hash, part| HASHER.hash_one((hash, part)));
        Self((hash % Self::GROUPS as u64) as u16)
    }

    pub(crate) fn group(self) -> usize {
        self.0.into()
    }
}
