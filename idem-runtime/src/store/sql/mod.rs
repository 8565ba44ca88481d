//! Records in a table of Postgres, MySQL, MariaDB or SQLite.

pub(crate) mod database;
pub(crate) mod dialect;
mod open;
mod pools;
mod rows;
mod transaction;
#[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
mod url;

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use sqlx::Pool;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use self::database::{Argument, Database, Driver, Statement};
use self::dialect::{Dialect, Statements};
use self::pools::Pools;
use self::rows::Call;
use super::queue::{self, Batch, Batches, Queue};
use super::transaction::Transactions;
use super::{Entry, Finding, Page, Store, StoreError, Write};
use crate::Id;

/// The most rows in one statement.
const MAX_ROWS: usize = 1000;
/// How many batches may be on their way at once, so that one held up by a lock stops no other.
const LANES: usize = 4;
/// How long a batch may take before its connection is closed.
const TIMEOUT: Duration = Duration::from_secs(10);
const PURGE_EVERY: Duration = Duration::from_secs(60);

type Answer = Result<Option<Entry>, StoreError>;

/// Keeps records in the table `idem_records`. Clones share the pool.
///
/// The pool's connections go to `transaction` bodies. For its own statements the store opens up to
/// five more, with the pool's settings.
///
/// ```no_run
/// # use idem_runtime::{Idempotency, store::SqlStore};
/// # async fn setup(pool: sqlx::AnyPool) -> Result<(), idem_runtime::SetupError> {
/// Idempotency::new(SqlStore::open(pool).await?).install()?;
/// # Ok(()) }
/// ```
pub struct SqlStore<DB: Database> {
    table: Arc<Table<DB>>,
    queue: Arc<Queue<Call, Answer>>,
}

struct Table<DB: Driver> {
    pools: Pools<DB>,
    sql: Statements,
    /// SQLite has one writer at a time, and makes the others sleep and poll. Here they queue.
    writer: Option<Arc<Semaphore>>,
}

impl<DB: Database> SqlStore<DB> {
    fn start(pool: Pool<DB>, sql: Statements) -> Self {
        let writer = (sql.dialect == Dialect::Sqlite).then(|| Arc::new(Semaphore::new(1)));
        let lanes = if writer.is_some() { 1 } else { LANES };
        let table = Arc::new(Table { pools: Pools::new(pool), sql, writer });
        let (queue, batches) = queue::new(lanes, MAX_ROWS, |call| match call {
            Call::Write(write) => write.value.len(),
            Call::Read(_) => 0,
        });
        tokio::spawn(serve(Arc::clone(&table), batches));
        tokio::spawn(purge_forever(Arc::downgrade(&table)));
        Self { table, queue: Arc::new(queue) }
    }

    /// Deletes the expired rows, a thousand at a time, and returns how many. The store does this
    /// by itself every minute.
    ///
    /// # Errors
    ///
    /// The database failed.
    pub async fn purge(&self) -> Result<u64, StoreError> {
        self.table.purge().await.map_err(StoreError::uncertain)
    }

    async fn call(&self, call: Call) -> Answer {
        let answer = self.queue.send(call).await;
        answer.unwrap_or_else(|| {
            Err(StoreError::uncertain("the runtime that opened this store has shut down"))
        })
    }
}

async fn serve<DB: Driver>(table: Arc<Table<DB>>, mut batches: Batches<Call, Answer>) {
    while let Some(Batch { calls, responders, lane }) = batches.next().await {
        let table = Arc::clone(&table);
        tokio::spawn(async move {
            let mut answers = table.answer(&calls).await.map(Vec::into_iter);
            for responder in responders {
                _ = responder.send(
                    answers
                        .as_mut()
                        .map(|answers| answers.next().flatten())
                        .map_err(|error| error.clone()),
                );
            }
            drop(lane);
        });
    }
}

