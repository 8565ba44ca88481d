//! First come, first served, among the calls in this process that want one lock.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::Id;

type Turn = Arc<tokio::sync::Mutex<()>>;

/// For each resource, whose turn it is to contend and how many are in line.
#[derive(Default)]
pub(super) struct Line(Mutex<HashMap<Id, (Turn, usize)>>);

pub(super) struct Place<'l> {
    line: &'l Line,
    id: Id,
    turn: Turn,
    held: Option<OwnedMutexGuard<()>>,
}

impl Line {
    pub(super) fn join(&self, id: Id) -> Place<'_> {
        let mut lines = self.0.lock();
        let (turn, length) = lines.entry(id).or_default();
        *length += 1;
        Place { line: self, id, turn: Arc::clone(turn), held: None }
    }
}

impl Place<'_> {
    pub(super) fn try_turn(&mut self) -> bool {
        self.held = Arc::clone(&self.turn).try_lock_owned().ok();
        self.held.is_some()
    }

    pub(super) async fn turn(&mut self) {
        self.held = Some(Arc::clone(&self.turn).lock_owned().await);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.line.0.lock();
        match lines.get_mut(&self.id) {
            Some((_, length @ 2..)) => *length -= 1,
            _ => drop(lines.remove(&self.id)),
        }
    }
}
