//! The life of a key. The engine knows neither HTTP nor any backend.
//!
//! ```text
//! nothing ──claim──▶ running ──finish──▶ result ──ttl──▶ nothing
//!                    │     └──free────▶ freed, and as good as nothing
//!                    └─lease runs out─▶ lapsed: outcome unknown, unless `on_crash` says otherwise
//! ```
//!
//! A front end calls [`Engine::begin`], and gets either a result to replay or a [`Claim`] under
//! which to run its body.

mod backend;
mod cache;
mod claim;
mod gate;
mod record;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub(crate) use self::cache::Cache;
pub(crate) use self::claim::Claim;
use self::claim::Vacancy;
use self::gate::{Counted, Gate, News, Seat, Sighting};
pub(crate) use self::record::{Record, Request};
use crate::store::{Store, StoreError};
use crate::{Error, Id, Limits};

/// How an operation treats its keys.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub ttl: Duration,
    pub wait: Duration,
    pub lease: Duration,
    pub on_crash: OnCrash,
}

/// What a retry does with a lapsed claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCrash {
    Refuse,
    /// Take it over, to run the body again or to ask the application first.
    TakeOver,
}

/// One call with a key.
pub(crate) struct Call<'a> {
    pub(crate) id: Id,
    pub(crate) request: Request,
    pub(crate) operation: &'a str,
    pub(crate) policy: Policy,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each first request an allocation")]
pub(crate) enum Begun<'e> {
    Run(Claim<'e>),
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
    fn judge(&self, seen: &Sighting) -> Result<Verdict, Error> {
        let take =
            |attempts, crashed| Vacancy { over: Some(seen.record.clone()), attempts, crashed };
        match Record::decode(&seen.record).ok_or(Error::RecordUnreadable(self.id))? {
            Record::Freed { attempts, .. } => Ok(Verdict::Take(take(attempts, false))),
            Record::Claim { request, .. } | Record::Result { request, .. }
                if request != self.request =>
            {
                Err(if request.caller == self.request.caller {
                    Error::KeyReused(self.id)
                } else {
                    Error::CallerMismatch(self.id)
                })
            }
            Record::Result { payload, .. } => Ok(Verdict::Replay(seen.record.slice_ref(payload))),
            Record::Claim { .. } if !seen.lapsed => Ok(Verdict::Wait),
            Record::Claim { attempt, .. } => match self.policy.on_crash {
                OnCrash::Refuse => Err(Error::OutcomeUnknown(self.id)),
                OnCrash::TakeOver => Ok(Verdict::Take(take(attempt, true))),
            },
        }
    }
}

