//! Owning a key: writing the claim, renewing its lease, and settling it whatever happens.
//!
//! A claim always has a [`PendingWrite`]: what to write to the store if it were dropped at that
//! moment. So a lost reply, a cancellation, a panic and a failed save all end the same way, in
//! `Drop`: a background task stays the key's leader, and repeats that write until the store has it.
//! A claim in a transaction has nothing to write, since dropping it rolls it back.

use std::any::TypeId;
use std::borrow::Cow;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::record::{Binding, Owner, Record, Request, Seed};
use super::settlement::Settlement;
use super::single_flight::{Leader, Observed};
use super::usage::Share;
use super::{Call, Engine, Front, Policy, lock};
use crate::identity::Caller;
use crate::store::transaction::{RolledBack, Transaction};
use crate::store::{StoreError, Write};
use crate::{Error, Id};

/// A transaction, which the body locks while it runs and the claim locks to end it.
pub(crate) type SharedTransaction = Arc<tokio::sync::Mutex<Box<dyn Transaction>>>;

/// The place that a claim tries to take.
#[derive(Default)]
pub(super) struct Vacancy {
    /// The freed or lapsed record to replace, if the key holds one.
    pub(super) over: Option<Bytes>,
    pub(super) attempts: u64,
    pub(super) crashed: bool,
    /// What a token had left. Freeing it again gives it no more.
    pub(super) lifetime: Option<Duration>,
    /// Set once an attempt may have derived a key. The key then stays bound to its request.
    pub(super) seed: Option<Seed>,
}

/// What must be written to settle a claim.
enum PendingWrite {
    Nothing,
    /// The claim may have been written, but no body ran under it.
    Withdrawal,
    /// The body started, and has no result.
    Crash,
    /// The body ran, and may run again.
    Release,
    Result(Bytes),
}

pub(crate) struct Claim<'e> {
    /// Owned by a claim that outlives its call.
    pub(crate) engine: Cow<'e, Engine>,
    leader: Leader,
    running: Option<Share>,
    front: Front,
    caller: Caller,
    pub(super) policy: Policy,
    request: Request,
    seed: Option<Seed>,
    owner: Owner,
    vacancy: Vacancy,
    /// The claim as written. Every later write names it, and so checks the owner.
    record: Bytes,
    /// The lease and the time limit count from here.
    created: Instant,
    pending: PendingWrite,
    pub(super) transaction: Option<SharedTransaction>,
    /// The claim on the resource that the body holds.
    pub(super) lock: Option<Box<Claim<'static>>>,
}

impl<'e> Claim<'e> {
    pub(super) fn new(engine: &'e Engine, leader: Leader, call: &Call<'_>) -> Box<Self> {
        Box::new(Self {
            engine: Cow::Borrowed(engine),
            leader,
            running: engine.local.running.admit(call.caller, engine.limits.running),
            front: call.front,
            caller: call.caller,
            policy: call.policy,
            request: call.request,
            seed: None,
            owner: rand::random::<u128>().to_ne_bytes(),
            vacancy: Vacancy::default(),
            record: Bytes::new(),
            created: Instant::now(),
            pending: PendingWrite::Nothing,
            transaction: None,
            lock: None,
        })
    }

