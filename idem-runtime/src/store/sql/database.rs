//! The few calls that idem makes on any of sqlx's databases, without their many trait bounds.

use futures_util::future::BoxFuture;
use sqlx::{Arguments, AssertSqlSafe, Result, Row};

use super::dialect::Dialect;
use crate::store::transaction::Connection;

/// A database that idem has a store for: sqlx's `Postgres`, `MySql`, `Sqlite` or `Any`.
pub trait Database: Driver {}

impl<DB: Driver> Database for DB {}

#[derive(Debug)]
pub enum Argument<'a> {
    Bytes(&'a [u8]),
    Int(i64),
}

/// A statement that idem wrote, and its arguments.
#[expect(missing_debug_implementations, reason = "its arguments may be secret")]
pub struct Statement<DB: sqlx::Database> {
    pub(crate) sql: String,
    pub(crate) arguments: DB::Arguments,
}

pub trait Driver: sqlx::Database {
    fn dialect(connection: &Self::Connection) -> Dialect;
    fn bind(arguments: &mut Self::Arguments, argument: Argument<'_>) -> Result<()>;
    /// Returns how many rows matched.
    fn execute(
        connection: &mut Self::Connection,
        statement: Statement<Self>,
    ) -> BoxFuture<'_, Result<u64>>;
    fn fetch(
        connection: &mut Self::Connection,
        statement: Statement<Self>,
    ) -> BoxFuture<'_, Result<Vec<Self::Row>>>;
    fn script(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<()>>;
    /// The id, value and time left in a row of a `select`.
    fn columns(row: &Self::Row) -> Result<(Vec<u8>, Vec<u8>, i64)>;
}

impl<DB: Driver> Statement<DB> {
    pub(crate) fn new<'a>(
        sql: String,
        bound: impl IntoIterator<Item = Argument<'a>>,
    ) -> Result<Self> {
        let mut arguments = DB::Arguments::default();
        bound.into_iter().try_for_each(|argument| DB::bind(&mut arguments, argument))?;
        Ok(Self { sql, arguments })
    }
}

macro_rules! driver {
    ($database:ident, $connection:ident, $name:expr) => {
        impl Connection for sqlx::$connection {}

        impl Driver for sqlx::$database {
            fn dialect(connection: &Self::Connection) -> Dialect {
                let name: fn(&Self::Connection) -> &str = $name;
                Dialect::named(name(connection))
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
                statement: Statement<Self>,
            ) -> BoxFuture<'_, Result<u64>> {
                let query = query!(connection, statement);
                Box::pin(async { Ok(query.execute(connection).await?.rows_affected()) })
            }

            fn fetch(
                connection: &mut Self::Connection,
                statement: Statement<Self>,
            ) -> BoxFuture<'_, Result<Vec<Self::Row>>> {
                Box::pin(query!(connection, statement).fetch_all(connection))
            }

            fn script(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<()>> {
                Box::pin(async {
                    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop)
                })
            }

            fn columns(row: &Self::Row) -> Result<(Vec<u8>, Vec<u8>, i64)> {
                Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?))
            }
        }
    };
}

/// Statements for many rows come in too many sizes to keep prepared.
macro_rules! query {
    ($connection:ident, $statement:ident) => {{
        let is_small = $statement.arguments.len() <= 32;
        let sql = AssertSqlSafe(Self::dialect($connection).number($statement.sql));
        sqlx::query_with::<Self, _>(sql, $statement.arguments).persistent(is_small)
    }};
}

#[cfg(feature = "postgres")]
driver!(Postgres, PgConnection, |_| <Self as sqlx::Database>::NAME);
#[cfg(feature = "mysql")]
driver!(MySql, MySqlConnection, |_| <Self as sqlx::Database>::NAME);
#[cfg(feature = "sqlite")]
driver!(Sqlite, SqliteConnection, |_| <Self as sqlx::Database>::NAME);
driver!(Any, AnyConnection, |connection| connection.backend_name());

/// Whether the statement lost to another transaction, and changed nothing.
pub(super) fn is_conflict(error: &sqlx::Error) -> bool {
    let Some(error) = error.as_database_error() else { return false };
    let code = error.code().unwrap_or_default();
    // Class 40 is a deadlock or a serialization failure, and 55P03 is Postgres's lock timeout.
    // MySQL gives its own no code that tells them from other errors.
    (code.len() == 5 && code.starts_with("40"))
        || code == "55P03"
        || ["Lock wait timeout", "NOWAIT"].iter().any(|text| error.message().contains(text))
}
