//! Where records live: the [`Store`] trait, and the backends that come with idem.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

#[doc(no_inline)]
pub use bytes::Bytes;

use crate::Id;
use crate::identity::Caller;

mod boxed;
#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
pub(crate) mod fairness;
pub mod inspector;
pub mod transaction;
pub(crate) mod usage;

pub use self::boxed::BoxedStore;
pub(crate) use self::error::BoxError;
pub use self::error::{FailureKind, SetupError, StoreError};
use self::inspector::Inspector;
use self::transaction::Transactions;
#[cfg(feature = "moka")]
pub use crate::backends::memory::MemoryStore;
#[cfg(feature = "redis")]
pub use crate::backends::redis::{RedisBuilder, RedisStore};
#[cfg(feature = "sql-client")]
pub use crate::backends::sql::{SqlStore, client as sql_client};
pub use crate::backends::{connect, connect_existing};
pub use crate::engine::MovingStore;

/// A map from ids to bytes that expire, with one atomic conditional write.
///
/// Claiming, renewing, completing and releasing a key are all that write, and the engine decides
/// what the bytes mean. A store must hold to three rules, which the suite behind the `conformance`
/// feature checks:
///
/// - An expired value counts as absent, by the store's own clock.
/// - A live value is never dropped. A full store refuses new claims instead.
/// - A call may be dropped at any point, and then happens entirely or not at all.
pub trait Store: Send + Sync + 'static {
    /// Stores `write.value` and returns `None`, if the id holds nothing or holds exactly
    /// `write.over`. Otherwise changes nothing, and returns what the id holds.
    fn write(&self, write: Write)
    -> impl Future<Output = Result<Option<Bytes>, StoreError>> + Send;

    /// Returns what `id` holds.
    fn read(&self, id: Id) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Send;

    /// The store that this one passes its calls to, with their ids and values unchanged.
    ///
    /// A wrapper that gives it keeps all that the wrapped store declares and offers, `transaction`
    /// included. A transaction's statements then go to the wrapped store directly.
    fn wrapped(&self) -> Option<&BoxedStore> {
        None
    }

    /// Whether other processes can see the records.
    fn is_shared(&self) -> bool {
        self.wrapped().is_none_or(Store::is_shared)
    }

    /// Whether results are encrypted before the store gets them. Give `false` only if the records never
    /// leave this process's memory.
    fn needs_encryption(&self) -> bool {
        true
    }

    /// The largest value that the store takes, in bytes. It must be at least 4 KiB. idem records a
    /// larger result as `not_replayable`.
    fn max_value_size(&self) -> usize {
        self.wrapped().map_or(usize::MAX, Store::max_value_size)
    }

    /// Whether `write` and `read` are always ready when first polled. idem then allocates no future
    /// for them.
    fn answers_at_once(&self) -> bool {
        false
    }

    /// What `id` holds, if that is known at no cost. It spares a replay the work of a claim.
    fn peek(&self, _id: Id) -> Option<Bytes> {
        None
    }

    /// What the `transaction` option needs, if the store can commit a record with a body's writes.
    fn transactions(&self) -> Option<&dyn Transactions> {
        self.wrapped()?.transactions()
    }

    /// What an operator's commands need, if the store can list and check itself.
    fn inspector(&self) -> Option<&dyn Inspector> {
        self.wrapped()?.inspector()
    }
}

/// The answer of a store's method that is called through a trait object.
pub type Reply<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

impl<S: Store> Store for Arc<S> {
    fn write(
        &self,
        write: Write,
    ) -> impl Future<Output = Result<Option<Bytes>, StoreError>> + Send {
        S::write(self, write)
    }

    fn read(&self, id: Id) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Send {
        S::read(self, id)
    }

    fn is_shared(&self) -> bool {
        S::is_shared(self)
    }

    fn needs_encryption(&self) -> bool {
        S::needs_encryption(self)
    }

    fn max_value_size(&self) -> usize {
        S::max_value_size(self)
    }

    fn answers_at_once(&self) -> bool {
        S::answers_at_once(self)
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        S::peek(self, id)
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        S::transactions(self)
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        S::inspector(self)
    }
}

/// A conditional write. See [`Store::write`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Write {
    /// Where to write.
    pub id: Id,
    /// What to write. Never empty.
    pub value: Bytes,
    /// How long the value lives, from the moment it is written.
    pub keep: Duration,
    /// The one value that this write may replace.
    pub over: Option<Bytes>,
    /// A body starts if this write succeeds, so it must be as durable as the store can make it.
    /// A full store may refuse a claim on an absent id, and must accept every other write, but for
    /// a large value, which it may refuse as [permanent](StoreError::permanent).
    pub claim: bool,
    /// A transaction may hold the row for long, so no other write should share its statement.
    #[cfg_attr(not(feature = "sql-client"), allow(dead_code))]
    pub(crate) may_block: bool,
    /// Whose share of the store's room it takes.
    pub(crate) caller: Caller,
}

impl Write {
    /// A claim on an absent id.
    pub fn claim(id: Id, value: impl Into<Bytes>, keep: Duration) -> Self {
        Self {
            id,
            value: value.into(),
            keep,
            over: None,
            claim: true,
            may_block: false,
            caller: Caller::default(),
        }
    }

    /// A write that replaces `over`.
    pub fn replace(
        id: Id,
        over: impl Into<Bytes>,
        value: impl Into<Bytes>,
        keep: Duration,
    ) -> Self {
        Self {
            id,
            value: value.into(),
            keep,
            over: Some(over.into()),
            claim: false,
            may_block: false,
            caller: Caller::default(),
        }
    }
}

/// A live value.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The bytes, as written.
    pub value: Bytes,
    /// How long they have left, by the store's clock. Read in one atomic step with `value`.
    pub expires_in: Duration,
}
