//! Where records live: the [`Store`] trait, and the backends that come with idem.

use std::sync::Arc;
use std::time::Duration;

#[doc(no_inline)]
pub use bytes::Bytes;

use crate::Id;
use crate::identity::Caller;

pub(crate) mod boxed;
#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
pub(crate) mod fairness;
#[doc(hidden)]
pub(crate) mod transaction;
pub(crate) mod usage;

pub use self::boxed::BoxedStore;
pub(crate) use self::error::BoxError;
pub use self::error::{FailureKind, SetupError, StoreError};
pub use crate::backends::connect;
#[cfg(feature = "moka")]
pub use crate::backends::memory::MemoryStore;
#[cfg(feature = "redis")]
pub use crate::backends::redis::{RedisBuilder, RedisStore};
#[cfg(feature = "sql")]
pub use crate::backends::sql::SqlStore;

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

    /// Whether other processes can see the records.
    fn is_shared(&self) -> bool {
        true
    }

    /// What `id` holds, if that is known at no cost. It spares a replay the work of a claim.
    fn peek(&self, _id: Id) -> Option<Bytes> {
        None
    }

    /// Lists some ids, starting where the page that gave `after` ended. Only `idem list` needs it.
    ///
    /// Together the pages have every id that stays live. They may repeat ids, and include expired ones.
    fn scan(&self, after: Option<Bytes>) -> impl Future<Output = Result<Page, StoreError>> + Send {
        drop(after);
        std::future::ready(Err(StoreError::permanent("this store cannot list its records")))
    }

    /// Says how fit the store is to keep the promise. Only `idem check` needs it.
    fn check(&self) -> impl Future<Output = Result<Vec<Finding>, StoreError>> + Send {
        std::future::ready(Ok(Vec::new()))
    }

    #[doc(hidden)]
    fn transactions(&self) -> Option<&dyn transaction::Transactions> {
        None
    }
}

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

    fn peek(&self, id: Id) -> Option<Bytes> {
        S::peek(self, id)
    }

    fn scan(&self, after: Option<Bytes>) -> impl Future<Output = Result<Page, StoreError>> + Send {
        S::scan(self, after)
    }

    fn check(&self) -> impl Future<Output = Result<Vec<Finding>, StoreError>> + Send {
        S::check(self)
    }

    fn transactions(&self) -> Option<&dyn transaction::Transactions> {
        S::transactions(self)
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
    #[cfg_attr(not(feature = "sql"), allow(dead_code))]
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

/// Part of a [`Store::scan`].
#[derive(Clone, Debug)]
pub struct Page {
    /// The ids found. There may be none, even if more pages follow.
    pub ids: Vec<Id>,
    /// Where the next page starts, if there is one.
    pub next: Option<Bytes>,
}

/// One result of a [`Store::check`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, such as `eviction`.
    pub subject: &'static str,
    /// If false, some single fault can make a body run twice.
    pub is_safe: bool,
    /// What was found and, if it is not safe, the fix.
    pub detail: String,
}

impl Finding {
    /// A finding with these fields.
    pub fn new(subject: &'static str, is_safe: bool, detail: impl Into<String>) -> Self {
        Self { subject, is_safe, detail: detail.into() }
    }
}