#[derive(Clone)]
pub(crate) struct Engine {
    store: Arc<dyn backend::Backend>,
    gate: Arc<Gate>,
    pub(crate) cache: Cache,
    pub(crate) limits: Limits,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        let (store, gate) = (Arc::new(store), Arc::new(Gate::new()));
        Self { store, gate, cache: Cache::default(), limits: Limits::default() }
    }

    /// Claims the call's key, or waits for the result of the call that did.
    pub(crate) async fn begin(&self, call: &Call<'_>) -> Result<Begun<'_>, Error> {
        if let Some(record) = self.cache.get(call.id)
            && let Verdict::Replay(payload) = call.judge(&Sighting::of(record))?
        {
            return Ok(Begun::Replay(payload));
        }
        let mut waiting = None;
        loop {
            let news = match self.gate.enter(call.id) {
                Err(news) => news,
                Ok(seat) => {
                    let mut claim = Claim::new(self, seat, call);
                    let seen = match self.contend(&mut claim, call).await {
                        Ok(None) => return Ok(Begun::Run(claim)),
                        Ok(Some(seen)) => seen,
                        Err(error) => return Err(claim.fail(error)),
                    };
                    let mut seat = claim.concede();
                    match call.judge(&seen) {
                        Ok(Verdict::Wait) if !call.policy.wait.is_zero() => self.watch(seat, seen),
                        verdict => {
                            seat.leave(|| Some(Ok(seen)));
                            return match verdict? {
                                Verdict::Replay(payload) => Ok(Begun::Replay(payload)),
                                _ => Err(Error::InProgress(call.id)),
                            };
                        }
                    }
                }
            };
            if let Some(payload) = Box::pin(self.listen(news, call, &mut waiting)).await? {
                return Ok(Begun::Replay(payload));
            }
        }
    }

    /// Tries to write the claim. Returns `None` once it is written, or else what is in its way.
    async fn contend(
        &self,
        claim: &mut Claim<'_>,
        call: &Call<'_>,
    ) -> Result<Option<Sighting>, Error> {
        let mut vacancy = Vacancy::default();
        // Each further round means that another process changed the record under us.
        for _ in 0..8 {
            let Some(record) = claim.stake(std::mem::take(&mut vacancy), call).await? else {
                return Ok(None);
            };
            let needs_clock =
                self.cache.is_on() || matches!(Record::decode(&record), Some(Record::Claim { .. }));
            let seen =
                if needs_clock { self.look(call.id).await? } else { Some(Sighting::of(record)) };
            let Some(seen) = seen else { continue };
            match call.judge(&seen) {
                Ok(Verdict::Take(next)) => vacancy = next,
                _ => return Ok(Some(seen)),
            }
        }
        Err(Error::InProgress(call.id))
    }

    /// Reads a record along with the store's clock.
    async fn look(&self, id: Id) -> Result<Option<Sighting>, StoreError> {
        let asked = Instant::now();
        let Some(entry) = self.read(id).await? else { return Ok(None) };
        let mut lapsed = false;
        match Record::decode(&entry.value) {
            Some(Record::Claim { ttl, .. }) => lapsed = entry.expires_in <= ttl,
            Some(Record::Result { .. }) => {
                self.cache.put(id, &entry.value, asked, entry.expires_in)
            }
            _ => {}
        }
        Ok(Some(Sighting { record: entry.value, lapsed }))
    }

    /// Polls a claim that another process holds, once for all its duplicates in this one.
    fn watch(&self, mut seat: Seat, claim: Sighting) -> watch::Receiver<News> {
        let (engine, start, news) = (self.clone(), Instant::now(), seat.listen());
        seat.publish(claim.clone());
        tokio::spawn(async move {
            while seat.has_listeners() {
                let pause = start.elapsed() / 16;
                sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100))).await;
                match engine.look(seat.id).await.map_err(Error::from).transpose() {
                    Some(Ok(seen)) if seen.record == claim.record && !seen.lapsed => {}
                    news => return seat.leave(|| news),
                }
            }
        });
        news
    }

    /// Follows the call that has the key's seat. Returns its result, or `None` if it left without.
    async fn listen(
        &self,
        mut news: watch::Receiver<News>,
        call: &Call<'_>,
        waiting: &mut Option<(Instant, Counted)>,
    ) -> Result<Option<Bytes>, Error> {
        let stalled =
            || Error::from(StoreError::refused("an earlier call with this key is stalled"));
        loop {
            let seen = news.borrow_and_update().clone().transpose()?;
            let (deadline, refusal) = match seen.map(|seen| call.judge(&seen)).transpose()? {
                Some(Verdict::Replay(payload)) => return Ok(Some(payload)),
                // The store has yet to answer the holder, or to take its release of the key.
                None | Some(Verdict::Take(_)) => {
                    (Instant::now() + self.limits.store_timeout, stalled())
                }
                Some(Verdict::Wait) => (self.deadline(call, waiting)?, Error::InProgress(call.id)),
            };
            match timeout_at(deadline, news.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => return Ok(None),
                Err(_) => return Err(refusal),
            }
        }
    }

    /// When a duplicate stops waiting. It counts as waiting from the first time it asks.
    fn deadline(
        &self,
        call: &Call<'_>,
        waiting: &mut Option<(Instant, Counted)>,
    ) -> Result<Instant, Error> {
        if waiting.is_none() && !call.policy.wait.is_zero() {
            let counted = self.gate.waiting.admit(self.limits.waiting);
            *waiting = counted.map(|counted| (Instant::now() + call.policy.wait, counted));
        }
        let deadline = waiting.as_ref().map(|(deadline, _)| *deadline);
        deadline.filter(|deadline| *deadline > Instant::now()).ok_or(Error::InProgress(call.id))
    }

    pub(crate) async fn drain(&self, limit: Duration) -> usize {
        let emptied = async {
            while self.gate.len() > 0 {
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(limit, emptied).await.map_or_else(|_| self.gate.len(), |()| 0)
    }
}
