//! Which primary has a key, according to the sentinels or the cluster.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use parking_lot::RwLock;
use rand::seq::SliceRandom;
use redis::cluster_routing::Slot;
use redis::{Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisError, RedisResult, Value};
use tokio::time::{Instant, timeout};

use super::Settings;
use super::dial::Dialer;
use super::link::Link;
use super::node::{Node, Target, failure};
use crate::store::StoreError;
use crate::{Id, SetupError};

/// How long one sentinel or cluster node has to answer.
const ASK_TIMEOUT: Duration = Duration::from_secs(1);
/// Failures this close together share one survey.
const REFRESH_GAP: Duration = Duration::from_millis(50);
/// How often a primary with no replica is confirmed.
const CONFIRM_EVERY: Duration = Duration::from_secs(2);

/// What a cluster gives for a node whose host name it does not know.
const UNKNOWN_HOST: &str = "?";

pub(super) enum Source {
    Single(ConnectionInfo),
    Sentinel { sentinels: Vec<ConnectionInfo>, name: String, primary: ConnectionInfo },
    Cluster(Vec<ConnectionInfo>),
}

/// What the sentinels or the cluster said.
#[derive(Default)]
struct Survey {
    primaries: Vec<Primary>,
    /// The cluster's replicas, which can be asked next time.
    others: Vec<ConnectionInfo>,
}

struct Primary {
    info: ConnectionInfo,
    slots: Vec<Slot>,
    /// Nobody who was asked doubts that it is a primary.
    agreed: bool,
}

struct Layout {
    /// Never empty. A key whose slot is not listed goes to the first.
    nodes: Vec<Arc<Node>>,
    slots: HashMap<Slot, usize, foldhash::fast::RandomState>,
    agreed: Vec<ConnectionAddr>,
    others: Vec<ConnectionInfo>,
    /// When the last survey began, and when it ended.
    surveyed: (Instant, Instant),
}

pub(super) struct Topology {
    source: Source,
    pub(super) settings: Settings,
    layout: RwLock<Layout>,
    surveying: tokio::sync::Mutex<()>,
}

impl Topology {
    pub(super) async fn open(source: Source, settings: Settings) -> Result<Self, SetupError> {
        let start = Instant::now();
        let survey = source
            .survey(&settings.dialer, Vec::new())
            .await
            .map_err(|cause| SetupError::Connect(StoreError::refused(cause)))?;
        let nodes = survey.primaries.iter().map(|primary| async {
            let target = source.target(&primary.info, &settings);
            let (link, info) = Link::open(Arc::clone(&target)).await?;
            match link.unfit(&info).await {
                Some(reason) => Err(SetupError::Unsuitable(reason)),
                None => Ok(Node::start(target, Some(link))),
            }
        });
        let layout = Layout::new(try_join_all(nodes).await?, survey, start);
        Ok(Self {
            source,
            settings,
            layout: RwLock::new(layout),
            surveying: tokio::sync::Mutex::default(),
        })
    }

    pub(super) fn route(&self, id: Id) -> Arc<Node> {
        let layout = self.layout.read();
        let slot = (layout.nodes.len() > 1).then(|| Slot::for_key(self.settings.keys([id])));
        let index = slot.and_then(|slot| layout.slots.get(&slot));
        Arc::clone(&layout.nodes[index.copied().unwrap_or(0)])
    }

    pub(super) fn primaries(&self) -> Vec<ConnectionInfo> {
        self.layout.read().nodes.iter().map(|node| node.info.clone()).collect()
    }

