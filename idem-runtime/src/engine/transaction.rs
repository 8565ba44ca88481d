//! A key that is claimed inside the body's own transaction.
//!
//! No other process sees the claim before the commit, so it has no lease. Dropping it rolls it back,
//! and leaves nothing to write.

use std::any::TypeId;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::key::{ClaimWriter, without_result};
use super::single_flight::Observed;
use super::{Begun, Claim, ClaimRecord, Claimant, Engine, PendingWrite, Record, Stage};
use crate::Error;
use crate::store::transaction::{Began, RolledBack, Transaction};
use crate::store::{Store, StoreError, Write};

/// A transaction, which the body locks while it runs and the claim locks to end it.
pub(crate) type SharedTransaction = Arc<Mutex<Box<dyn Transaction>>>;

pub(crate) struct TransactionClaim {
    /// Declared first, so that it is rolled back before a duplicate can lead.
    pub(crate) transaction: SharedTransaction,
    /// It has no pending write while the transaction is open.
    pub(crate) claim: Claim,
}

impl Engine {
    /// Like `begin`, in a transaction on a connection of the type `connection`.
    pub(crate) async fn begin_in_transaction(
        self: &Arc<Self>,
        claimant: &Claimant<'_>,
        connection: TypeId,
    ) -> Result<Begun<TransactionClaim>, Error> {
        let mut opened = None;
        let writer = InTransaction { connection, opened: &mut opened };
        match (self.begin_with(claimant, writer).await?, opened) {
            (Begun::Replay(payload), _) => Ok(Begun::Replay(payload)),
            (Begun::Run(claim), Some(transaction)) => Ok(Begun::Run(TransactionClaim {
                transaction: Arc::new(transaction.into()),
                claim,
            })),
            (Begun::Run(_), None) => Err(StoreError::refused("no transaction was opened").into()),
        }
    }
}

struct InTransaction<'a> {
    connection: TypeId,
    /// Receives the transaction in which the claim was written.
    opened: &'a mut Option<Box<dyn Transaction>>,
}

impl ClaimWriter for InTransaction<'_> {
    async fn write(&mut self, claim: &mut Claim) -> Result<Option<Observed>, Error> {
        if claim.seed.is_some()
            && marker(claim).is_none()
            && let Some(found) = self.commit_marker(claim).await?
        {
            return Ok(Some(found));
        }
        let write = claim.write_over_vacancy(claim.record.clone(), claim.lease_and_ttl());
        match open(&claim.engine, self.connection, write).await? {
            Ok(transaction) => *self.opened = Some(transaction),
            Err(found) => return Ok(Some(found)),
        }
        Ok(None)
    }
}

impl InTransaction<'_> {
    /// Commits a [`Stage::Retryable`] claim before a body that can derive keys starts, since its own claim
    /// may be rolled back. That binds the key to its request, and shows if the body dies. Returns what is
    /// in the way, if anything.
    ///
    /// A plain write would wait for any open transaction that has the row, so this is one too.
    async fn commit_marker(&mut self, claim: &mut Claim) -> Result<Option<Observed>, Error> {
        let attempt = claim.vacancy.attempts;
        let marker =
            claim.rewrite(|own| ClaimRecord { stage: Stage::Retryable, attempt, ..own }.encode());
        let write = claim.write_over_vacancy(marker.clone(), claim.time_left_if_freed());
        match open(&claim.engine, self.connection, write).await? {
            Ok(mut transaction) => claim.engine.limited("commit", transaction.commit()).await?,
            Err(found) => return Ok(Some(found)),
        }
        claim.vacancy.over = Some(marker);
        claim.bind();
        Ok(None)
    }
}

/// The [`Stage::Retryable`] claim that `claim` replaces, if it replaces one.
fn marker(claim: &Claim) -> Option<ClaimRecord<'_>> {
    match Record::decode(claim.vacancy.over.as_ref()?)? {
        Record::Claim(marker) if marker.stage == Stage::Retryable => Some(marker),
        _ => None,
    }
}

