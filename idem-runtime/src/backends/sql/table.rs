//! Running idem's own statements on the records' table.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::client::{Argument, SqlResult, Statement};
use super::connections::Connections;
use super::dialect::{Dialect, Statements};
use super::failure::{Failure, unapplied};
use super::role::Role;
use super::rows::{self, Pending, RowCall, RowResult};
use super::session::{Applied, Session};
use super::{LANES, MAX_ROWS};
use crate::Id;
use crate::store::inspector::{Finding, Page};
use crate::store::{Entry, StoreError, Write};

/// How long a statement or a batch may take before its connection is closed.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Table {
    pub(super) connections: Connections,
    pub(super) sql: Statements,
    /// The one that the store was opened with.
    pub(super) role: Option<Role>,
    /// SQLite has one writer at a time, and makes the others sleep and poll. Here they queue.
    writer: Option<Arc<Semaphore>>,
    /// One clone for each open transaction of a body.
    pub(super) open_transactions: Arc<()>,
    /// Limit the connections that are not a batch's. A lock's write can wait long for its row.
    lone_statements: Semaphore,
    lock_writes: Semaphore,
}

impl Table {
    pub(super) fn new(connections: Connections, sql: Statements, role: Option<Role>) -> Self {
        Self {
            writer: (sql.dialect == Dialect::Sqlite).then(|| Arc::new(Semaphore::new(1))),
            connections,
            sql,
            role,
            open_transactions: Arc::default(),
            lone_statements: Semaphore::new(LANES),
            lock_writes: Semaphore::new(LANES),
        }
    }

    pub(super) fn lanes(&self) -> usize {
        if self.writer.is_some() { 1 } else { LANES }
    }

    /// Whether a batch would have to wait for a body.
    pub(super) fn is_held_by_body(&self) -> bool {
        self.writer.is_some() && Arc::strong_count(&self.open_transactions) > 1
    }

    pub(super) async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.writer.clone()?.acquire_owned().await.ok()
    }

    /// Runs `work`, which must be safe to repeat. An idle connection may have died, or may lead to a
    /// server that is no longer the primary, so such a failure gets one more try on a new one.
    ///
    /// The error does not say whether `work` wrote anything.
    async fn run<S, T>(
        &self,
        state: &mut S,
        work: impl for<'w> Fn(Session<'w>, &'w mut S) -> BoxFuture<'w, SqlResult<T>>,
    ) -> Result<SqlResult<T>, StoreError> {
        let tries = async {
            let mut is_last = false;
            loop {
                // A password may be in the middle of a rotation, so no failure to connect is final.
                let mut lease = self.connections.acquire().await.map_err(StoreError::refused)?;
                let outcome = work(lease.session(&self.sql), state).await;
                self.connections.release(lease, &outcome);
                match &outcome {
                    Err(error) if !is_last && !Failure::of(error).spares_connection() => {
                        is_last = true
                    }
                    _ => return Ok(outcome),
                }
            }
        };
        timeout(TIMEOUT, tries)
            .await
            .map_err(|_| StoreError::refused("the database did not answer"))?
    }

    pub(super) async fn answer(&self, calls: Vec<RowCall>) -> Vec<RowResult> {
        let mut calls: Vec<_> = calls.into_iter().map(Pending::new).collect();
        let max_packet = self.connections.max_packet();
        let outcome = async {
            let turn = timeout(TIMEOUT, self.turn()).await;
            let _turn =
                turn.map_err(|_| StoreError::refused("a transaction holds the database"))?;
            let advanced = self.run(&mut calls, |mut session, calls| {
                Box::pin(async move { rows::advance(&mut session, calls, max_packet).await })
            });
            advanced.await?.map_err(unapplied)
        };
        let failure = outcome.await.err();
        calls.into_iter().map(|call| call.into_answer(failure.as_ref())).collect()
    }

    /// Answers a lock's write, in a statement that it shares with no other.
    pub(super) async fn answer_alone(&self, write: Write) -> RowResult {
        // No transaction holds the row of a lock that is being renewed, so that waits behind no other.
        let is_renewal = write.over.as_ref() == Some(&write.value);
        let _place =
            if is_renewal { &self.lone_statements } else { &self.lock_writes }.acquire().await;
        self.answer(vec![RowCall::Write(write)]).await.pop().unwrap_or(Ok(None))
    }

    /// Runs a `select` of one row, expired or not, outside any batch.
    pub(super) async fn select(
        &self,
        mut sql: String,
        id: Id,
    ) -> Result<SqlResult<Option<Entry>>, StoreError> {
        let _place = self.lone_statements.acquire().await;
        let selected = self.run(&mut sql, |mut session, sql| {
            Box::pin(async move { Ok(session.select(sql.clone(), &[id]).await?.remove(&id)) })
        });
        selected.await
    }

    pub(super) async fn page(&self, mut after: Bytes, head: usize) -> Result<Page, StoreError> {
        let _place = self.lone_statements.acquire().await;
        let rows = self.run(&mut after, |mut session, after| {
            Box::pin(async move { session.page(after, head).await })
        });
        let mut records = rows.await?.map_err(unapplied)?;
        let next = records.get(MAX_ROWS - 1).map(|last| Bytes::copy_from_slice(last.id.as_bytes()));
        records.retain(|record| !record.expires_in.is_zero());
        Ok(Page::new(records, next))
    }

    async fn expired(&self) -> Result<Vec<Id>, StoreError> {
        let _place = self.lone_statements.acquire().await;
        let mut sql = self.sql.expired();
        let ids = self.run(&mut sql, |mut session, sql| {
            Box::pin(async move { session.ids(Statement::new(sql.clone(), [])).await })
        });
        ids.await?.map_err(unapplied)
    }

    pub(super) async fn purge(&self) -> Result<u64, StoreError> {
        let mut purged = 0;
        loop {
            let mut ids = self.expired().await?;
            if ids.is_empty() {
                return Ok(purged);
            }
            let _turn = self.turn().await;
            let _place = self.lone_statements.acquire().await;
            let deleted = self.run(&mut ids, |mut session, ids| {
                Box::pin(async move {
                    let arguments = ids.iter().map(|id| Argument::Bytes(id.as_bytes()));
                    session.change(Statement::new(session.sql.purge(ids.len()), arguments)).await
                })
            });
            let deleted = match deleted.await?.map_err(StoreError::uncertain)? {
                Applied::Ids(ids) => ids.len() as u64,
                Applied::Count(count) => count,
            };
            purged += deleted;
            // With none deleted, another process is at the same rows.
            if ids.len() < MAX_ROWS || deleted == 0 {
                return Ok(purged);
            }
        }
    }

    pub(super) async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        let mut fixes = Vec::new();
        for (mut sql, fix) in self.sql.undurable() {
            let rows = self.run(&mut sql, |session, sql| session.connection.texts(sql.clone()));
            if !rows.await?.map_err(unapplied)?.is_empty() {
                fixes.push(fix);
            }
        }
        let detail = match fixes[..] {
            [] => "each commit is on disk".to_owned(),
            _ => format!("a crash can lose recent commits; {}", fixes.join(", and ")),
        };
        Ok(vec![Finding::new("persistence", fixes.is_empty(), detail)])
    }
}
