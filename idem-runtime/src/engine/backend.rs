//! The engine's view of a store: any type, and a time limit on every call.

use bytes::Bytes;
use futures_util::future::{BoxFuture, poll_immediate};

use super::Engine;
use crate::Id;
use crate::store::{Entry, Store, StoreError, Write};

type Reply<'a, T> = BoxFuture<'a, Result<Option<T>, StoreError>>;

/// [`Store`], as a trait object.
pub(super) trait Backend: Send + Sync {
    fn write(&self, write: Write) -> Reply<'_, Bytes>;
    fn read(&self, id: Id) -> Reply<'_, Entry>;
    fn is_shared(&self) -> bool;
}

impl<S: Store> Backend for S {
    fn write(&self, write: Write) -> Reply<'_, Bytes> {
        Box::pin(Store::write(self, write))
    }

    fn read(&self, id: Id) -> Reply<'_, Entry> {
        Box::pin(Store::read(self, id))
    }

    fn is_shared(&self) -> bool {
        Store::is_shared(self)
    }
}

impl Engine {
    pub(crate) fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    /// Returns the record in the way, if any. Meeting the very value written is success: an
    /// earlier copy of the call got through.
    pub(super) async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        let value = write.value.clone();
        let found = self.limited(self.store.write(write)).await?;
        Ok(found.filter(|found| *found != value))
    }

    pub(super) async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.limited(self.store.read(id)).await
    }

    /// Sets a timer only for a call that does not finish at once.
    async fn limited<T>(&self, mut call: Reply<'_, T>) -> Result<Option<T>, StoreError> {
        if let Some(reply) = poll_immediate(&mut call).await {
            return reply;
        }
        let limit = self.limits.store_timeout;
        // Boxed, because a timer would enlarge every request's future.
        let reply = Box::pin(tokio::time::timeout(limit, call)).await;
        reply
            .map_err(|_| StoreError::uncertain(format!("the store did not answer in {limit:?}")))?
    }
}