/// Opens a transaction and makes `write` in it, or else returns what is in its way.
async fn open(
    engine: &Engine,
    connection: TypeId,
    write: Write,
) -> Result<Result<Box<dyn Transaction>, Observed>, Error> {
    let store = engine.store.transactions().filter(|store| store.connection() == connection);
    let store = store.ok_or_else(|| {
        Error::misconfigured(
            "`transaction` needs a SQL store on the kind of database that its parameter names; \
             install or layer one, or name it with `store`",
        )
    })?;
    Ok(match engine.limited("begin", store.begin(write)).await? {
        Began::Claimed(transaction) => Ok(transaction),
        Began::Held(record) => Err(Observed::of(record)),
        Began::Busy => Err(Observed::Uncommitted),
    })
}

impl TransactionClaim {
    /// Commits if `pending` is a result, and otherwise rolls back. After a crash the error says
    /// whether the body can run again.
    pub(crate) async fn settle(&mut self, pending: PendingWrite) -> Result<(), Error> {
        match pending {
            PendingWrite::Result(result) => {
                self.commit(result.clone(), self.claim.policy.ttl).await?;
                self.claim.leader.resign(|| Some(Ok(Observed::of(result))));
                Ok(())
            }
            PendingWrite::Crash => self.roll_back().await.and(Err(Error::RolledBack)),
            pending => {
                if self.roll_back().await.is_ok() {
                    self.clear_marker(matches!(pending, PendingWrite::Release)).await;
                }
                Ok(())
            }
        }
    }

    /// After a failure that the body reported, or if it never ran, the key is not stuck. This is tried
    /// once, since it changes only what an operator sees.
    async fn clear_marker(&self, has_run: bool) {
        let claim = &self.claim;
        if marker(claim).is_some_and(|marker| has_run || marker.owner == claim.owner) {
            let (bound, keep) = claim.freed(claim.vacancy.attempts);
            let write =
                Write { claim: false, may_block: true, ..claim.write_over_vacancy(bound, keep) };
            _ = claim.engine.write(write).await;
        }
    }

    /// Commits the body's writes before its result is known. The claim then has a lease like any other.
    pub(crate) async fn commit_without_result(mut self) -> Result<Claim, Error> {
        let committed =
            self.claim.rewrite(|own| ClaimRecord { stage: Stage::Committed, ..own }.encode());
        self.commit(committed.clone(), self.claim.lease_and_ttl()).await?;
        self.claim.record = committed;
        Ok(self.claim)
    }

    /// Commits with `record` in the claim's place, or else rolls back.
    async fn commit(&mut self, record: Bytes, keep: Duration) -> Result<(), Error> {
        match self.try_commit(self.claim.write_over_claim(record, keep)).await {
            Ok(()) => Ok(()),
            Err(error) => self.roll_back().await.and(Err(error)),
        }
    }

    async fn try_commit(&self, write: Write) -> Result<(), Error> {
        let engine = &self.claim.engine;
        let mut transaction = self.transaction.lock().await;
        // This also finds a transaction that the body has aborted, whose commit would say nothing.
        if let Err(error) = engine.limited("write", transaction.replace(write.clone())).await {
            engine.limited("write", transaction.replace(without_result(write, error)?)).await?;
        }
        match engine.limited("commit", transaction.commit()).await {
            Err(error) if error.is_uncertain() => Err(Error::CommitUnknown(error)),
            committed => Ok(committed?),
        }
    }

    /// Fails if some of the body's writes may stand. It then marks the key, so that it does not run again.
    async fn roll_back(&mut self) -> Result<(), Error> {
        let mut transaction = self.transaction.lock().await;
        // If the rollback fails, so does the connection, and the database rolls back by itself.
        let rolled_back = self.claim.engine.limited("rollback", transaction.roll_back()).await;
        if !matches!(rolled_back, Ok(RolledBack::Partly)) {
            return Ok(());
        }
        self.claim.pending = PendingWrite::Crash;
        self.claim.flush().await;
        Err(Error::OutcomeUnknown(self.claim.id()))
    }
}
