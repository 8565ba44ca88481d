//! The engine's calls to its store. Each has a time limit, and is measured.

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::poll_immediate;
use tokio::time::{Instant, timeout};

use super::single_flight::Observed;
use super::{Engine, Record};
use crate::Id;
use crate::store::{Entry, StoreError, Write};

impl Engine {
    /// Returns the record in the way, if any. Meeting the very value written is success: an
    /// earlier copy of the call got through.
    pub(crate) fn write(
        &self,
        write: Write,
    ) -> impl Future<Output = Result<Option<Bytes>, StoreError>> {
        let value = write.value.clone();
        let found = self.limited("write", self.store.start_write(write));
        found.map_ok(move |found| found.filter(|found| *found != value))
    }

    pub(crate) async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.limited("read", self.store.start_read(id)).await
    }

    /// Reads a record along with the store's clock.
    pub(super) async fn look(&self, id: Id) -> Result<Option<Observed>, StoreError> {
        let asked = Instant::now();
        let Some(entry) = self.read(id).await? else { return Ok(None) };
        if let Some(Record::Result { .. }) = Record::decode(&entry.value) {
            self.cache.put(id, &entry.value, asked, entry.expires_in);
        }
        Ok(Some(Observed::Record(entry.value, entry.expires_in)))
    }

    /// Sets a timer only for a call that does not finish at once.
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) async fn limited<T>(
        &self,
        name: &'static str,
        mut call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> Result<T, StoreError> {
        #[cfg(feature = "metrics")]
        let start = std::time::Instant::now();
        let limit = self.limits.store_timeout;
        let reply = match poll_immediate(&mut call).await {
            Some(reply) => reply,
            None => timeout(limit, call).await.unwrap_or_else(|_| {
                Err(StoreError::uncertain(format!("the store did not answer in {limit:?}")))
            }),
        };
        #[cfg(feature = "metrics")]
        {
            metrics::histogram!("idem_store_seconds", "call" => name).record(start.elapsed());
            if let Err(error) = &reply {
                let kind = error.kind().name();
                metrics::counter!("idem_store_errors_total", "call" => name, "kind" => kind)
                    .increment(1);
            }
        }
        reply
    }
}
