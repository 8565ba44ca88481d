//! The engine's view of a store: any type, and a time limit on every call.

use std::any::TypeId;

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::poll_immediate;

use super::settlement::without_result;
use super::single_flight::Observed;
use super::store_metrics::StoreCall;
use super::{Engine, SharedTransaction};
use crate::store::transaction::{Began, RolledBack, Transaction};
use crate::store::{Entry, Store, StoreError, Write};
use crate::{Error, Id};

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

    /// Opens a transaction on a connection of type `connection`, and writes `claim` in it. Or else
    /// returns what is in its way.
    pub(super) async fn begin_transaction(
        &self,
        connection: TypeId,
        claim: Write,
    ) -> Result<Result<Box<dyn Transaction>, Observed>, Error> {
        let store = self.store.transactions().filter(|store| store.connection() == connection).ok_or_else(|| {
            Error::misconfigured(
                "`transaction` needs a SQL store on the kind of database that its parameter names; \
                 install or layer one, or name it with `store`",
            )
        })?;
        Ok(match self.limited("begin", store.begin(claim)).await? {
            Began::Claimed(transaction) => Ok(transaction),
            Began::Held(record) => Err(Observed::of(record)),
            Began::Busy => Err(Observed::Uncommitted),
        })
    }

    /// Commits with `record`, or with what is left of it if the store cannot hold it.
    pub(super) async fn commit(
        &self,
        transaction: &SharedTransaction,
        record: Write,
    ) -> Result<(), Error> {
        let mut transaction = transaction.lock().await;
        // This also finds a transaction that the body has aborted, whose commit would say nothing.
        if let Err(error) = self.limited("write", transaction.replace(record.clone())).await {
            self.limited("write", transaction.replace(without_result(record, error)?)).await?;
        }
        self.limited("commit", transaction.commit()).await.map_err(|error| {
            match error.is_uncertain() {
                true => Error::CommitUnknown(error),
                false => error.into(),
            }
        })
    }

    pub(super) async fn roll_back(&self, transaction: &SharedTransaction) -> RolledBack {
        // If it fails, so does the connection, and the database rolls back by itself.
        let rolled_back = self.limited("rollback", transaction.lock().await.roll_back()).await;
        rolled_back.unwrap_or(RolledBack::Wholly)
    }

    /// Sets a timer only for a call that does not finish at once.
    pub(crate) async fn limited<T>(
        &self,
        name: &'static str,
        mut call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> Result<T, StoreError> {
        let timer = StoreCall::start();
        let limit = self.limits.store_timeout;
        let reply = match poll_immediate(&mut call).await {
            Some(reply) => reply,
            // Boxed, because a timer would enlarge every request's future.
            None => (Box::pin(tokio::time::timeout(limit, call)).await).unwrap_or_else(|_| {
                Err(StoreError::uncertain(format!("the store did not answer in {limit:?}")))
            }),
        };
        timer.end(name, reply.as_ref().err().map(StoreError::kind));
        reply
    }
}
