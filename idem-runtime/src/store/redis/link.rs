//! One connection to a primary, and what is known of that primary.
//!
//! All batches share it, so that a process never talks to two servers under one address. It never
//! reconnects, because `WAIT` covers only the writes of the connection it is sent on.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Client, ConnectionInfo, FromRedisValue, Pipeline};
use redis::{RedisError, RedisResult, Value};
use tokio::sync::watch;
use tokio::time::Instant;

use super::health::Info;
use super::node::{Answer, Call, Command, Fault, Reply, Target, failure};
use super::{TIMEOUT, batch};
use crate::SetupError;
use crate::store::StoreError;
use crate::store::queue::Batch;

/// How old the knowledge of a server's replicas and eviction policy may be.
const INFO_EVERY: Duration = Duration::from_millis(100);
/// How long replicas have to acknowledge a batch of claims.
const WAIT_MILLIS: u32 = 1000;

pub(super) async fn connect(info: &ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    let info = info.clone().set_tcp_settings(info.tcp_settings().clone().set_nodelay(true));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(TIMEOUT))
        .set_response_timeout(Some(TIMEOUT));
    Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

pub(super) struct Link {
    target: Arc<Target>,
    connection: MultiplexedConnection,
    is_broken: watch::Sender<bool>,
    known: Mutex<Known>,
    /// What came of the last `WAIT`, for the batches answered before that time.
    waited: tokio::sync::Mutex<(Instant, Result<(), Fault>)>,
}

#[derive(Clone)]
struct Known {
    /// When the `INFO` that said all this was sent.
    asked: Instant,
    evicts: Option<String>,
    unreplicated_since: Option<Instant>,
}

impl Known {
    fn new(info: &Info, asked: Instant, target: &Target, since: Option<Instant>) -> Self {
        Self {
            asked,
            evicts: info.evicts(target.settings.accept_eviction),
            unreplicated_since: (!info.has_online_replica())
                .then(|| since.unwrap_or_else(Instant::now)),
        }
    }
}

impl Link {
    pub(super) async fn open(target: Arc<Target>) -> Result<Arc<Self>, SetupError> {
        let failed = |cause| SetupError::Connect(StoreError::refused(cause));
        let mut connection = connect(&target.info).await.map_err(failed)?;
        let asked = Instant::now();
        let info = Info(redis::cmd("INFO").query_async(&mut connection).await.map_err(failed)?);
        if let Some(reason) = info.unusable(target.cluster) {
            return Err(SetupError::Unsuitable(reason));
        }
        for script in [&batch::WRITE, &batch::READ] {
            script.load_async(&mut connection).await.map_err(failed)?;
        }
        Ok(Arc::new(Self {
            known: Known::new(&info, asked, &target, None).into(),
            waited: (asked, Ok(())).into(),
            is_broken: watch::Sender::new(false),
            target,
            connection,
        }))
    }

    pub(super) fn is_broken(&self) -> bool {
        *self.is_broken.borrow()
    }

    /// Why an absent key does not prove that no body ran.
    pub(super) fn evicts(&self) -> Option<String> {
        self.known.lock().evicts.clone()
    }

    /// Sends a batch, and answers each call.
    pub(super) async fn exchange(self: Arc<Self>, batch: Batch<Call, Answer>) {
        let Batch { calls, responders, lane } = batch;
        let (replies, Known { evicts, unreplicated_since, .. }) = match self.send(&calls).await {
            Ok(answered) => answered,
            Err(fault) => return fault.tell(responders),
        };

        let setting = self.target.settings.replicas;
        let needed = setting.unwrap_or(unreplicated_since.is_none().into());
        let mut unacknowledged = Vec::new();
        for ((call, responder), reply) in calls.iter().zip(responders).zip(replies) {
            let reply = match (reply, &call.command) {
                (Ok(reply), Command::Write(write)) if reply.found.is_none() => match &evicts {
                    Some(reason) if write.claim => Err(Fault::unsafe_claim(failure(reason))),
                    _ if write.claim && needed > 0 => {
                        unacknowledged.push(responder);
                        continue;
                    }
                    _ => Ok(Reply {
                        unreplicated_since: unreplicated_since.filter(|_| setting != Some(0)),
                        ..reply
                    }),
                },
                (Ok(reply), _) => Ok(reply),
                (Err(cause), _) => {
                    if matches!(cause.code(), Some("NOSCRIPT" | "READONLY" | "MASTERDOWN")) {
                        self.is_broken.send_replace(true);
                    }
                    Err(Fault::answered(cause))
                }
            };
            _ = responder.send(reply);
        }
        drop(lane);

        if !unacknowledged.is_empty() {
            let replicated = self.replicate(needed).await;
            for responder in unacknowledged {
                _ = responder.send(replicated.clone().map(|()| Reply::default()));
            }
        }
    }

