//! The life of a key, from claim to settlement.
//!
//! ```text
//! nothing ──claim──▶ running ──save────▶ result ──ttl──▶ nothing
//!                    │     └──release──▶ freed, and as good as nothing
//!                    └─lease runs out──▶ lapsed: outcome unknown, unless `on_crash` says otherwise
//! ```
//!
//! The file follows that order:
//!
//! 1. [`Engine::begin`] writes a claim, or finds a record in the way and [judges](Claimant::judge) it.
//! 2. [`Claim::renew`] extends the lease while the body runs.
//! 3. [`Claim::flush`] settles the claim: it replaces it with a result, or frees the key.
//! 4. If the claim is dropped before that, as by a cancellation, a panic or a failed save, its `Drop`
//!    starts a task that repeats the [`PendingWrite`] until the store has it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::protection::{Cipher, Protector};
use super::record::{Binding, Owner, decrypt_payload};
use super::single_flight::{Leader, Observed};
use super::usage::Share;
use super::{
    ClaimRecord, Claimant, Details, Engine, Format, Front, Kept, OnCrash, Policy, Record, Request,
    Seed, Stage,
};
use crate::identity::{Caller, RecordSecret};
use crate::store::{FailureKind, Store, StoreError, Write};
use crate::{Error, Id};

// 1. Claiming

/// What a call has once it has asked for its key.
pub(crate) enum Begun<C> {
    /// The claim under which to run the body.
    Run(C),
    /// The payload of the key's result.
    Replay(Bytes),
}

/// How a claim reaches the store: by itself, or inside a transaction.
pub(super) trait ClaimWriter: Send {
    /// Writes `claim`'s record, or else returns what is in its way.
    fn write(
        &mut self,
        claim: &mut Claim,
    ) -> impl Future<Output = Result<Option<Observed>, Error>> + Send;
}

impl Engine {
    /// Claims the key, or waits for the result of the call that did.
    pub(crate) fn begin(
        self: &Arc<Self>,
        claimant: &Claimant<'_>,
    ) -> impl Future<Output = Result<Begun<Claim>, Error>> {
        self.begin_with(claimant, Directly)
    }

    pub(super) async fn begin_with(
        self: &Arc<Self>,
        claimant: &Claimant<'_>,
        mut writer: impl ClaimWriter,
    ) -> Result<Begun<Claim>, Error> {
        let id = claimant.id;
        // Only a finished result is trusted here. A claim may be stale, since its leader may hold a newer write.
        if let Some(record) = self.store.peek(id).or_else(|| self.cache.get(id))
            && let Some(Record::Result { .. }) = Record::decode(&record)
            && let Verdict::Replay(payload) = claimant.judge(&Observed::of(record))?
        {
            return Ok(Begun::Replay(payload));
        }
        let mut waiting = None;
        loop {
            let follower = match self.local.single_flight.lead_or_follow(id) {
                Err(follower) => follower,
                Ok(leader) => {
                    let mut claim = Claim::new(self, leader, claimant);
                    let seen = match claim.contend(claimant, &mut writer).await {
                        Ok(None) => return Ok(Begun::Run(claim)),
                        Ok(Some(seen)) => seen,
                        Err(error) => return Err(claim.fail(error)),
                    };
                    let mut leader = claim.leader.take();
                    drop(claim);
                    match claimant.judge(&seen) {
                        Ok(Verdict::Wait) if !claimant.policy.wait.is_zero() => {
                            self.poll_in_background(leader, seen)
                        }
                        verdict => {
                            leader.resign(|| Some(Ok(seen)));
                            return match verdict? {
                                Verdict::Replay(payload) => Ok(Begun::Replay(payload)),
                                _ => Err(Error::InProgress(id)),
                            };
                        }
                    }
                }
            };
            if let Some(payload) = Box::pin(self.follow(follower, claimant, &mut waiting)).await? {
                return Ok(Begun::Replay(payload));
            }
        }
    }
}

/// What a call does about the record that its key holds, unless it is refused.
pub(super) enum Verdict {
    Replay(Bytes),
    Wait,
    Take(Vacancy),
}

/// A key that can be claimed.
#[derive(Default)]
pub(super) struct Vacancy {
    /// The freed or lapsed record to replace, if the key holds one.
    pub(super) over: Option<Bytes>,
    pub(super) attempts: u64,
    /// The record is a lapsed claim.
    crashed: bool,
    /// A token's remaining lifetime, which freeing it again must not extend.
    lifetime: Option<Duration>,
    /// Set once an attempt may have derived a key. The key then stays bound to its request.
    pub(super) seed: Option<Seed>,
}

