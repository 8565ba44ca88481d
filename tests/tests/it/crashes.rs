//! Real processes with default settings, killed and frozen. Side effects are counted in a file.

use futures_util::future::join_all;
use idem_runtime::Idempotency;
use idem_tests::client::persist;
use idem_tests::node::{Ledger, Node};
use idem_tests::redis::Redis;
use idem_tests::relay::Relay;
use idem_tests::until;

pub async fn node(store: &str, ledger: &Ledger) -> Node {
    Node::start(env!("CARGO_BIN_EXE_node"), store, ledger).await
}

/// Two processes that share `store`.
pub async fn pair(store: &str) -> (Ledger, Node, Node) {
    let ledger = Ledger::default();
    let (a, b) = tokio::join!(node(store, &ledger), node(store, &ledger));
    (ledger, a, b)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_duplicates_over_two_processes_run_once() {
    let redis = Redis::start("").await;
    let (ledger, a, b) = pair(&redis.url()).await;
    let calls = (0..1000).map(|index| [&a, &b][index % 2].post("/held", "k").spawn());
    let calls: Vec<_> = calls.collect();
    ledger.started("k").await;
    until("the other process to wait", async || {
        redis.shows("INFO commandstats", "cmdstat_pttl").await
    })
    .await;
    ledger.release();

    let replies: Vec<_> = join_all(calls).await.into_iter().map(Result::unwrap).collect();
    assert!(replies.iter().all(|reply| reply.status == 200 && reply.body == replies[0].body));
    assert_eq!(ledger.keys(), ["k"]);
    a.post("/held", "k").json("changed").await.refused(422, "key_reused");
    b.post("/held", "k").json("changed").await.refused(422, "key_reused");
}

#[tokio::test]
async fn killed_after_the_effect() {
    let redis = Redis::start("").await;
    let (ledger, mut a, b) = pair(&redis.url()).await;
    tokio::spawn(a.post("/held", "k").attempt());
    ledger.started("k").await;
    a.restart().await;
    ledger.release();
    for node in [&a, &b] {
        persist(|| node.post("/held", "k")).await.refused(500, "outcome_unknown");
    }
    assert_eq!(ledger.keys(), ["k"]);
}

#[tokio::test]
async fn frozen_past_the_lease() {
    let redis = Redis::start("").await;
    let (ledger, a, b) = pair(&redis.url()).await;
    let first = a.post("/held", "k").spawn();
    ledger.started("k").await;
    a.process.freeze();
    ledger.release();
    persist(|| b.post("/held", "k")).await.refused(500, "outcome_unknown");
    a.process.thaw();
    let first = first.await.unwrap().ran(200);
    b.post("/held", "k").await.replays(&first);
    assert_eq!(ledger.keys(), ["k"]);
}

#[tokio::test]
async fn a_panic_and_a_huge_response() {
    let redis = Redis::start("").await;
    let (ledger, a, b) = pair(&redis.url()).await;
    a.post("/panics", "panic").await.refused(500, "outcome_unknown");
    assert_eq!(a.post("/huge", "huge").await.body.len(), 20 << 20);
    for node in [&a, &b] {
        node.post("/panics", "panic").await.refused(500, "outcome_unknown");
        node.post("/huge", "huge").await.refused(410, "not_replayable");
    }
    assert_eq!(ledger.keys(), ["panic", "huge"]);
}

#[tokio::test]
async fn redis_restarted_before_the_save() {
    for config in ["appendonly yes\nappendfsync always", "appendonly no"] {
        let mut redis = Redis::start(config).await;
        let (ledger, a, b) = pair(&format!("{}?persistence=optional", redis.url())).await;
        let first = a.post("/held", "k").spawn();
        ledger.started("k").await;
        redis.restart().await;
        // Without persistence, only the owner's process still knows of the claim.
        let aware = if config.contains("yes") { &b } else { &a };
        persist(|| aware.post("/held", "k").json("changed")).await.refused(422, "key_reused");

        redis.process.kill();
        ledger.release();
        let first = first.await.unwrap().ran(200);
        a.post("/held", "k").await.replays(&first);
        redis.restart().await;
        until("the save", async || redis.shows("INFO commandstats", "cmdstat_mget").await).await;
        persist(|| b.post("/held", "k")).await.replays(&first);
        assert_eq!(ledger.keys(), ["k"]);
    }
}

#[tokio::test]
async fn redis_starts_evicting() {
    let redis = Redis::start("").await;
    let (ledger, a, _b) = pair(&redis.url()).await;
    a.post("/pay", "k").await.ran(200);
    redis.run("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru").await;
    let mut probes = 0..;
    until("the policy to be noticed", async || {
        a.post("/pay", &format!("{:?}", probes.next())).await.status == 503
    })
    .await;

    redis.run("CONFIG SET maxmemory 1").await;
    until("eviction", async || redis.query("DBSIZE").await == Ok(0)).await;
    redis.run("CONFIG SET maxmemory 1gb").await;
    a.post("/pay", "k").await.refused(503, "store_unavailable");
    assert!(Idempotency::connect(&redis.url()).await.is_err());
    assert_eq!(ledger.runs("k"), 1);
}

#[tokio::test]
async fn failover_to_a_lagging_replica() {
    let mut primary = Redis::start("").await;
    let link = Relay::to(primary.port);
    let replica = Redis::start(&format!("replicaof 127.0.0.1 {}", link.port)).await;
    primary.is_replicated().await;
    let address = Relay::to(primary.port);
    let (ledger, a, b) = pair(&format!("redis://127.0.0.1:{}", address.port)).await;
    let before = persist(|| a.post("/pay", "before")).await.ran(200);
    primary.is_replicated().await;

    // From its next acknowledgement on, nothing reaches the replica.
    let (deafened, deaf) = tokio::sync::watch::channel(false);
    link.rule(move |_| {
        deafened.send_replace(true);
        idem_tests::relay::Cut::Deafen
    });
    until("the replica to lag", async || *deaf.borrow()).await;
    a.post("/pay", "during").await.refused(503, "store_unavailable");
    primary.process.kill();
    replica.run("REPLICAOF NO ONE").await;
    address.point_to(replica.port);

    persist(|| b.post("/pay", "before")).await.replays(&before);
    let during = persist(|| b.post("/pay", "during")).await.ran(200);
    persist(|| a.post("/pay", "during")).await.replays(&during);
    assert_eq!(ledger.keys(), ["before", "during"]);
}
