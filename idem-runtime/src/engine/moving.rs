//! A store that is two, while records move from one to the other.
//!
//! A process on it may serve beside one that has only the old store, or beside one that has only the new.
//! So either store may be behind, and where they differ, the record that allows less is the true one. A
//! claim must be written to both, and so meets any other process's claim in one of them.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, try_join};

use super::limits::positive;
use super::{Kept, Record, Stage};
use crate::Id;
use crate::store::inspector::{Finding, Inspector, Page};
use crate::store::{BoxedStore, Entry, Reply, Store, StoreError, Write};

/// Uses both an old store and a new one, so that a service can swap them with no downtime.
///
/// [The guide](crate::guide::data#moving-to-another-store) has the sequence of deploys. It has no
/// transactions: records that commit with an application's rows must move with those rows.
#[derive(Clone, Debug)]
pub struct MovingStore {
    old: BoxedStore,
    new: BoxedStore,
}

/// How little a record allows. Of two for one id, the greater is the true one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// Each has its number of attempts.
    Free(u64),
    Bound(u64),
    Retryable(u64),
    Lapsed(u64),
    Running,
    Committed,
    Done,
    Erased,
    Unreadable,
}

impl Standing {
    pub(crate) fn of(Entry { value, expires_in }: &Entry) -> Self {
        match Record::decode(value) {
            Some(Record::Freed { attempts, binding: None, .. }) => Self::Free(attempts),
            Some(Record::Freed { attempts, .. }) => Self::Bound(attempts),
            Some(record @ Record::Claim(claim)) => match claim.stage {
                Stage::Retryable => Self::Retryable(claim.attempt),
                Stage::Committed => Self::Committed,
                Stage::Started if record.is_running(*expires_in) => Self::Running,
                Stage::Started => Self::Lapsed(claim.attempt),
            },
            Some(Record::Result { kept: Kept::Erased, .. }) => Self::Erased,
            Some(Record::Result { .. }) => Self::Done,
            None => Self::Unreadable,
        }
    }
}

impl MovingStore {
    /// Moves from `old` to `new`.
    pub fn new(old: impl Store, new: impl Store) -> Self {
        Self { old: BoxedStore::new(old), new: BoxedStore::new(new) }
    }

    /// Reads both stores. A result that only one has is first given to the other, so that whatever has
    /// been replayed once is replayed by every process.
    async fn read_both(&self, id: Id) -> Result<[Option<Entry>; 2], StoreError> {
        let (in_old, in_new) = try_join(self.old.read(id), self.new.read(id)).await?;
        for (ahead, behind, store) in [(&in_old, &in_new, &self.new), (&in_new, &in_old, &self.old)]
        {
            if let Some(result) = ahead
                && let standing @ (Standing::Done | Standing::Erased) = Standing::of(result)
                && behind.as_ref().map(Standing::of) < Some(standing)
                && result.value.len() <= store.max_value_size()
            {
                let over = behind.as_ref().map(|behind| behind.value.clone());
                let write = Write::claim(id, result.value.clone(), positive(result.expires_in));
                store.write(Write { over, claim: false, ..write }).await?;
            }
        }
        Ok([in_old, in_new])
    }

    /// Writes a claim to the old store and then to the new, so that no two processes each get one of them.
    async fn claim(&self, claim: &Write) -> Result<Option<Bytes>, StoreError> {
        let over = |entry: &Option<Entry>| Write {
            over: entry.as_ref().map(|entry| entry.value.clone()),
            ..claim.clone()
        };
        let is_written = |found: Option<Bytes>| found.is_none_or(|found| found == claim.value);
        // Each further round means that another process changed a record meanwhile.
        for _ in 0..8 {
            let [in_old, in_new] = self.read_both(claim.id).await?;
            if let Some(obstacle) = obstacle(claim, [&in_old, &in_new]) {
                return Ok(Some(obstacle));
            }
            if !is_written(self.old.write(over(&in_old)).await?) {
                continue;
            }
            // From here on the old store has the claim, so a failure leaves it to be withdrawn.
            if is_written(self.new.write(over(&in_new)).await.map_err(StoreError::into_uncertain)?)
            {
                return Ok(None);
            }
            let before = in_old.filter(|entry| entry.value != claim.value);
            let before = before
                .unwrap_or_else(|| Entry { value: Record::freed(0).encode(), expires_in: UNDONE });
            let undo = Write::replace(
                claim.id,
                claim.value.clone(),
                before.value,
                positive(before.expires_in),
            );
            self.old.write(undo).await.map_err(StoreError::into_uncertain)?;
        }
        Err(StoreError::refused("the record kept changing"))
    }

