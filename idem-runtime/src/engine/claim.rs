//! Owning a key: staking the claim, renewing it, and settling it whatever happens.
//!
//! At every moment a claim knows what the store must be told if it were dropped just then. So a
//! lost reply, a cancellation, a panic and a failed save all end the same way: a background task
//! keeps the key's seat, and writes until the store has it.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, poll_immediate, select};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::gate::{Counted, Seat, Sighting};
use super::record::{Owner, Record, Request};
use super::{Call, Engine, Policy};
use crate::store::{StoreError, Write};
use crate::{Error, Id};

/// The place that a claim tries to take.
#[derive(Default)]
pub(super) struct Vacancy {
    /// The freed or lapsed record to replace, if the key holds one.
    pub(super) over: Option<Bytes>,
    pub(super) attempts: u64,
    pub(super) crashed: bool,
}

/// What the store must be told.
enum Debt {
    Nothing,
    /// The claim may have been written, but no body ran under it.
    Withdrawal,
    /// The body started, and has no result.
    Crash,
    /// The body's result, or the record that frees its key.
    Outcome(Bytes),
}

pub(crate) struct Claim<'e> {
    engine: &'e Engine,
    seat: Seat,
    running: Option<Counted>,
    policy: Policy,
    request: Request,
    owner: Owner,
    vacancy: Vacancy,
    /// The claim as written. Every later write names it, and so checks the owner.
    record: Bytes,
    staked: Instant,
    debt: Debt,
}

impl<'e> Claim<'e> {
    pub(super) fn new(engine: &'e Engine, seat: Seat, call: &Call<'_>) -> Self {
        Self {
            engine,
            seat,
            running: engine.gate.running.admit(engine.limits.running),
            policy: call.policy,
            request: call.request,
            owner: rand::random::<u128>().to_ne_bytes(),
            vacancy: Vacancy::default(),
            record: Bytes::new(),
            staked: Instant::now(),
            debt: Debt::Nothing,
        }
    }

    /// Writes the claim, or returns the record in its way.
    pub(super) async fn stake(
        &mut self,
        vacancy: Vacancy,
        call: &Call<'_>,
    ) -> Result<Option<Bytes>, StoreError> {
        if self.running.is_none() {
            return match self.engine.read(self.id()).await? {
                Some(entry) if vacancy.over.is_none() => Ok(Some(entry.value)),
                _ => Err(StoreError::refused("too many bodies are running; see `Limits::running`")),
            };
        }
        self.vacancy = vacancy;
        self.record = Record::Claim {
            request: self.request,
            owner: self.owner,
            attempt: self.attempt(),
            ttl: self.policy.ttl,
            operation: call.operation,
        }
        .encode();
        let claim =
            Write::claim(self.id(), self.record.clone(), self.policy.lease + self.policy.ttl);

        self.debt = Debt::Withdrawal;
        let found = self.engine.write(Write { over: self.vacancy.over.clone(), ..claim }).await;
        match &found {
            Ok(None) => self.seat.publish(Sighting::of(self.record.clone())),
            Err(error) if error.is_uncertain() => {}
            _ => self.debt = Debt::Nothing,
        }
        found
    }

    /// Gives up on a key that holds another record.
    pub(super) fn concede(mut self) -> Seat {
        self.seat.hand_on()
    }

    /// Gives up because of `error`, which the duplicates share if nothing is left to undo.
    pub(super) fn fail(&mut self, error: Error) -> Error {
        if let Debt::Nothing = self.debt {
            self.seat.leave(|| Some(Err(error.clone())));
        }
        error
    }

    /// Runs `body` and renews the lease meanwhile. Returns `None` if it passed its time limit.
    pub(crate) async fn run<T>(&mut self, mut body: impl Future<Output = T> + Unpin) -> Option<T> {
        self.debt = Debt::Crash;
        if let Some(output) = poll_immediate(&mut body).await {
            return Some(output);
        }
        let limit = self.staked + self.engine.limits.run_time;
        // Renewal goes first, so that a body which spends the task's budget cannot starve it.
        match select(Box::pin(self.renew_until(limit)), body).await {
            Either::Left(_) => None,
            Either::Right((output, _)) => Some(output),
        }
    }

    async fn renew_until(&self, limit: Instant) {
        let Policy { lease, ttl, .. } = self.policy;
        let mut due = self.staked + lease / 3;
        while due < limit {
            sleep_until(due).await;
            let (id, sent) = (self.id(), Instant::now());
            let renewal = Write::replace(id, self.record.clone(), self.record.clone(), lease + ttl);
            // A renewal that hangs must not hold up the next one.
            due = match timeout_at(limit.min(sent + lease / 3), self.engine.write(renewal)).await {
                Ok(Ok(None)) => sent + lease / 3,
                Ok(Ok(Some(_))) => {
                    tracing::warn!(%id, "a running body lost its key to a later attempt");
                    limit
                }
                Ok(Err(_)) | Err(_) => sent + lease / 10,
            };
        }
        sleep_until(limit).await;
    }

