//! One connection to a primary, and what is known of that primary.
//!
//! All batches share it, so that a process never talks to two servers under one address. It never
//! reconnects, because `WAIT` covers only the writes of the connection it is sent on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Client, ConnectionInfo, RedisResult};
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
    is_broken: AtomicBool,
    known: Mutex<Known>,
    /// When the last `WAIT` was sent, and what came of it.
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
            is_broken: false.into(),
            target,
            connection,
        }))
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken.load(SeqCst)
    }

    /// Why an absent key does not prove that no body ran.
    pub(super) fn evicts(&self) -> Option<String> {
        self.known.lock().evicts.clone()
    }

    /// Sends a batch, and answers each call.
    pub(super) async fn exchange(self: Arc<Self>, batch: Batch<Call, Answer>) {
        let Batch { calls, responders, lane } = batch;
        let replies = match self.send(&calls).await {
            Ok(replies) => replies,
            Err(cause) => return self.lost(cause).tell(responders),
        };

        let Known { evicts, unreplicated_since, .. } = self.known.lock().clone();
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
                        self.is_broken.store(true, SeqCst);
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

    async fn send(&self, calls: &[Call]) -> RedisResult<Vec<RedisResult<Reply>>> {
        let Target { settings, cluster, .. } = &*self.target;
        let mut pipeline = batch::encode(calls, settings, *cluster);
        let asked = Instant::now();
        let ask_info = asked >= self.known.lock().asked + INFO_EVERY;
        if ask_info {
            pipeline.cmd("INFO").arg("memory").arg("replication");
        }
        let mut connection = self.connection.clone();
        let mut values = connection.req_packed_commands(&pipeline, 0, pipeline.len()).await?;
        if ask_info {
            let info =
                Info(redis::from_redis_value(values.pop().unwrap_or_default().extract_error()?)?);
            let mut known = self.known.lock();
            // A later batch may have got here first.
            if asked > known.asked {
                *known = Known::new(&info, asked, &self.target, known.unreplicated_since);
            }
        }
        Ok(batch::decode(calls, *cluster, values))
    }

    /// Waits until `needed` replicas have every write that the primary has answered so far.
    ///
    /// A `WAIT` holds up all that is sent after it. So they go one at a time, and each speaks for
    /// the batches that were answered before it left.
    async fn replicate(&self, needed: u16) -> Result<(), Fault> {
        let answered = Instant::now();
        let (sent, outcome) = &mut *self.waited.lock().await;
        if *sent <= answered {
            let (now, mut connection) = (Instant::now(), self.connection.clone());
            let wait = redis::cmd("WAIT").arg(needed).arg(WAIT_MILLIS).take();
            *outcome = match wait.query_async::<u32>(&mut connection).await {
                Ok(count) if count >= needed.into() => Ok(()),
                Ok(count) => Err(Fault::unsafe_claim(failure(format!(
                    "{count} of {needed} replicas acknowledged the claim"
                )))),
                Err(cause) => Err(self.lost(cause)),
            };
            *sent = now;
        }
        outcome.clone()
    }

    fn lost(&self, cause: redis::RedisError) -> Fault {
        self.is_broken.store(true, SeqCst);
        Fault { cause, maybe_applied: true, reroute: true }
    }
}
