//! Sentinel and Cluster, with two processes under load while primaries change.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use idem_runtime::store::RedisStore;
use idem_tests::client::persist;
use idem_tests::node::{Ledger, Node};
use idem_tests::redis::{Cluster, Redis, Sentinels};
use idem_tests::{eventually, until};

use crate::contract;
use crate::crashes::pair;
use crate::redis::client;

/// Sends new keys to both processes before, during and after `fault`, then retries them all.
async fn under_load((ledger, a, b): &(Ledger, Node, Node), fault: impl AsyncFnOnce()) {
    let answered = Cell::new(0);
    let stop = Cell::new(false);
    let client = async |_| {
        let mut answers = HashMap::new();
        while !stop.get() {
            let key = rand::random::<u64>().to_string();
            let replies = join_all([a, b].map(|node| persist(|| node.post("/pay", &key)))).await;
            answers.insert(key, replies);
            answered.set(answered.get() + 1);
            // Paces the load, so that the retries at the end are few.
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        answers
    };
    let progress = async || {
        let goal = answered.get() + 50;
        until("requests to be answered", async || answered.get() >= goal).await;
    };
    let script = async {
        progress().await;
        fault().await;
        progress().await;
        stop.set(true);
    };
    let (answers, ()) = tokio::join!(join_all((0..4).map(client)), script);

    for (key, mut replies) in answers.into_iter().flatten() {
        replies.push(persist(|| a.post("/pay", &key)).await);
        // A result that had not reached the replica is lost, but its claim is not.
        replies.retain(|reply| reply.code().as_deref() != Some("outcome_unknown"));
        assert!(
            replies.iter().all(|reply| reply.status == 200 && reply.body == replies[0].body),
            "{replies:?}"
        );
    }
    let ran = ledger.keys();
    assert_eq!(ran.iter().collect::<HashSet<_>>().len(), ran.len(), "a key ran twice");
}

async fn promoted(replica: &Redis) {
    until("a promotion", async || replica.is_primary().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinel_keeps_the_contract() {
    let group = Sentinels::start().await;
    let store =
        RedisStore::sentinel(group.sentinels.iter().map(client), "shop", client(&group.servers[1]));
    contract::check(store.connect().await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_keeps_the_contract() {
    let cluster = Cluster::start().await;
    contract::check(RedisStore::cluster([client(&cluster.0[4])]).connect().await.unwrap()).await;
}

#[tokio::test]
async fn sentinel_replaces_a_dead_primary() {
    let mut group = Sentinels::start().await;
    under_load(&pair(&group.url()).await, async || {
        group.servers[0].process.kill();
        promoted(&group.servers[1]).await;
    })
    .await;
}

/// The old primary lives on, and takes writes for some seconds after its replica is promoted.
#[tokio::test]
async fn sentinel_replaces_a_living_primary() {
    let group = Sentinels::start().await;
    under_load(&pair(&group.url()).await, async || {
        eventually("a failover", async || {
            group.sentinels[1].query::<()>("SENTINEL FAILOVER shop").await.ok()
        })
        .await;
        promoted(&group.servers[1]).await;
        until("a demotion", async || {
            group.servers[0].shows("INFO replication", "role:slave").await
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_minority_of_sentinels_cannot_vouch_for_a_lone_primary() {
    let mut group = Sentinels::start().await;
    group.sentinels.truncate(1);
    let url = group.url().replace(
        "/shop",
        &format!(",127.0.0.1:{0},127.0.0.1:{0}/shop", idem_tests::process::free_port()),
    );
    let (_, app) = crate::redis::serve(&url).await;
    persist(|| app.post("/pay", "replicated")).await.ran(200);
    group.servers[1].process.kill();
    until("the replica to be missed", async || {
        group.servers[0].shows("INFO replication", "connected_slaves:0").await
    })
    .await;
    for key in ["a", "b", "c"] {
        app.post("/pay", key).await.refused(503, "store_unavailable");
    }
}

#[tokio::test]
async fn a_cluster_loses_one_primary_and_another_freezes() {
    let mut cluster = Cluster::start().await;
    let nodes = pair(&cluster.url()).await;
    under_load(&nodes, async || {
        cluster.0[0].process.kill();
        promoted(&cluster.0[3]).await;
        cluster.0[1].process.freeze();
        promoted(&cluster.0[4]).await;
        cluster.0[1].process.thaw();
    })
    .await;
}

#[tokio::test]
async fn records_follow_a_resharding() {
    let cluster = Cluster::start().await;
    let (_, app) = crate::redis::serve(&format!("{}?prefix={{slot}}", cluster.url())).await;
    let slot: u16 = cluster.0[0].query("CLUSTER KEYSLOT {slot}").await.unwrap();
    let owner = usize::from(slot > 5460) + usize::from(slot > 10922);
    let from = &cluster.0[owner];
    let to = &cluster.0[(owner + 1) % 3];

    let mut answers = Vec::new();
    let mut add_one_and_retry_all = async || {
        let key = answers.len().to_string();
        answers.push(persist(|| app.post("/pay", &key)).await.ran(200));
        for (key, first) in answers.iter().enumerate() {
            persist(|| app.post("/pay", &key.to_string())).await.replays(first);
        }
    };
    add_one_and_retry_all().await;
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.id().await)).await;
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.id().await)).await;
    add_one_and_retry_all().await;
    let keys: Vec<String> = from.query("KEYS *").await.unwrap();
    from.run(&format!("MIGRATE 127.0.0.1 {} {} 0 5000", to.port, keys[0])).await;
    add_one_and_retry_all().await;
    for node in [to, from] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", to.id().await)).await;
    }
    add_one_and_retry_all().await;
    assert_eq!((app.runs(), to.query("DBSIZE").await), (4, Ok(4)));
}