    /// Writes the claim, or returns what is in its way.
    pub(super) async fn acquire(
        &mut self,
        vacancy: Vacancy,
        call: &Call<'_>,
    ) -> Result<Option<Observed>, Error> {
        if self.running.is_none() {
            return match Box::pin(self.engine.read(self.id())).await? {
                Some(entry) if vacancy.over.is_none() => Ok(Some(Observed::of(entry.value))),
                _ => Err(StoreError::refused("too many bodies are running; see `Limits::running`")
                    .into()),
            };
        }
        self.vacancy = vacancy;
        if self.front == Front::Lock {
            self.vacancy.attempts = lock::last_fence(self.vacancy.attempts);
        }
        self.seed = match self.vacancy.seed {
            None if call.derives_keys => Some(call.format_1.request(call)?),
            seed => seed,
        };
        let Policy { lease, ttl, .. } = self.policy;
        self.record = Record::Claim {
            request: self.request,
            owner: self.owner,
            attempt: self.attempt(),
            ttl,
            front: self.front,
            seed: self.seed,
            is_committed: false,
            operation: call.operation,
        }
        .encode();
        if let Some(connection) = call.transaction
            && self.seed != self.vacancy.seed
            && let Some(found) = Box::pin(self.commit_binding(connection)).await?
        {
            return Ok(Some(found));
        }
        let claim = self.write_over_vacancy(self.record.clone(), lease + ttl);

        let found = if let Some(connection) = call.transaction {
            match Box::pin(self.engine.begin_transaction(connection, claim)).await? {
                Ok(transaction) => {
                    self.transaction = Some(Arc::new(transaction.into()));
                    None
                }
                Err(found) => Some(found),
            }
        } else {
            self.pending = PendingWrite::Withdrawal;
            let found = self.engine.write(claim).await;
            if found.as_ref().map_or_else(|error| !error.is_uncertain(), Option::is_some) {
                self.pending = PendingWrite::Nothing;
            }
            found?.map(Observed::of)
        };
        if found.is_none() {
            self.leader.publish(Ok(Observed::of(self.record.clone())));
        }
        Ok(found)
    }

    /// Binds the key before a body that can derive keys starts, since its claim may be rolled back.
    /// Returns what is in the way, if anything.
    ///
    /// A plain write would wait for any open transaction that has the row, so this is one too.
    async fn commit_binding(&mut self, connection: TypeId) -> Result<Option<Observed>, Error> {
        let (bound, keep) = self.freed(self.vacancy.attempts, self.seed);
        let write = self.write_over_vacancy(bound.clone(), keep);
        match self.engine.begin_transaction(connection, write).await? {
            Ok(mut transaction) => self.engine.limited("commit", transaction.commit()).await?,
            Err(found) => return Ok(Some(found)),
        }
        self.vacancy.over = Some(bound);
        self.bind();
        Ok(None)
    }

    /// Gives up on a key that holds another record.
    pub(super) fn concede(&mut self) -> Leader {
        self.leader.take()
    }

    /// Gives up because of `error`, which the duplicates share if nothing is left to undo.
    pub(super) fn fail(&mut self, error: Error) -> Error {
        if let PendingWrite::Nothing = self.pending {
            self.leader.resign(|| Some(Err(error.clone())));
        }
        error
    }

    /// From here on, the body may have had an effect.
    pub(super) fn start(&mut self) {
        if !matches!(self.pending, PendingWrite::Result(_)) {
            self.pending =
                if self.front == Front::Lock { PendingWrite::Release } else { PendingWrite::Crash };
        }
        if let Some(lock) = &mut self.lock {
            lock.start();
        }
    }

    /// Renews the lease until the body's time is up.
    pub(super) async fn renew(&self) {
        let Policy { lease, ttl, .. } = self.policy;
        let limit = self.created + self.engine.limits.run_time;
        let mut due = self.created + lease / 3;
        while due < limit && self.transaction.is_none() {
            sleep_until(due).await;
            let (id, sent) = (self.id(), Instant::now());
            let renewal = self.write(self.record.clone(), lease + ttl);
            // A renewal that hangs must not hold up the next one.
            let renewed = timeout_at(limit.min(sent + lease / 3), self.engine.write(renewal));
            due = match Box::pin(renewed).await {
                Ok(Ok(None)) => sent + lease / 3,
                Ok(Ok(Some(_))) => {
                    tracing::warn!(%id, "a running body lost its claim to a later attempt");
                    limit
                }
                Ok(Err(_)) | Err(_) => sent + lease / 10,
            };
        }
        sleep_until(limit).await;
    }

