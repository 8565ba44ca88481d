//! MySQL and MariaDB with the settings that people really have.

use std::time::Duration;

use idem_runtime::store::{SqlStore, conformance};
use idem_runtime::{Error, Idempotency, Limits, Outcome, idempotent_fn};
use idem_tests::relay::{Cut, Relay};
use idem_tests::sql::Database;
use sqlx::pool::PoolOptions;
use sqlx::{MySql, MySqlConnection};
use tokio::sync::Barrier;

#[idempotent_fn(key = key, transaction = tx, store = idem, fingerprint = none, lock = key / 10, wait = "1ms")]
async fn book(
    tx: &mut MySqlConnection,
    idem: &Idempotency,
    key: i32,
    size: usize,
    gate: Option<&Barrier>,
) -> Result<String, Error> {
    sqlx::query("INSERT INTO booked VALUES (?)").bind(key).execute(tx).await.unwrap();
    if let Some(gate) = gate {
        gate.wait().await;
        gate.wait().await;
    }
    Ok("x".repeat(size))
}

async fn database() -> Database {
    let database = Database::mysql().await;
    database.run("CREATE TABLE booked (n INT)").await;
    database.run("CREATE USER shop@'127.0.0.1' IDENTIFIED BY 'hunter2'; GRANT ALL ON test.* TO shop@'127.0.0.1'").await;
    database
}

/// With the server's default way to check a password, and no TLS.
fn as_user(url: &str) -> String {
    url.replace("root@", "shop:hunter2@")
}

#[tokio::test(flavor = "multi_thread")]
async fn no_default_of_the_server_matters() {
    let database = database().await;
    database
        .run("SET GLOBAL sql_mode = '', GLOBAL autocommit = 0, GLOBAL lc_messages = 'de_DE', GLOBAL sql_select_limit = 5")
        .await;
    let url = as_user(&database.url);
    let pool = sqlx::MySqlPool::connect(&url).await.unwrap();
    conformance::check(SqlStore::open(pool).await.unwrap()).await;

    let here = Idempotency::connect(&url).await.unwrap();
    let there = Idempotency::connect(&url).await.unwrap();
    assert_eq!(here.operation("o").once("k", async { 1 }).await.unwrap(), Outcome::Ran(1));
    assert_eq!(there.operation("o").once("k", async { 2 }).await.unwrap(), Outcome::Replayed(1));

    let gate = Barrier::new(2);
    let rivals = async {
        gate.wait().await;
        assert_eq!(book(&there, 1, 0, None).await.unwrap_err().code(), "in_progress");
        assert_eq!(book(&there, 2, 0, None).await.unwrap_err().code(), "locked");
        gate.wait().await;
    };
    tokio::join!(book(&here, 1, 1, Some(&gate)), rivals).0.unwrap();
    assert_eq!(book(&there, 1, 0, None).await.unwrap(), "x");
}

#[tokio::test]
async fn a_connection_whose_begin_stalls_is_not_used_again() {
    let database = database().await;
    let relay = Relay::to(database.port);
    let pool = PoolOptions::<MySql>::new().max_connections(1);
    let pool = pool.connect(&as_user(&database.url_at(relay.port))).await.unwrap();
    let idem = Idempotency::new(SqlStore::open(pool.clone()).await.unwrap());
    let session = async || {
        sqlx::query_scalar::<_, u64>("SELECT CONNECTION_ID()").fetch_one(&pool).await.unwrap()
    };
    let stalled = session().await;

    relay.once("BEGIN", Cut::Stall);
    let hasty = idem.clone().limits(Limits::default().store_timeout(Duration::from_secs(1)));
    assert_eq!(book(&hasty, 1, 0, None).await.unwrap_err().code(), "store_unavailable");
    relay.resume();
    idem.operation("o").once("k", async {}).await.unwrap();
    assert_eq!(database.count("idem_records").await, 1, "the record is committed");
    assert_ne!(session().await, stalled);

    book(&idem, 1, 0, None).await.unwrap();
    sqlx::query("INSERT INTO booked VALUES (2)").execute(&pool).await.unwrap();
    assert_eq!(database.count("booked").await, 2, "the application's connection still commits");
}

