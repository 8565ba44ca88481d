//! One Redis server: setup, safe defaults and broken connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::store::{RedisStore, Store, Write};
use idem_runtime::{Id, Idempotency, SetupError};
use idem_tests::app::App;
use idem_tests::client::persist;
use idem_tests::process::free_port;
use idem_tests::redis::Redis;
use idem_tests::relay::{Cut, Relay, contains};
use idem_tests::until;

use crate::{contract, counted, pay, settle};

pub async fn serve(url: &str) -> (Idempotency, App) {
    let idem = Idempotency::connect(url).await.unwrap();
    let app = App::serve(&idem, pay(counted!())).await;
    (idem, app)
}

pub fn client(server: &Redis) -> redis::Client {
    redis::Client::open(server.url()).unwrap()
}

pub async fn refusal(url: &str) -> String {
    let error = Idempotency::connect(url).await.unwrap_err();
    format!("{error} {error:?}")
}

#[tokio::test(flavor = "multi_thread")]
async fn it_keeps_the_contract() {
    let redis = Redis::start("").await;
    contract::check(RedisStore::single(client(&redis)).connect().await.unwrap()).await;
    assert!(!redis.shows("INFO commandstats", "cmdstat_wait").await, "no replica, so no waiting");

    let small = Redis::start("maxmemory 4mb").await;
    let store = RedisStore::single(client(&small)).connect().await.unwrap();
    idem_runtime::store::conformance::check_when_full(store).await;
}

#[tokio::test]
async fn passwords_databases_and_prefixes() {
    let redis = Redis::start("user shop on >p@ss/w#rd ~shop* +@all -config").await;
    let url = |login, rest| format!("redis://{login}@127.0.0.1:{}{rest}", redis.port);
    assert!(!refusal(&url("shop:hunter2", "")).await.contains("hunter2"));

    let (_, app) = serve(&url("shop:p%40ss%2Fw%23rd", "/0?prefix=shop%20'%5D%5D:")).await;
    let first = app.post("/pay", "k").header("authorization", "hunter2").await.ran(200);
    let keys: Vec<String> = redis.query("KEYS *").await.unwrap();
    assert!(
        matches!(&keys[..], [key] if key.starts_with("shop ']]:") && key.len() == 9 + 32),
        "{keys:?}"
    );

    for (rest, is_same) in
        [("?prefix=shop%20']]:", true), ("?prefix=shop2", false), ("/3?prefix=shop%20']]:", false)]
    {
        let other =
            app.twin(&Idempotency::connect(&url("shop:p@ss%2Fw%23rd", rest)).await.unwrap()).await;
        let reply = other.post("/pay", "k").header("authorization", "hunter2").await;
        assert_eq!((reply.status, reply.body == first.body), (200, is_same), "{rest}");
    }
}

#[tokio::test]
async fn tls_checks_the_certificate() {
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let port = free_port();
    let cert = dir.path().join("cert");
    let key = dir.path().join("key");
    std::fs::write(&cert, certified.cert.pem()).unwrap();
    std::fs::write(&key, certified.signing_key.serialize_pem()).unwrap();
    let mut redis = Redis::start(&format!(
        "tls-port {port}\ntls-cert-file {cert:?}\ntls-key-file {key:?}\ntls-auth-clients no"
    ))
    .await;
    redis.process.listens(port).await;

    let url = format!("rediss://127.0.0.1:{port}");
    assert!(refusal(&url).await.contains("certificate"));
    let trust =
        redis::TlsCertificates { client_tls: None, root_cert: Some(certified.cert.pem().into()) };
    let store = RedisStore::single(redis::Client::build_with_tls(url, trust).unwrap())
        .connect()
        .await
        .unwrap();
    idem_runtime::store::conformance::check(store).await;
}

#[tokio::test]
async fn the_wrong_kind_of_server_is_named() {
    let primary = Redis::start("").await;
    let node = Redis::start(&format!("cluster-enabled yes\ncluster-port {}", free_port())).await;
    assert!(refusal(&primary.replica().await.url()).await.contains("connect to its primary"));
    assert!(refusal(&node.url()).await.contains("write redis+cluster://"));
    assert!(
        refusal(&primary.url().replace("redis", "redis+cluster"))
            .await
            .contains("cluster support disabled")
    );
}

