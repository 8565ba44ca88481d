//! The life of a key. The engine knows neither HTTP nor any backend.
//!
//! ```text
//! nothing ──claim──▶ running ──finish──▶ result ──ttl──▶ nothing
//!                    │     └──free────▶ freed, and as good as nothing
//!                    └─lease runs out─▶ lapsed: outcome unknown, unless `on_crash` says otherwise
//! ```
//!
//! A front end calls [`Engine::begin`], and gets either a result to replay or a [`Claim`] under
//! which to run its body. A token is a key that starts out freed. A lock is a key that always ends
//! freed, and its count of attempts is the fencing number.

#![expect(missing_docs, reason = "it is public only for generated code")]

mod backend;
mod cache;
mod claim;
mod error;
mod lease_keeper;
pub(crate) mod limits;
mod lock;
mod lock_queue;
mod record;
mod settlement;
mod single_flight;
mod store_metrics;
mod usage;

use std::any::TypeId;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub(crate) use self::cache::Cache;
use self::claim::Vacancy;
pub(crate) use self::claim::{Claim, SharedTransaction};
pub use self::error::Error;
pub(crate) use self::lease_keeper::LeaseKeeper;
pub use self::limits::Limits;
use self::lock_queue::LockQueues;
pub(crate) use self::record::{Format, Front, Record, Request, Seed};
use self::single_flight::{Follower, Leader, Observed, SingleFlight};
use self::usage::{Share, Usage};
use crate::Id;
use crate::engine::limits::{CENTURY, positive};
use crate::identity::Caller;
use crate::store::{BoxedStore, Entry, Store, StoreError, Write};

/// How an operation treats its keys.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub ttl: Duration,
    pub wait: Duration,
    pub lease: Duration,
    pub on_crash: OnCrash,
}

impl Policy {
    pub const DEFAULT: Self = Self {
        ttl: Duration::from_secs(86_400),
        wait: Duration::from_secs(10),
        lease: Duration::from_secs(10),
        on_crash: OnCrash::Refuse,
    };

    // A builder takes any duration. These keep it to what a store and a timer can hold.
    pub(crate) fn with_ttl(self, ttl: Duration) -> Self {
        Self { ttl: positive(ttl), ..self }
    }

    pub(crate) fn with_wait(self, wait: Duration) -> Self {
        Self { wait: wait.min(CENTURY), ..self }
    }

    pub(crate) fn with_lease(self, lease: Duration) -> Self {
        Self { lease: positive(lease), ..self }
    }
}

/// What a retry does with a lapsed claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCrash {
    Refuse,
    /// Take it over, to run the body again or to ask the application first.
    TakeOver,
}

/// One call with a key.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) id: Id,
    pub(crate) front: Front,
    /// Whose share of each limit the call takes.
    pub(crate) caller: Caller,
    /// The key runs only if it was issued.
    pub(crate) is_token: bool,
    pub(crate) request: Request,
    pub(crate) format_1: &'a dyn Format1,
    /// The body can derive keys, so every attempt must have the first one's seed.
    pub(crate) derives_keys: bool,
    pub(crate) operation: &'a str,
    pub(crate) policy: Policy,
    /// The type of connection that the body takes, if the record commits in its transaction.
    pub(crate) transaction: Option<TypeId>,
}

/// Makes a call's digests by the rules of format 1. Few calls need them, so they are made on demand.
pub(crate) trait Format1: Sync {
    fn request(&self, call: &Call<'_>) -> Result<Request, Error>;
}

/// Counts the bytes that one request or stream holds in memory.
pub(crate) struct Buffer {
    share: Share,
    limit: usize,
}

impl Buffer {
    /// An HTTP body this small is not counted: `running` bounds those.
    pub(crate) const FREE_SIZE: usize = 1024;

    pub(crate) fn grow_to(&mut self, bytes: usize) -> Result<(), Error> {
        if self.share.grow_to(bytes, self.limit) {
            return Ok(());
        }
        Err(StoreError::refused("too many bytes are buffered; see `Limits::buffered`").into())
    }
}

pub(crate) enum Begun<'e> {
    Run(Box<Claim<'e>>),
    /// The payload of the key's result.
    Replay(Bytes),
}

/// What a call does about the record that its key holds, unless it is refused.
enum Verdict {
    Replay(Bytes),
    Wait,
    Take(Vacancy),
}

impl Call<'_> {
    fn judge(&self, seen: &Observed) -> Result<Verdict, Error> {
        let Observed::Record(record, left) = seen else { return Ok(Verdict::Wait) };
        let take = |attempts, crashed: bool, seed| {
            let lifetime = (self.is_token && !crashed).then_some(*left);
            Verdict::Take(Vacancy { over: Some(record.clone()), attempts, crashed, lifetime, seed })
        };
        let decoded = Record::decode(record).ok_or(Error::RecordUnreadable(self.id))?;
        if let Some(first) = decoded.request() {
            self.compare(first)?;
        }
        match decoded {
            Record::Freed { attempts, binding, .. } => {
                Ok(take(attempts, false, binding.map(|binding| binding.seed)))
            }
            Record::Result { payload: [], .. } => {
                let outcome = "a result that the store refused".to_owned();
                Err(Error::NotReplayable { id: self.id, outcome })
            }
            Record::Result { payload, .. } => Ok(Verdict::Replay(record.slice_ref(payload))),
            claim if claim.is_running(*left) => Ok(Verdict::Wait),
            Record::Claim { is_committed: true, .. } => {
                Err(Error::NotReplayable { id: self.id, outcome: "a commit".to_owned() })
            }
            Record::Claim { .. } if self.policy.on_crash == OnCrash::Refuse => {
                Err(Error::OutcomeUnknown(self.id))
            }
            Record::Claim { attempt, request, seed, .. } => {
                // In format 1, keys were derived from the claim's own digests.
                let is_seed = request.format == Format::One && self.derives_keys;
                Ok(take(attempt, true, if is_seed { Some(request) } else { seed }))
            }
        }
    }

