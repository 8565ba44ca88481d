//! Compiled once for each database.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::post;
use futures_util::future::join_all;
use idem_runtime::sql::Table;
use idem_runtime::store::{SqlStore, Store, Write};
use idem_runtime::{Attempt, Id, Idempotency, Limits, Moved, Versioned, idempotent};
use idem_tests::app::App;
use idem_tests::client::persist;
use idem_tests::sql::Database;
use idem_tests::{eventually, until};
use sqlx::pool::PoolOptions;

use super::{Connection, Db, start};
use crate::sql::{Stage, isolation_levels};
use crate::{Counted, counted, pay};

async fn store(database: &Database, connections: u32) -> SqlStore<Db> {
    let pool = PoolOptions::new().max_connections(connections).connect(&database.url).await;
    SqlStore::open(pool.unwrap()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store() {
    let database = start().await;
    let joined = if database.url.contains('?') { '&' } else { '?' };
    let url = format!("{}{joined}prefix=shop_&connections=1", database.url);
    for opened in join_all((0..12).map(|_| Idempotency::connect(&url))).await {
        assert!(opened.unwrap().check().await.unwrap().iter().all(|finding| finding.is_safe));
    }
    assert_eq!(database.count("shop_records").await, 12);

    let store = store(&database, 10).await;
    expired_rows_are_absent_and_purged(&database, &store).await;
    crate::contract::check(store).await;
    twenty_bodies_share_one_connection(&database).await;
    guarded_updates(&database).await;
}

async fn expired_rows_are_absent_and_purged(database: &Database, store: &SqlStore<Db>) {
    let id = |number: u128| Id::from_bytes(number.to_le_bytes());
    let write =
        |number, millis| store.write(Write::claim(id(number), "a", Duration::from_millis(millis)));
    assert!(
        join_all((1..2500).map(|number| write(number, 1)))
            .await
            .iter()
            .all(|found| matches!(found, Ok(None)))
    );
    write(0, 1).await.unwrap();
    until("expiry", async || store.read(id(0)).await.unwrap().is_none()).await;
    assert_eq!(write(1, 600_000).await.unwrap(), None);
    store.purge().await.unwrap();
    assert_eq!(database.count("idem_records").await, 1);
}

async fn twenty_bodies_share_one_connection(database: &Database) {
    let app = App::serve(&Idempotency::new(store(database, 1).await), pay(counted!())).await;
    app.world.hold(20);
    let calls: Vec<_> = (0..20).map(|key| app.post("/pay", &key.to_string()).spawn()).collect();
    app.world.started(20).await;
    app.world.release();
    assert!(join_all(calls).await.into_iter().all(|reply| reply.unwrap().status == 200));
}

async fn guarded_updates(database: &Database) {
    const THINGS: Table = Table::new("things", "id");
    database
        .run("CREATE TABLE things (id BIGINT PRIMARY KEY, note TEXT, version BIGINT, stage INT)")
        .await;
    database.run("INSERT INTO things VALUES (1, '', 7, 0)").await;
    let mut connection = <Connection as sqlx::Connection>::connect(&database.url).await.unwrap();
    for (id, version, outcome) in
        [(1, 7, Versioned::Applied(8)), (1, 7, Versioned::Stale), (2, 8, Versioned::Missing)]
    {
        let update = THINGS.row::<Db, i64>(id).set("note", "?'; DROP TABLE things; --");
        assert_eq!(update.if_version("version", version, &mut connection).await.unwrap(), outcome);
    }
    for (id, to, outcome) in [
        (1, 2, Moved::Illegal),
        (1, 1, Moved::Applied),
        (1, 1, Moved::Already),
        (1, 0, Moved::Illegal),
        (2, 1, Moved::Missing),
    ] {
        let moved = THINGS.row::<Db, i64>(id).move_to("stage", Stage(to), &mut connection).await;
        assert_eq!(moved.unwrap(), outcome);
    }
    assert_eq!(
        database.count("things WHERE version = 8 AND stage = 1 AND note LIKE '%DROP%'").await,
        1
    );
}

/// Writes a row, and then ends as the path says. Only the first run panics or fails.
async fn book(
    tx: &mut Connection,
    world: &Counted,
    ending: &str,
) -> Result<(StatusCode, Vec<u8>), StatusCode> {
    sqlx::query("INSERT INTO booked VALUES (1)").execute(&mut *tx).await.unwrap();
    let run = world.effect().await;
    match (ending, run) {
        ("err", 1) => return Err(StatusCode::OK),
        ("panic", 1) => panic!("the first run is meant to panic"),
        ("abort", 1) => drop(sqlx::raw_sql("ROLLBACK").execute(tx).await),
        ("swallow", 1) => drop(sqlx::query("SELECT * FROM missing").execute(tx).await),
        ("402", _) => return Ok((StatusCode::PAYMENT_REQUIRED, Vec::new())),
        ("huge", _) => return Ok((StatusCode::OK, vec![0; 3 << 20])),
        _ => {}
    }
    Ok((StatusCode::OK, run.to_string().into()))
}

#[idempotent(transaction = tx, wait = "1m")]
async fn booking(
    tx: &mut Connection,
    world: Counted,
    Path(ending): Path<String>,
) -> Result<(StatusCode, Vec<u8>), StatusCode> {
    book(tx, &world, &ending).await
}

#[idempotent(transaction = tx, ttl = "50ms")]
async fn brief(tx: &mut Connection, world: Counted) -> Result<(StatusCode, Vec<u8>), StatusCode> {
    book(tx, &world, "").await
}

#[idempotent(transaction = tx, lock = ("sku", 1), wait = "1m")]
async fn locking(tx: &mut Connection, attempt: Attempt) -> Result<String, StatusCode> {
    let count: i64 =
        sqlx::query_scalar("SELECT COUNT(*) FROM booked").fetch_one(&mut *tx).await.unwrap();
    sqlx::query("INSERT INTO booked VALUES (1)").execute(tx).await.unwrap();
    Ok(format!("[{count}, {}]", attempt.fence().unwrap()))
}

/// Two processes' worth of app, with two connections each, and an empty table.
async fn apps(database: &Database) -> (App, App) {
    database.run("DELETE FROM booked").await;
    let router =
        pay(post(brief)).route("/lock", post(locking)).route("/book/{ending}", post(booking));
    let a = App::serve(&Idempotency::new(store(database, 2).await), router).await;
    let b = a.twin(&Idempotency::new(store(database, 2).await)).await;
    (a, b)
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions() {
    let database = start().await;
    database.run("CREATE TABLE booked (n INT)").await;
    the_ending_decides_what_commits(&database).await;
    a_callback_that_fails_runs_on_its_redelivery(&database).await;
    slow_bodies_starve_no_replay_and_no_lease(&database).await;
    a_hung_body_is_rolled_back(&database).await;
    a_stream_is_recorded_after_the_commit(&database).await;
    a_lock_is_held_until_the_commit(&database).await;
    // SQLite's transaction holds the whole database, so there is no waiting for one row.
    if database.port != 0 {
        giving_up_on_a_lock_frees_the_key_and_the_connection(&database).await;
    }
    for level in isolation_levels(&database) {
        database.run(&level).await;
        duplicates_wait_without_a_connection(&database).await;
    }
}

async fn the_ending_decides_what_commits(database: &Database) {
    let is_postgres = database.url.starts_with("postgres");
    let swallowed = if is_postgres { (500, 0) } else { (200, 1) };
    for (ending, (status, rows)) in [
        ("ok", (200, 1)),
        ("402", (402, 1)),
        ("err", (200, 0)),
        ("panic", (500, 0)),
        ("swallow", swallowed),
    ] {
        let ((a, b), path) = (apps(database).await, format!("/book/{ending}"));
        assert_eq!(
            (a.post(&path, "k").await.status, database.count("booked").await),
            (status, rows),
            "{ending}"
        );
        let retry = b.post(&path, "k").await;
        assert_eq!((retry.is_replay(), database.count("booked").await), (rows == 1, 1), "{ending}");
        b.post(&path, "k").json("changed").await.refused(422, "key_reused");
    }

    let aborted = if is_postgres { "outcome_unknown" } else { "transaction_failed" };
    apps(database).await.0.post("/book/abort", "k").await.refused(500, aborted);
    let (a, _) = apps(database).await;
    assert_eq!(a.post("/book/huge", "k").await.body.len(), 3 << 20);
    a.post("/book/huge", "k").await.refused(410, "not_replayable");
    a.post("/pay", "k").await.ran(200);
    eventually("expiry", async || {
        Some(a.post("/pay", "k").await).filter(|reply| !reply.is_replay())
    })
    .await
    .ran(200);
    assert_eq!(database.count("booked").await, 3);

    let wrong = a.twin(&Idempotency::memory()).await;
    wrong.post("/book/ok", "k").await.refused(500, "misconfigured");
    assert_eq!(a.runs(), 3);
}

/// With the very attribute of the recipe in the manual.
async fn a_callback_that_fails_runs_on_its_redelivery(database: &Database) {
    #[derive(serde::Deserialize)]
    struct Callback {
        order_no: String,
        cents: u64,
    }
    #[idempotent(key = callback.order_no, fingerprint = callback.cents, scope = global, ttl = "7d", transaction = tx)]
    async fn paid(
        tx: &mut Connection,
        world: Counted,
        Json(callback): Json<Callback>,
    ) -> Result<(), StatusCode> {
        book(tx, &world, "err").await.map(drop).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    }
    let recipe = include_str!("../../../../docs/guards.md")
        .lines()
        .find(|line| line.contains("key = callback"));
    assert!(include_str!("suite.rs").contains(recipe.unwrap()));

    database.run("DELETE FROM booked").await;
    let app = App::serve(&Idempotency::new(store(database, 2).await), pay(post(paid))).await;
    let deliver =
        |at| app.keyless("/pay").json(format!(r#"{{"order_no":"7","cents":1,"at":{at}}}"#));
    deliver(1).await.ran(500);
    let first = deliver(2).await.ran(200);
    deliver(3).await.replays(&first);
    assert_eq!(database.count("booked").await, 1);
}

async fn slow_bodies_starve_no_replay_and_no_lease(database: &Database) {
    // SQLite runs one transaction at a time, and every other write must wait for it.
    let bodies = if database.port == 0 { 1 } else { 10 };
    let store = store(database, 10).await;
    let router = pay(counted!(lease = "600ms", ttl = "100d"));
    let app =
        App::serve(&Idempotency::new(store.clone()), router.route("/book/{ending}", post(booking)))
            .await;
    let old = [app.post("/pay", "old").await, app.post("/book/ok", "old").await];
    app.world.hold(usize::MAX - 1);
    let running = app.post("/pay", "running").spawn();
    app.world.started(3).await;
    let slow: Vec<_> =
        (0..bodies).map(|key| app.post("/book/ok", &key.to_string()).spawn()).collect();
    app.world.started(3 + bodies).await;

    app.post("/pay", "old").await.replays(&old[0]);
    app.post("/book/ok", "old").await.replays(&old[1]);
    if database.port != 0 {
        let latest = async || -> i64 {
            let select = sqlx::query_scalar("SELECT MAX(expires_at) FROM idem_records");
            select.fetch_one(&database.pool).await.unwrap()
        };
        let before = latest().await;
        until("a renewal", async || latest().await > before).await;
    }
    app.world.release();
    assert!(
        join_all(slow)
            .await
            .into_iter()
            .chain([running.await])
            .all(|reply| reply.unwrap().status == 200)
    );
}

async fn a_hung_body_is_rolled_back(database: &Database) {
    let (a, _) = apps(database).await;
    let limits = Limits::default().run_time(Duration::from_millis(500));
    let hasty = a.twin(&Idempotency::new(store(database, 1).await).limits(limits)).await;
    a.world.hold(9);
    hasty.post("/book/ok", "k").await.refused(500, "rolled_back");
    a.world.release();
    persist(|| a.post("/book/ok", "k")).await.ran(200);
    assert_eq!(database.count("booked").await, 1);
}

async fn a_stream_is_recorded_after_the_commit(database: &Database) {
    #[idempotent(transaction = tx, on_crash = retry, lease = "1s")]
    async fn streams(tx: &mut Connection, world: Counted) -> Result<Body, StatusCode> {
        sqlx::query("INSERT INTO booked VALUES (1)").execute(tx).await.unwrap();
        let run = async move { Ok::<_, std::io::Error>(world.effect().await.to_string()) };
        Ok(Body::from_stream(futures_util::stream::once(run)))
    }
    database.run("DELETE FROM booked").await;
    let idem = Idempotency::new(store(database, 2).await);
    let app = App::serve(&idem, pay(post(streams))).await;
    let first = app.post("/pay", "k").await.ran(200);
    assert_eq!(app.post("/pay", "k").await.replays(&first).text(), "1");

    // A process that is cut off in the stream has committed, so even `on_crash = retry` must refuse.
    let pool = PoolOptions::<Db>::new().connect(&database.url).await.unwrap();
    let cut_off = app.twin(&Idempotency::new(SqlStore::open(pool.clone()).await.unwrap())).await;
    app.world.hold(2);
    let _streaming = cut_off.post("/pay", "cut").open().await.unwrap();
    pool.close().await;
    persist(|| app.post("/pay", "cut")).await.refused(410, "not_replayable");
    assert_eq!(database.count("booked").await, 2);
}

async fn a_lock_is_held_until_the_commit(database: &Database) {
    let (a, b) = &apps(database).await;
    let calls = (0..30).map(|key| persist(move || [a, b][key % 2].post("/lock", &key.to_string())));
    let mut turns: Vec<(u64, u64)> = join_all(calls)
        .await
        .iter()
        .map(|reply| serde_json::from_value(reply.json()).unwrap())
        .collect();
    turns.sort_by_key(|(_, fence)| *fence);
    assert!(turns.iter().map(|(count, _)| *count).eq(0..30), "{turns:?}");
}

async fn giving_up_on_a_lock_frees_the_key_and_the_connection(database: &Database) {
    #[idempotent(transaction = _tx, lock = "held", wait = "20ms")]
    async fn holder(_tx: &mut Connection, world: Counted, attempt: Attempt) -> Result<String, ()> {
        world.effect().await;
        Ok(attempt
            .step("step", async { Ok::<_, idem_runtime::Error>(()) })
            .await
            .unwrap_err()
            .code()
            .to_owned())
    }
    let idem = Idempotency::new(store(database, 2).await);
    let app = App::serve(&idem, pay(post(holder)).route("/free", counted!())).await;
    app.world.hold(1);
    let first = app.post("/pay", "first").spawn();
    app.world.started(1).await;
    for _ in 0..2 {
        app.post("/pay", "second").await.refused(409, "locked");
    }
    app.post("/free", "k").await.ran(200);
    app.world.release();
    assert_eq!(first.await.unwrap().text(), "misconfigured", "a transaction has no steps");
    app.post("/pay", "second").await.ran(200);
}

async fn duplicates_wait_without_a_connection(database: &Database) {
    let (a, b) = apps(database).await;
    let old = a.post("/book/ok", "old").await.ran(200);
    a.world.hold(2);
    let first = a.post("/book/ok", "k").spawn();
    a.world.started(2).await;
    let single = a.twin(&Idempotency::new(store(database, 1).await)).await;
    // SQLite has one writer, and a duplicate in another process queues for it as any would.
    let elsewhere = if database.port == 0 { &b } else { &single };
    let duplicates: Vec<_> =
        [&a, elsewhere].repeat(20).iter().map(|app| app.post("/book/ok", "k").spawn()).collect();
    tokio::join!(a.has_requests(21), elsewhere.has_requests(20));
    for app in [&a, elsewhere] {
        app.post("/book/ok", "old").await.replays(&old);
    }
    a.world.release();
    let first = first.await.unwrap().ran(200);
    for duplicate in duplicates {
        duplicate.await.unwrap().replays(&first);
    }
    assert_eq!((a.runs(), database.count("booked").await), (2, 2));
}
