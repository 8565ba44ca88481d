//! The commands that look at records and repair them, as an operator runs them.

use axum::{Router, extract::State, routing::post};
use idem_runtime::{Idempotency, Outcome, idempotent};
use idem_tests::app::{World, serve};
use idem_tests::client::Client;
use idem_tests::sql::Database;
use serde_json::Value;

/// The exit code, and all that was printed.
async fn idem(store: &str, arguments: &[&str]) -> (i32, String) {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_idem"));
    let output = command.args(arguments).env("IDEM_STORE", store).output().await.unwrap();
    let stderr = if output.status.success() { Vec::new() } else { output.stderr };
    (output.status.code().unwrap(), String::from_utf8([output.stdout, stderr].concat()).unwrap())
}

async fn rows(store: &str, arguments: &[&str]) -> Vec<Value> {
    let (code, printed) = idem(store, &[arguments, &["--json"]].concat()).await;
    assert_eq!(code, 0, "{printed}");
    printed.lines().map(|line| line.parse().unwrap()).collect()
}

#[idempotent(scope = 3 + 4)]
async fn pay(world: State<World>, body: String) -> String {
    world.effect().await;
    assert_ne!(body, "panic", "this run is meant to panic");
    body
}

const SECRET: &str = "secret\u{1b}[2J\u{9b}\u{202e} e\u{301} 日本";

async fn an_operator_repairs(store: &str) {
    let world = World::default();
    let library = Idempotency::connect(store).await.unwrap();
    let router = Router::new()
        .route("/pay/{order}", post(pay))
        .layer(library.clone())
        .with_state(world.clone());
    let client = Client::new(format!("http://127.0.0.1:{}", serve(router).await));
    let many = async |new: Vec<u32>| new.into_iter().map(Ok::<_, idem_runtime::Error>).collect();
    library.operation("filler").batch(0..2500, |n| *n, many).await;
    client.post("/pay/1", "done").json(SECRET).await.ran(200);
    let refusal = client.post("/pay/1", "lost").json("panic").await.json();
    let lost = refusal["id"].as_str().unwrap();
    world.hold(3);
    let running = client.post("/pay/1", "running").spawn();
    world.started(3).await;

    assert_eq!(rows(store, &["list", "--state", "done"]).await.len(), 2501);
    assert_eq!(rows(store, &["list"]).await.len(), 2);
    let unknown = &rows(store, &["list", "--state", "unknown"]).await[0];
    assert_eq!((&unknown["id"], &unknown["operation"]), (&lost.into(), &"POST /pay/{}".into()));

    let by_key =
        |command, key| vec![command, "--operation", "POST /pay/{}", "--scope", "7", "--key", key];
    let (code, shown) = idem(store, &by_key("show", "done")).await;
    assert!(code == 0 && shown.contains("done") && !shown.contains("secret"), "{shown}");
    assert!(
        idem(store, &[by_key("show", "done"), vec!["--body"]].concat())
            .await
            .1
            .contains("secret\\u{1b}[2J\\u{9b}\\u{202e} e\u{301} 日本")
    );
    let (_, json) = idem(store, &[by_key("show", "done"), vec!["--body", "--json"]].concat()).await;
    assert!(!json.contains(['\u{9b}', '\u{202e}']), "{json}");
    assert_eq!(json.parse::<Value>().unwrap()["body"], SECRET);
    assert_eq!(idem(store, &by_key("show", "never")).await.0, 3);
    assert_eq!(idem(store, &by_key("forget", "running")).await.0, 1);
    assert_eq!(
        idem(store, &[by_key("resolve", "done"), vec!["--status", "200"]].concat()).await.0,
        1
    );
    world.release();
    running.await.unwrap().ran(200);

    assert_eq!(idem(store, &["resolve", lost, "--value", "1"]).await.0, 1);
    assert_eq!(
        rows(
            store,
            &["resolve", lost, "--status", "201", "--body", "{}", "--header", "X-By: hand"]
        )
        .await[0]["outcome"],
        "201"
    );
    let resolved = client.post("/pay/1", "lost").json("panic").await;
    assert_eq!((resolved.status, resolved.text(), resolved.is_replay()), (201, "{}", true));
    assert_eq!(rows(store, &by_key("forget", "done")).await[0]["state"], "free");
    client.post("/pay/1", "done").await.ran(200);

    let ship = library.operation("ship");
    ship.batch([5], |n| *n, async |_| Vec::<Result<u8, idem_runtime::Error>>::new()).await;
    rows(
        store,
        &["resolve", "--operation", "ship", "--scope", "global", "--key-json", "5", "--value", "9"],
    )
    .await;
    assert_eq!(ship.fingerprint(&5).once(&5, async { 0 }).await.unwrap(), Outcome::Replayed(9));
}

#[tokio::test]
async fn on_sqlite() {
    let database = Database::sqlite().await;
    assert_eq!(rows(&database.url, &["check"]).await.len(), 2);
    an_operator_repairs(&database.url).await;
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn on_a_redis_cluster() {
    let cluster = idem_tests::redis::Cluster::start().await;
    an_operator_repairs(&format!("{}?prefix=[shop]*", cluster.url())).await;
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn check_names_what_is_unsafe() {
    for (config, code, text) in [
        ("appendonly yes", 0, "none is online"),
        ("appendonly no", 1, "appendonly yes"),
        ("maxmemory 64mb\nmaxmemory-policy volatile-lru", 1, "noeviction"),
    ] {
        let redis = idem_tests::redis::Redis::start(config).await;
        let checked = idem(&redis.url(), &["check"]).await;
        assert!(checked.0 == code && checked.1.contains(text), "{checked:?}");
    }
}

#[tokio::test]
async fn mistakes_have_their_own_exit_codes() {
    let dir = tempfile::tempdir().unwrap();
    let closed = format!("redis://:hunter2@127.0.0.1:{}", idem_tests::process::free_port());
    let mistyped = format!("sqlite://{}/typo.db", dir.path().display());
    for (store, arguments, code) in [
        ("nonsense", &["check"][..], 2),
        ("memory://", &["show", "12"], 2),
        ("memory://", &["show", "--operation", "ship", "--key", "k"], 2),
        (&closed, &["list"], 4),
        (&closed, &["--help"], 0),
        (&mistyped, &["list"], 4),
    ] {
        let (exited, printed) = idem(store, arguments).await;
        assert!(
            exited == code && !printed.contains("hunter2"),
            "{arguments:?}: {exited} {printed}"
        );
    }
}