impl Claimant<'_> {
    pub(super) fn judge(&self, seen: &Observed) -> Result<Verdict, Error> {
        let Observed::Record(record, left) = seen else { return Ok(Verdict::Wait) };
        let take = |attempts, crashed: bool, seed| {
            let lifetime = (self.is_token && !crashed).then_some(*left);
            Verdict::Take(Vacancy { over: Some(record.clone()), attempts, crashed, lifetime, seed })
        };
        let unreadable = || Error::RecordUnreadable(self.id);
        let finished_with =
            |outcome: &str| Err(Error::NotReplayable { id: self.id, outcome: outcome.to_owned() });
        let decoded = Record::decode(record).ok_or_else(unreadable)?;
        let header = match decoded {
            Record::Freed { attempts, binding: None, .. } => {
                return Ok(take(attempts, false, None));
            }
            Record::Result { kept: Kept::Erased, .. } => {
                return finished_with("a result that has been erased");
            }
            _ => decoded.header().ok_or_else(unreadable)?,
        };
        let (protector, cipher) = self.recognize(&header)?;
        let seed = |stored: &[u8]| match stored {
            // In format 1, keys were derived from the claim's own digests.
            [] => Ok((header.request.format == Format::One && self.derives_keys)
                .then_some(header.request)),
            _ => Seed::decrypt(stored, &cipher).map(Some).ok_or_else(unreadable),
        };
        match decoded {
            Record::Freed { attempts, binding, .. } => {
                Ok(take(attempts, false, seed(binding.map_or(&[], |binding| binding.seed))?))
            }
            Record::Result { kept: Kept::Withheld, .. } => {
                finished_with("an answer that is shown only once")
            }
            Record::Result { payload: [], .. } => finished_with("a result that the store refused"),
            Record::Result { kept, payload, .. } => {
                let cipher =
                    if kept == Kept::KeylessPayload { protector.keyless_cipher() } else { cipher };
                decrypt_payload(record, payload, &cipher)
                    .map(Verdict::Replay)
                    .ok_or_else(unreadable)
            }
            Record::Claim(claim) => match claim.stage {
                Stage::Retryable => Ok(take(claim.attempt, false, seed(claim.seed)?)),
                _ if decoded.is_running(*left) => Ok(Verdict::Wait),
                Stage::Committed => finished_with("a commit"),
                _ if self.policy.on_crash == OnCrash::Refuse => Err(Error::OutcomeUnknown(self.id)),
                Stage::Started => Ok(take(claim.attempt, true, seed(claim.seed)?)),
            },
        }
    }
}

/// The right to run a body for one key. It is settled by `flush`, or else when it is dropped.
pub(crate) struct Claim {
    pub(super) engine: Arc<Engine>,
    pub(super) leader: Leader,
    /// Its place under `Limits::running`. `None` if that is reached, and the key is then only read.
    running: Option<Share>,
    front: Front,
    pub(crate) caller: Caller,
    pub(super) policy: Policy,
    pub(crate) request: Request,
    pub(crate) seed: Option<Seed>,
    pub(crate) secret: RecordSecret,
    protector: Protector,
    cipher: Cipher,
    pub(super) owner: Owner,
    pub(super) vacancy: Vacancy,
    /// The claim as written. Every later write names it, and so checks the owner.
    pub(super) record: Bytes,
    /// The lease and the time limit count from here.
    created: Instant,
    /// What `flush` or `Drop` will write.
    pub(crate) pending: PendingWrite,
}

/// What must be written to settle a claim, given how far its call has come.
#[derive(Clone)]
pub(crate) enum PendingWrite {
    /// The claim was not written, or is settled.
    Nothing,
    /// The claim may have been written, and no body ran under it: leave the key as it was found.
    Withdrawal,
    /// The body started, and has no result: let the claim lapse at once.
    Crash,
    /// The body ran, and may run again: free the key.
    Release,
    /// The body finished: save this record.
    Result(Bytes),
    /// The body failed at a step whose outcome is unknown: leave this claim, which names the step.
    Stuck(Bytes),
}

impl Claim {
    fn new(engine: &Arc<Engine>, leader: Leader, claimant: &Claimant<'_>) -> Self {
        let protector = engine.protector(claimant.id, claimant.request.format);
        Self {
            secret: claimant.secret,
            protector,
            cipher: protector.cipher(claimant.secret),
            engine: Arc::clone(engine),
            leader,
            running: engine.local.running.admit(claimant.caller, engine.limits.running),
            front: claimant.front,
            caller: claimant.caller,
            policy: claimant.policy,
            request: claimant.request,
            seed: None,
            owner: rand::random::<u128>().to_ne_bytes(),
            vacancy: Vacancy::default(),
            record: Bytes::new(),
            created: Instant::now(),
            pending: PendingWrite::Nothing,
        }
    }