    /// The body has returned, and its result is still to come. Commits its transaction or frees its
    /// lock, and keeps the key. If no other result is saved, `fallback` is.
    pub(crate) async fn await_result(&mut self, fallback: Bytes) -> Result<(), Error> {
        if let Some(transaction) = self.transaction.clone() {
            let Policy { lease, ttl, .. } = self.policy;
            let committed = Record::committed(&self.record);
            self.commit(&transaction, committed.clone(), lease + ttl).await?;
            self.record = committed;
            self.transaction = None;
        }
        self.pending = PendingWrite::Result(fallback);
        if let Some(mut lock) = self.lock.take() {
            lock.flush().await;
        }
        Ok(())
    }

    /// Moves the claim to one that can outlive its call.
    pub(crate) fn into_owned(mut self: Box<Self>) -> Box<Claim<'static>> {
        Box::new(Claim {
            engine: Cow::Owned(Engine::clone(&self.engine)),
            leader: self.leader.take(),
            running: self.running.take(),
            front: self.front,
            caller: self.caller,
            policy: self.policy,
            request: self.request,
            seed: self.seed,
            owner: self.owner,
            vacancy: mem::take(&mut self.vacancy),
            record: mem::take(&mut self.record),
            created: self.created,
            pending: mem::replace(&mut self.pending, PendingWrite::Nothing),
            transaction: self.transaction.take(),
            lock: self.lock.take(),
        })
    }

    /// Saves `result`, a record made from this claim's request. Only a transaction can fail to.
    pub(crate) async fn finish(&mut self, result: Bytes) -> Result<(), Error> {
        let Some(transaction) = self.transaction.clone() else {
            self.settle(PendingWrite::Result(result)).await;
            return Ok(());
        };
        Box::pin(self.commit(&transaction, result.clone(), self.policy.ttl)).await?;
        self.leader.resign(|| Some(Ok(Observed::of(result))));
        Ok(())
    }

    /// Commits `transaction` with `record`, or else rolls it back.
    async fn commit(
        &mut self,
        transaction: &SharedTransaction,
        record: Bytes,
        keep: Duration,
    ) -> Result<(), Error> {
        let Err(error) = self.engine.commit(transaction, self.write(record, keep)).await else {
            return Ok(());
        };
        Err(match self.crash().await {
            Error::RolledBack => error,
            unknown => unknown,
        })
    }

    /// Keeps the key for this request if it is freed, because the body has derived a key from it.
    pub(crate) fn bind(&mut self) {
        self.vacancy.seed = self.seed;
    }

    /// Frees the key for another attempt.
    pub(crate) async fn free(&mut self) {
        self.settle(PendingWrite::Release).await;
    }

    /// Marks the body as interrupted at once, rather than when its lease runs out.
    pub(crate) async fn crash(&mut self) -> Error {
        self.settle(if self.front == Front::Lock {
            PendingWrite::Release
        } else {
            PendingWrite::Crash
        })
        .await;
        if self.transaction.is_some() {
            Error::RolledBack
        } else {
            Error::OutcomeUnknown(self.id())
        }
    }

    /// Leaves the key as it was found. No body has run.
    pub(crate) async fn withdraw(&mut self) {
        self.settle(PendingWrite::Withdrawal).await;
    }

    /// Whether nothing is left to write.
    pub(crate) fn is_settled(&self) -> bool {
        matches!(self.pending, PendingWrite::Nothing)
    }

    /// Puts back the lapsed claim that this one took over, for its owner or a later retry.
    pub(crate) async fn still_unknown(&mut self) -> Error {
        let error = Error::OutcomeUnknown(self.id());
        // The duplicates that waited share this answer, rather than each ask again.
        self.leader.publish(Err(error.clone()));
        self.withdraw().await;
        error
    }

    /// Rolls back, or tries `pending` once. If that fails, `Drop` goes on trying.
    async fn settle(&mut self, pending: PendingWrite) {
        self.pending = pending;
        if let Some(transaction) = &self.transaction {
            if Box::pin(self.engine.roll_back(transaction)).await == RolledBack::Wholly {
                return self.leader.resign(|| None);
            }
            // Some of the body's writes may stand, so it must not run again.
            self.transaction = None;
            self.pending = PendingWrite::Crash;
        }
        match self.lock.take() {
            Some(mut lock) => drop(Box::pin(join(self.flush(), lock.flush())).await),
            None => self.flush().await,
        }
    }

    /// Tries the pending write once, and resigns as leader if the store answered.
    async fn flush(&mut self) {
        if let Some(mut settlement) = self.settlement()
            && let Ok(written) = settlement.send(&self.engine).await
        {
            let tells = written && !matches!(self.pending, PendingWrite::Withdrawal);
            self.pending = PendingWrite::Nothing;
            self.leader.resign(|| tells.then(|| Ok(settlement.observed())));
        }
    }

    /// The pending write, as the record to store.
    fn settlement(&self) -> Option<Settlement> {
        let ttl = self.policy.ttl;
        let Vacancy { over, attempts, crashed, seed, .. } = &self.vacancy;
        // A claim that is kept for no more than its `ttl` has lapsed.
        let (value, keep) = match (&self.pending, over) {
            _ if self.transaction.is_some() => return None,
            (PendingWrite::Nothing, _) => return None,
            (PendingWrite::Result(record), _) => (record.clone(), ttl),
            (PendingWrite::Crash, _) => (self.record.clone(), ttl),
            (PendingWrite::Release, _) => self.freed(self.attempt(), *seed),
            (PendingWrite::Withdrawal, Some(lapsed)) if *crashed => match Record::decode(lapsed) {
                Some(Record::Claim { ttl, .. }) => (lapsed.clone(), ttl),
                _ => return None,
            },
            (PendingWrite::Withdrawal, _) => self.freed(*attempts, *seed),
        };
        Some(Settlement { write: self.write(value, keep), earlier: over.clone() })
    }

    /// The record of a freed key, which is bound if it has a seed, and how long to keep it.
    fn freed(&self, attempts: u64, seed: Option<Seed>) -> (Bytes, Duration) {
        let binding = seed.map(|seed| Binding { request: self.request, seed });
        let record = Record::Freed { owner: self.owner, attempts, binding };
        (record.encode(), self.vacancy.lifetime.unwrap_or(self.policy.lease + self.policy.ttl))
    }

    fn write_over_vacancy(&self, value: Bytes, keep: Duration) -> Write {
        Write { over: self.vacancy.over.clone(), claim: true, ..self.write(value, keep) }
    }

    /// A write that replaces this claim.
    fn write(&self, value: Bytes, keep: Duration) -> Write {
        Write {
            may_block: self.front == Front::Lock,
            caller: self.caller,
            ..Write::replace(self.id(), self.record.clone(), value, keep)
        }
    }

    pub(crate) fn id(&self) -> Id {
        self.leader.id
    }

    pub(crate) fn request(&self) -> Request {
        self.request
    }

    pub(crate) fn caller(&self) -> Caller {
        self.caller
    }

    pub(crate) fn seed(&self) -> Option<Seed> {
        self.seed
    }

    pub(crate) fn attempt(&self) -> u64 {
        self.vacancy.attempts.saturating_add(1)
    }

    pub(crate) fn follows_crash(&self) -> bool {
        self.vacancy.crashed
    }

    pub(crate) fn transaction(&self) -> Option<&SharedTransaction> {
        self.transaction.as_ref()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        // With no runtime left the claim stays as it is, and lapses.
        if let Some(settlement) = self.settlement()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            self.leader.publish(Ok(settlement.observed()));
            let (engine, held) =
                (Engine::clone(&self.engine), (self.leader.take(), self.running.take()));
            runtime.spawn(async move {
                settlement.persist(&engine).await;
                drop(held);
            });
        }
    }
}
