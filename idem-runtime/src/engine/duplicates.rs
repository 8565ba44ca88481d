//! Waiting for the call that holds a key.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout_at};

use super::key::Verdict;
use super::single_flight::{Follower, Leader, Observed};
use super::usage::Share;
use super::{Claimant, Engine, Record};
use crate::Error;
use crate::store::StoreError;

/// When a duplicate stops waiting, and its place among those that wait.
pub(super) type Waiting = Option<(Instant, Share)>;

impl Engine {
    /// Starts a task that leads for a key that another process has claimed. It polls the store until
    /// the claim changes, for as long as any duplicate follows it.
    pub(super) fn poll_in_background(
        self: &Arc<Self>,
        mut leader: Leader,
        held: Observed,
    ) -> Follower {
        leader.publish(Ok(held.clone()));
        let follower = leader.subscribe();
        let engine = Arc::clone(self);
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
    pub(super) async fn follow(
        &self,
        mut follower: Follower,
        claimant: &Claimant<'_>,
        waiting: &mut Waiting,
    ) -> Result<Option<Bytes>, Error> {
        loop {
            let seen = follower.borrow_and_update().clone().transpose()?;
            let (deadline, is_running) = match seen.map(|seen| claimant.judge(&seen)).transpose()? {
                Some(Verdict::Replay(payload)) => return Ok(Some(payload)),
                Some(Verdict::Wait) => (self.deadline(claimant, waiting)?, true),
                // The store has yet to answer the leader, or to take its release of the key.
                None | Some(Verdict::Take(_)) => {
                    (Instant::now() + self.limits.store_timeout, false)
                }
            };
            match timeout_at(deadline, follower.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => return Ok(None),
                Err(_) if is_running => return Err(Error::InProgress(claimant.id)),
                Err(_) => {
                    return Err(
                        StoreError::refused("an earlier call with this key is stalled").into()
                    );
                }
            }
        }
    }

    /// When a duplicate stops waiting. It counts as waiting from the first time it asks.
    fn deadline(&self, claimant: &Claimant<'_>, waiting: &mut Waiting) -> Result<Instant, Error> {
        if waiting.is_none() && !claimant.policy.wait.is_zero() {
            let share = self.local.waiting.admit(claimant.caller, self.limits.waiting);
            *waiting = share.map(|share| (Instant::now() + claimant.policy.wait, share));
        }
        let deadline = waiting.as_ref().map(|(deadline, _)| *deadline);
        deadline.filter(|deadline| *deadline > Instant::now()).ok_or(Error::InProgress(claimant.id))
    }
}