    /// Tries to write the claim. Returns `None` once it is written, or else what is in its way.
    async fn contend(
        &mut self,
        claimant: &Claimant<'_>,
        writer: &mut impl ClaimWriter,
    ) -> Result<Option<Observed>, Error> {
        let Claimant { id, is_token, .. } = *claimant;
        let mut seen = if is_token { self.engine.look(id).await? } else { None };
        // Each further round means that another process changed the record meanwhile.
        for _ in 0..8 {
            let vacancy = match seen.as_ref().map(|seen| claimant.judge(seen)) {
                None if is_token => return Err(Error::TokenInvalid),
                None => Vacancy::default(),
                Some(Ok(Verdict::Take(vacancy))) => vacancy,
                Some(_) => return Ok(seen),
            };
            seen = match self.running {
                Some(_) => {
                    self.prepare(vacancy, claimant)?;
                    writer.write(self).await?
                }
                None => Some(self.read_when_too_many_run(vacancy).await?),
            };
            // A write does not say how long the record in its way has left.
            let needs_time_left = match &seen {
                None => {
                    self.leader.publish(Ok(Observed::of(self.record.clone())));
                    return Ok(None);
                }
                Some(Observed::Uncommitted) => false,
                Some(Observed::Record(record, _)) => {
                    is_token
                        || self.engine.cache.is_on()
                        || matches!(Record::decode(record), Some(Record::Claim(_)))
                }
            };
            if needs_time_left {
                seen = self.engine.look(id).await?;
            }
        }
        Ok(Some(Observed::Uncommitted))
    }

    /// Makes the record that would claim `vacancy`.
    fn prepare(&mut self, vacancy: Vacancy, claimant: &Claimant<'_>) -> Result<(), Error> {
        self.vacancy =
            Vacancy { attempts: (claimant.adjust_attempts)(vacancy.attempts), ..vacancy };
        self.seed = match self.vacancy.seed {
            None if claimant.derives_keys => Some(claimant.format_1.request(claimant)?),
            seed => seed,
        };
        let (header, masked_secret) = claimant.header(&self.protector, &self.cipher);
        let record = ClaimRecord {
            header,
            stage: Stage::Started,
            owner: self.owner,
            attempt: self.attempt(),
            ttl: self.policy.ttl,
            front: self.front,
            masked_secret,
            seed: &self.seed.map(|seed| seed.encrypt(&self.cipher)).unwrap_or_default(),
            details: &claimant.subject.details.encrypt(&self.protector),
        };
        self.record = record.encode();
        Ok(())
    }

    /// Makes another record from this claim's own.
    pub(super) fn rewrite(&self, rewrite: impl FnOnce(ClaimRecord<'_>) -> Bytes) -> Bytes {
        match Record::decode(&self.record) {
            Some(Record::Claim(claim)) => rewrite(claim),
            // `prepare` makes only claims.
            _ => self.record.clone(),
        }
    }

    /// Past `Limits::running` no key is claimed, but one that has a record still gets its answer.
    async fn read_when_too_many_run(&self, vacancy: Vacancy) -> Result<Observed, StoreError> {
        match self.engine.read(self.id()).await? {
            Some(entry) if vacancy.over.is_none() => Ok(Observed::of(entry.value)),
            _ => Err(StoreError::refused("too many bodies are running; see `Limits::running`")),
        }
    }

    /// Gives up because of `error`, which the duplicates share if nothing is left to undo.
    fn fail(mut self, error: Error) -> Error {
        if self.is_settled() {
            self.leader.resign(|| Some(Err(error.clone())));
        }
        error
    }

    /// The write that takes the vacancy with `value`.
    pub(super) fn write_over_vacancy(&self, value: Bytes, keep: Duration) -> Write {
        Write { over: self.vacancy.over.clone(), claim: true, ..self.write_over_claim(value, keep) }
    }

    /// The write that replaces this claim with `value`, and fails if the key has another owner.
    pub(super) fn write_over_claim(&self, value: Bytes, keep: Duration) -> Write {
        Write {
            may_block: self.front == Front::Lock,
            caller: self.caller,
            ..Write::replace(self.id(), self.record.clone(), value, keep)
        }
    }

    /// How long the store keeps a running claim. Once no more than `ttl` of that is left, it has lapsed.
    pub(super) fn lease_and_ttl(&self) -> Duration {
        self.policy.lease + self.policy.ttl
    }

    pub(crate) fn id(&self) -> Id {
        self.leader.id
    }

    pub(crate) fn attempt(&self) -> u64 {
        self.vacancy.attempts.saturating_add(1)
    }

    pub(crate) fn follows_crash(&self) -> bool {
        self.vacancy.crashed
    }
}

struct Directly;

impl ClaimWriter for Directly {
    async fn write(&mut self, claim: &mut Claim) -> Result<Option<Observed>, Error> {
        // Set first, because this future may be dropped while the write is on its way.
        claim.pending = PendingWrite::Withdrawal;
        let write = claim.write_over_vacancy(claim.record.clone(), claim.lease_and_ttl());
        let found = claim.engine.write(write).await;
        let is_unwritten =
            found.as_ref().map_or_else(|error| !error.is_uncertain(), Option::is_some);
        if is_unwritten {
            claim.pending = PendingWrite::Nothing;
        }
        Ok(found?.map(Observed::of))
    }
}

// 2. Running

impl Claim {
    /// When the body has used up `Limits::run_time`.
    pub(super) fn time_limit(&self) -> Instant {
        self.created + self.engine.limits.run_time
    }