    /// The node that a `MOVED` or `ASK` from `from` points to.
    pub(super) fn redirected(&self, from: &Node, error: &RedisError) -> Option<Arc<Node>> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        if host == UNKNOWN_HOST {
            return None;
        }
        Some(self.node(&at(&from.info, host, port.parse().ok()?)))
    }

    /// Surveys again after a failure.
    pub(super) async fn refresh(&self) {
        let asked = Instant::now();
        self.survey_unless(|(_, end)| end + REFRESH_GAP > asked).await;
    }

    /// Whether a primary that has had no replica since `since` is still the primary.
    ///
    /// A promoted replica leaves its old primary alone, and for a while still taking writes that
    /// will be thrown away.
    pub(super) async fn confirm(&self, node: &Node, since: Instant) -> bool {
        if let Source::Single(_) = self.source {
            return true;
        }
        Box::pin(
            self.survey_unless(|(start, end)| start >= since && end.elapsed() < CONFIRM_EVERY),
        )
        .await;
        self.layout.read().agreed.contains(node.info.addr())
    }

    async fn survey_unless(&self, is_fresh: impl Fn((Instant, Instant)) -> bool) {
        let is_fresh = || is_fresh(self.layout.read().surveyed);
        if is_fresh() {
            return;
        }
        let _turn = self.surveying.lock().await;
        if is_fresh() {
            return;
        }
        let start = Instant::now();
        let known = {
            let layout = self.layout.read();
            layout.nodes.iter().map(|node| &node.info).chain(&layout.others).cloned().collect()
        };
        match self.source.survey(&self.settings.dialer, known).await {
            Ok(survey) => {
                let nodes =
                    survey.primaries.iter().map(|primary| self.node(&primary.info)).collect();
                *self.layout.write() = Layout::new(nodes, survey, start);
            }
            Err(cause) => {
                tracing::warn!(%cause, "cannot learn which Redis server is the primary");
                let mut layout = self.layout.write();
                layout.agreed.clear();
                layout.surveyed = (start, Instant::now());
            }
        }
    }

    fn node(&self, info: &ConnectionInfo) -> Arc<Node> {
        let known =
            self.layout.read().nodes.iter().find(|node| node.info.addr() == info.addr()).cloned();
        known.unwrap_or_else(|| Node::start(self.source.target(info, &self.settings), None))
    }
}

impl Layout {
    fn new(nodes: Vec<Arc<Node>>, Survey { primaries, others }: Survey, start: Instant) -> Self {
        let slots = primaries.iter().enumerate();
        let slots = slots
            .flat_map(|(index, primary)| primary.slots.iter().map(move |slot| (*slot, index)))
            .collect();
        let agreed = primaries
            .iter()
            .filter(|primary| primary.agreed)
            .map(|primary| primary.info.addr().clone());
        Self { nodes, slots, agreed: agreed.collect(), others, surveyed: (start, Instant::now()) }
    }
}

impl Source {
    fn given(&self) -> Vec<&ConnectionInfo> {
        match self {
            Self::Single(info) => vec![info],
            Self::Sentinel { sentinels, primary, .. } => {
                sentinels.iter().chain([primary]).collect()
            }
            Self::Cluster(seeds) => seeds.iter().collect(),
        }
    }

    #[cfg(feature = "tls")]
    pub(super) fn uses_tls(&self) -> bool {
        self.given().iter().any(|info| matches!(info.addr(), ConnectionAddr::TcpTls { .. }))
    }

    /// The names, and not the addresses, among the TLS hosts that the application gave.
    pub(super) fn host_names(&self) -> Vec<String> {
        let name = |info: &ConnectionInfo| match info.addr() {
            ConnectionAddr::TcpTls { host, .. } if host.parse::<IpAddr>().is_err() => {
                Some(host.clone())
            }
            _ => None,
        };
        let mut names: Vec<_> = self.given().into_iter().filter_map(name).collect();
        names.dedup();
        names
    }

    fn target(&self, info: &ConnectionInfo, settings: &Settings) -> Arc<Target> {
        let cluster = matches!(self, Self::Cluster(_));
        Arc::new(Target {
            info: info.clone(),
            settings: settings.clone(),
            cluster,
            is_sharded: cluster.into(),
        })
    }

    /// Lists at least one primary.
    async fn survey(&self, dialer: &Dialer, mut known: Vec<ConnectionInfo>) -> RedisResult<Survey> {
        match self {
            Self::Single(info) => Ok(Survey::of_one(info.clone(), true)),
            Self::Sentinel { sentinels, name, primary } => {
                survey_sentinels(sentinels, name, primary).await
            }
            Self::Cluster(seeds) => {
                known.shuffle(&mut rand::rng());
                for seed in seeds {
                    if !known.iter().any(|info| info.addr() == seed.addr()) {
                        known.push(seed.clone());
                    }
                }
                survey_cluster(dialer, &known).await
            }
        }
    }
}

impl Survey {
    fn of_one(info: ConnectionInfo, agreed: bool) -> Self {
        Self { primaries: vec![Primary { info, slots: Vec::new(), agreed }], others: Vec::new() }
    }
}