#[tokio::test]
async fn a_body_that_swallows_a_deadlock_commits_nothing() {
    #[idempotent_fn(key = first, transaction = tx, store = idem, fingerprint = none)]
    async fn cross(
        tx: &mut MySqlConnection,
        idem: &Idempotency,
        first: i32,
        both: &Barrier,
    ) -> Result<(), Error> {
        let update =
            |id| sqlx::query("UPDATE accounts SET cents = cents + 1 WHERE id = ?").bind(id);
        update(first).execute(&mut *tx).await.unwrap();
        both.wait().await;
        _ = update(1 - first).execute(&mut *tx).await;
        sqlx::query("INSERT INTO booked VALUES (?)").bind(first).execute(tx).await.unwrap();
        Ok(())
    }
    let database = database().await;
    database.run("CREATE TABLE accounts (id INT PRIMARY KEY, cents INT); INSERT INTO accounts VALUES (0, 0), (1, 0)").await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    let both = Barrier::new(2);
    let round = async |booked| {
        let (a, b) = tokio::join!(cross(&idem, 0, &both), cross(&idem, 1, &both));
        let codes =
            Vec::from_iter([a, b].into_iter().filter_map(|result| Some(result.err()?.code())));
        assert_eq!((codes, database.count("booked").await), (vec!["transaction_failed"], booked));
    };
    round(1).await;

    // The same where each key has an expired row, which the deadlock brings back.
    let alone = Barrier::new(1);
    for first in 0..2 {
        cross(&idem, first, &alone).await.unwrap();
    }
    database.run("UPDATE idem_records SET expires_at = 0").await;
    round(3).await;
}

#[tokio::test]
async fn a_result_past_the_packet_limit_is_not_replayable_and_fails_no_neighbour() {
    let database = database().await;
    database.run("SET GLOBAL max_allowed_packet = 1048576").await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    crate::sql::one_result_is_refused(&idem, 1_500_000).await;

    let large = idem.operation("each fits, and all do not");
    let bulk = async |new: Vec<u8>| vec![Ok::<_, Error>("x".repeat(400_000)); new.len()];
    large.batch(0..8, |item| *item, bulk).await;
    let again = large.batch(0..8, |item| *item, bulk).await;
    assert!(again.iter().all(|outcome| matches!(outcome, Ok(Outcome::Replayed(_)))));

    book(&idem, 1, 1_500_000, None).await.unwrap();
    assert_eq!(book(&idem, 1, 0, None).await.unwrap_err().code(), "not_replayable");
    assert_eq!(database.count("booked").await, 1);
}

#[tokio::test]
async fn check_reports_what_a_crash_would_lose() {
    let database = database().await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    database.run("SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 2").await;
    database.run("ALTER TABLE idem_records ENGINE = MyISAM").await;
    let finding = idem.check().await.unwrap().pop().unwrap();
    assert!(
        !finding.is_safe
            && finding.detail.contains("flush_log")
            && finding.detail.contains("InnoDB")
    );
    // MySQL keeps a binary log by default, and MariaDB does not.
    let has_binary_log = database.count("(SELECT 1) AS one WHERE @@log_bin").await == 1;
    assert_eq!(finding.detail.contains("sync_binlog"), has_binary_log);
}

#[tokio::test]
async fn a_demoted_primary_is_left_at_once() {
    let (old, new) = tokio::join!(database(), database());
    drop(Idempotency::connect(&new.url).await.unwrap());
    let relay = Relay::to(old.port);
    let idem = Idempotency::connect(&as_user(&old.url_at(relay.port))).await.unwrap();
    book(&idem, 1, 0, None).await.unwrap();
    old.run("SET GLOBAL read_only = 1").await;

    let plain = idem.operation("plain");
    assert_eq!(plain.once("k", async {}).await.unwrap_err().code(), "store_unavailable");
    assert_eq!(idem.drain(Duration::ZERO).await, 0, "nothing was written, so nothing is retried");
    relay.point_to(new.port);
    assert_eq!(plain.once("k", async {}).await.unwrap(), Outcome::Ran(()));
    book(&idem, 2, 0, None).await.unwrap();
    assert_eq!(new.count("booked").await, 1);
}
