//! Counting a store's records.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::{Progress, Scan};
use crate::store::StoreError;

/// The records of one operation in one state.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// `None` for records that do not name theirs: freed keys, locks, tokens, and results in format 1.
    pub operation: Option<String>,
    /// The [name](super::State::name) of their state.
    pub state: &'static str,
    /// How many there are.
    pub count: u64,
    /// The size of their values.
    pub bytes: u64,
    /// When the first of them started.
    pub oldest: Option<SystemTime>,
    /// When the last of them started.
    pub newest: Option<SystemTime>,
}

impl Scan<'_> {
    /// Counts the records by operation and state, and calls `report` after each page.
    ///
    /// # Errors
    ///
    /// The store failed, or cannot list its records.
    pub async fn stats(
        &mut self,
        mut report: impl FnMut(&Progress),
    ) -> Result<Vec<Stats>, StoreError> {
        let mut groups = BTreeMap::<_, Stats>::new();
        while let Some(page) = self.next_page().await? {
            for record in page {
                let group = groups.entry((record.operation, record.state.name())).or_default();
                group.count += 1;
                group.bytes += record.size as u64;
                group.oldest = group.oldest.into_iter().chain(record.started).min();
                group.newest = group.newest.max(record.started);
            }
            report(self.progress());
        }
        Ok(groups
            .into_iter()
            .map(|((operation, state), group)| Stats { operation, state, ..group })
            .collect())
    }
}
