//! A store of any type.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::transaction::{Reply, Transactions};
use super::{Entry, Finding, Page, Store, StoreError, Write};
use crate::Id;

/// Any store, behind one type. Clones share the store.
#[derive(Clone)]
pub struct BoxedStore(pub(crate) Arc<dyn Backend>);

impl BoxedStore {
    /// Boxes `store`.
    pub fn new(store: impl Store) -> Self {
        let store_as_any: &dyn std::any::Any = &store;
        store_as_any.downcast_ref().cloned().unwrap_or_else(|| Self(Arc::new(store)))
    }
}

impl Store for BoxedStore {
    fn write(&self, write: Write) -> impl Future<Output = Result<Option<Bytes>, StoreError>> {
        self.0.write(write)
    }

    fn read(&self, id: Id) -> impl Future<Output = Result<Option<Entry>, StoreError>> {
        self.0.read(id)
    }

    fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        self.0.peek(id)
    }

    fn scan(&self, after: Option<Bytes>) -> impl Future<Output = Result<Page, StoreError>> {
        self.0.scan(after)
    }

    fn check(&self) -> impl Future<Output = Result<Vec<Finding>, StoreError>> {
        self.0.check()
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        self.0.transactions()
    }
}

impl fmt::Debug for BoxedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxedStore").finish_non_exhaustive()
    }
}

/// [`Store`], as a trait object.
pub(crate) trait Backend: Send + Sync {
    fn write(&self, write: Write) -> Reply<'_, Option<Bytes>>;
    fn read(&self, id: Id) -> Reply<'_, Option<Entry>>;
    fn scan(&self, after: Option<Bytes>) -> Reply<'_, Page>;
    fn check(&self) -> Reply<'_, Vec<Finding>>;
    fn is_shared(&self) -> bool;
    fn peek(&self, id: Id) -> Option<Bytes>;
    fn transactions(&self) -> Option<&dyn Transactions>;
}

impl<S: Store> Backend for S {
    fn write(&self, write: Write) -> Reply<'_, Option<Bytes>> {
        Box::pin(Store::write(self, write))
    }

    fn read(&self, id: Id) -> Reply<'_, Option<Entry>> {
        Box::pin(Store::read(self, id))
    }

    fn scan(&self, after: Option<Bytes>) -> Reply<'_, Page> {
        Box::pin(Store::scan(self, after))
    }

    fn check(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(Store::check(self))
    }

    fn is_shared(&self) -> bool {
        Store::is_shared(self)
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        Store::peek(self, id)
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        Store::transactions(self)
    }
}