    /// Saves the result whose payload is `parts` joined.
    pub(crate) async fn finish(&mut self, parts: &[&[u8]]) {
        self.settle(Debt::Outcome(self.request.result(parts))).await;
    }

    /// Frees the key for another attempt.
    pub(crate) async fn free(&mut self) {
        let freed = Record::Freed { owner: self.owner, attempts: self.attempt() };
        self.settle(Debt::Outcome(freed.encode())).await;
    }

    /// Marks the body as interrupted at once, rather than when its lease runs out.
    pub(crate) async fn crash(&mut self) -> Error {
        self.settle(Debt::Crash).await;
        Error::OutcomeUnknown(self.id())
    }

    /// Puts back the lapsed claim that this one took over, for its owner or a later retry.
    pub(crate) async fn still_unknown(&mut self) -> Error {
        let error = Error::OutcomeUnknown(self.id());
        self.debt = Debt::Withdrawal;
        if let Some(settlement) = self.settlement()
            && settlement.send(self.engine).await.is_ok()
        {
            self.debt = Debt::Nothing;
        }
        self.fail(error)
    }

    /// Tries once to tell the store. If that fails, dropping the claim goes on trying.
    async fn settle(&mut self, debt: Debt) {
        self.debt = debt;
        if let Some(settlement) = self.settlement()
            && let Ok(written) = settlement.send(self.engine).await
        {
            self.debt = Debt::Nothing;
            self.seat.leave(|| written.then(|| Ok(settlement.sighting())));
        }
    }

    fn settlement(&self) -> Option<Settlement> {
        let Policy { lease, ttl, .. } = self.policy;
        let Vacancy { over, attempts, crashed } = &self.vacancy;
        // A claim that is kept for no more than its `ttl` has lapsed.
        let (value, keep) = match (&self.debt, over) {
            (Debt::Nothing, _) => return None,
            (Debt::Outcome(record), _) => (record.clone(), ttl),
            (Debt::Crash, _) => (self.record.clone(), ttl),
            (Debt::Withdrawal, Some(lapsed)) if *crashed => match Record::decode(lapsed) {
                Some(Record::Claim { ttl, .. }) => (lapsed.clone(), ttl),
                _ => return None,
            },
            (Debt::Withdrawal, _) => {
                (Record::Freed { owner: self.owner, attempts: *attempts }.encode(), lease + ttl)
            }
        };
        let write = Write::replace(self.id(), self.record.clone(), value, keep);
        Some(Settlement { write, earlier: over.clone() })
    }

    pub(crate) fn id(&self) -> Id {
        self.seat.id
    }

    pub(crate) fn request(&self) -> Request {
        self.request
    }

    pub(crate) fn attempt(&self) -> u64 {
        self.vacancy.attempts.saturating_add(1)
    }

    pub(crate) fn follows_crash(&self) -> bool {
        self.vacancy.crashed
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        // With no runtime left the claim stays as it is, and lapses.
        if let Some(settlement) = self.settlement()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            self.seat.publish(settlement.sighting());
            runtime.spawn(settlement.persist(
                self.engine.clone(),
                self.seat.hand_on(),
                self.running.take(),
            ));
        }
    }
}

/// The last write of a claim.
struct Settlement {
    write: Write,
    /// What the claim was to replace. The key may hold it still, or again after a failover.
    earlier: Option<Bytes>,
}

impl Settlement {
    /// Returns whether it was written. If not, the key has passed to another owner.
    async fn send(&self, engine: &Engine) -> Result<bool, StoreError> {
        let mut found = engine.write(self.write.clone()).await?;
        // The claim itself may still be on its way, and land between these tries.
        for over in [&self.earlier, &self.write.over] {
            if found.is_some() && found == *over {
                found = engine.write(Write { over: found, ..self.write.clone() }).await?;
            }
        }
        Ok(found.is_none())
    }

    /// Keeps trying for as long as the record would have lived.
    async fn persist(self, engine: Engine, _seat: Seat, _running: Option<Counted>) {
        let (id, start) = (self.write.id, Instant::now());
        let mut pause = Duration::from_millis(10);
        while let Err(cause) = self.send(&engine).await {
            if start.elapsed() >= self.write.keep {
                return tracing::error!(%id, %cause, "a key's outcome expired unsaved");
            }
            tracing::debug!(%id, %cause, "a key's outcome is not saved yet");
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }

    fn sighting(&self) -> Sighting {
        Sighting { record: self.write.value.clone(), lapsed: true }
    }
}
