//! Orders the calls in this process that want one lock. Only the first of them asks the store for it.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::Id;

/// A queue for each lock that some call is waiting for.
#[derive(Default)]
pub(super) struct LockQueues(Mutex<HashMap<Id, Queue>>);

#[derive(Default)]
struct Queue {
    /// Held by the call at the front. tokio's mutex serves its waiters in order.
    front: Arc<tokio::sync::Mutex<()>>,
    length: usize,
}

/// A call's place in a queue. Dropping it lets the next call reach the front.
pub(super) struct Place<'q> {
    queues: &'q LockQueues,
    id: Id,
    front: Arc<tokio::sync::Mutex<()>>,
    guard: Option<OwnedMutexGuard<()>>,
}

impl LockQueues {
    pub(super) fn join(&self, id: Id) -> Place<'_> {
        let mut queues = self.0.lock();
        let queue = queues.entry(id).or_default();
        queue.length += 1;
        Place { queues: self, id, front: Arc::clone(&queue.front), guard: None }
    }
}

impl Place<'_> {
    /// Goes to the front if no other call is there, and returns whether it did.
    pub(super) fn try_reach_front(&mut self) -> bool {
        self.guard = Arc::clone(&self.front).try_lock_owned().ok();
        self.guard.is_some()
    }

    pub(super) async fn reach_front(&mut self) {
        self.guard = Some(Arc::clone(&self.front).lock_owned().await);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        match queues.get_mut(&self.id) {
            Some(queue) if queue.length > 1 => queue.length -= 1,
            _ => drop(queues.remove(&self.id)),
        }
    }
}
