//! One primary: a task that sends whatever is queued as one pipeline, and never waits for more.
//!
//! The task owns its connection, because `WAIT` covers only the writes of the connection it is
//! sent on. It drops the connection at any sign of trouble, and the next batch makes a new one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Client, ConnectionInfo, ErrorKind, RedisError, RedisResult};
use tokio::time::Instant;

use super::health::Info;
use super::{Settings, TIMEOUT, batch};
use crate::store::queue::{self, Batches, Queue};
use crate::store::{StoreError, Write};
use crate::{Id, SetupError};

/// Lua can unpack fewer than 8,000 keys.
const MAX_CALLS: usize = 4096;
/// How old the knowledge of a server's replicas and eviction policy may be.
const INFO_EVERY: Duration = Duration::from_millis(100);
/// How long replicas have to acknowledge a batch of claims.
const WAIT_MILLIS: u32 = 1000;

#[derive(Clone)]
pub(super) enum Command {
    Write(Write),
    Read,
}

#[derive(Clone)]
pub(super) struct Call {
    pub(super) id: Id,
    pub(super) command: Command,
    /// The key's slot is moving to this node.
    pub(super) asking: bool,
    /// An earlier try may have been applied.
    pub(super) maybe_sent: bool,
}

impl Call {
    pub(super) fn new(id: Id, command: Command) -> Self {
        Self { id, command, asking: false, maybe_sent: false }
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

    fn tell(&self, responders: Vec<Responder>) {
        responders.into_iter().for_each(|responder| drop(responder.send(Err(self.clone()))));
    }

    /// The write landed, but no body may start on it.
    fn unsafe_claim(cause: RedisError) -> Self {
        Self { cause, maybe_applied: true, reroute: false }
    }

    /// The server answered a call with an error.
    fn answered(cause: RedisError) -> Self {
        let reroute =
            matches!(cause.code(), Some("MOVED" | "ASK" | "NOSCRIPT" | "READONLY" | "MASTERDOWN"));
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

pub(super) fn failure(detail: impl Into<String>) -> RedisError {
    (ErrorKind::Client, "Redis cannot serve", detail.into()).into()
}

type Responder = queue::Responder<Result<Reply, Fault>>;

pub(super) struct Node {
    pub(super) info: ConnectionInfo,
    queue: Queue<Call, Result<Reply, Fault>>,
}

impl Node {
    /// Starts the node's task, which ends when the node is dropped.
    pub(super) fn start(target: Target, link: Option<Link>) -> Arc<Self> {
        let (queue, batches) = queue::new(MAX_CALLS, |call: &Call| match &call.command {
            Command::Write(write) => write.value.len(),
            Command::Read => 0,
        });
        let info = target.info.clone();
        tokio::spawn(serve(target, link, batches));
        Arc::new(Self { info, queue })
    }

    pub(super) fn send(&self, call: Call) -> impl Future<Output = Result<Reply, Fault>> + use<> {
        self.queue.send(call).map(|reply| {
            reply.unwrap_or_else(|| {
                let cause = failure("the runtime that opened this store has shut down");
                Err(Fault { cause, maybe_applied: true, reroute: false })
            })
        })
    }
}

pub(super) struct Target {
    pub(super) info: ConnectionInfo,
    pub(super) settings: Settings,
    pub(super) cluster: bool,
}

async fn serve(
    target: Target,
    mut link: Option<Link>,
    mut batches: Batches<Call, Result<Reply, Fault>>,
) {
    while let Some((calls, responders)) = batches.next().await {
        let open = match link.take() {
            Some(open) => Ok(open),
            None => Link::open(&target).await,
        };
        match open {
            Ok(mut open) => link = open.exchange(&target, &calls, responders).await.then_some(open),
            Err(error) => {
                Fault { cause: failure(error.to_string()), maybe_applied: false, reroute: true }
                    .tell(responders);
            }
        }
    }
}

pub(super) async fn connect(info: &ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    let info = info.clone().set_tcp_settings(info.tcp_settings().clone().set_nodelay(true));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(TIMEOUT))
        .set_response_timeout(Some(TIMEOUT));
    Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

/// A connection to a primary, and what is known of that primary.
pub(super) struct Link {
    connection: MultiplexedConnection,
    informed: Instant,
    pub(super) evicts: Option<String>,
    unreplicated_since: Option<Instant>,
}

impl Link {
    pub(super) async fn open(target: &Target) -> Result<Self, SetupError> {
        let failed = |cause| SetupError::Connect(StoreError::refused(cause));
        let mut connection = connect(&target.info).await.map_err(failed)?;
        let info = Info(redis::cmd("INFO").query_async(&mut connection).await.map_err(failed)?);
        if let Some(reason) = info.unusable(target.cluster) {
            return Err(SetupError::Unsuitable(reason));
        }
        for script in [&batch::WRITE, &batch::READ] {
            script.load_async(&mut connection).await.map_err(failed)?;
        }
        let mut link =
            Self { connection, informed: Instant::now(), evicts: None, unreplicated_since: None };
        link.learn(&info, &target.settings);
        Ok(link)
    }

    fn learn(&mut self, info: &Info, settings: &Settings) {
        self.informed = Instant::now();
        self.evicts = info.evicts(settings.accept_eviction);
        let since = self.unreplicated_since.unwrap_or(self.informed);
        self.unreplicated_since = (!info.has_online_replica()).then_some(since);
    }

    /// Sends `calls` and answers each. Returns whether the connection is still good.
    async fn exchange(
        &mut self,
        target: &Target,
        calls: &[Call],
        responders: Vec<Responder>,
    ) -> bool {
        let replies = match self.send(target, calls).await {
            Ok(replies) => replies,
            Err(cause) => {
                Fault { cause, maybe_applied: true, reroute: true }.tell(responders);
                return false;
            }
        };

        let setting = target.settings.replicas;
        let needed = setting.unwrap_or(self.unreplicated_since.is_none().into());
        let (mut good, mut unacknowledged) = (true, Vec::new());
        for ((call, responder), reply) in calls.iter().zip(responders).zip(replies) {
            let reply = match (reply, &call.command) {
                (Ok(reply), Command::Write(write)) if reply.found.is_none() => match &self.evicts {
                    Some(reason) if write.claim => Err(Fault::unsafe_claim(failure(reason))),
                    _ if write.claim && needed > 0 => {
                        unacknowledged.push(responder);
                        continue;
                    }
                    _ => Ok(Reply {
                        unreplicated_since: self.unreplicated_since.filter(|_| setting != Some(0)),
                        ..reply
                    }),
                },
                (Ok(reply), _) => Ok(reply),
                (Err(cause), _) => {
                    good &= !matches!(cause.code(), Some("NOSCRIPT" | "READONLY" | "MASTERDOWN"));
                    Err(Fault::answered(cause))
                }
            };
            _ = responder.send(reply);
        }
        if unacknowledged.is_empty() {
            return good;
        }

        let waited = redis::cmd("WAIT")
            .arg(needed)
            .arg(WAIT_MILLIS)
            .query_async::<u32>(&mut self.connection)
            .await;
        good &= waited.is_ok();
        let fault = match waited {
            Ok(count) if count >= needed.into() => None,
            Ok(count) => Some(Fault::unsafe_claim(failure(format!(
                "{count} of {needed} replicas acknowledged the claim"
            )))),
            Err(cause) => Some(Fault { cause, maybe_applied: true, reroute: true }),
        };
        for responder in unacknowledged {
            _ = responder.send(fault.clone().map_or(Ok(Reply::default()), Err));
        }
        good
    }

    async fn send(
        &mut self,
        target: &Target,
        calls: &[Call],
    ) -> RedisResult<Vec<RedisResult<Reply>>> {
        let mut pipeline = batch::encode(calls, &target.settings, target.cluster);
        let ask_info = self.informed.elapsed() >= INFO_EVERY;
        if ask_info {
            pipeline.cmd("INFO").arg("memory").arg("replication");
        }
        let mut values = self.connection.req_packed_commands(&pipeline, 0, pipeline.len()).await?;
        if ask_info {
            let info =
                Info(redis::from_redis_value(values.pop().unwrap_or_default().extract_error()?)?);
            self.learn(&info, &target.settings);
        }
        Ok(batch::decode(calls, target.cluster, values))
    }
}
