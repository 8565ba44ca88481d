//! Locks: keys that every holder frees, and that any caller may take over once they lapse.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Begun, Call, Claim, Engine, Format1, Front, OnCrash, Policy, Record, Request, SharedTransaction,
};
use crate::identity::Caller;
use crate::store::{Entry, StoreError, Write};
use crate::{Error, Id};

/// How long a free lock remembers its fencing number.
const MEMORY: Duration = Duration::from_secs(3600);

/// The number that the next holder's must exceed. The clock carries it past the record's expiry,
/// so clocks would have to differ by [`MEMORY`] to make it fall.
pub(super) fn last_fence(recorded: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    recorded.max(now.as_micros().try_into().unwrap_or_default())
}

impl Format1 for Request {
    fn request(&self, _: &Call<'_>) -> Result<Request, Error> {
        Ok(*self)
    }
}

impl Engine {
    /// Takes the lock `id`, within the policy's `wait`. Its fencing number is the claim's attempt.
    pub(crate) async fn lock(
        &self,
        id: Id,
        caller: Caller,
        policy: Policy,
    ) -> Result<Box<Claim<'_>>, Error> {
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
        let call = Call {
            id,
            front: Front::Lock,
            caller,
            is_token: false,
            request: Request::ANY,
            format_1: &Request::ANY,
            derives_keys: false,
            operation: "lock",
            policy,
            transaction: None,
        };
        match self.begin(&call).await {
            Ok(Begun::Run(claim)) => Ok(claim),
            Ok(Begun::Replay(_)) => Err(Error::RecordUnreadable(id)),
            Err(Error::InProgress(_)) => Err(Error::Locked),
            Err(error) => Err(error),
        }
    }

    /// Holds the lock's row until the transaction ends.
    async fn lock_row(
        &self,
        id: Id,
        transaction: &SharedTransaction,
        wait: Duration,
    ) -> Result<u64, Error> {
        let mut transaction = transaction.lock().await;
        let held = timeout(wait + self.limits.store_timeout, transaction.lock(id, wait)).await;
        let held = held.map_err(StoreError::refused)??.ok_or(Error::Locked)?;
        let recorded = match &held {
            None => 0,
            Some(Entry { value, expires_in }) => match Record::decode(value) {
                Some(claim) if claim.is_running(*expires_in) => return Err(Error::Locked),
                Some(
                    Record::Claim { attempt: fence, .. } | Record::Freed { attempts: fence, .. },
                ) => fence,
                _ => return Err(Error::RecordUnreadable(id)),
            },
        };
        let fence = last_fence(recorded).saturating_add(1);
        let freed = Record::freed(fence).encode();
        let write = Write { over: held.map(|held| held.value), ..Write::claim(id, freed, MEMORY) };
        self.limited("write", transaction.replace(write)).await?;
        Ok(fence)
    }
}

impl Claim<'_> {
    /// Takes the lock `id` for the body, and returns its fencing number. Failing frees the key.
    pub(crate) async fn lock(&mut self, id: Id) -> Result<u64, Error> {
        let (engine, policy) = (&self.engine, self.policy);
        let taken = if let Some(transaction) = &self.transaction {
            engine.lock_row(id, transaction, policy.wait).await.map(|fence| (fence, None))
        } else {
            match select(pin!(self.renew()), pin!(engine.lock(id, self.caller(), policy))).await {
                Either::Left(_) => Err(Error::Locked),
                Either::Right((lock, _)) => {
                    lock.map(|lock| (lock.attempt(), Some(lock.into_owned())))
                }
            }
        };
        match taken {
            Ok((fence, lock)) => {
                self.lock = lock;
                Ok(fence)
            }
            Err(error) => {
                self.withdraw().await;
                Err(error)
            }
        }
    }
}
