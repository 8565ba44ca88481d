//! Redis as it comes from a package or a cloud. A relay gives the replies that a cloud documents.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::store::{RedisStore, Store, Write, conformance};
use idem_runtime::{Error, Id, Idempotency, Outcome};
use idem_tests::client::persist;
use idem_tests::process::free_port;
use idem_tests::redis::{Cluster, Redis, Sentinels};
use idem_tests::relay::{Relay, replace};
use idem_tests::until;

use crate::redis::{client, refusal, serve};
use crate::settle;

fn url(relay: &Relay) -> String {
    format!("redis://127.0.0.1:{}", relay.port)
}

async fn is_safe(url: &str, subject: &str) -> bool {
    let findings = Idempotency::connect(url).await.unwrap().check().await.unwrap();
    findings.iter().find(|finding| finding.subject == subject).unwrap().is_safe
}

#[tokio::test]
async fn a_server_that_a_kill_would_empty_is_refused_unless_accepted() {
    let stock = Redis::start("appendonly no\nsave 3600 1").await;
    let refused = refusal(&stock.url()).await;
    assert!(refused.contains("appendonly yes") && refused.contains("persistence=optional"));
    assert!(!is_safe(&format!("{}?persistence=optional", stock.url()), "persistence").await);
    let _replica = stock.replica().await;
    serve(&stock.url()).await.1.post("/pay", "k").await.ran(200);
}

#[tokio::test]
async fn the_readmes_server_keeps_its_keys_through_a_kill() {
    let readme = include_str!("../../../README.md");
    let flags = readme.lines().find_map(|line| line.strip_prefix("redis-server --")).unwrap();
    let mut redis =
        Redis::start(&format!("appendonly no\n{}", flags.split('#').next().unwrap())).await;
    let (idem, app) = serve(&redis.url()).await;
    let token = idem.issue_token(&1, Duration::from_secs(600)).await.unwrap();
    let first = app.post("/pay", &token).await.ran(200);
    redis.restart().await;
    persist(|| app.post("/pay", &token)).await.replays(&first);
}

#[tokio::test]
async fn what_a_server_does_not_report_is_not_taken_for_safe() {
    let redis = Redis::start("").await;
    let relay = Relay::to(redis.port);
    relay.rewrite_answers(|answer| {
        let answer = replace(answer, "maxmemory_policy:", "hidden_by_vendor:");
        replace(&answer, "connected_slaves:", "hidden_by_vendor:")
    });
    let refused = refusal(&url(&relay)).await;
    assert!(
        refused.contains("does not report") && refused.contains("eviction=accept"),
        "{refused}"
    );

    let accepted = format!("{}?eviction=accept", url(&relay));
    serve(&accepted).await.1.post("/pay", "k").await.ran(200);
    assert!(!is_safe(&accepted, "eviction").await && !is_safe(&accepted, "replicas").await);
}

#[tokio::test]
async fn a_server_with_replicas_and_no_wait_is_refused_unless_accepted() {
    let primary = Redis::start("").await;
    let _replica = primary.replica().await;
    let relay = Relay::to(primary.port);
    relay.rewrite_requests(|sent| replace(sent, "\r\nWAIT\r\n", "\r\nNONE\r\n"));
    assert!(refusal(&url(&relay)).await.contains("replicas=0"));
    serve(&format!("{}?replicas=0", url(&relay))).await.1.post("/pay", "k").await.ran(200);
}

/// A cluster of one node, which the relay passes off as a lone server, answers `CROSSSLOT` itself.
#[tokio::test(flavor = "multi_thread")]
async fn a_sharded_server_behind_one_address_works() {
    let node = Redis::start(&format!("cluster-enabled yes\ncluster-port {}", free_port())).await;
    node.run("CLUSTER ADDSLOTSRANGE 0 16383").await;
    until("the slots", async || node.shows("CLUSTER INFO", "cluster_state:ok").await).await;
    let relay = Relay::to(node.port);
    relay.rewrite_answers(|answer| match answer.len() < 16 << 10 {
        true => replace(answer, "_mode:cluster", "_mode:proxied"),
        false => answer.to_vec(),
    });
    let store =
        RedisStore::single(redis::Client::open(url(&relay)).unwrap()).connect().await.unwrap();
    let idem = Idempotency::new(store.clone());
    let all = async |new: Vec<u8>| new.into_iter().map(Ok::<_, Error>).collect();
    idem.operation("batch").batch(0..100, |n| *n, all).await;
    assert_eq!(idem.drain(Duration::ZERO).await, 0, "no save falls behind");
    assert!(node.shows("INFO errorstats", "CROSSSLOT").await);
    conformance::check(store).await;
}

#[tokio::test]
async fn a_sole_replica_that_is_loading_is_as_good_as_none() {
    let primary = Redis::start("enable-debug-command yes").await;
    primary.run("DEBUG POPULATE 2000").await;
    let config = format!("key-load-delay 1000000\nreplicaof 127.0.0.1 {}", primary.port);
    let _loading = Redis::start(&config).await;
    until("the snapshot to be sent", async || {
        _ = primary.query::<()>("SET written 1").await;
        primary.shows("INFO replication", "state=online,offset=0").await
    })
    .await;
    serve(&primary.url()).await.1.post("/pay", "k").await.ran(200);
    let (_, strict) = serve(&format!("{}?replicas=1", primary.url())).await;
    strict.post("/pay", "k").await.refused(503, "store_unavailable");
}

