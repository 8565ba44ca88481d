//! The optional tier in front of a shared store, for results that are replayed again and again.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::Id;

/// Off by default. It may evict freely, since a miss only costs a call to the store.
#[derive(Clone, Default)]
pub(crate) struct Cache {
    #[cfg(feature = "moka")]
    results: Option<moka::sync::Cache<Id, (Bytes, Instant), foldhash::fast::RandomState>>,
}

#[cfg(feature = "moka")]
impl Cache {
    pub(crate) fn new(time: Duration) -> Self {
        let weigh =
            |_: &Id, (record, _): &(Bytes, _)| (record.len() + 350).try_into().unwrap_or(u32::MAX);
        let results = moka::sync::Cache::builder()
            .max_capacity(64 << 20)
            .weigher(weigh)
            .time_to_live(time.min(crate::engine::limits::CENTURY))
            .build_with_hasher(Default::default());
        Self { results: Some(results) }
    }

    pub(super) fn is_on(&self) -> bool {
        self.results.is_some()
    }

    pub(super) fn get(&self, id: Id) -> Option<Bytes> {
        let (record, expires) = self.results.as_ref()?.get(&id)?;
        (Instant::now() < expires).then_some(record)
    }

    /// Keeps a result that had `left` to live when the store was asked, at `asked`.
    pub(super) fn put(&self, id: Id, record: &Bytes, asked: Instant, left: Duration) {
        if let (Some(results), Some(expires)) = (&self.results, asked.checked_add(left)) {
            results.insert(id, (record.clone(), expires));
        }
    }
}

#[cfg(not(feature = "moka"))]
impl Cache {
    pub(super) fn is_on(&self) -> bool {
        false
    }

    pub(super) fn get(&self, _: Id) -> Option<Bytes> {
        None
    }

    pub(super) fn put(&self, _: Id, _: &Bytes, _: Instant, _: Duration) {}
}
