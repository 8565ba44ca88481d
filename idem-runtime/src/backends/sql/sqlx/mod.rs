//! sqlx, as the client of a SQL store.

pub(crate) mod driver;
#[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
mod url;

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::{Pool, SqlStr};
use sqlx_core::transaction::TransactionManager;

use self::driver::{ConnectOptions, Database, Driver, Query};
use super::client::{Cell, Client, Column, Connection, Dialect, SqlError, SqlReply, Statement};
use super::{MAX_OWN_CONNECTIONS, SqlStore};
use crate::SetupError;
use crate::backends::url::Upkeep;

const PREFIX: &str = "idem_";

impl<DB: Database> SqlStore<DB> {
    /// Keeps records in `pool`'s database, and creates the table if it is missing.
    ///
    /// ```no_run
    /// # use idem_runtime::{Idempotency, store::SqlStore};
    /// # async fn setup(pool: sqlx::AnyPool) -> Result<(), idem_runtime::SetupError> {
    /// Idempotency::new(SqlStore::open(pool).await?).install()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The database is unreachable, or the table is missing and cannot be created, or a call has
    /// already used the built-in store.
    pub async fn open(pool: Pool<DB>) -> Result<Self, SetupError> {
        Self::with_prefix(pool, PREFIX).await
    }

    /// Like [`open`](Self::open), with the table `<prefix>records`.
    ///
    /// # Errors
    ///
    /// As for `open`, or `prefix` is not a plain lower-case identifier.
    pub async fn with_prefix(pool: Pool<DB>, prefix: &str) -> Result<Self, SetupError> {
        Self::open_table(Box::new(Pools::new(pool)), prefix, Upkeep::Done).await
    }
}

struct Pools<DB: Driver> {
    /// The application's pool, whose connections go to `transaction` bodies.
    bodies: Pool<DB>,
    /// Has that pool's options and callbacks. Each of its connections is detached at once.
    factory: Pool<DB>,
    /// The application's options that `factory` last copied.
    copied: Mutex<Arc<ConnectOptions<DB>>>,
}

impl<DB: Driver> Pools<DB> {
    fn new(bodies: Pool<DB>) -> Self {
        let copied = bodies.connect_options();
        let factory =
            bodies.options().clone().min_connections(0).max_connections(MAX_OWN_CONNECTIONS);
        Self {
            factory: factory.connect_lazy_with((*copied).clone()),
            bodies,
            copied: copied.into(),
        }
    }
}

impl<DB: Driver> Client for Pools<DB> {
    fn body_connection(&self) -> TypeId {
        TypeId::of::<DB::Connection>()
    }

    fn open(&self) -> SqlReply<'_, Box<dyn Connection>> {
        // An application rotates a password by giving its pool new options.
        let options = self.bodies.connect_options();
        let copied = std::mem::replace(&mut *self.copied.lock(), Arc::clone(&options));
        if !Arc::ptr_eq(&copied, &options) {
            self.factory.set_connect_options((*options).clone());
        }
        reply(self.factory.acquire().map_ok(|pooled| Sqlx::<DB>::Own(pooled.detach()).boxed()))
    }

    fn borrow(&self) -> SqlReply<'_, Box<dyn Connection>> {
        reply(self.bodies.acquire().map_ok(|pooled| Sqlx::Borrowed(pooled).boxed()))
    }

    fn has_idle(&self) -> bool {
        self.bodies.num_idle() > 0
    }

    fn is_closed(&self) -> bool {
        self.bodies.is_closed()
    }
}

enum Sqlx<DB: Driver> {
    Own(DB::Connection),
    Borrowed(PoolConnection<DB>),
}

impl<DB: Driver> Sqlx<DB> {
    fn boxed(self) -> Box<dyn Connection> {
        Box::new(self)
    }

    fn get(&self) -> &DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Borrowed(connection) => connection,
        }
    }

    fn get_mut(&mut self) -> &mut DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Borrowed(connection) => connection,
        }
    }
}

fn query<DB: Driver>(statement: Statement<'_>) -> sqlx::Result<Query<DB>> {
    Ok(Query { may_keep: statement.may_keep, ..Query::new(statement.sql, statement.arguments)? })
}

impl<DB: Driver> Connection for Sqlx<DB> {
    fn dialect(&self) -> Dialect {
        DB::dialect(self.get())
    }

    fn fetch<'a>(&'a mut self, statement: Statement<'a>) -> SqlReply<'a, Vec<Cell>> {
        reply(async {
            let columns = statement.columns;
            let rows = DB::fetch(self.get_mut(), query(statement)?).await?;
            let cell = |row, (index, column): (usize, &Column)| match column {
                Column::Bytes => DB::bytes(row, index).map(Cell::Bytes),
                Column::Int => DB::int(row, index).map(Cell::Int),
            };
            rows.iter()
                .flat_map(|row| columns.iter().enumerate().map(move |column| cell(row, column)))
                .collect()
        })
    }

    fn execute<'a>(&'a mut self, statement: Statement<'a>) -> SqlReply<'a, u64> {
        reply(async { DB::execute(self.get_mut(), query(statement)?).await })
    }

    fn script(&mut self, sql: String) -> SqlReply<'_, ()> {
        reply(DB::script(self.get_mut(), sql))
    }

    fn texts(&mut self, sql: String) -> SqlReply<'_, Vec<String>> {
        reply(DB::texts(self.get_mut(), sql))
    }

    fn for_body(&mut self) -> &mut dyn Any {
        self.get_mut()
    }

    fn discard(mut self: Box<Self>) {
        // SQLite has no wire to lose its place on, and a database in memory ends with its connection.
        if self.dialect() == Dialect::Sqlite {
            for _ in 0..self.transaction_depth() {
                DB::TransactionManager::start_rollback(self.get_mut());
            }
        } else if let Self::Borrowed(connection) = &mut *self {
            connection.close_on_drop();
        }
    }

    fn begin(&mut self, sql: &'static str) -> SqlReply<'_, ()> {
        reply(DB::TransactionManager::begin(self.get_mut(), Some(SqlStr::from_static(sql))))
    }

    fn end(&mut self, commits: bool) -> SqlReply<'_, ()> {
        match commits {
            true => reply(DB::TransactionManager::commit(self.get_mut())),
            false => reply(DB::TransactionManager::rollback(self.get_mut())),
        }
    }

    fn transaction_depth(&self) -> usize {
        DB::TransactionManager::get_transaction_depth(self.get())
    }

    fn close_statements(&mut self) -> SqlReply<'_, ()> {
        reply(DB::close_statements(self.get_mut()))
    }

    fn veto_commits(&mut self, is_open: Arc<AtomicBool>) -> SqlReply<'_, bool> {
        reply(DB::veto_commits(self.get_mut(), is_open))
    }
}

fn reply<'a, T>(call: impl Future<Output = sqlx::Result<T>> + Send + 'a) -> SqlReply<'a, T> {
    Box::pin(call.map_err(|error| match error.as_database_error() {
        Some(sent) => {
            let code = sent.code().unwrap_or_default().into_owned();
            SqlError::server(code, mysql_number(sent), error)
        }
        None => SqlError::other(error),
    }))
}

#[cfg(feature = "mysql")]
fn mysql_number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(sqlx::mysql::MySqlDatabaseError::number)
}

#[cfg(not(feature = "mysql"))]
fn mysql_number(_: &dyn DatabaseError) -> Option<u16> {
    None
}