#[tokio::test]
async fn an_evicting_server_is_refused_unless_accepted() {
    let redis =
        Redis::start("maxmemory 64mb\nmaxmemory-policy volatile-lru\nrename-command CONFIG \"\"")
            .await;
    let error = Idempotency::connect(&redis.url()).await.unwrap_err();
    assert!(matches!(&error, SetupError::Unsuitable(fix) if fix.contains("noeviction")), "{error}");
    serve(&format!("{}?eviction=accept", redis.url())).await.1.post("/pay", "k").await.ran(200);

    let unlimited = Redis::start("maxmemory-policy allkeys-lru").await;
    serve(&unlimited.url()).await.1.post("/pay", "k").await.ran(200);
}

#[tokio::test]
async fn a_full_server_replays_and_completes_and_refuses_new_keys() {
    let redis = Redis::start("").await;
    let (idem, app) = serve(&redis.url()).await;
    let other = app.twin(&Idempotency::connect(&redis.url()).await.unwrap()).await;
    let old = app.post("/pay", "old").await.ran(200);
    app.world.hold(2);
    let running = app.post("/pay", "running").spawn();
    app.world.started(2).await;
    redis.run("CONFIG SET maxmemory 1").await;

    app.post("/pay", "new").await.refused(503, "store_unavailable");
    app.post("/pay", "old").await.replays(&old);
    let waiter = other.post("/pay", "running").spawn();
    other.has_requests(1).await;
    // The scripts must load again into a full server.
    redis.run("SCRIPT FLUSH").await;
    app.world.release();
    waiter.await.unwrap().replays(&running.await.unwrap());
    settle(&idem).await;
    assert_eq!((app.runs(), redis.query("DBSIZE").await), (2, Ok(2)));
}

#[tokio::test]
async fn a_lost_claim_or_reply_ends_in_one_run() {
    let redis = Redis::start("").await;
    let relay = Relay::to(redis.port);
    let (idem, app) = serve(&format!("redis://127.0.0.1:{}", relay.port)).await;
    let mut runs = 0;
    for command in ["\r\nNX\r\n", "EVALSHA"] {
        for cut in [Cut::Before, Cut::After, Cut::Deafen] {
            relay.once(command, cut);
            let key = runs.to_string();
            let first = persist(|| app.post("/pay", &key)).await.ran(200);
            settle(&idem).await;
            app.post("/pay", &key).await.replays(&first);
            runs += 1;
        }
    }
    assert_eq!(app.runs(), runs);
}

#[tokio::test]
async fn an_outage_runs_nothing_and_ends_by_itself() {
    let mut redis = Redis::start("").await;
    let (_, app) = serve(&redis.url()).await;
    redis.process.freeze();
    app.post("/pay", "frozen").await.refused(503, "store_unavailable");
    assert_eq!(app.runs(), 0);
    redis.process.thaw();
    persist(|| app.post("/pay", "frozen")).await.ran(200);

    redis.process.kill();
    app.post("/pay", "down").await.refused(503, "store_unavailable");
    redis.restart().await;
    persist(|| app.post("/pay", "down")).await.ran(200);
    assert_eq!(app.runs(), 2);
}

#[tokio::test]
async fn a_connection_to_a_demoted_primary_is_rebuilt() {
    let old = Redis::start("").await;
    let new = Redis::start("").await;
    let relay = Relay::to(old.port);
    let (_, app) = serve(&format!("redis://127.0.0.1:{}", relay.port)).await;
    relay.point_to(new.port);
    old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port)).await;
    persist(|| app.post("/pay", "k")).await.ran(200);
    assert_eq!(new.query("DBSIZE").await, Ok(1));
}

#[tokio::test]
async fn a_body_starts_only_once_a_replica_has_its_claim() {
    let primary = Redis::start("").await;
    let mut replica = primary.replica().await;
    let (_, app) = serve(&primary.url()).await;
    let (_, strict) = serve(&format!("{}?replicas=1", primary.url())).await;
    let (_, unwaiting) = serve(&format!("{}?replicas=0", primary.url())).await;
    let old = persist(|| app.post("/pay", "old")).await.ran(200);
    persist(|| strict.post("/pay", "old")).await.ran(200);

    replica.process.freeze();
    app.post("/pay", "k").await.refused(503, "store_unavailable");
    app.post("/pay", "old").await.replays(&old);
    unwaiting.post("/pay", "k").await.ran(200);

    replica.process.kill();
    until("the replica to be missed", async || {
        primary.shows("INFO replication", "connected_slaves:0").await
    })
    .await;
    persist(|| app.post("/pay", "k")).await.ran(200);
    strict.post("/pay", "k").await.refused(503, "store_unavailable");
    assert_eq!((app.runs(), strict.runs()), (2, 1));
}

