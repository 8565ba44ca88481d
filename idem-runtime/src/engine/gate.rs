//! Lets one call per key and process talk to the store. Its duplicates listen to what it learns.

use std::collections::hash_map::Entry as MapEntry;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::lock_queue::LockQueues;
use crate::fairness::Usage;
use crate::{Error, Id};

const SHARDS: usize = 64;

/// What a key was seen to hold.
#[derive(Clone)]
pub(super) enum Sighting {
    /// A record, and how long it has left.
    Record(Bytes, Duration),
    /// Another process is writing it, and there is nothing to compare with yet.
    Uncommitted,
}

impl Sighting {
    /// A record whose time left does not matter.
    pub(super) fn of(record: Bytes) -> Self {
        Self::Record(record, Duration::MAX)
    }
}

/// What the seat's holder has learned, if anything yet.
pub(super) type News = Option<Result<Sighting, Error>>;

/// Most keys never have a duplicate, and so never pay for a channel.
enum Slot {
    Quiet(News),
    Watched(watch::Sender<News>),
}

type Shard = Mutex<HashMap<Id, Slot>>;

pub(super) struct Gate {
    shards: [Arc<Shard>; SHARDS],
    pub(super) running: Arc<Usage>,
    pub(super) waiting: Arc<Usage>,
    pub(super) unsaved: Arc<Usage>,
    pub(super) buffered: Arc<Usage>,
    pub(super) lock_queues: LockQueues,
}

impl Gate {
    pub(super) fn new() -> Self {
        Self {
            shards: std::array::from_fn(|_| Arc::default()),
            running: Usage::new("idem_running"),
            waiting: Usage::new("idem_waiting"),
            unsaved: Usage::new("idem_unsaved"),
            buffered: Usage::new("idem_buffered_bytes"),
            lock_queues: LockQueues::default(),
        }
    }

    /// Takes the key's seat, or else listens to the call that has it.
    pub(super) fn enter(&self, id: Id) -> Result<Seat, watch::Receiver<News>> {
        let shard = &self.shards[usize::from(id.as_bytes()[0]) % SHARDS];
        match shard.lock().entry(id) {
            MapEntry::Vacant(slot) => {
                slot.insert(Slot::Quiet(None));
                Ok(Seat { id, shard: Some(Arc::clone(shard)) })
            }
            MapEntry::Occupied(mut slot) => Err(slot.get_mut().listen()),
        }
    }

    /// How many seats are taken.
    pub(super) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }
}

impl Slot {
    fn listen(&mut self) -> watch::Receiver<News> {
        match self {
            Self::Watched(sender) => sender.subscribe(),
            Self::Quiet(news) => {
                let (sender, receiver) = watch::channel(news.take());
                *self = Self::Watched(sender);
                receiver
            }
        }
    }
}

/// The right to act on a key in this process. Dropping it wakes the listeners.
pub(super) struct Seat {
    pub(super) id: Id,
    /// `None` once the seat is left or handed on.
    shard: Option<Arc<Shard>>,
}

impl Seat {
    /// Tells present and future listeners what the key holds.
    pub(super) fn publish(&self, sighting: Sighting) {
        self.announce(Ok(sighting));
    }

    pub(super) fn announce(&self, learned: Result<Sighting, Error>) {
        self.with_slot(|slot| match slot {
            Slot::Quiet(news) => *news = Some(learned),
            Slot::Watched(sender) => drop(sender.send_replace(Some(learned))),
        });
    }

    pub(super) fn listen(&self) -> watch::Receiver<News> {
        self.with_slot(Slot::listen).unwrap_or_else(|| watch::channel(None).1)
    }

    pub(super) fn has_listeners(&self) -> bool {
        let listened =
            |slot: &mut Slot| matches!(slot, Slot::Watched(sender) if !sender.is_closed());
        self.with_slot(listened).unwrap_or(false)
    }

    /// Frees the seat, with a last word for any listeners.
    pub(super) fn leave(&mut self, news: impl FnOnce() -> News) {
        let slot = self.shard.take().and_then(|shard| shard.lock().remove(&self.id));
        if let Some(Slot::Watched(sender)) = slot
            && let Some(news) = news()
        {
            sender.send_replace(Some(news));
        }
    }

    /// Moves the seat out of a borrowed place.
    pub(super) fn hand_on(&mut self) -> Self {
        Self { id: self.id, shard: self.shard.take() }
    }

    fn with_slot<T>(&self, act: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        self.shard.as_ref()?.lock().get_mut(&self.id).map(act)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave(|| None);
    }
}
