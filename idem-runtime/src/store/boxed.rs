//! A store of any type.

use std::any::Any;
use std::fmt;
use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::inspector::Inspector;
use super::transaction::Transactions;
use super::{Entry, Reply, Store, StoreError, Write};
use crate::Id;

/// Any store, behind one type. Clones share the store.
///
/// It is what a wrapper holds:
///
/// ```
/// use idem_runtime::Id;
/// use idem_runtime::store::{BoxedStore, Bytes, Entry, Store, StoreError, Write};
///
/// struct Logged(BoxedStore);
///
/// impl Store for Logged {
///     async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
///         println!("writing {}", write.id);
///         self.0.write(write).await
///     }
///
///     async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
///         self.0.read(id).await
///     }
///
///     fn wrapped(&self) -> Option<&BoxedStore> {
///         Some(&self.0)
///     }
/// }
/// ```
#[derive(Clone)]
pub struct BoxedStore {
    store: Arc<dyn DynStore>,
    answers_at_once: bool,
    needs_encryption: bool,
}

impl BoxedStore {
    /// Boxes `store`, unless it is boxed already.
    pub fn new(store: impl Store) -> Self {
        match (&store as &dyn Any).downcast_ref::<Self>() {
            Some(boxed) => boxed.clone(),
            None => Self {
                answers_at_once: store.answers_at_once(),
                needs_encryption: store.needs_encryption(),
                store: Arc::new(Erased(store)),
            },
        }
    }

    /// [`Store::write`], as a future that can be moved after it is polled.
    pub(crate) fn start_write(
        &self,
        write: Write,
    ) -> impl Future<Output = Result<Option<Bytes>, StoreError>> + Unpin {
        match self.answers_at_once {
            true => ready(self.store.write_at_once(write)).left_future(),
            false => self.store.write(write).right_future(),
        }
    }

    pub(crate) fn start_read(
        &self,
        id: Id,
    ) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Unpin {
        match self.answers_at_once {
            true => ready(self.store.read_at_once(id)).left_future(),
            false => self.store.read(id).right_future(),
        }
    }
}

impl Store for BoxedStore {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        self.start_write(write).await
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.start_read(id).await
    }

    fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    fn max_value_size(&self) -> usize {
        self.store.max_value_size()
    }

    fn needs_encryption(&self) -> bool {
        self.needs_encryption
    }

    fn answers_at_once(&self) -> bool {
        self.answers_at_once
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        self.store.peek(id)
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        self.store.transactions()
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        self.store.inspector()
    }
}

impl fmt::Debug for BoxedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxedStore").finish_non_exhaustive()
    }
}

/// [`Store`], in a form that can be a trait object.
trait DynStore: Send + Sync {
    fn write(&self, write: Write) -> Reply<'_, Option<Bytes>>;
    fn write_at_once(&self, write: Write) -> Result<Option<Bytes>, StoreError>;
    fn read(&self, id: Id) -> Reply<'_, Option<Entry>>;
    fn read_at_once(&self, id: Id) -> Result<Option<Entry>, StoreError>;
    fn is_shared(&self) -> bool;
    fn max_value_size(&self) -> usize;
    fn peek(&self, id: Id) -> Option<Bytes>;
    fn transactions(&self) -> Option<&dyn Transactions>;
    fn inspector(&self) -> Option<&dyn Inspector>;
}

/// Keeps `DynStore`'s methods from being found on the stores themselves.
struct Erased<S>(S);

impl<S: Store> DynStore for Erased<S> {
    fn write(&self, write: Write) -> Reply<'_, Option<Bytes>> {
        Box::pin(self.0.write(write))
    }

    fn write_at_once(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        at_once(self.0.write(write))
    }

    fn read(&self, id: Id) -> Reply<'_, Option<Entry>> {
        Box::pin(self.0.read(id))
    }

    fn read_at_once(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        at_once(self.0.read(id))
    }

    fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    fn max_value_size(&self) -> usize {
        self.0.max_value_size()
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        self.0.peek(id)
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        self.0.transactions()
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        self.0.inspector()
    }
}

fn at_once<T>(call: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    call.now_or_never().unwrap_or_else(|| {
        Err(StoreError::uncertain("the store had to wait, so its `answers_at_once` must be false"))
    })
}
