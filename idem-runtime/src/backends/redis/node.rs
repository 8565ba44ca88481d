//! One primary: a task that sends whatever is queued as one pipeline, and never waits for more.
//!
//! It gives up its connection at any sign of trouble, and the next batch makes a new one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use redis::{ConnectionInfo, ErrorKind, RedisError};
use tokio::time::Instant;

use super::Settings;
use super::link::Link;
use crate::Id;
use crate::backends::background;
use crate::backends::queue::{self, Batches, Queue, Responder};
use crate::store::Write;

/// Lua can unpack fewer than 8,000 keys.
const MAX_CALLS: usize = 4096;
/// How many batches may be on their way at once. With one, a call would wait out the round trip
/// before its own.
const LANES: usize = 16;
/// A batch takes another lane for each of these, since its time limit runs while those ahead are sent.
const LANE_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(super) enum Command {
    Write(Write),
    Read,
}

#[derive(Clone)]
pub(super) struct KeyCall {
    pub(super) id: Id,
    pub(super) command: Command,
    /// The key's slot is moving to this node.
    pub(super) asking: bool,
    /// An earlier try may have been applied.
    pub(super) maybe_sent: bool,
}

impl KeyCall {
    pub(super) fn new(id: Id, command: Command) -> Self {
        Self { id, command, asking: false, maybe_sent: false }
    }

    fn size(&self) -> usize {
        match &self.command {
            Command::Write(write) => write.value.len(),
            Command::Read => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Reply {
    /// The value read, or the one in a write's way.
    pub(super) found: Option<Bytes>,
    pub(super) expires_in: Duration,
    /// Set on a write to a primary that has had no replica since then.
    pub(super) unreplicated_since: Option<Instant>,
}

#[derive(Clone)]
pub(super) struct Fault {
    pub(super) cause: RedisError,
    pub(super) maybe_applied: bool,
    /// Another node or a new connection may do better.
    pub(super) reroute: bool,
}

impl Fault {
    pub(super) fn deposed() -> Self {
        Self { cause: failure("the primary is being replaced"), maybe_applied: true, reroute: true }
    }

    pub(super) fn tell(&self, responders: Vec<Responder<KeyResult>>) {
        responders.into_iter().for_each(|responder| drop(responder.send(Err(self.clone()))));
    }

    /// The write landed, but no body may start on it.
    pub(super) fn unsafe_claim(cause: RedisError) -> Self {
        Self { cause, maybe_applied: true, reroute: false }
    }

    pub(super) fn is_permanent(&self) -> bool {
        matches!(self.cause.code(), Some("NOPERM" | "WRONGTYPE"))
    }

    /// The server answered a call with an error.
    pub(super) fn answered(cause: RedisError) -> Self {
        let reroute = needs_new_connection(&cause)
            || matches!(cause.code(), Some("MOVED" | "ASK" | "CROSSSLOT"));
        let rejected = reroute
            || matches!(
                cause.code(),
                Some(
                    "OOM"
                        | "LOADING"
                        | "BUSY"
                        | "CLUSTERDOWN"
                        | "TRYAGAIN"
                        | "NOPERM"
                        | "NOREPLICAS"
                        | "MISCONF"
                        | "WRONGTYPE"
                )
            );
        Self { cause, maybe_applied: !rejected, reroute }
    }
}

pub(super) fn needs_new_connection(answer: &RedisError) -> bool {
    matches!(answer.code(), Some("NOSCRIPT" | "READONLY" | "MASTERDOWN" | "NOAUTH" | "WRONGPASS"))
}

pub(super) fn failure(detail: impl Into<String>) -> RedisError {
    (ErrorKind::Client, "Redis cannot serve", detail.into()).into()
}

pub(super) type KeyResult = Result<Reply, Fault>;

pub(super) struct Node {
    pub(super) info: ConnectionInfo,
    queue: Queue<KeyCall, KeyResult>,
}

impl Node {
    /// Starts the node's task, which ends when the node is dropped.
    pub(super) fn start(target: Arc<Target>, link: Option<Arc<Link>>) -> Arc<Self> {
        let (queue, batches) = queue::new(LANES, MAX_CALLS, KeyCall::size);
        let info = target.info.clone();
        background::spawn(Server { target, link, batches }, |server| Box::pin(server.serve()));
        Arc::new(Self { info, queue })
    }

    pub(super) fn send(&self, call: KeyCall) -> impl Future<Output = KeyResult> + use<> {
        self.queue.send(call).map(|reply| {
            reply.unwrap_or_else(|| {
                let cause = failure("the runtime that was sending this call has shut down");
                Err(Fault { cause, maybe_applied: true, reroute: true })
            })
        })
    }
}

pub(super) struct Target {
    pub(super) info: ConnectionInfo,
    pub(super) settings: Settings,
    pub(super) cluster: bool,
    /// It refuses a script with keys of several slots, as a cluster does, and so may a sharded server
    /// behind one address.
    pub(super) is_sharded: AtomicBool,
}

struct Server {
    target: Arc<Target>,
    link: Option<Arc<Link>>,
    batches: Batches<KeyCall, KeyResult>,
}

impl Server {
    async fn serve(&mut self) {
        let Self { target, link, batches } = self;
        while let Some(mut batch) = batches.next().await {
            let bytes: usize = batch.calls.iter().map(KeyCall::size).sum();
            let more = (bytes / LANE_BYTES).min(LANES - 1) as u32;
            if let Ok(more) = Arc::clone(batch.lane.semaphore()).acquire_many_owned(more).await {
                batch.lane.merge(more);
            }
            let open = match link.take().filter(|link| !link.is_broken()) {
                Some(open) => Ok(open),
                None => Link::open(Arc::clone(target)).await.map(|(open, _)| open),
            };
            match open {
                Ok(open) => drop(tokio::spawn(Arc::clone(link.insert(open)).exchange(batch))),
                Err(error) => {
                    Fault {
                        cause: failure(error.to_string()),
                        maybe_applied: false,
                        reroute: true,
                    }
                    .tell(batch.responders);
                }
            }
        }
    }
}
