//! The few calls that idem makes on any of sqlx's databases, without their many trait bounds.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::future::BoxFuture;
use sqlx::{Arguments, AssertSqlSafe, Result, Row};

use crate::backends::sql::client::{Argument, Dialect};
use crate::store::transaction::Connection;

/// A database that idem has a store for: sqlx's `Postgres`, `MySql`, `Sqlite` or `Any`.
pub trait Database: Driver {}

impl<DB: Driver> Database for DB {}

/// A statement that idem wrote, and its arguments.
#[expect(missing_debug_implementations, reason = "its arguments may be secret")]
pub struct Query<DB: sqlx::Database> {
    pub(crate) sql: String,
    pub(crate) arguments: DB::Arguments,
    /// Whether the connection may keep it prepared, under a name.
    pub(crate) may_keep: bool,
}

pub type ConnectOptions<DB> = <<DB as sqlx::Database>::Connection as sqlx::Connection>::Options;

pub trait Driver: sqlx::Database {
    fn dialect(connection: &Self::Connection) -> Dialect;
    fn bind(arguments: &mut Self::Arguments, argument: Argument<'_>) -> Result<()>;
    /// Returns how many rows matched.
    fn execute(connection: &mut Self::Connection, query: Query<Self>)
    -> BoxFuture<'_, Result<u64>>;
    fn fetch(
        connection: &mut Self::Connection,
        query: Query<Self>,
    ) -> BoxFuture<'_, Result<Vec<Self::Row>>>;
    fn script(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<()>>;
    /// Runs a script with no prepared statement, and gives the text columns of all its rows.
    fn texts(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<Vec<String>>>;
    fn close_statements(connection: &mut Self::Connection) -> BoxFuture<'_, Result<()>>;
    fn bytes(row: &Self::Row, column: usize) -> Result<Vec<u8>>;
    fn int(row: &Self::Row, column: usize) -> Result<i64>;

    /// `options`, with nothing that a transaction pooler refuses.
    fn for_pooler(options: ConnectOptions<Self>) -> ConnectOptions<Self> {
        options
    }

    /// Turns each commit into a rollback while `is_open` is set. Returns whether it can.
    fn veto_commits(
        _: &mut Self::Connection,
        _is_open: Arc<AtomicBool>,
    ) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { Ok(false) })
    }
}

impl<DB: Driver> Query<DB> {
    pub(crate) fn new<'a>(
        sql: String,
        bound: impl IntoIterator<Item = Argument<'a>>,
    ) -> Result<Self> {
        let mut arguments = DB::Arguments::default();
        bound.into_iter().try_for_each(|argument| DB::bind(&mut arguments, argument))?;
        Ok(Self { sql, arguments, may_keep: true })
    }
}

macro_rules! driver {
    ($database:ident, $connection:ident, $name:expr $(, $own:item)?) => {
        impl Connection for sqlx::$connection {}

        impl Driver for sqlx::$database {
            fn dialect(connection: &Self::Connection) -> Dialect {
                let name: fn(&Self::Connection) -> &str = $name;
                dialect_named(name(connection))
            }

            fn bind(arguments: &mut Self::Arguments, argument: Argument<'_>) -> Result<()> {
                match argument {
                    Argument::Bytes(bytes) => arguments.add(bytes),
                    Argument::Int(number) => arguments.add(number),
                }
                .map_err(sqlx::Error::Encode)
            }

            fn execute(
                connection: &mut Self::Connection,
                query: Query<Self>,
            ) -> BoxFuture<'_, Result<u64>> {
                let query = prepare(query);
                Box::pin(async { Ok(query.execute(connection).await?.rows_affected()) })
            }

            fn fetch(
                connection: &mut Self::Connection,
                query: Query<Self>,
            ) -> BoxFuture<'_, Result<Vec<Self::Row>>> {
                Box::pin(prepare(query).fetch_all(connection))
            }

            fn script(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<()>> {
                Box::pin(async {
                    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop)
                })
            }

            fn texts(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<Vec<String>>> {
                Box::pin(async {
                    let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection).await?;
                    let cells = rows.iter().flat_map(|row| (0..row.len()).map(|column| row.try_get(column)));
                    cells.collect()
                })
            }

            fn close_statements(connection: &mut Self::Connection) -> BoxFuture<'_, Result<()>> {
                Box::pin(sqlx::Connection::clear_cached_statements(connection))
            }

            fn bytes(row: &Self::Row, column: usize) -> Result<Vec<u8>> {
                row.try_get(column)
            }

            fn int(row: &Self::Row, column: usize) -> Result<i64> {
                row.try_get(column)
            }

            $($own)?
        }
    };
}

fn prepare<DB>(query: Query<DB>) -> sqlx::query::Query<'static, DB, DB::Arguments>
where
    DB: sqlx::Database + sqlx::database::HasStatementCache,
    DB::Arguments: sqlx::IntoArguments<DB>,
{
    sqlx::query_with(AssertSqlSafe(query.sql), query.arguments).persistent(query.may_keep)
}

/// The dialect of one of sqlx's `Database::NAME`s.
fn dialect_named(name: &str) -> Dialect {
    match name {
        "PostgreSQL" => Dialect::Postgres,
        "MySQL" => Dialect::MySql,
        _ => Dialect::Sqlite,
    }
}

#[cfg(feature = "postgres")]
driver!(
    Postgres,
    PgConnection,
    |_| <Self as sqlx::Database>::NAME,
    fn for_pooler(options: ConnectOptions<Self>) -> ConnectOptions<Self> {
        options.extra_float_digits(None)
    }
);
#[cfg(feature = "mysql")]
driver!(MySql, MySqlConnection, |_| <Self as sqlx::Database>::NAME);
#[cfg(feature = "sqlite")]
driver!(
    Sqlite,
    SqliteConnection,
    |_| <Self as sqlx::Database>::NAME,
    fn veto_commits(
        connection: &mut Self::Connection,
        is_open: Arc<AtomicBool>,
    ) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async {
            let may_commit = move || !is_open.load(std::sync::atomic::Ordering::SeqCst);
            connection.lock_handle().await?.set_commit_hook(may_commit);
            Ok(true)
        })
    }
);
driver!(Any, AnyConnection, |connection| connection.backend_name());
