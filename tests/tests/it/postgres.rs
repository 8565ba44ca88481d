//! Postgres as it is really run: behind PgBouncer, with roles, and through failovers.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::store::SqlStore;
use idem_runtime::{Error, Idempotency, Limits, Outcome, idempotent_fn};
use idem_tests::relay::{Relay, contains};
use idem_tests::sql::{Database, Pooler};
use idem_tests::{relay::Cut, until};
use sqlx::PgConnection;
use tokio::sync::Barrier;

use crate::settle;

/// Runs `statements` in the call's transaction, and then books a row.
#[idempotent_fn(key = key, transaction = tx, store = idem, fingerprint = none)]
async fn book(
    tx: &mut PgConnection,
    idem: &Idempotency,
    key: i32,
    statements: &'static str,
) -> anyhow::Result<()> {
    _ = sqlx::raw_sql(statements).execute(&mut *tx).await;
    _ = sqlx::query("INSERT INTO public.booked VALUES ($1)").bind(key).execute(tx).await;
    Ok(())
}

async fn database() -> Database {
    let database = Database::postgres().await;
    database.run("CREATE TABLE booked (n INT)").await;
    database
}

fn code(error: anyhow::Error) -> &'static str {
    error.downcast::<Error>().unwrap().code()
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_pgbouncer_with_or_without_the_statement_cache() {
    let database = database().await;
    // Three sessions for many connections, and each transaction on the next.
    let few = "default_pool_size = 3\nserver_round_robin = 1";
    let lenient =
        Pooler::start(&database, &format!("{few}\nignore_startup_parameters = extra_float_digits"))
            .await;
    let strict = Pooler::start(&database, few).await;
    let pool = sqlx::PgPool::connect(&lenient.url).await.unwrap();
    crate::contract::check(SqlStore::open(pool).await.unwrap()).await;

    let urls = [
        strict.url.clone(),
        lenient.url.clone(),
        format!("{}?statement-cache-capacity=0", lenient.url),
    ];
    for (round, url) in urls.iter().enumerate() {
        let processes = join_all([url, url].map(|url| Idempotency::connect(url))).await;
        let call = async |number: i32| {
            let idem = processes[number as usize % 2].as_ref().unwrap();
            let key = round as i32 * 100 + number / 4;
            book(idem, key, "SELECT 1").await.unwrap();
            matches!(idem.operation("plain").once(&key, async {}).await.unwrap(), Outcome::Ran(()))
        };
        let ran = join_all((0..200).map(call)).await;
        assert_eq!(ran.iter().filter(|ran| **ran).count(), 50);
        assert_eq!(database.count("booked").await, 50 * (round as i64 + 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_pgbouncer_a_body_reads_its_own_types_on_any_pool() {
    #[idempotent_fn(key = key, transaction = tx, store = idem, fingerprint = none)]
    async fn read(tx: &mut PgConnection, idem: &Idempotency, key: i32) -> anyhow::Result<()> {
        let query = sqlx::query("INSERT INTO booked VALUES ($1) RETURNING CAST('paid' AS state)");
        query.bind(key).fetch_one(&mut *tx).await?;
        sqlx::query("SELECT 1 / ($1 % 5)").bind(key).execute(tx).await?;
        Ok(())
    }
    let database = database().await;
    database.run("CREATE TYPE state AS ENUM ('paid')").await;
    let settings = "default_pool_size = 3\nserver_round_robin = 1\nignore_startup_parameters = extra_float_digits";
    let pooler = Pooler::start(&database, settings).await;
    let pool = sqlx::PgPool::connect(&pooler.url).await.unwrap();
    let supplied = Idempotency::new(SqlStore::open(pool).await.unwrap());
    let stores = [supplied, Idempotency::connect(&pooler.url).await.unwrap()];
    let calls = join_all((0..100).map(|key| read(&stores[key as usize % 2], key))).await;
    for (key, call) in calls.into_iter().enumerate() {
        let failure = call.err().map(|error| error.to_string());
        assert_eq!(
            failure.as_ref().map(|text| text.contains("by zero")),
            (key % 5 == 0).then_some(true),
            "{failure:?}"
        );
    }
    assert_eq!(database.count("booked").await, 80);
}

#[tokio::test]
async fn a_direct_connection_takes_one_round_trip_for_each_write() {
    let database = database().await;
    let relay = Relay::to(database.port);
    let idem = Idempotency::connect(&database.url_at(relay.port)).await.unwrap();
    idem.operation("warm").once(&1, async {}).await.unwrap();
    let (sent, sends) = std::sync::mpsc::channel();
    relay.rule(move |bytes| {
        _ = sent.send(contains(bytes, "BEGIN"));
        Cut::None
    });
    idem.operation("warm").once(&2, async {}).await.unwrap();
    assert_eq!(Vec::from_iter(sends.try_iter()), [false, false]);
}

#[tokio::test]
async fn the_urls_that_hosts_hand_out_are_accepted_or_their_fault_is_named() {
    let database = database().await;
    let open = async |query| Idempotency::connect(&format!("{}?{query}", database.url)).await;
    let idem =
        open("sslmode=disable&channel_binding=prefer&connect_timeout=5&pgbouncer=true").await;
    book(&idem.unwrap(), 1, "SELECT 1").await.unwrap();
    for (query, named) in
        [("channel_binding=require", "channel_binding"), ("schema=public", "`schema`")]
    {
        assert!(open(query).await.unwrap_err().to_string().contains(named));
    }
}

#[tokio::test]
async fn a_body_may_change_its_role_and_its_search_path() {
    let database = database().await;
    database
        .run("CREATE ROLE tenant; GRANT INSERT ON booked TO tenant; CREATE SCHEMA elsewhere")
        .await;
    let idem = Idempotency::connect(&format!("{}?connections=1", database.url)).await.unwrap();
    let settings = [
        "SET LOCAL ROLE tenant",
        "SET LOCAL SESSION AUTHORIZATION tenant",
        "SET LOCAL search_path = elsewhere",
        "SET ROLE tenant",
        "SET search_path = elsewhere",
        "SELECT 1",
    ];
    for (key, setting) in (0..).zip(settings) {
        for _ in 0..2 {
            book(&idem, key, setting).await.unwrap_or_else(|error| panic!("{setting}: {error:?}"));
        }
        assert_eq!(database.count("booked").await, i64::from(key) + 1, "{setting}");
    }
}

#[tokio::test]
async fn a_commit_that_the_body_spoiled_is_no_outage() {
    let database = database().await;
    database.run("CREATE TABLE once (n INT UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    for statements in ["INSERT INTO once VALUES (1), (1)", "SELECT * FROM missing"] {
        assert_eq!(code(book(&idem, 1, statements).await.unwrap_err()), "transaction_failed");
    }
    assert_eq!(database.count("booked").await, 0);
    book(&idem, 1, "SELECT 1").await.unwrap();

    // What follows a body's own `ROLLBACK` commits by itself.
    for _ in 0..2 {
        assert_eq!(code(book(&idem, 2, "ROLLBACK").await.unwrap_err()), "outcome_unknown");
    }
    assert_eq!(database.count("booked").await, 2);
}

#[tokio::test]
async fn a_body_that_rolls_back_by_itself_and_then_fails_does_not_run_again() {
    #[idempotent_fn(key = key, transaction = tx, store = idem, fingerprint = none)]
    async fn fail(tx: &mut PgConnection, idem: &Idempotency, key: i32) -> Result<(), Error> {
        sqlx::raw_sql("ROLLBACK").execute(&mut *tx).await.unwrap();
        sqlx::query("INSERT INTO booked VALUES ($1)").bind(key).execute(tx).await.unwrap();
        Err(Error::Locked)
    }
    let database = database().await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    for expected in ["locked", "outcome_unknown"] {
        assert_eq!(fail(&idem, 1).await.unwrap_err().code(), expected);
    }
    assert_eq!(database.count("booked").await, 1);
}

#[tokio::test]
async fn a_session_that_the_server_timed_out_is_not_the_bodys_fault() {
    #[idempotent_fn(key = server.port, transaction = tx, store = idem, fingerprint = none)]
    async fn idle(
        tx: &mut PgConnection,
        idem: &Idempotency,
        server: &Database,
    ) -> Result<(), Error> {
        let limit = "SET LOCAL idle_in_transaction_session_timeout = 1";
        sqlx::raw_sql(limit).execute(tx).await.unwrap();
        let open = "pg_stat_activity WHERE state = 'idle in transaction'";
        until("the timeout", async || server.count(open).await == 0).await;
        Ok(())
    }
    let database = database().await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    assert_eq!(idle(&idem, &database).await.unwrap_err().code(), "store_unavailable");
}

#[tokio::test]
async fn a_result_outlasts_a_right_that_is_missing_for_a_while() {
    let database = database().await;
    drop(Idempotency::connect(&database.url).await.unwrap());
    database.run("CREATE ROLE shop LOGIN; GRANT ALL ON idem_records TO shop").await;
    let relay = Relay::to(database.port);
    let url = database.url_at(relay.port).replace("postgres@", "shop@");
    let idem = Idempotency::connect(&url).await.unwrap();
    let (refused, refusals) = std::sync::mpsc::channel();
    relay.rewrite_answers(move |bytes| {
        _ = contains(bytes, "42501").then(|| refused.send(()));
        bytes.to_vec()
    });
    let body = async {
        database.run("REVOKE UPDATE ON idem_records FROM shop").await;
        7
    };
    assert_eq!(idem.operation("o").once("k", body).await.unwrap(), Outcome::Ran(7));
    let mut count = 0;
    until("several tries", async || {
        count += refusals.try_iter().count();
        count > 4
    })
    .await;
    database.run("GRANT UPDATE ON idem_records TO shop").await;
    settle(&idem).await;
    assert_eq!(idem.operation("o").once("k", async { 8 }).await.unwrap(), Outcome::Replayed(7));
}

#[tokio::test]
async fn a_lock_is_renewed_while_others_wait_for_locks_that_transactions_hold() {
    #[idempotent_fn(key = name, lock = name, transaction = tx, store = idem, fingerprint = none)]
    async fn hold(
        tx: &mut PgConnection,
        idem: &Idempotency,
        name: u8,
        gate: &Barrier,
    ) -> Result<(), Error> {
        sqlx::raw_sql("SELECT 1").execute(tx).await.unwrap();
        gate.wait().await;
        gate.wait().await;
        Ok(())
    }
    let database = database().await;
    let patient = Limits::default().store_timeout(Duration::from_secs(60));
    let idem = Idempotency::connect(&database.url).await.unwrap().limits(patient);
    let gate = Barrier::new(5);
    let renewed = async {
        gate.wait().await;
        let waiters =
            join_all((0..4).map(async |name: u8| idem.lock(&name).run(async |_| ()).await));
        let watch = async {
            let blocked = "pg_stat_activity WHERE wait_event_type = 'Lock'";
            until("the waiters", async || database.count(blocked).await == 4).await;
            let expiry = async || {
                let latest =
                    sqlx::query_scalar::<_, i64>("SELECT max(expires_at) FROM idem_records");
                latest.fetch_one(&database.pool).await.unwrap()
            };
            let before = expiry().await;
            until("a renewal", async || expiry().await > before).await;
            gate.wait().await;
        };
        tokio::join!(waiters, watch).0
    };
    let other = idem.lock("other").lease(Duration::from_millis(600));
    let holders = join_all((0..4).map(|name| hold(&idem, name, &gate)));
    let (waiters, _) = tokio::join!(other.run(async |_| renewed.await), holders);
    assert!(waiters.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_result_that_is_refused_for_good_fails_no_neighbour() {
    let database = database().await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    database.run("ALTER TABLE idem_records ADD CHECK (length(value) < 1000)").await;
    crate::sql::one_result_is_refused(&idem, 2000).await;
}

#[tokio::test]
async fn a_commit_with_no_answer_is_unknown_and_its_retry_takes_effect_once() {
    let database = database().await;
    let relay = Relay::to(database.port);
    let idem = Idempotency::connect(&database.url_at(relay.port)).await.unwrap();
    for (key, cut) in [(1, Cut::Before), (2, Cut::After)] {
        relay.once("COMMIT", cut);
        assert_eq!(code(book(&idem, key, "SELECT 1").await.unwrap_err()), "commit_unknown");
        book(&idem, key, "SELECT 1").await.unwrap();
        assert_eq!(database.count("booked").await, i64::from(key));
    }
}

#[tokio::test]
async fn a_missing_right_is_no_outage() {
    let database = database().await;
    drop(Idempotency::connect(&database.url).await.unwrap());
    database.run("CREATE ROLE reader LOGIN; GRANT SELECT ON idem_records TO reader").await;
    let idem = Idempotency::connect(&database.url.replace("postgres@", "reader@")).await.unwrap();
    let error = idem.operation("o").once("k", async {}).await.unwrap_err();
    assert_eq!((error.code(), error.is_transient()), ("store_rejected", false));
    assert_eq!(code(book(&idem, 1, "SELECT 1").await.unwrap_err()), "store_rejected");
    settle(&idem).await;
}

#[tokio::test]
async fn a_demoted_primary_is_left_at_once() {
    let (old, new) = tokio::join!(database(), database());
    drop(Idempotency::connect(&new.url).await.unwrap());
    let relay = Relay::to(old.port);
    let idem = Idempotency::connect(&old.url_at(relay.port)).await.unwrap();
    let warm = async || join_all((0..5).map(|key| book(&idem, key, "SELECT 1"))).await;
    assert!(warm().await.iter().all(Result::is_ok));
    old.run("ALTER SYSTEM SET default_transaction_read_only = on").await;
    old.run("SELECT pg_reload_conf()").await;
    let read_only = "pg_settings WHERE name = 'transaction_read_only' AND setting = 'on'";
    until("the demotion", async || old.count(read_only).await == 1).await;

    let plain = idem.operation("plain");
    assert_eq!(plain.once("k", async {}).await.unwrap_err().code(), "store_unavailable");
    assert_eq!(idem.drain(Duration::ZERO).await, 0, "nothing was written, so nothing is retried");
    relay.point_to(new.port);
    assert_eq!(plain.once("k", async {}).await.unwrap(), Outcome::Ran(()));
    book(&idem, 9, "SELECT 1").await.unwrap();
    assert_eq!((new.count("booked").await, new.count("idem_records").await), (1, 2));
}
