//! The commands that look at records and repair them, as an operator runs them.

use std::sync::{Arc, OnceLock};

use axum::{Router, extract::State, routing::post};
use idem_runtime::{Attempt, Idempotency, Outcome, idempotent};
use idem_tests::app::{World, serve};
use idem_tests::client::Client;
use idem_tests::sql::Database;
use serde_json::Value;

/// The exit code, and all that was printed.
async fn idem(store: &str, arguments: &[&str]) -> (i32, String) {
    idem_with_secrets("", store, arguments).await
}

async fn idem_with_secrets(secrets: &str, store: &str, arguments: &[&str]) -> (i32, String) {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_idem"));
    command.env("IDEM_SECRETS", secrets);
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
    for command in ["check", "list", "stats"] {
        let (code, printed) = idem(&database.url, &[command]).await;
        assert!(code == 4 && printed.contains("idem_records"), "{printed}");
    }
    assert_eq!(database.count("sqlite_master").await, 0);
    an_operator_repairs(&database.url).await;
    assert_eq!(rows(&database.url, &["check"]).await.len(), 2);
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn on_postgres_and_mysql() {
    for database in [Database::postgres().await, Database::mysql().await] {
        assert_eq!(idem(&database.url, &["list"]).await.0, 4);
        an_operator_repairs(&database.url).await;
    }
}

/// The manual's way from a customer's key to a resolved record, and on to erasing and copying it.
#[tokio::test]
async fn a_stuck_payment_is_resolved_in_three_commands() {
    #[idempotent(scope = "ann@example.com".to_owned(), note = "order 17")]
    async fn charge(sent: State<Arc<OnceLock<String>>>, attempt: Attempt) {
        sent.get_or_init(|| attempt.derive_key("charge"));
        panic!("this run is meant to panic");
    }
    let databases = [Database::sqlite().await, Database::sqlite().await];
    let store = &databases[0].url;
    let secrets = format!("1:{}", "hunter2".repeat(5));
    let sent = Arc::new(OnceLock::new());
    let start = async |store| {
        let library = Idempotency::connect(store).await.unwrap().secrets(secrets.parse().unwrap());
        let router =
            Router::new().route("/pay", post(charge)).layer(library).with_state(Arc::clone(&sent));
        Client::new(format!("http://127.0.0.1:{}", serve(router).await))
    };
    let client = start(store).await;
    client
        .post("/pay", "8e03978e")
        .header("x-request-id", "req_1")
        .await
        .refused(500, "outcome_unknown");
    let run = async |line: &str| {
        let (code, printed) =
            idem_with_secrets(&secrets, store, &Vec::from_iter(line.split(' '))).await;
        assert_eq!(code, 0, "{line}: {printed}");
        printed
    };

    let found = run("find --key 8e03978e").await;
    assert!(
        ["unknown", "POST /pay", "order 17", "req_1"].iter().all(|part| found.contains(part)),
        "{found}"
    );
    let id = &found.lines().nth(1).unwrap()[..32];
    assert!(
        run(&format!("show {id} --key 8e03978e --derive charge"))
            .await
            .contains(sent.get().unwrap())
    );
    run(&format!("resolve {id} --key 8e03978e --status 201 --body 17")).await;
    assert_eq!(client.post("/pay", "8e03978e").await.text(), "17");

    let wrong = secrets.replace('2', "3");
    for (secrets, arguments, code, text) in [
        ("", &["find", "--key", "8e03978e"][..], 1, "secret 1 is needed"),
        (&wrong, &["erase", "--scope", "ann@example.com"], 1, "another"),
        (&wrong, &["forget", id], 1, "another"),
        ("1:hunter2", &["list"], 2, "32 characters"),
        (&secrets, &["show", id, "--body"], 1, "--key"),
        (&secrets, &["find", "--key", "other"], 3, "no record"),
        (&secrets, &["erase", "--scope", "global"], 2, "a value"),
    ] {
        let (exited, printed) = idem_with_secrets(secrets, store, arguments).await;
        assert!(
            exited == code && printed.contains(text) && !printed.contains("hunter"),
            "{arguments:?}: {exited} {printed}"
        );
    }
    assert!(
        run(&format!("show {id} --key 8e03978e --scope ann@example.com --body"))
            .await
            .ends_with("\n17\n")
    );

    let target = &databases[1].url;
    assert_eq!(rows(store, &["copy", "--to", target]).await[0]["written"], 1);
    assert_eq!(start(target).await.post("/pay", "8e03978e").await.text(), "17");
    assert!(run("erase --scope ann@example.com --json").await.contains(r#""erased":1"#));
    client.post("/pay", "8e03978e").await.refused(410, "not_replayable");
    let stats = &rows(store, &["stats"]).await[0];
    assert_eq!(
        (&stats["operation"], &stats["state"], &stats["count"]),
        (&"POST /pay".into(), &"done".into(), &1.into())
    );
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
