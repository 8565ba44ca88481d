//! What the `transaction` option needs of a store: to commit a record with a body's own writes.

use std::any::{Any, TypeId};
use std::time::Duration;

use bytes::Bytes;

use super::{Entry, Reply, Write};
use crate::Id;

/// A store that can open transactions for bodies.
pub trait Transactions: Send + Sync {
    /// The type that [`Transaction::connection`] gives.
    fn connection(&self) -> TypeId;

    /// Opens a transaction, and writes `claim` in it on the conditions of
    /// [`Store::write`](super::Store::write). It must not wait for another transaction that has
    /// written to the id, and must commit nothing.
    fn begin(&self, claim: Write) -> Reply<'_, Began>;
}

/// What came of [`Transactions::begin`].
#[expect(missing_debug_implementations, reason = "a transaction need not be `Debug`")]
#[non_exhaustive]
pub enum Began {
    /// The claim is written in this transaction.
    Claimed(Box<dyn Transaction>),
    /// The id holds this other value.
    Held(Bytes),
    /// Another transaction has written to the id, and is still open.
    Busy,
}

/// An open transaction. Dropping it must roll it back.
pub trait Transaction: Send {
    /// What the body runs its statements on, or `None` once the transaction has ended.
    fn connection(&mut self) -> Option<&mut dyn Any>;

    /// Keeps other transactions from the id until this one ends, and returns what the id holds.
    /// Gives `None` if another had it for all of `wait`.
    fn lock(&mut self, id: Id, wait: Duration) -> Reply<'_, Option<Option<Entry>>>;

    /// Writes to an id that this transaction has claimed or locked. It must fail if the transaction
    /// can no longer commit all of the body's writes.
    fn replace(&mut self, write: Write) -> Reply<'_, ()>;

    /// Commits. The error is [uncertain](super::StoreError::uncertain) if it may have committed.
    fn commit(&mut self) -> Reply<'_, ()>;

    /// Rolls back, unless the transaction has ended already.
    fn roll_back(&mut self) -> Reply<'_, RolledBack>;
}

/// How much of a body's work a rollback undid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RolledBack {
    /// All of it, so the body may run again.
    Wholly,
    /// The transaction had ended under its body, whose later statements may each have committed.
    Partly,
}

/// A type of which `transaction` can supply a `&mut`.
///
/// `Via` is any type of the implementing crate's own, so that it can implement this for a connection
/// from another crate.
#[diagnostic::on_unimplemented(
    message = "`transaction` cannot supply a `&mut {Self}`",
    label = "not a sqlx connection",
    note = "take `&mut PgConnection`, `&mut MySqlConnection`, `&mut SqliteConnection` or `&mut AnyConnection`",
    note = "and turn on the `postgres`, `mysql` or `sqlite` feature of idem-runtime"
)]
pub trait Connection<Via = ()>: Any {}
