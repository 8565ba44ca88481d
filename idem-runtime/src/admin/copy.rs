//! Copying every record to another store.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::engine::limits::positive;
use crate::engine::{Engine, Standing};
use crate::store::inspector::Listed;
use crate::store::{Store, StoreError, Write};
use crate::{Id, Idempotency};

/// How many bytes of records are on their way at once, unless one is larger.
const BYTES_AT_ONCE: usize = 8 << 20;

/// How far a copy has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copied {
    /// The records that it has written.
    pub written: u64,
    /// Those that the other store had already, or had a later form of, or that expired meanwhile.
    pub skipped: u64,
    /// Those that only this store has, and whose bodies are running. The copy ends once each of them has
    /// finished or lapsed.
    pub waiting: u64,
}

enum Step {
    Written,
    Skipped,
    Later,
}

impl Idempotency {
    /// Copies each record to `target`'s store with the time that it has left, and calls `report` as it goes.
    ///
    /// It needs no secrets, never replaces a record with one that allows more, and can be stopped and run
    /// again. [The guide](crate::guide::data#moving-to-another-store) says when to run it.
    ///
    /// # Errors
    ///
    /// A store failed, or this one cannot list its records.
    pub async fn copy_to(
        &self,
        target: &Self,
        mut report: impl FnMut(&Copied),
    ) -> Result<Copied, StoreError> {
        let engine = self.engine();
        let inspector = engine.store.inspector().ok_or_else(StoreError::cannot_list)?;
        let mut copy = Copier {
            from: engine,
            to: target.engine(),
            copied: Copied::default(),
            later: Vec::new(),
        };
        let mut next = Some(None);
        while let Some(after) = next {
            let page = engine.limited("scan", inspector.scan(after, 1)).await?;
            next = page.next.map(Some);
            copy.records(page.records).await?;
            report(&copy.copied);
        }
        while !copy.later.is_empty() {
            sleep(Duration::from_millis(200)).await;
            let later = std::mem::take(&mut copy.later);
            copy.records(later).await?;
            report(&copy.copied);
        }
        Ok(copy.copied)
    }
}

struct Copier<'e> {
    from: &'e Engine,
    to: &'e Engine,
    copied: Copied,
    later: Vec<Listed>,
}

impl Copier<'_> {
    async fn records(&mut self, records: Vec<Listed>) -> Result<(), StoreError> {
        let largest = records.iter().map(|record| record.size).max().unwrap_or_default();
        for records in records.chunks((BYTES_AT_ONCE / largest.max(1)).clamp(1, 1000)) {
            let steps = try_join_all(records.iter().map(|record| self.record(record.id))).await?;
            for (record, step) in records.iter().zip(steps) {
                match step {
                    Step::Written => self.copied.written += 1,
                    Step::Skipped => self.copied.skipped += 1,
                    Step::Later => self.later.push(record.clone()),
                }
            }
        }
        self.copied.waiting = self.later.len() as u64;
        Ok(())
    }

    async fn record(&self, id: Id) -> Result<Step, StoreError> {
        // In this order, so that the write fails if a service has changed the record since it was read.
        let there = self.to.read(id).await?;
        let Some(here) = self.from.read(id).await? else { return Ok(Step::Skipped) };
        let standing = Standing::of(&here);
        let is_there = there.as_ref().is_some_and(|there| match there.value == here.value {
            // A step's life may have been extended here since, whether it finished or was cut off.
            true => {
                standing == Standing::Running
                    || here.expires_in <= there.expires_in.saturating_add(Duration::from_secs(60))
            }
            false => Standing::of(there) >= standing,
        });
        if is_there {
            return Ok(Step::Skipped);
        }
        // A copy of a running claim would not be renewed, and could land after the key was freed.
        if standing == Standing::Running {
            return Ok(Step::Later);
        }
        let write = Write {
            over: there.map(|there| there.value),
            ..Write::claim(id, here.value, positive(here.expires_in))
        };
        Ok(if self.to.write(write).await?.is_none() { Step::Written } else { Step::Later })
    }
}
