//! What [`SqlStore`](super::SqlStore) needs of a database client, for one other than sqlx.
//!
//! idem writes the SQL, and a client only carries it. Implement [`Client`] and [`Connection`], and pass
//! the former to [`SqlStore::with_client`](super::SqlStore::with_client). For `transaction` to take the
//! client's connections, also implement [`transaction::Connection`](crate::store::transaction::Connection).

use std::any::{Any, TypeId};
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use super::dialect::Dialect;
use crate::store::BoxError;

/// The answer of a client's method.
pub type SqlReply<'a, T> = Pin<Box<dyn Future<Output = Result<T, SqlError>> + Send + 'a>>;

/// A source of connections to one database.
pub trait Client: Send + Sync + 'static {
    /// The type that [`Connection::for_body`] gives.
    fn body_connection(&self) -> TypeId;

    /// Opens a connection that only idem will use. Dropping it must close it.
    ///
    /// On Postgres, idem takes the server for a pooler, and is slower, unless the connection sets
    /// `extra_float_digits` as it starts.
    fn open(&self) -> SqlReply<'_, Box<dyn Connection>>;

    /// Takes a connection from the application's pool, for a body. Dropping it gives it back.
    fn borrow(&self) -> SqlReply<'_, Box<dyn Connection>>;

    /// Whether `borrow` would give a connection that was opened earlier.
    fn has_idle(&self) -> bool {
        false
    }

    /// Whether the application has closed its pool. idem then closes its own connections.
    fn is_closed(&self) -> bool {
        false
    }
}

/// One connection. idem does not use it again after dropping one of its futures.
pub trait Connection: Send {
    /// The kind of server that it leads to.
    fn dialect(&self) -> Dialect;

    /// Runs `statement`, and gives the cells of each of its rows in turn.
    fn fetch<'a>(&'a mut self, statement: Statement<'a>) -> SqlReply<'a, Vec<Cell>>;

    /// Runs `statement`, and gives how many rows it matched, whether or not it changed them. Only
    /// MySQL is sent these.
    fn execute<'a>(&'a mut self, statement: Statement<'a>) -> SqlReply<'a, u64>;

    /// Runs statements that have no arguments, without preparing them.
    fn script(&mut self, sql: String) -> SqlReply<'_, ()>;

    /// Like `script`, and gives each cell of each row, all of which are text.
    fn texts(&mut self, sql: String) -> SqlReply<'_, Vec<String>>;

    /// What a `transaction` body is given.
    fn for_body(&mut self) -> &mut dyn Any;

    /// Ends a borrowed connection's open transaction by closing it, or in some other way that cannot fail.
    fn discard(self: Box<Self>);

    /// Opens a body's transaction with `sql`.
    fn begin(&mut self, sql: &'static str) -> SqlReply<'_, ()> {
        self.script(sql.to_owned())
    }

    /// Commits or rolls back what `begin` opened.
    fn end(&mut self, commits: bool) -> SqlReply<'_, ()> {
        self.script(if commits { "COMMIT" } else { "ROLLBACK" }.to_owned())
    }

    /// How many transactions are open, a body's nested ones included, if the client counts them.
    fn transaction_depth(&self) -> usize {
        0
    }

    /// Closes the prepared statements that the client has cached. Behind a pooler, they would be in the
    /// next client's way.
    fn close_statements(&mut self) -> SqlReply<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// On SQLite, turns each commit into a rollback while `is_open` is set. Returns whether it can.
    fn veto_commits(&mut self, _is_open: Arc<AtomicBool>) -> SqlReply<'_, bool> {
        Box::pin(async { Ok(false) })
    }
}

/// A statement in the connection's dialect, with its arguments.
#[non_exhaustive]
pub struct Statement<'a> {
    /// Its parameters are `$1` and so on for Postgres, and otherwise `?`.
    pub sql: String,
    /// The values to bind, in order.
    pub arguments: Vec<Argument<'a>>,
    /// The types of the first columns of each row that it gives. Any others are to be skipped.
    pub columns: &'static [Column],
    /// Whether the connection may keep it prepared, under a name.
    pub may_keep: bool,
}

/// A value to bind.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "it may be secret")]
pub enum Argument<'a> {
    /// A `BYTEA` or `BLOB`.
    Bytes(&'a [u8]),
    /// A `BIGINT`.
    Int(i64),
}

/// The type of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    /// Read it as [`Cell::Bytes`].
    Bytes,
    /// Read it as [`Cell::Int`].
    Int,
}

/// A value that was read.
#[expect(missing_debug_implementations, reason = "it may be secret")]
pub enum Cell {
    /// A `BYTEA` or `BLOB`.
    Bytes(Vec<u8>),
    /// A `BIGINT`.
    Int(i64),
}

impl<'a> Statement<'a> {
    /// `sql` has a `?` for each argument.
    pub(super) fn new(sql: String, arguments: impl IntoIterator<Item = Argument<'a>>) -> Self {
        Self { sql, arguments: Vec::from_iter(arguments), columns: &[], may_keep: false }
    }

    pub(super) fn giving(self, columns: &'static [Column]) -> Self {
        Self { columns, ..self }
    }
}

impl fmt::Debug for Statement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Statement").field("sql", &self.sql).finish_non_exhaustive()
    }
}

/// A client's failure. idem goes by its codes alone, since a server's messages can be in any language.
#[derive(Debug)]
pub struct SqlError {
    cause: BoxError,
    pub(super) code: Option<String>,
    pub(super) mysql_number: Option<u16>,
}

impl SqlError {
    /// An error that the server sent. `code` is its SQLSTATE, or SQLite's extended code in decimal.
    pub fn server(
        code: impl Into<String>,
        mysql_number: Option<u16>,
        cause: impl Into<BoxError>,
    ) -> Self {
        Self { cause: cause.into(), code: Some(code.into()), mysql_number }
    }

    /// Any other failure, after which the statement may or may not have run.
    pub fn other(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), code: None, mysql_number: None }
    }
}

impl From<SqlError> for BoxError {
    fn from(error: SqlError) -> Self {
        error.cause
    }
}

pub(super) type SqlResult<T> = Result<T, SqlError>;
