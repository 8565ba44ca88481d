//! The steps of [`execute`](super::execute): admit a call, supervise its body, conclude and report.

#![expect(
    missing_docs,
    missing_debug_implementations,
    reason = "it is public only for generated code"
)]

use std::future::ready;
use std::mem;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join;
use tokio::time::{Instant, sleep};
use tracing::Span;

use super::attempt::{Attempt, AttemptFacts};
use super::supervisor::{Supervised, Supervisor};
use super::{Call, Ending, Grant, InProgress, PendingResult, Recorded, observe};
use crate::engine::{
    Begun, Claim, Claimant, LeaseKeeper, Lock, PendingWrite, Record, TransactionClaim,
};
use crate::identity::{ANY, Value};
use crate::payload::Payload;
use crate::store::{Store, StoreError};
use crate::{Error, Id};

/// The longest that a call waits for another's claim to be withdrawn.
const WITHDRAWAL_TIME: Duration = Duration::from_secs(1);

/// One call on its way through `execute`, and what it holds.
pub struct Execution<'a> {
    call: &'a Call<'a>,
    span: Span,
    claim: HeldKey,
    /// A lock inside a transaction is the transaction's, and is not here.
    lock: Option<Box<Lock>>,
    attempt: Option<Attempt>,
    /// What to report if the call is not refused.
    outcome: Option<&'static str>,
}

#[expect(clippy::large_enum_variant, reason = "the usual claim needs no allocation")]
enum HeldKey {
    None,
    Leased(Claim),
    InTransaction(Box<TransactionClaim>),
}

impl HeldKey {
    fn claim(&mut self) -> Option<&mut Claim> {
        match self {
            Self::None => None,
            Self::Leased(claim) => Some(claim),
            Self::InTransaction(held) => Some(&mut held.claim),
        }
    }
}

pub enum Admission {
    Run(Grant),
    Replay(Id, Bytes),
    Refuse(Error),
}

/// Polls `$future` on the stack if `$may_be_ready`, and boxes it only if it has to wait. It is then
/// started again, so it must be safe to drop and repeat.
///
/// The box also hides the future's type, which rustc would otherwise prove `Send` again for each body.
macro_rules! ready_or_boxed {
    ($may_be_ready:expr, $future:expr) => {
        match if $may_be_ready { $future.now_or_never() } else { None } {
            Some(output) => ready(output).left_future(),
            None => $future.boxed().right_future(),
        }
    };
}

impl<'a> Execution<'a> {
    pub fn new(call: &'a Call<'a>) -> Self {
        let span = observe::span(call.operation);
        Self { call, span, claim: HeldKey::None, lock: None, attempt: None, outcome: None }
    }

    /// Whether the store answers at once, and the call wants nothing but its key.
    fn may_be_ready(&self) -> bool {
        let Call { idem, options, barrier, .. } = self.call;
        idem.engine().store.answers_at_once()
            && options.lock.is_none()
            && options.transaction.is_none()
            && barrier.is_none()
    }

    /// Claims the call's key and takes its lock, or finds its result.
    pub fn admit(&mut self) -> impl Future<Output = Admission> {
        ready_or_boxed!(self.may_be_ready(), self.acquire_and_start())
    }

    async fn acquire_and_start(&mut self) -> Admission {
        let acquired = self.acquire().await;
        if let Some(barrier) = self.call.barrier {
            Box::pin(barrier.wait()).await;
        }
        match acquired {
            Ok(Acquired::All { key, fence }) => Admission::Run(self.start(key, fence)),
            Ok(Acquired::Result(id, payload)) => {
                self.outcome = Some("replayed");
                Admission::Replay(id, payload)
            }
            Err(error) => Admission::Refuse(error),
        }
    }