    /// Gives the replies to `calls`, and what the server was like when it ran them.
    async fn send(&self, calls: &[Call]) -> Result<(Vec<RedisResult<Reply>>, Known), Fault> {
        let Target { settings, cluster, .. } = &*self.target;
        let pipeline = batch::encode(calls, settings, *cluster);
        let (sent, known) = (Instant::now(), self.known.lock().clone());
        let (values, known) = if sent >= known.asked + INFO_EVERY {
            self.ask_with_info(pipeline).await?
        } else {
            let values = self.ask(&pipeline).await?;
            // Behind a `WAIT`, a batch runs long after it is sent.
            match sent.elapsed() < INFO_EVERY {
                true => (values, known),
                false => (values, self.ask_with_info(Pipeline::new()).await?.1),
            }
        };
        Ok((batch::decode(calls, *cluster, values), known))
    }

    async fn ask_with_info(&self, mut pipeline: Pipeline) -> Result<(Vec<Value>, Known), Fault> {
        let asked = Instant::now();
        let mut values = self.ask(pipeline.cmd("INFO").arg("memory").arg("replication")).await?;
        let info = Info(self.last(&mut values)?);
        let mut known = self.known.lock();
        let learned = Known::new(&info, asked, &self.target, known.unreplicated_since);
        // A later batch may have got here first.
        if asked > known.asked {
            known.clone_from(&learned);
        }
        Ok((values, learned))
    }

    /// Waits until `needed` replicas have every write that the primary has answered so far.
    ///
    /// A `WAIT` holds up all that is sent after it, so they go one at a time. One that succeeds
    /// speaks for the batches answered before it left, and one that fails for all that waited.
    async fn replicate(&self, needed: u16) -> Result<(), Fault> {
        let answered = Instant::now();
        let (covers, outcome) = &mut *self.waited.lock().await;
        if *covers <= answered {
            let sent = Instant::now();
            *outcome = self.wait(needed).await;
            *covers = if outcome.is_ok() { sent } else { Instant::now() };
        }
        outcome.clone()
    }

    async fn wait(&self, needed: u16) -> Result<(), Fault> {
        let mut values = self.ask(Pipeline::new().cmd("WAIT").arg(needed).arg(WAIT_MILLIS)).await?;
        let count: u32 = self.last(&mut values)?;
        if count < needed.into() {
            let detail = format!("{count} of {needed} replicas acknowledged the claim");
            return Err(Fault::unsafe_claim(failure(detail)));
        }
        Ok(())
    }

    /// No reply counts once the link is broken: another may lead to a new primary by then.
    async fn ask(&self, pipeline: &Pipeline) -> Result<Vec<Value>, Fault> {
        let (mut connection, mut is_broken) = (self.connection.clone(), self.is_broken.subscribe());
        let broken = pin!(is_broken.wait_for(|is_broken| *is_broken).map(drop));
        match select(broken, connection.req_packed_commands(pipeline, 0, pipeline.len())).await {
            Either::Left(_) => Err(failure("an earlier call broke the connection")),
            Either::Right((values, _)) => values,
        }
        .map_err(|cause| self.lost(cause))
    }

    fn last<T: FromRedisValue>(&self, values: &mut Vec<Value>) -> Result<T, Fault> {
        let value = values.pop().unwrap_or_default().extract_error();
        value.and_then(|value| Ok(T::from_redis_value(value)?)).map_err(|cause| self.lost(cause))
    }

    fn lost(&self, cause: RedisError) -> Fault {
        self.is_broken.send_replace(true);
        Fault { cause, maybe_applied: true, reroute: true }
    }
}
