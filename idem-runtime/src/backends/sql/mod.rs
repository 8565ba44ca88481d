//! Records in a table of Postgres, MySQL, MariaDB or SQLite.

mod begin;
pub mod client;
mod connections;
mod dialect;
mod failure;
mod open;
mod role;
mod rows;
mod session;
#[cfg(feature = "sql")]
pub(crate) mod sqlx;
mod table;
mod transaction;

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use self::rows::{RowCall, RowResult};
use self::table::Table;
use super::background;
use super::queue::{self, Batch, Batches, Queue};
use super::url::Upkeep;
use crate::Id;
use crate::store::inspector::{Finding, Inspector, Page};
use crate::store::transaction::Transactions;
use crate::store::{Entry, Reply, Store, StoreError, Write};

/// The most rows in one statement.
const MAX_ROWS: usize = 1000;
/// How many batches may be on their way at once, so that one held up by a lock stops no other.
const LANES: usize = 4;
/// As many again for lone statements, and for the writes of locks.
#[cfg(feature = "sql")]
const MAX_OWN_CONNECTIONS: u32 = 3 * LANES as u32;
/// SQLite's limit on a row, which is just under Postgres's.
const MAX_VALUE: usize = 1_000_000_000;
const PURGE_EVERY: Duration = Duration::from_secs(60);

/// Keeps records in the table `idem_records`. Clones share the pool.
///
/// The pool's connections go to `transaction` bodies. For its own statements the store opens more as it
/// needs them, twelve at most, with the pool's settings.
///
/// `C` is a database of sqlx, such as `Postgres`, or else [another client](client).
pub struct SqlStore<C> {
    table: Arc<Table>,
    queue: Arc<Queue<RowCall, RowResult>>,
    client: PhantomData<fn() -> C>,
}

impl<C> SqlStore<C> {
    fn start(table: Table, upkeep: Upkeep) -> Self {
        let table = Arc::new(table);
        let (queue, batches) = queue::new(table.lanes(), MAX_ROWS, |call| match call {
            RowCall::Write(write) => write.value.len(),
            RowCall::Read(_) => 0,
        });
        background::spawn((Arc::clone(&table), batches), serve);
        if upkeep == Upkeep::Done {
            background::spawn(Arc::downgrade(&table), purge_forever);
        }
        Self { table, queue: Arc::new(queue), client: PhantomData }
    }

    /// Deletes the expired rows, a thousand at a time, and returns how many. The store does this
    /// by itself every minute.
    ///
    /// # Errors
    ///
    /// The database failed.
    pub async fn purge(&self) -> Result<u64, StoreError> {
        self.table.purge().await
    }

    async fn call(&self, call: RowCall) -> RowResult {
        // A batch that is on its way is lost with the runtime that it was sent from.
        match self.queue.send(call.clone()).await {
            Some(answer) => answer,
            None => {
                let answer = self.queue.send(call).await;
                let answer = answer
                    .unwrap_or_else(|| Err(StoreError::refused("the store's task has ended")));
                answer.map_err(StoreError::into_uncertain)
            }
        }
    }

    /// Reads a record without waiting for SQLite's one writer.
    async fn read_alone(&self, id: Id) -> RowResult {
        let row = self.table.select(self.table.sql.select(1), id).await?;
        Ok(row.map_err(failure::unapplied)?.filter(session::is_live))
    }
}

fn serve((table, batches): &mut (Arc<Table>, Batches<RowCall, RowResult>)) -> BoxFuture<'_, ()> {
    Box::pin(async {
        while let Some(Batch { calls, responders, lane }) = batches.next().await {
            let table = Arc::clone(table);
            tokio::spawn(async move {
                for (responder, answer) in responders.into_iter().zip(table.answer(calls).await) {
                    _ = responder.send(answer);
                }
                drop(lane);
            });
        }
    })
}

fn purge_forever(table: &mut Weak<Table>) -> BoxFuture<'_, ()> {
    Box::pin(async {
        loop {
            // Spread out, so that processes which start together do not purge together.
            sleep(PURGE_EVERY.mul_f32(rand::random_range(0.5..1.5))).await;
            let Some(table) = table.upgrade() else { return };
            match table.purge().await {
                _ if table.connections.client.is_closed() => return,
                Ok(_) => {}
                Err(cause) => tracing::warn!(%cause, "cannot purge expired records"),
            }
        }
    })
}

impl<C: 'static> Store for SqlStore<C> {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        // So that a replay need not wait for a body that holds the whole database.
        if self.table.is_held_by_body()
            && write.over.is_none()
            && let Some(entry) = Box::pin(self.read_alone(write.id)).await?
        {
            return Ok(Some(entry.value));
        }
        let found = if write.may_block {
            Box::pin(self.table.answer_alone(write)).await?
        } else {
            self.call(RowCall::Write(write)).await?
        };
        Ok(found.map(|entry| entry.value))
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        if self.table.is_held_by_body() {
            return Box::pin(self.read_alone(id)).await;
        }
        self.call(RowCall::Read(id)).await
    }

    fn max_value_size(&self) -> usize {
        // A write also carries its id, and the claim that it replaces.
        self.table.connections.max_packet().min(MAX_VALUE).saturating_sub(2048)
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        Some(self)
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        Some(self)
    }
}

impl<C> Inspector for SqlStore<C> {
    fn scan(&self, after: Option<Bytes>, head: usize) -> Reply<'_, Page> {
        Box::pin(self.table.page(after.unwrap_or_default(), head))
    }

    fn check(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(self.table.check())
    }
}

impl<C> Clone for SqlStore<C> {
    fn clone(&self) -> Self {
        Self { table: Arc::clone(&self.table), queue: Arc::clone(&self.queue), client: PhantomData }
    }
}

impl<C> fmt::Debug for SqlStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlStore").field(&self.table.sql.name).finish()
    }
}
