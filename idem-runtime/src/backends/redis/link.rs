//! One connection to a primary, and what is known of that primary.
//!
//! All batches share it, so that a process never talks to two servers under one address. It never
//! reconnects, because `WAIT` covers only the writes of the connection it is sent on.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{FromRedisValue, Pipeline, RedisError, RedisResult, Value};
use tokio::sync::watch;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until};

use super::dial::within_limit;
use super::health::Info;
use super::node::{
    Command, Fault, KeyCall, KeyResult, Reply, Target, failure, needs_new_connection,
};
use super::{TIMEOUT, batch};
use crate::SetupError;
use crate::backends::queue::Batch;
use crate::store::StoreError;

/// How old the knowledge of a server's replicas and eviction policy may be.
const INFO_EVERY: Duration = Duration::from_millis(100);
/// How long replicas have to acknowledge a batch of claims.
const WAIT_MILLIS: u32 = 1000;

pub(super) struct Link {
    target: Arc<Target>,
    connection: MultiplexedConnection,
    is_broken: watch::Sender<bool>,
    last_reply: Mutex<Instant>,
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
    /// Also gives what the server said of itself.
    pub(super) async fn open(target: Arc<Target>) -> Result<(Arc<Self>, Info), SetupError> {
        let failed = |cause| SetupError::Connect(StoreError::refused(cause));
        let mut connection = target.settings.dialer.connect(&target.info).await.map_err(failed)?;
        let asked = Instant::now();
        let info = within_limit(redis::cmd("INFO").query_async(&mut connection)).await;
        let info = Info(info.map_err(failed)?);
        if let Some(reason) = info.unusable(target.cluster) {
            return Err(SetupError::Unsuitable(reason));
        }
        for script in [&batch::WRITE, &batch::READ] {
            within_limit(script.load_async(&mut connection)).await.map_err(failed)?;
        }
        let link = Self {
            known: Known::new(&info, asked, &target, None).into(),
            waited: (asked, Ok(())).into(),
            is_broken: watch::Sender::new(false),
            last_reply: asked.into(),
            target,
            connection,
        };
        Ok((Arc::new(link), info))
    }

    /// Why the server, which gave `info`, cannot keep the promise under the store's settings.
    pub(super) async fn unfit(&self, info: &Info) -> Option<String> {
        let settings = &self.target.settings;
        let forgets = || info.forgets().filter(|_| !settings.is_persistence_optional);
        if let Some(reason) = info.evicts(settings.accept_eviction).or_else(forgets) {
            return Some(reason);
        }
        if settings.replicas.map_or(!info.has_replica(), |count| count == 0) {
            return None;
        }
        let wait = redis::cmd("WAIT").arg(0).arg(1).take();
        let refusal = within_limit(wait.exec_async(&mut self.connection.clone())).await.err()?;
        refusal.code().is_some().then(|| {
            format!(
                "this server refuses WAIT ({refusal}), so a failover could lose claims and run their \
                 keys again; allow the command, or take the risk with `replicas=0`"
            )
        })
    }

    pub(super) fn is_broken(&self) -> bool {
        *self.is_broken.borrow()
    }

    /// Sends a batch, and answers each call.
    pub(super) async fn exchange(self: Arc<Self>, batch: Batch<KeyCall, KeyResult>) {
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
                    if needs_new_connection(&cause) {
                        self.is_broken.send_replace(true);
                    } else if cause.code() == Some("CROSSSLOT") {
                        self.target.is_sharded.store(true, Relaxed);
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
    async fn send(&self, calls: &[KeyCall]) -> Result<(Vec<RedisResult<Reply>>, Known), Fault> {
        let is_sharded = self.target.is_sharded.load(Relaxed);
        let pipelines = batch::encode(calls, &self.target.settings, is_sharded);
        let sent = Instant::now();
        let known = self.known.lock().clone();
        let (values, known) = if sent >= known.asked + INFO_EVERY {
            self.ask_with_info(pipelines).await?
        } else {
            let values = self.ask(&pipelines).await?;
            // Behind a `WAIT`, a batch runs long after it is sent.
            match sent.elapsed() < INFO_EVERY {
                true => (values, known),
                false => (values, self.ask_with_info(Vec::new()).await?.1),
            }
        };
        Ok((batch::decode(calls, is_sharded, values), known))
    }

    async fn ask_with_info(
        &self,
        mut pipelines: Vec<Pipeline>,
    ) -> Result<(Vec<Value>, Known), Fault> {
        let asked = Instant::now();
        pipelines.push(alone(redis::cmd("INFO").arg("memory").arg("replication")));
        let mut values = self.ask(&pipelines).await?;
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
        let mut values =
            self.ask(&[alone(redis::cmd("WAIT").arg(needed).arg(WAIT_MILLIS))]).await?;
        let count: u32 = self.last(&mut values)?;
        if count < needed.into() {
            let detail = format!("{count} of {needed} replicas acknowledged the claim");
            return Err(Fault::unsafe_claim(failure(detail)));
        }
        Ok(())
    }

    /// No reply counts once the link is broken: another may lead to a new primary by then.
    async fn ask(&self, pipelines: &[Pipeline]) -> Result<Vec<Value>, Fault> {
        let send = async |pipeline: &Pipeline| {
            let values =
                self.connection.clone().req_packed_commands(pipeline, 0, pipeline.len()).await?;
            *self.last_reply.lock() = Instant::now();
            Ok(values)
        };
        // An `INFO` must follow the calls that it speaks for, so they are queued in order.
        let replies =
            unconstrained(pipelines.iter().map(send).collect::<FuturesOrdered<_>>().try_concat());
        match select(pin!(self.breaks()), pin!(replies)).await {
            Either::Left((cause, _)) => Err(cause),
            Either::Right((values, _)) => values,
        }
        .map_err(|cause| self.lost(cause))
    }

    /// Waits until the link is broken, or has been silent for too long.
    async fn breaks(&self) -> RedisError {
        let silence = async {
            let mut since = Instant::now();
            loop {
                sleep_until(since + TIMEOUT).await;
                let last_reply = *self.last_reply.lock();
                if last_reply <= since {
                    return failure("no answer in time");
                }
                since = last_reply;
            }
        };
        let mut is_broken = self.is_broken.subscribe();
        let broken = is_broken.wait_for(|is_broken| *is_broken);
        let broken = broken.map(|_| failure("an earlier call broke the connection"));
        select(pin!(broken), pin!(silence)).await.factor_first().0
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

fn alone(command: &mut redis::Cmd) -> Pipeline {
    let mut pipeline = Pipeline::with_capacity(1);
    pipeline.add_command(command.take());
    pipeline
}
