//! What the engine needs of a store that can commit a record with a body's own writes.

use std::any::{Any, TypeId};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Entry, StoreError, Write};
use crate::Id;

pub type Reply<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub trait Transactions: Send + Sync {
    /// The type of the connections that it lends.
    fn connection(&self) -> TypeId;

    /// Opens a transaction and writes `claim` in it, without waiting for another that has.
    fn begin(&self, claim: Write) -> Reply<'_, Began>;
}

#[allow(missing_debug_implementations)]
pub enum Began {
    Claimed(Box<dyn Transaction>),
    /// The id holds this.
    Held(Bytes),
    /// Another transaction has written to the id, and is still open.
    Busy,
}

/// Dropping it rolls it back.
pub trait Transaction: Send {
    /// `None` once the transaction has ended.
    fn connection(&mut self) -> Option<&mut dyn Any>;

    /// Holds the id's row to the end, and returns what is in it; or `None` if `wait` ran out.
    fn lock(&mut self, id: Id, wait: Duration) -> Reply<'_, Option<Option<Entry>>>;

    /// Writes to a row that this transaction holds.
    fn replace(&mut self, write: Write) -> Reply<'_, ()>;

    fn commit(&mut self) -> Reply<'_, ()>;

    fn roll_back(&mut self) -> Reply<'_, RolledBack>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum RolledBack {
    Wholly,
    /// The transaction had ended under its body, whose later statements may each have committed.
    Partly,
}

/// A connection that `transaction` can supply.
#[diagnostic::on_unimplemented(
    message = "`transaction` cannot supply a `&mut {Self}`",
    label = "not a sqlx connection",
    note = "take `&mut PgConnection`, `&mut MySqlConnection`, `&mut SqliteConnection` or `&mut AnyConnection`",
    note = "and turn on the `postgres`, `mysql` or `sqlite` feature of idem-runtime"
)]
pub trait Connection: Any {}