    async fn acquire(&mut self) -> Result<Acquired<'a>, Error> {
        let call = self.call;
        let resource = call.options.lock.as_ref().map(Result::as_ref);
        let lock = resource.transpose().map_err(Error::clone)?.map(Id::of_lock);
        let key = call.key()?;
        if let Some(claimant) = call.claimant(&key)? {
            observe::identify(&self.span, claimant.id);
            let mut begun = self.claim_key(&claimant).await;
            if call.awaits_withdrawal && is_mismatch(&begun) {
                begun = Box::pin(self.await_withdrawal(&claimant, begun)).await;
            }
            if let Some(payload) = begun? {
                return Ok(Acquired::Result(claimant.id, payload));
            }
        }
        let fence = match lock {
            Some(lock) => Some(Box::pin(self.lock_or_withdraw(lock)).await?),
            None => None,
        };
        Ok(Acquired::All { key, fence })
    }

    /// Claims the key, or else returns the payload of its result.
    async fn claim_key(&mut self, claimant: &Claimant<'_>) -> Result<Option<Bytes>, Error> {
        let engine = self.call.idem.engine();
        self.claim = match self.call.options.transaction {
            None => match engine.begin(claimant).await? {
                Begun::Run(claim) => HeldKey::Leased(claim),
                Begun::Replay(payload) => return Ok(Some(payload)),
            },
            Some(connection) => {
                match Box::pin(engine.begin_in_transaction(claimant, connection)).await? {
                    Begun::Run(claim) => HeldKey::InTransaction(Box::new(claim)),
                    Begun::Replay(payload) => return Ok(Some(payload)),
                }
            }
        };
        Ok(None)
    }

    /// Asks again while the record in the way is not final.
    async fn await_withdrawal(
        &mut self,
        claimant: &Claimant<'_>,
        mut begun: Result<Option<Bytes>, Error>,
    ) -> Result<Option<Bytes>, Error> {
        let deadline = Instant::now() + WITHDRAWAL_TIME;
        let mut pause = Duration::from_millis(2);
        while is_mismatch(&begun) && Instant::now() < deadline {
            let entry = self.call.idem.engine().read(claimant.id).await?;
            let record = entry.as_ref().and_then(|entry| Record::decode(&entry.value));
            if let Some(Record::Result { .. }) = record {
                break;
            }
            sleep(pause.mul_f32(rand::random())).await;
            pause = (pause * 2).min(WITHDRAWAL_TIME / 10);
            begun = self.claim_key(claimant).await;
        }
        begun
    }

    /// Takes the lock `id`, and returns its fencing number. Failing leaves the key as it was found.
    async fn lock_or_withdraw(&mut self, id: Id) -> Result<u64, Error> {
        let Call { idem, options, .. } = self.call;
        let fence = if let HeldKey::InTransaction(held) = &self.claim {
            held.lock(id).await
        } else {
            let lock = idem.engine().lock(id, self.call.caller(), options.policy);
            let lock = self.lease_keeper().over(lock).await.unwrap_or(Err(Error::Locked));
            lock.map(|lock| self.lock.insert(Box::new(lock)).fence())
        };
        if fence.is_err() {
            self.settle(PendingWrite::Withdrawal).await?;
        }
        fence
    }

    /// From here on, the body may have had an effect.
    fn start(&mut self, key: Value<'_>, fence: Option<u64>) -> Grant {
        let call = self.call;
        let Call { idem, options, .. } = *call;
        self.outcome = Some(if self.holds_anything() { "ran" } else { "unprotected" });
        let mut transaction = None;
        match &mut self.claim {
            HeldKey::Leased(claim) => claim.pending = PendingWrite::Crash,
            HeldKey::InTransaction(held) => transaction = Some(held.transaction.clone()),
            HeldKey::None => {}
        }
        let has_key = !key.is_blank();
        let claim = self.claim.claim().map(|claim| &*claim);
        self.attempt = options.takes_attempt.then(|| {
            let is_in_transaction = transaction.is_some();
            let subject = call.subject(&key);
            let facts =
                AttemptFacts { idem, policy: options.policy, subject, fence, is_in_transaction };
            Attempt::new(facts, claim)
        });
        Grant {
            id: claim.map(Claim::id),
            has_key,
            follows_crash: claim.is_some_and(Claim::follows_crash),
            fence,
            attempt: self.attempt.clone(),
            transaction,
        }
    }

    fn holds_anything(&self) -> bool {
        !matches!(self.claim, HeldKey::None) || self.lock.is_some()
    }

    fn lease_keeper(&self) -> LeaseKeeper<'_> {
        let lease_keeper = match &self.claim {
            HeldKey::None => LeaseKeeper::default(),
            HeldKey::Leased(claim) => LeaseKeeper::of_key(claim),
            HeldKey::InTransaction(held) => LeaseKeeper::of_transaction(held),
        };
        match &self.lock {
            Some(lock) => lease_keeper.and_lock(lock),
            None => lease_keeper,
        }
    }

    pub fn supervise<'e, F>(&'e self, body: Pin<&'e mut F>) -> Supervised<'e, F> {
        Supervised { supervisor: self.supervisor(), body }
    }

    fn supervisor(&self) -> Supervisor<'_> {
        // With nothing to settle, a panic is the application's as usual.
        let catches_panics = self.call.catches_panics && self.holds_anything();
        Supervisor { lease_keeper: self.lease_keeper(), span: &self.span, catches_panics }
    }

    /// Settles the key and frees the lock, as the body's ending demands.
    pub async fn conclude<T>(&mut self, ending: Ending<T, Recorded>) -> Result<T, Error> {
        let stuck = self.stuck_write(&ending);
        let (pending, answer) = match ending {
            Ending::Done(answer, Recorded::Now(payload)) => (self.result(&payload), Ok(answer)),
            Ending::Done(answer, Recorded::Later { fallback, finish }) => {
                self.defer_result(fallback).boxed().await?.map(finish);
                return Ok(answer);
            }
            Ending::Failed(answer) => {
                self.bind_if_key_was_derived();
                (PendingWrite::Release, Ok(answer))
            }
            Ending::NoEffect(answer) => (PendingWrite::Release, Ok(answer)),
            Ending::NotStarted(answer) => {
                self.outcome = None;
                return self.withdraw_for_certain().boxed().await.map(|()| answer);
            }
            Ending::Refused(error) => (PendingWrite::Withdrawal, Err(error)),
            Ending::StillUnknown => {
                let error = self.outcome_unknown();
                self.claim.claim().inspect(|claim| claim.share_refusal(&error));
                (PendingWrite::Withdrawal, Err(error))
            }
            Ending::Interrupted => (PendingWrite::Crash, Err(self.outcome_unknown())),
        };
        self.settle_soon(stuck.unwrap_or(pending)).await.and(answer)
    }

    fn result(&mut self, payload: &Payload) -> PendingWrite {
        let pieces = payload.parts();
        let kept = self.call.options.replays.then_some(&pieces[..]);
        self.claim.claim().map_or(PendingWrite::Nothing, |claim| claim.result(kept))
    }

    /// If the body failed at a step whose outcome is unknown, the write that says so. After a crash that
    /// failure is not final, so that the body can resume once an operator has resolved the step.
    fn stuck_write<T>(&mut self, ending: &Ending<T, Recorded>) -> Option<PendingWrite> {
        let step = self.attempt.as_ref()?.0.stuck_step.get()?;
        let claim = self.claim.claim()?;
        let is_stuck = match ending {
            Ending::Failed(_) => true,
            Ending::Done(_, Recorded::Now(payload)) => {
                claim.follows_crash() && payload.is_failure()
            }
            _ => false,
        };
        is_stuck.then(|| claim.stuck_on(step))
    }

    fn bind_if_key_was_derived(&mut self) {
        if let Some(claim) = self.claim.claim()
            && self.attempt.as_ref().is_some_and(Attempt::has_derived_key)
        {
            claim.bind();
        }
    }

    fn outcome_unknown(&mut self) -> Error {
        let id = self.claim.claim().map(|claim| claim.id());
        Error::OutcomeUnknown(
            id.or(self.lock.as_deref().map(Lock::id)).unwrap_or(Id::from_bytes(ANY)),
        )
    }

    fn settle_soon(&mut self, pending: PendingWrite) -> impl Future<Output = Result<(), Error>> {
        ready_or_boxed!(self.may_be_ready(), self.settle(pending.clone()))
    }

    /// Only a transaction can fail to settle. A write that the store misses is repeated once the claim
    /// is dropped.
    async fn settle(&mut self, pending: PendingWrite) -> Result<(), Error> {
        match (&mut self.claim, &mut self.lock) {
            (HeldKey::InTransaction(held), _) => return Box::pin(held.settle(pending)).await,
            (HeldKey::Leased(claim), None) => {
                claim.pending = pending;
                claim.flush().await;
            }
            (HeldKey::Leased(claim), Some(lock)) => {
                claim.pending = pending;
                Box::pin(join(claim.flush(), lock.release())).await;
            }
            (HeldKey::None, Some(lock)) => lock.release().await,
            (HeldKey::None, None) => {}
        }
        Ok(())
    }

    async fn withdraw_for_certain(&mut self) -> Result<(), Error> {
        self.settle(PendingWrite::Withdrawal).await?;
        match self.claim.claim().is_none_or(|claim| claim.is_settled()) {
            true => Ok(()),
            false => Err(StoreError::refused("a claim could not be withdrawn").into()),
        }
    }

    /// Commits the transaction or frees the lock, and gives up the claim for a result still to come.
    async fn defer_result(&mut self, fallback: Payload) -> Result<Option<PendingResult>, Error> {
        let fallback = self.result(&fallback);
        let mut claim = match mem::replace(&mut self.claim, HeldKey::None) {
            HeldKey::None => None,
            HeldKey::Leased(claim) => Some(claim),
            HeldKey::InTransaction(held) => Some(held.commit_without_result().await?),
        };
        if let Some(claim) = &mut claim {
            claim.pending = fallback;
        }
        if let Some(lock) = &mut self.lock {
            lock.release().await;
        }
        Ok(claim.map(|claim| PendingResult { claim, span: self.span.clone() }))
    }

    /// Counts and logs how the call ended.
    pub fn report(&self, refusal: Option<&Error>) {
        let label = self.call.source.label(self.call);
        let outcome = match (refusal, self.call.in_progress) {
            (None, _) => self.outcome,
            (Some(Error::InProgress(_)), InProgress::Accepted) => Some("accepted"),
            (Some(Error::InProgress(_)), InProgress::Repeated) => None,
            (Some(error), _) => return observe::refusal(&self.span, label, error),
        };
        outcome.inspect(|outcome| observe::outcome(&self.span, label, outcome));
    }
}

enum Acquired<'a> {
    /// The key had run, and this is its payload.
    Result(Id, Bytes),
    /// All that the body needs.
    All { key: Value<'a>, fence: Option<u64> },
}

fn is_mismatch<T>(begun: &Result<T, Error>) -> bool {
    matches!(begun, Err(Error::KeyReused(_) | Error::CallerMismatch(_)))
}