#[tokio::test]
async fn a_tls_cluster_may_announce_addresses_that_its_certificate_lacks() {
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let cert = dir.path().join("cert");
    let key = dir.path().join("key");
    std::fs::write(&cert, certified.cert.pem()).unwrap();
    std::fs::write(&key, certified.signing_key.serialize_pem()).unwrap();
    let port = free_port();
    let bus = free_port();
    let tls = format!(
        "tls-port {port}\ntls-cert-file {cert:?}\ntls-key-file {key:?}\ntls-ca-cert-file {cert:?}"
    );
    let cluster = format!("cluster-enabled yes\ncluster-port {bus}\ncluster-announce-ip 127.0.0.1");
    let node =
        Redis::start(&format!("{tls}\ntls-auth-clients no\ntls-cluster yes\n{cluster}")).await;
    node.run("CLUSTER ADDSLOTSRANGE 0 16383").await;
    until("the slots", async || node.shows("CLUSTER INFO", "cluster_state:ok").await).await;

    let connect = async |host| {
        let trust = redis::TlsCertificates {
            client_tls: None,
            root_cert: Some(certified.cert.pem().into()),
        };
        let seed = redis::Client::build_with_tls(format!("rediss://{host}:{port}"), trust).unwrap();
        RedisStore::cluster([seed]).connect().await
    };
    let idem = Idempotency::new(connect("localhost").await.unwrap());
    assert_eq!(idem.operation("o").once("k", async {}).await.unwrap(), Outcome::Ran(()));
    assert!(connect("127.0.0.1").await.unwrap_err().to_string().contains("certificate"));
}

#[tokio::test]
async fn a_cluster_may_not_know_its_own_host_names() {
    let cluster = Cluster::with(|| "cluster-preferred-endpoint-type hostname".to_owned()).await;
    let (_, app) = serve(&cluster.url()).await;
    for key in 0..20 {
        persist(|| app.post("/pay", &key.to_string())).await.ran(200);
    }
}

#[tokio::test]
async fn credentials_are_asked_for_at_each_connection() {
    let redis = Redis::start("user shop on >first ~* +@all").await;
    let password = Arc::new(Mutex::new("first"));
    let current = Arc::clone(&password);
    let login = move || {
        std::future::ready(Ok::<_, Error>(("shop".into(), current.lock().unwrap().to_string())))
    };
    let idem = Idempotency::new(
        RedisStore::single(client(&redis)).credentials(login).connect().await.unwrap(),
    );
    let ship = idem.operation("ship");
    assert_eq!(ship.once("k", async { 1 }).await.unwrap(), Outcome::Ran(1));

    redis.run("ACL SETUSER shop <first >second").await;
    *password.lock().unwrap() = "second";
    assert_eq!(redis.query("CLIENT KILL USER shop").await, Ok(1));
    assert_eq!(ship.once("k", async { 2 }).await.unwrap(), Outcome::Replayed(1));
}

/// The rules of the line in the manual that starts with `ACL SETUSER <user>`.
fn documented_rules(user: &str) -> &'static str {
    let start = format!("ACL SETUSER {user} ");
    let line =
        include_str!("../../../docs/stores.md").lines().find(|line| line.starts_with(&start));
    line.unwrap()
}

#[tokio::test]
async fn the_documented_commands_are_enough() {
    let (group, cluster) = tokio::join!(Sentinels::start(), Cluster::start());
    for server in group.servers.iter().chain(&cluster.0) {
        server.run(documented_rules("idem")).await;
    }
    for sentinel in &group.sentinels {
        sentinel.run(documented_rules("idem-sentinel")).await;
    }
    let as_user = |url: String| url.replace("://", "://idem:PASSWORD@");
    for url in [
        as_user(group.servers[0].url()) + "/1",
        as_user(group.url()) + "/2?sentinel_username=idem-sentinel&sentinel_password=PASSWORD",
        as_user(cluster.url()),
    ] {
        let (idem, app) = serve(&url).await;
        let first = app.post("/pay", "k").await.ran(200);
        settle(&idem).await;
        app.post("/pay", "k").await.replays(&first);
        assert!(idem.check().await.unwrap().iter().all(|finding| finding.is_safe), "{url}");
        idem.scan().next_page().await.unwrap();
    }

    group.servers[0].run("ACL SETUSER idem -set").await;
    let (_, app) = serve(&as_user(group.servers[0].url())).await;
    app.post("/pay", "k").await.refused(500, "store_rejected");
}

#[tokio::test(flavor = "multi_thread")]
async fn large_replays_that_fill_the_link_for_seconds_are_all_served() {
    let redis = Redis::start("").await;
    let relay = Relay::to(redis.port);
    let store =
        RedisStore::single(redis::Client::open(url(&relay)).unwrap()).connect().await.unwrap();
    let claim = |number, size| {
        Write::claim(Id::from_bytes([number; 16]), vec![1; size], Duration::from_secs(600))
    };
    store.write(claim(1, 2 << 20)).await.unwrap();

    relay.limit_answers(110e6);
    let replay = async |_| store.write(claim(1, 1)).await.unwrap().unwrap().len();
    let (sizes, small) = tokio::join!(join_all((0..200).map(replay)), store.write(claim(2, 1)));
    assert_eq!((sizes, small.unwrap()), (vec![2 << 20; 200], None));
    assert!(
        redis.shows("INFO commandstats", "cmdstat_set:calls=202,").await,
        "none was sent twice"
    );
}
