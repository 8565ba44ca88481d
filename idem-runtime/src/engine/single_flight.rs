//! Single flight: of the calls in this process that have one key, only the leader talks to the store.
//!
//! The others follow it: they wait for what it publishes. So a thousand duplicates cost the store as
//! much as one, and they can replay a result that the leader has not managed to save yet.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Error, Id};

const SHARDS: usize = 64;

/// What a key was seen to hold.
#[derive(Clone)]
pub(super) enum Observed {
    /// A record, and how long it has left.
    Record(Bytes, Duration),
    /// Another process is writing it, and there is nothing to compare with yet.
    Uncommitted,
}

impl Observed {
    /// A record whose time left does not matter.
    pub(super) fn of(record: Bytes) -> Self {
        Self::Record(record, Duration::MAX)
    }
}

/// What the leader last published: `None` until the store has answered it.
pub(super) type Published = Option<Result<Observed, Error>>;

/// Receives what a leader publishes. The channel closes when the leader resigns.
pub(super) type Follower = watch::Receiver<Published>;

/// A key that has a leader. Most keys never have a duplicate, so the channel is made on demand.
enum Flight {
    Alone(Published),
    Followed(watch::Sender<Published>),
}

type Shard = Mutex<HashMap<Id, Flight>>;

pub(super) struct SingleFlight {
    shards: [Arc<Shard>; SHARDS],
}

impl SingleFlight {
    pub(super) fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Arc::default()) }
    }

    /// Makes the call the key's leader, or else a follower of the call that is.
    pub(super) fn lead_or_follow(&self, id: Id) -> Result<Leader, Follower> {
        let shard = &self.shards[usize::from(id.as_bytes()[0]) % SHARDS];
        match shard.lock().entry(id) {
            Entry::Vacant(entry) => {
                entry.insert(Flight::Alone(None));
                Ok(Leader { id, shard: Some(Arc::clone(shard)) })
            }
            Entry::Occupied(mut entry) => Err(entry.get_mut().subscribe()),
        }
    }

    /// How many keys have a leader.
    pub(super) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }
}

impl Flight {
    fn subscribe(&mut self) -> Follower {
        match self {
            Self::Followed(sender) => sender.subscribe(),
            Self::Alone(published) => {
                let (sender, receiver) = watch::channel(published.take());
                *self = Self::Followed(sender);
                receiver
            }
        }
    }
}

/// The right to act on a key in this process. Dropping it resigns, and so wakes the followers.
pub(super) struct Leader {
    pub(super) id: Id,
    /// `None` after `resign` or `take`.
    shard: Option<Arc<Shard>>,
}

impl Leader {
    /// Tells present and future followers what the key holds, or why that cannot be known.
    pub(super) fn publish(&self, observed: Result<Observed, Error>) {
        self.with_flight(|flight| match flight {
            Flight::Alone(published) => *published = Some(observed),
            Flight::Followed(sender) => drop(sender.send_replace(Some(observed))),
        });
    }

    pub(super) fn subscribe(&self) -> Follower {
        self.with_flight(Flight::subscribe).unwrap_or_else(|| watch::channel(None).1)
    }

    pub(super) fn has_followers(&self) -> bool {
        let is_followed =
            |flight: &mut Flight| matches!(flight, Flight::Followed(sender) if !sender.is_closed());
        self.with_flight(is_followed).unwrap_or(false)
    }

    /// Lets another call lead. If there are followers, they are first sent what `last` gives.
    pub(super) fn resign(&mut self, last: impl FnOnce() -> Published) {
        let flight = self.shard.take().and_then(|shard| shard.lock().remove(&self.id));
        if let Some(Flight::Followed(sender)) = flight
            && let Some(observed) = last()
        {
            sender.send_replace(Some(observed));
        }
    }

    /// Moves the leadership to the value returned, and leaves this one inert.
    pub(super) fn take(&mut self) -> Self {
        Self { id: self.id, shard: self.shard.take() }
    }

    fn with_flight<T>(&self, act: impl FnOnce(&mut Flight) -> T) -> Option<T> {
        self.shard.as_ref()?.lock().get_mut(&self.id).map(act)
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.resign(|| None);
    }
}