    /// Renews the lease each time that a third of it has passed. It returns only if the key has passed
    /// to another owner. A [`LeaseKeeper`](super::LeaseKeeper) polls it beside the body.
    pub(super) async fn renew(&self) {
        let lease = self.policy.lease;
        let mut due = self.created + lease / 3;
        loop {
            sleep_until(due).await;
            let sent = Instant::now();
            let renewal = self.write_over_claim(self.record.clone(), self.lease_and_ttl());
            // A renewal that hangs must not hold up the next one.
            let renewed = timeout_at(sent + lease / 3, self.engine.write(renewal));
            due = match Box::pin(renewed).await {
                Ok(Ok(None)) => sent + lease / 3,
                Ok(Ok(Some(_))) => {
                    return tracing::warn!(id = %self.id(), "a running body lost its claim to a later attempt");
                }
                Ok(Err(_)) | Err(_) => sent + lease / 10,
            };
        }
    }

    /// Keeps the key for this request if it is freed, because the body has derived a key from it.
    pub(crate) fn bind(&mut self) {
        self.vacancy.seed = self.seed;
    }
}

// 3. Settling

impl Claim {
    /// The write that saves a payload, given in pieces. With none, it says that one was withheld.
    pub(crate) fn result(&self, payload: Option<&[&[u8]]>) -> PendingWrite {
        PendingWrite::Result(self.rewrite(|claim| match payload {
            Some(pieces) => claim.header.result(Kept::Payload, &self.cipher, pieces),
            None => claim.header.empty_result(Kept::Withheld),
        }))
    }

    /// The write that shows an operator which `step` holds this key up. The key can run again as it could
    /// before this attempt: after a crash, or because it was freed.
    pub(crate) fn stuck_on(&self, step: &str) -> PendingWrite {
        let stage = if self.follows_crash() { Stage::Started } else { Stage::Retryable };
        PendingWrite::Stuck(self.rewrite(|claim| {
            let add_step =
                |details: Details<'_>| Details { step, ..details }.encrypt(&self.protector);
            let details = &Details::decrypt(claim.details, &self.protector, add_step);
            ClaimRecord { stage, details, ..claim }.encode()
        }))
    }

    /// Tries the pending write once, and resigns as leader if the store answered. If it did not, `Drop`
    /// goes on trying.
    pub(crate) async fn flush(&mut self) {
        if let Some(mut settlement) = self.settlement()
            && let Ok(is_written) = settlement.send(&self.engine).await
        {
            // After a withdrawal the duplicates have nothing to learn, and contend afresh.
            let is_news = is_written && !matches!(self.pending, PendingWrite::Withdrawal);
            self.pending = PendingWrite::Nothing;
            self.leader.resign(|| is_news.then(|| Ok(settlement.observed())));
        }
    }

    pub(crate) fn is_settled(&self) -> bool {
        matches!(self.pending, PendingWrite::Nothing)
    }

    /// Gives `error` to the duplicates that are waiting, so that they do not each try in turn.
    pub(crate) fn share_refusal(&self, error: &Error) {
        self.leader.publish(Err(error.clone()));
    }