    /// Writes to each store by itself. One of them may have missed what the write replaces.
    async fn replace(&self, write: &Write) -> Result<Option<Bytes>, StoreError> {
        let found = match join(self.old.write(write.clone()), self.new.write(write.clone())).await {
            (Ok(in_old), Ok(in_new)) => [in_old, in_new],
            (Err(error), _) | (_, Err(error)) => return Err(error.into_uncertain()),
        };
        let found = found.map(|found| found.filter(|found| *found != write.value));
        let standing =
            |value: &Bytes| Standing::of(&Entry { value: value.clone(), expires_in: write.keep });
        let is_written = found.iter().any(Option::is_none);
        // Where another result got to one store first, it may have been replayed, so it is the true one.
        if let [None, Some(first)] | [Some(first), None] = &found
            && [first, &write.value].map(standing) == [Standing::Done; 2]
            && first.len() <= self.max_value_size()
        {
            let store = if found[0].is_none() { &self.old } else { &self.new };
            let undo = Write::replace(write.id, write.value.clone(), first.clone(), write.keep);
            store.write(undo).await.map_err(StoreError::into_uncertain)?;
            return Ok(Some(first.clone()));
        }
        let obstacle = found.into_iter().flatten().max_by_key(standing);
        Ok(obstacle.filter(|obstacle| !is_written || standing(obstacle) > standing(&write.value)))
    }
}

/// How long the old store remembers that a claim was undone. That stops a delayed copy of the claim.
const UNDONE: Duration = Duration::from_secs(60);

/// The true record, unless `claim` may replace what each store holds.
fn obstacle(claim: &Write, entries: [&Option<Entry>; 2]) -> Option<Bytes> {
    let entries = entries.into_iter().flatten().filter(|entry| entry.value != claim.value);
    let greatest = entries.clone().max_by_key(|entry| Standing::of(entry))?;
    let is_named = |entry: &&Entry| Some(&entry.value) == claim.over.as_ref();
    let named = entries.filter(is_named).map(Standing::of).max();
    (named < Some(Standing::of(greatest))).then(|| greatest.value.clone())
}

impl Store for MovingStore {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        if write.claim { self.claim(&write).await } else { self.replace(&write).await }
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        let entries = self.read_both(id).await?.into_iter().flatten();
        Ok(entries.max_by_key(|entry| (Standing::of(entry), entry.expires_in)))
    }

    fn is_shared(&self) -> bool {
        self.old.is_shared() || self.new.is_shared()
    }

    fn max_value_size(&self) -> usize {
        self.old.max_value_size().min(self.new.max_value_size())
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        self.old.inspector().and(self.new.inspector()).and(Some(self))
    }
}

impl Inspector for MovingStore {
    /// Lists the old store and then the new. A cursor is a byte that says which, and that store's own cursor.
    fn scan(&self, after: Option<Bytes>, head: usize) -> Reply<'_, Page> {
        Box::pin(async move {
            let is_new = after.as_ref().is_some_and(|after| after.first() == Some(&1));
            let after = after.filter(|after| after.len() > 1).map(|after| after.slice(1..));
            let store = if is_new { &self.new } else { &self.old };
            let page =
                store.inspector().ok_or_else(StoreError::cannot_list)?.scan(after, head).await?;
            let next = match page.next {
                Some(next) => Some([&[u8::from(is_new)][..], &next].concat().into()),
                None => (!is_new).then(|| Bytes::from_static(&[1])),
            };
            Ok(Page::new(page.records, next))
        })
    }

    fn check(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(async {
            let mut findings = Vec::new();
            for inspector in [&self.old, &self.new].into_iter().filter_map(Store::inspector) {
                findings.extend(inspector.check().await?);
            }
            Ok(findings)
        })
    }
}