/// Asks every sentinel, since only the one that leads a failover knows that it has begun.
async fn survey_sentinels(
    sentinels: &[ConnectionInfo],
    name: &str,
    like: &ConnectionInfo,
) -> RedisResult<Survey> {
    let dialer = Dialer::default();
    let question = redis::cmd("SENTINEL").arg("MASTER").arg(name).take();
    let answers = ask(
        &dialer,
        sentinels,
        &question,
        sentinels.len(),
        |_, answer: HashMap<String, String>| {
            let epoch: u64 = answer.get("config-epoch")?.parse().ok()?;
            let settled = !answer.get("flags")?.contains("failover_in_progress");
            Some((epoch, settled, at(like, answer.get("ip")?, answer.get("port")?.parse().ok()?)))
        },
    );
    let (first, others) = answers.await?;
    let all = || others.iter().chain([&first]);
    let (.., newest) = all().max_by_key(|(epoch, settled, _)| (epoch, settled)).unwrap_or(&first);
    // A minority may be cut off with the old primary, while the rest promote its replica.
    let agreed = all().count() > sentinels.len() / 2
        && all().all(|(_, settled, info)| *settled || info.addr() != newest.addr());
    Ok(Survey::of_one(newest.clone(), agreed))
}

/// Asks two nodes, since one may be a deposed primary that does not know it yet.
async fn survey_cluster(dialer: &Dialer, nodes: &[ConnectionInfo]) -> RedisResult<Survey> {
    let (mut survey, second) =
        ask(dialer, nodes, redis::cmd("CLUSTER").arg("SLOTS"), 2, read_slots).await?;
    for primary in &mut survey.primaries {
        let lists = |other: &Survey| {
            other.primaries.iter().any(|listed| listed.info.addr() == primary.info.addr())
        };
        primary.agreed = second.iter().all(lists);
    }
    Ok(survey)
}

fn read_slots(from: &ConnectionInfo, ranges: Vec<Vec<Value>>) -> Option<Survey> {
    let address = |node: &Value| match node.as_sequence()? {
        [host, port, rest @ ..] => {
            let mut host = Option::<String>::from_redis_value_ref(host).ok()?.unwrap_or_default();
            if host == UNKNOWN_HOST {
                // After the node's id come its other addresses.
                let others = rest.get(1).map(HashMap::<String, String>::from_redis_value_ref);
                host = others.and_then(|others| others.ok()?.remove("ip")).unwrap_or_default();
            }
            Some(at(from, &host, u16::from_redis_value_ref(port).ok()?))
        }
        _ => None,
    };
    let mut survey = Survey::default();
    for range in &ranges {
        let [first, last, primary, replicas @ ..] = &range[..] else { return None };
        let first = u16::from_redis_value_ref(first).ok()?;
        let last = u16::from_redis_value_ref(last).ok()?;
        let slots = (first..=last).filter_map(Slot::new);
        let info = address(primary)?;
        match survey.primaries.iter_mut().find(|known| known.info.addr() == info.addr()) {
            Some(known) => known.slots.extend(slots),
            None => {
                survey.primaries.push(Primary { info, slots: slots.collect(), agreed: true });
                survey.others.extend(replicas.iter().filter_map(address));
            }
        }
    }
    (!survey.primaries.is_empty()).then_some(survey)
}

/// Asks `servers`, a few at a time, until `enough` have answered. Returns the first answer and the rest.
async fn ask<V: FromRedisValue, T>(
    dialer: &Dialer,
    servers: &[ConnectionInfo],
    question: &Cmd,
    enough: usize,
    read: impl Fn(&ConnectionInfo, V) -> Option<T>,
) -> RedisResult<(T, Vec<T>)> {
    let ask_one = |index: usize| async move {
        let asked = dialer.ask(&servers[index], question);
        (
            index,
            timeout(ASK_TIMEOUT, asked).await.unwrap_or_else(|_| Err(failure("no answer in time"))),
        )
    };
    let mut replies = stream::iter(0..servers.len()).map(ask_one).buffer_unordered(enough + 2);
    let mut answers = Vec::new();
    let mut error = failure("no server was given");
    while answers.len() < enough
        && let Some((index, reply)) = replies.next().await
    {
        match reply.and_then(|reply| {
            read(&servers[index], reply).ok_or_else(|| failure("no primary is listed"))
        }) {
            Ok(answer) => answers.push(answer),
            Err(cause) => error = cause,
        }
    }
    let mut answers = answers.into_iter();
    Ok((answers.next().ok_or(error)?, answers.collect()))
}

/// `like`, at another address. An empty host means the same host.
fn at(like: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut addr = like.addr().clone();
    match &mut addr {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            if !new_host.is_empty() {
                new_host.clone_into(host);
            }
            *port = new_port;
        }
        _ => addr = ConnectionAddr::Tcp(new_host.to_owned(), new_port),
    }
    like.clone().set_addr(addr)
}
