//! Locks: keys that every holder frees, and that any caller may take over once they lapse. A lock's
//! count of attempts is its fencing number.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Begun, Claim, ClaimRecord, Claimant, Engine, Format1, Front, OnCrash, PendingWrite, Policy,
    Record, Request, Subject, TransactionClaim,
};
use crate::identity::{ANY, Caller, RecordSecret};
use crate::store::{Entry, StoreError, Write};
use crate::{Error, Id};

/// How long a free lock remembers its fencing number.
const MEMORY: Duration = Duration::from_secs(3600);

/// The number that the next holder's must exceed. The clock carries it past the record's expiry,
/// so clocks would have to differ by [`MEMORY`] to make it fall.
fn last_fence(recorded: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    recorded.max(now.as_micros().try_into().unwrap_or_default())
}

impl Format1 for Request {
    fn request(&self, _: &Claimant<'_>) -> Result<Request, Error> {
        Ok(*self)
    }
}

/// A lock that is held. Dropping it frees it in the background.
pub(crate) struct Lock(pub(super) Claim);

impl Lock {
    pub(crate) fn id(&self) -> Id {
        self.0.id()
    }

    pub(crate) fn fence(&self) -> u64 {
        self.0.attempt()
    }

    pub(crate) async fn release(&mut self) {
        self.0.flush().await;
    }
}

impl Engine {
    /// Takes the lock `id`, within the policy's `wait`.
    pub(crate) async fn lock(
        self: &Arc<Self>,
        id: Id,
        caller: Caller,
        policy: Policy,
    ) -> Result<Lock, Error> {
        let mut place = self.local.lock_queues.join(id);
        let mut wait = policy.wait;
        // With a queue, a release wakes one waiter rather than all of them.
        if !place.try_reach_front() {
            let deadline = Instant::now() + wait;
            let _waiting =
                self.local.waiting.admit(caller, self.limits.waiting).ok_or(Error::Locked)?;
            timeout_at(deadline, place.reach_front()).await.map_err(|_| Error::Locked)?;
            wait = deadline.saturating_duration_since(Instant::now());
        }
        let policy = Policy { ttl: MEMORY, wait, on_crash: OnCrash::TakeOver, ..policy };
        let claimant = Claimant {
            id,
            // A lock has no result, and no digests.
            secret: RecordSecret(ANY),
            secrets: &self.secrets,
            front: Front::Lock,
            caller,
            is_token: false,
            request: Request::ANY,
            format_1: &Request::ANY,
            derives_keys: false,
            subject: Subject { operation: "lock", ..Subject::default() },
            policy,
            adjust_attempts: last_fence,
        };
        match self.begin(&claimant).await {
            Ok(Begun::Run(mut claim)) => {
                claim.pending = PendingWrite::Release;
                Ok(Lock(claim))
            }
            Ok(Begun::Replay(_)) => Err(Error::RecordUnreadable(id)),
            Err(Error::InProgress(_)) => Err(Error::Locked),
            Err(error) => Err(error),
        }
    }
}

impl TransactionClaim {
    /// Holds the row of the lock `id` until the transaction ends, and returns the fencing number.
    pub(crate) async fn lock(&self, id: Id) -> Result<u64, Error> {
        let engine = &self.claim.engine;
        let wait = self.claim.policy.wait;
        let mut transaction = self.transaction.lock().await;
        let held = timeout(wait + engine.limits.store_timeout, transaction.lock(id, wait)).await;
        let held = held.map_err(StoreError::refused)??.ok_or(Error::Locked)?;
        let recorded = match &held {
            None => 0,
            Some(Entry { value, expires_in }) => match Record::decode(value) {
                Some(claim) if claim.is_running(*expires_in) => return Err(Error::Locked),
                Some(
                    Record::Claim(ClaimRecord { attempt: fence, .. })
                    | Record::Freed { attempts: fence, .. },
                ) => fence,
                _ => return Err(Error::RecordUnreadable(id)),
            },
        };
        let fence = last_fence(recorded).saturating_add(1);
        let freed = Record::freed(fence).encode();
        let write = Write { over: held.map(|held| held.value), ..Write::claim(id, freed, MEMORY) };
        engine.limited("write", transaction.replace(write)).await?;
        Ok(fence)
    }
}