async fn purge_forever<DB: Driver>(table: Weak<Table<DB>>) {
    loop {
        // Spread out, so that processes which start together do not purge together.
        sleep(PURGE_EVERY.mul_f32(rand::random_range(0.5..1.5))).await;
        let Some(table) = table.upgrade().filter(|table| !table.pools.is_closed()) else { return };
        if let Err(cause) = table.purge().await {
            tracing::warn!(%cause, "cannot purge expired records");
        }
    }
}

impl<DB: Driver> Table<DB> {
    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.writer.clone()?.acquire_owned().await.ok()
    }

    async fn answer(&self, calls: &[Call]) -> Result<Vec<Option<Entry>>, StoreError> {
        let ready = timeout(TIMEOUT, async { (self.turn().await, self.pools.own().await) });
        let (_turn, connection) =
            ready.await.map_err(|_| StoreError::refused("no connection came free"))?;
        let mut connection = connection.map_err(StoreError::refused)?;
        match timeout(TIMEOUT, rows::answer::<DB>(&mut connection, &self.sql, calls)).await {
            Ok(answers) => answers.map_err(StoreError::uncertain),
            Err(elapsed) => {
                connection.close_on_drop();
                Err(StoreError::uncertain(elapsed))
            }
        }
    }

    async fn ids(&self, after: &[u8], only_expired: bool) -> sqlx::Result<Vec<Id>> {
        let statement = Statement::new(self.sql.page(only_expired), [Argument::Bytes(after)])?;
        let rows = DB::fetch(&mut *self.pools.own().await?, statement).await?;
        Ok(rows
            .iter()
            .filter_map(|row| DB::columns(row).ok()?.0.try_into().ok())
            .map(Id::from_bytes)
            .collect())
    }

    async fn purge(&self) -> sqlx::Result<u64> {
        let mut purged = 0;
        loop {
            let ids = self.ids(&[], true).await?;
            if !ids.is_empty() {
                let statement = Statement::new(
                    self.sql.purge(ids.len()),
                    ids.iter().map(|id| Argument::Bytes(id.as_bytes())),
                )?;
                let _turn = self.turn().await;
                purged += DB::execute(&mut *self.pools.own().await?, statement).await?;
            }
            if ids.len() < MAX_ROWS {
                return Ok(purged);
            }
        }
    }
}

impl<DB: Database> Store for SqlStore<DB> {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        let found = if write.may_block {
            // Spawned, so that its time limit closes the connection even if the caller has gone.
            let table = Arc::clone(&self.table);
            let alone = tokio::spawn(async move { table.answer(&[Call::Write(write)]).await });
            alone.await.map_err(StoreError::uncertain)??.pop().flatten()
        } else {
            self.call(Call::Write(write)).await?
        };
        Ok(found.map(|entry| entry.value))
    }

    async fn read(&self, id: Id) -> Answer {
        self.call(Call::Read(id)).await
    }

    async fn scan(&self, after: Option<Bytes>) -> Result<Page, StoreError> {
        let ids =
            self.table.ids(&after.unwrap_or_default(), false).await.map_err(StoreError::refused)?;
        Ok(Page {
            next: ids.get(MAX_ROWS - 1).map(|last| Bytes::copy_from_slice(last.as_bytes())),
            ids,
        })
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        let (sql, fix) = self.table.sql.undurable();
        let rows = async {
            DB::fetch(&mut *self.table.pools.own().await?, Statement::new(sql.to_owned(), [])?)
                .await
        };
        Ok(vec![match rows.await.map_err(StoreError::refused)?.is_empty() {
            true => Finding::new("persistence", true, "each commit is on disk"),
            false => Finding::new(
                "persistence",
                false,
                format!("a crash can lose recent commits; {fix}"),
            ),
        }])
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        Some(self)
    }
}

impl<DB: Database> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self { table: Arc::clone(&self.table), queue: Arc::clone(&self.queue) }
    }
}

impl<DB: Database> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlStore").field(&self.table.sql.table).finish()
    }
}
