//! This checkout beside the last release, on each store. `tests/upgrade` builds that and runs this.
//!
//! With `IDEM_WRITE_FIXTURE` set, it also rewrites `tests/fixtures/format1.json`.

use futures_util::future::join_all;
use idem_tests::client::persist;
use idem_tests::node::{Ledger, Node};
use idem_tests::redis::Redis;
use idem_tests::sql::Database;
use idem_tests::upgrade::{Answers, Fixture, leave_records, pick_up_records};

async fn old(store: &str, ledger: &Ledger) -> Node {
    let binary = std::env::var("IDEM_RELEASED_SERVICE").expect("run `tests/upgrade`");
    Node::start(&binary, store, ledger).await
}

async fn new(store: &str, ledger: &Ledger) -> Node {
    Node::start(env!("CARGO_BIN_EXE_service"), store, ledger).await
}

async fn leave(store: &str) -> Answers {
    let ledger = Ledger::default();
    leave_records(old(store, &ledger).await, &ledger, store).await
}

async fn upgrade(store: &str) {
    let answers = leave(store).await;
    let ledger = Ledger::default();
    pick_up_records(&new(store, &ledger).await, &ledger, &answers).await;
    serve_together(store).await;
}

async fn serve_together(store: &str) {
    let ledger = Ledger::default();
    let nodes = [old(store, &ledger).await, new(store, &ledger).await];
    let [old, new] = &nodes;
    // Each release is first with some keys, and they race for the rest.
    let pay = async |round: usize| {
        let key = format!("pay {round}");
        let send = async |node: &Node| persist(|| node.post("/pay/1", &key)).await;
        if let Some(first) = nodes.get(round % 4) {
            send(first).await.ran(201);
        }
        let (from_old, from_new) = tokio::join!(send(old), send(new));
        assert_eq!((from_new.status, ledger.runs(&key)), (201, 1));
        if from_old.body != from_new.body {
            from_old.refused(500, "record_unreadable");
        }
    };
    join_all((0..200).map(pay)).await;

    let head = |node: &Node| node.post("/head", "new first").method(axum::http::Method::HEAD);
    assert_eq!((head(new).await.status, head(old).await.status), (201, 500));
    assert!(head(new).await.is_replay() && ledger.runs("new first") == 1);

    let mut fences = Vec::new();
    for (round, node) in nodes.iter().cycle().take(10).enumerate() {
        fences.push(node.post("/locked", &format!("lock {round}")).await.ran(200).json().as_u64());
    }
    assert!(fences.is_sorted_by(|earlier, later| earlier < later));
    for (issuer, user) in [(old, new), (new, old)] {
        let token = issuer.keyless("/issue").await;
        user.post("/submit", token.text()).await.ran(200);
        issuer.post("/submit", token.text()).await;
    }
    assert_eq!(ledger.runs("token"), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis() {
    let redis = Redis::start("appendonly yes").await;
    if std::env::var_os("IDEM_WRITE_FIXTURE").is_some() {
        write_fixture(&redis).await;
    }
    upgrade(&redis.url()).await;
}

async fn write_fixture(redis: &Redis) {
    let mut fixture = Fixture { answers: leave(&redis.url()).await, records: Default::default() };
    for key in redis.query::<Vec<String>>("KEYS idem:*").await.unwrap() {
        let value: Vec<u8> = redis.query(&format!("GET {key}")).await.unwrap();
        let millis = redis.query(&format!("PTTL {key}")).await.unwrap();
        fixture.records.insert(key.replace("idem:", ""), (hex::encode(value), millis));
    }
    let json = serde_json::to_string_pretty(&fixture).unwrap() + "\n";
    std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format1.json"), json).unwrap();
    redis.run("FLUSHALL").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres() {
    upgrade(&Database::postgres().await.url).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql() {
    upgrade(&Database::mysql().await.url).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_sqlite() {
    upgrade(&Database::sqlite().await.url).await;
}