#[tokio::test]
async fn a_batch_takes_two_round_trips() {
    let redis = Redis::start("").await;
    let relay = Relay::to(redis.port);
    let idem = Idempotency::new(through(&relay).await);
    let sends = batches(&relay);
    let all = async |new: Vec<u8>| new.into_iter().map(Ok::<_, idem_runtime::Error>).collect();
    assert!(idem.operation("batch").batch(0..100, |n| *n, all).await.iter().all(Result::is_ok));
    assert_eq!(sends.load(SeqCst), 2);
}

async fn through(relay: &Relay) -> RedisStore {
    let client = redis::Client::open(format!("redis://127.0.0.1:{}", relay.port)).unwrap();
    RedisStore::single(client).connect().await.unwrap()
}

/// Counts the sends that name a record.
fn batches(relay: &Relay) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    relay.rule(move |sent| {
        counter.fetch_add(contains(sent, "idem:").into(), SeqCst);
        Cut::None
    });
    count
}

/// A store whose one connection carries its writes and no reply. It cannot make another.
async fn unanswered(redis: &Redis) -> RedisStore {
    let relay = Relay::to(redis.port);
    let store = through(&relay).await;
    let mut cut = Cut::Deafen;
    relay.rule(move |_| std::mem::replace(&mut cut, Cut::Before));
    store
}

fn claim(number: u8, size: usize) -> Write {
    Write::claim(Id::from_bytes([number; 16]), vec![1; size], Duration::from_secs(60))
}

#[tokio::test]
async fn a_call_does_not_wait_for_the_reply_before_it() {
    let redis = Redis::start("").await;
    let store = unanswered(&redis).await;
    for number in 1..=3 {
        let store = store.clone();
        tokio::spawn(async move { store.write(claim(number, 1)).await });
        until("the write to land", async || redis.query("DBSIZE").await == Ok(number)).await;
    }
}

#[tokio::test]
async fn large_values_do_not_pile_up_on_the_wire() {
    let redis = Redis::start("").await;
    let store = unanswered(&redis).await;
    let replies = join_all((0..8).map(|number| store.write(claim(number, 2 << 20)))).await;
    assert!(replies.iter().all(Result::is_err));
    until("one batch to land", async || redis.query("DBSIZE").await == Ok(2)).await;
}

#[tokio::test]
async fn batches_that_share_a_wait_share_its_failure() {
    let primary = Redis::start("").await;
    let replica = primary.replica().await;
    let relay = Relay::to(primary.port);
    let store = through(&relay).await;
    let sent = batches(&relay);
    replica.process.freeze();

    let mut claims = Vec::new();
    for number in 1..=5 {
        let store = store.clone();
        claims.push(tokio::spawn(async move { store.write(claim(number, 1)).await }));
        until("a batch of one", async || sent.load(SeqCst) == usize::from(number)).await;
    }
    for claim in claims {
        let error = claim.await.unwrap().unwrap_err();
        assert!(format!("{error:?}").contains("0 of 1 replicas"), "{error:?}");
    }
}

#[tokio::test]
async fn a_claim_that_is_held_up_is_judged_by_the_server_as_it_is_then() {
    let redis = Redis::start("").await;
    let store = RedisStore::single(client(&redis)).connect().await.unwrap();
    redis.run("CLIENT PAUSE 60000 WRITE").await;
    let claimed = tokio::spawn(async move { store.write(claim(1, 1)).await });
    until("a pause", async || redis.shows("INFO clients", "blocked_clients:1").await).await;
    redis.run("CONFIG SET maxmemory 64mb maxmemory-policy allkeys-lru").await;
    // For this long, the store may go by what it knew.
    tokio::time::sleep(Duration::from_millis(100)).await;
    redis.run("CLIENT UNPAUSE").await;
    let error = claimed.await.unwrap().unwrap_err();
    assert!(format!("{error:?}").contains("may evict"), "{error:?}");
}