    /// The pending write, as the record to store.
    fn settlement(&self) -> Option<Settlement> {
        let ttl = self.policy.ttl;
        let Vacancy { over, attempts, .. } = &self.vacancy;
        let (value, keep) = match &self.pending {
            PendingWrite::Nothing => return None,
            PendingWrite::Result(record) | PendingWrite::Stuck(record) => (record.clone(), ttl),
            // Rewriting the claim without the lease's extra time marks it as lapsed.
            PendingWrite::Crash => (self.record.clone(), ttl),
            PendingWrite::Release => self.freed(self.attempt()),
            PendingWrite::Withdrawal => match (over, over.as_deref().and_then(Record::decode)) {
                (Some(stuck), Some(Record::Claim(claim))) => (stuck.clone(), claim.ttl),
                _ => self.freed(*attempts),
            },
        };
        Some(Settlement { write: self.write_over_claim(value, keep), earlier: over.clone() })
    }

    /// The record of a freed key, and how long to keep it.
    pub(super) fn freed(&self, attempts: u64) -> (Bytes, Duration) {
        let freed = self.rewrite(|ClaimRecord { header, owner, seed, .. }| {
            let binding = self.vacancy.seed.map(|_| Binding { header, seed });
            Record::Freed { owner, attempts, binding }.encode()
        });
        (freed, self.time_left_if_freed())
    }

    pub(super) fn time_left_if_freed(&self) -> Duration {
        self.vacancy.lifetime.unwrap_or(self.lease_and_ttl())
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
    async fn send(&mut self, engine: &Engine) -> Result<bool, StoreError> {
        let error = match self.send_as_it_is(engine).await {
            Ok(is_written) => return Ok(is_written),
            Err(error) => error,
        };
        // Try without the payload. If that fails too, the payload was not the cause, so keep it for the next try.
        let write = without_result(self.write.clone(), error)?;
        let shorter = Self { write, earlier: self.earlier.clone() };
        let is_written = Box::pin(shorter.send_as_it_is(engine)).await?;
        *self = shorter;
        Ok(is_written)
    }

    async fn send_as_it_is(&self, engine: &Engine) -> Result<bool, StoreError> {
        let mut found = engine.write(self.write.clone()).await?;
        // The claim itself may still be on its way, and land between these tries.
        for over in [&self.earlier, &self.write.over] {
            if found.is_some() && found == *over {
                found = engine.write(Write { over: found, ..self.write.clone() }).await?;
            }
        }
        Ok(found.is_none())
    }

    fn observed(&self) -> Observed {
        Observed::Record(self.write.value.clone(), self.write.keep)
    }
}

/// If `error` refuses a result for good, gives a write that says only that there was one.
pub(super) fn without_result(write: Write, error: StoreError) -> Result<Write, StoreError> {
    match Record::decode(&write.value) {
        Some(Record::Result { header, payload: [_, ..], .. })
            if error.kind() == FailureKind::Permanent =>
        {
            tracing::warn!(id = %write.id, cause = %error, "the store refuses a result, so idem tries to record only that there was one");
            Ok(Write { value: header.empty_result(Kept::Payload), ..write })
        }
        _ => Err(error),
    }
}

// 4. A claim that is dropped unsettled

impl Drop for Claim {
    fn drop(&mut self) {
        // With no runtime left, the claim stays as it is, and lapses when its lease runs out.
        if let Some(settlement) = self.settlement()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            // The task stays the key's leader, so duplicates in this process get their answer at once.
            self.leader.publish(Ok(settlement.observed()));
            let leader = self.leader.take();
            let running = self.running.take();
            let engine = Arc::clone(&self.engine);
            runtime.spawn(async move {
                settlement.send_until_written(&engine).await;
                drop((leader, running));
            });
        }
    }
}

impl Settlement {
    /// Keeps trying for as long as the record would have lived. Even a permanent failure ends when
    /// someone mends its cause.
    async fn send_until_written(mut self, engine: &Engine) {
        let _unsaved = engine.local.unsaved.admit(self.write.caller, usize::MAX);
        let id = self.write.id;
        let start = Instant::now();
        let mut pause = Duration::from_millis(10);
        while let Err(cause) = self.send(engine).await {
            if start.elapsed() >= self.write.keep {
                return tracing::error!(%id, %cause, "a key's outcome expired unsaved");
            }
            tracing::debug!(%id, %cause, "a key's outcome is not saved yet");
            sleep(pause).await;
            let longest = if cause.kind() == FailureKind::Transient { 500 } else { 5000 };
            pause = (pause * 2).min(Duration::from_millis(longest));
        }
    }
}