    /// Refuses the call unless it repeats `first`, by the rules under which that was recorded.
    fn compare(&self, first: Request) -> Result<(), Error> {
        let is_current = first.format == self.request.format;
        let request = if is_current { self.request } else { self.format_1.request(self)? };
        if request.caller != first.caller {
            Err(Error::CallerMismatch(self.id))
        } else if request != first {
            Err(Error::KeyReused(self.id))
        } else {
            Ok(())
        }
    }
}

#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) store: BoxedStore,
    local: Arc<Local>,
    pub(crate) cache: Cache,
    pub(crate) limits: Limits,
}

/// What the calls of one engine share in this process.
struct Local {
    single_flight: SingleFlight,
    lock_queues: LockQueues,
    running: Arc<Usage>,
    waiting: Arc<Usage>,
    unsaved: Arc<Usage>,
    buffered: Arc<Usage>,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        let local = Arc::new(Local {
            single_flight: SingleFlight::new(),
            lock_queues: LockQueues::default(),
            running: Usage::new("idem_running"),
            waiting: Usage::new("idem_waiting"),
            unsaved: Usage::new("idem_unsaved"),
            buffered: Usage::new("idem_buffered_bytes"),
        });
        Self {
            store: BoxedStore::new(store),
            local,
            cache: Cache::default(),
            limits: Limits::default(),
        }
    }

    /// Claims the call's key, or waits for the result of the call that did.
    pub(crate) async fn begin(&self, call: &Call<'_>) -> Result<Begun<'_>, Error> {
        // Only a result is used here. A claim may be about to be replaced, which only its leader knows.
        if let Some(record) = self.store.peek(call.id).or_else(|| self.cache.get(call.id))
            && let Some(Record::Result { .. }) = Record::decode(&record)
            && let Verdict::Replay(payload) = call.judge(&Observed::of(record))?
        {
            return Ok(Begun::Replay(payload));
        }
        let mut waiting = None;
        loop {
            let follower = match self.local.single_flight.lead_or_follow(call.id) {
                Err(follower) => follower,
                Ok(leader) => {
                    let mut claim = Claim::new(self, leader, call);
                    let seen = match self.contend(&mut claim, call).await {
                        Ok(None) => return Ok(Begun::Run(claim)),
                        Ok(Some(seen)) => seen,
                        Err(error) => return Err(claim.fail(error)),
                    };
                    let mut leader = claim.concede();
                    drop(claim);
                    match call.judge(&seen) {
                        Ok(Verdict::Wait) if !call.policy.wait.is_zero() => {
                            self.poll_in_background(leader, seen)
                        }
                        verdict => {
                            leader.resign(|| Some(Ok(seen)));
                            return match verdict? {
                                Verdict::Replay(payload) => Ok(Begun::Replay(payload)),
                                _ => Err(Error::InProgress(call.id)),
                            };
                        }
                    }
                }
            };
            if let Some(payload) = Box::pin(self.follow(follower, call, &mut waiting)).await? {
                return Ok(Begun::Replay(payload));
            }
        }
    }

    /// Tries to write the claim. Returns `None` once it is written, or else what is in its way.
    async fn contend(
        &self,
        claim: &mut Claim<'_>,
        call: &Call<'_>,
    ) -> Result<Option<Observed>, Error> {
        let is_token = call.is_token;
        let mut seen = if is_token { Box::pin(self.look(call.id)).await? } else { None };
        // Each further round means that another process changed the record under us.
        for _ in 0..8 {
            let vacancy = match seen.as_ref().map(|seen| call.judge(seen)) {
                None if is_token => return Err(Error::TokenInvalid),
                None => Vacancy::default(),
                Some(Ok(Verdict::Take(vacancy))) => vacancy,
                Some(_) => return Ok(seen),
            };
            seen = claim.acquire(vacancy, call).await?;
            let needs_clock = match &seen {
                None => return Ok(None),
                Some(Observed::Uncommitted) => false,
                Some(Observed::Record(record, _)) => {
                    is_token
                        || self.cache.is_on()
                        || matches!(Record::decode(record), Some(Record::Claim { .. }))
                }
            };
            if needs_clock {
                seen = Box::pin(self.look(call.id)).await?;
            }
        }
        Ok(Some(Observed::Uncommitted))
    }

    /// Reads a record along with the store's clock.
    async fn look(&self, id: Id) -> Result<Option<Observed>, StoreError> {
        let asked = Instant::now();
        let Some(entry) = self.read(id).await? else { return Ok(None) };
        if let Some(Record::Result { .. }) = Record::decode(&entry.value) {
            self.cache.put(id, &entry.value, asked, entry.expires_in);
        }
        Ok(Some(Observed::Record(entry.value, entry.expires_in)))
    }

    /// Starts a task that leads for a key that another process has claimed. It polls the store until
    /// the claim changes, for as long as any duplicate follows it.
    fn poll_in_background(&self, mut leader: Leader, held: Observed) -> Follower {
        leader.publish(Ok(held.clone()));
        let follower = leader.subscribe();
        let engine = self.clone();
        let start = Instant::now();
        tokio::spawn(async move {
            // A rollback leaves nothing to read, so the only way to look is to claim again.
            let Observed::Record(claim, _) = held else {
                return sleep(Duration::from_millis(20)).await;
            };
            let is_running =
                |left| Record::decode(&claim).is_some_and(|claim| claim.is_running(left));
            while leader.has_followers() {
                let pause = start.elapsed() / 16;
                sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100))).await;
                match engine.look(leader.id).await.map_err(Error::from).transpose() {
                    Some(Ok(Observed::Record(record, left)))
                        if record == claim && is_running(left) => {}
                    changed => return leader.resign(|| changed),
                }
            }
        });
        follower
    }

    /// Waits on the key's leader. Returns the key's result, or `None` if the leader resigned with none.
    async fn follow(
        &self,
        mut follower: Follower,
        call: &Call<'_>,
        waiting: &mut Option<(Instant, Share)>,
    ) -> Result<Option<Bytes>, Error> {
        loop {
            let seen = follower.borrow_and_update().clone().transpose()?;
            let (deadline, is_running) = match seen.map(|seen| call.judge(&seen)).transpose()? {
                Some(Verdict::Replay(payload)) => return Ok(Some(payload)),
                Some(Verdict::Wait) => (self.deadline(call, waiting)?, true),
                // The store has yet to answer the leader, or to take its release of the key.
                None | Some(Verdict::Take(_)) => {
                    (Instant::now() + self.limits.store_timeout, false)
                }
            };
            match timeout_at(deadline, follower.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => return Ok(None),
                Err(_) if is_running => return Err(Error::InProgress(call.id)),
                Err(_) => {
                    return Err(
                        StoreError::refused("an earlier call with this key is stalled").into()
                    );
                }
            }
        }
    }

    /// When a duplicate stops waiting. It counts as waiting from the first time it asks.
    fn deadline(
        &self,
        call: &Call<'_>,
        waiting: &mut Option<(Instant, Share)>,
    ) -> Result<Instant, Error> {
        if waiting.is_none() && !call.policy.wait.is_zero() {
            let share = self.local.waiting.admit(call.caller, self.limits.waiting);
            *waiting = share.map(|share| (Instant::now() + call.policy.wait, share));
        }
        let deadline = waiting.as_ref().map(|(deadline, _)| *deadline);
        deadline.filter(|deadline| *deadline > Instant::now()).ok_or(Error::InProgress(call.id))
    }

    /// Makes `id` a token that one call may claim within `lifetime`.
    pub(crate) async fn issue(
        &self,
        id: Id,
        caller: Caller,
        lifetime: Duration,
    ) -> Result<(), StoreError> {
        let issued = Record::freed(0).encode();
        self.write(Write { caller, ..Write::claim(id, issued, lifetime) }).await.map(drop)
    }

    /// Gives a result or a lapsed claim another `ttl` to live.
    pub(crate) async fn prolong(
        &self,
        id: Id,
        caller: Caller,
        ttl: Duration,
    ) -> Result<(), StoreError> {
        let Some(Entry { value, expires_in }) = self.read(id).await? else { return Ok(()) };
        if expires_in < ttl {
            self.write(Write { caller, ..Write::replace(id, value.clone(), value, ttl) }).await?;
        }
        Ok(())
    }

    /// The largest result that is recorded, in bytes.
    pub(crate) fn max_result_size(&self) -> usize {
        // A record also has its digests, and a response its headers.
        self.limits.stored_size.min(self.store.max_value_size().saturating_sub(2048))
    }

    /// An empty share of the bytes that requests and streams may hold.
    pub(crate) fn buffer(&self, caller: Caller) -> Buffer {
        Buffer { share: self.local.buffered.share(caller), limit: self.limits.buffered }
    }

    pub(crate) async fn drain(&self, limit: Duration) -> usize {
        let emptied = async {
            while self.local.single_flight.len() > 0 {
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(limit, emptied).await.map_or_else(|_| self.local.single_flight.len(), |()| 0)
    }
}
