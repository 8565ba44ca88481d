//! What is particular to SQLite.

use idem_runtime::store::SqlStore;
use idem_runtime::{Error, Idempotency, Outcome, idempotent_fn};
use idem_tests::sql::Database;
use sqlx::pool::PoolOptions;
use sqlx::{AnyConnection, SqliteConnection};

const TABLES: &str =
    "CREATE TABLE booked (n INT UNIQUE); CREATE TABLE parents (id INT PRIMARY KEY);
    CREATE TABLE children (parent INT REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";

/// The second ends the transaction, and the third would then commit by itself.
const SWALLOWING: &[&str] = &[
    "INSERT INTO booked VALUES (1)",
    "INSERT OR ROLLBACK INTO booked VALUES (1)",
    "INSERT INTO booked VALUES (2)",
];

#[idempotent_fn(key = key, transaction = tx, store = idem, fingerprint = none)]
async fn typed(
    tx: &mut SqliteConnection,
    idem: &Idempotency,
    key: u8,
    statements: &[&'static str],
) -> Result<(), Error> {
    for sql in statements {
        _ = sqlx::query(*sql).execute(&mut *tx).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_body_that_spoils_its_transaction_commits_nothing() {
    let database = Database::sqlite().await;
    database.run(TABLES).await;
    let idem = Idempotency::connect(&format!("{}&connections=1", database.url)).await.unwrap();
    for statements in
        [SWALLOWING, &["INSERT INTO booked VALUES (1)", "INSERT INTO children VALUES (7)"]]
    {
        let error = typed(&idem, 1, statements).await.unwrap_err();
        assert_eq!((error.code(), error.is_transient()), ("transaction_failed", false));
        assert_eq!(database.count("booked").await, 0);
    }
    typed(&idem, 1, &SWALLOWING[..1]).await.unwrap();
    assert_eq!(database.count("booked").await, 1);
}

/// sqlx gives no way to stop such a commit through `AnyConnection`.
#[tokio::test]
async fn through_any_such_a_body_is_unknown_and_does_not_run_again() {
    #[idempotent_fn(key = fails, transaction = tx, store = idem, fingerprint = none)]
    async fn any(tx: &mut AnyConnection, idem: &Idempotency, fails: bool) -> Result<(), Error> {
        for sql in SWALLOWING {
            _ = sqlx::query(*sql).execute(&mut *tx).await;
        }
        if fails { Err(Error::Locked) } else { Ok(()) }
    }
    let database = Database::sqlite().await;
    database.run(TABLES).await;
    let idem = Idempotency::new(SqlStore::open(database.pool.clone()).await.unwrap());
    for (fails, first) in [(false, "outcome_unknown"), (true, "locked")] {
        assert_eq!(any(&idem, fails).await.unwrap_err().code(), first);
        database.run("DELETE FROM booked").await;
        assert_eq!(any(&idem, fails).await.unwrap_err().code(), "outcome_unknown");
        assert_eq!(database.count("booked").await, 0);
    }
}

#[tokio::test]
async fn a_database_in_memory_is_shared_with_the_application() {
    let pool = PoolOptions::<sqlx::Sqlite>::new().max_connections(1);
    let pool = pool.connect_with(sqlx::sqlite::SqliteConnectOptions::new()).await.unwrap();
    sqlx::raw_sql(TABLES).execute(&pool).await.unwrap();
    let idem = Idempotency::new(SqlStore::open(pool.clone()).await.unwrap());
    typed(&idem, 1, SWALLOWING).await.unwrap_err();
    for number in ["INSERT INTO booked VALUES (1)", "INSERT INTO booked VALUES (2)"] {
        typed(&idem, 1, &[number]).await.unwrap();
    }
    assert_eq!(idem.operation("o").once("k", async { 1 }).await.unwrap(), Outcome::Ran(1));
    let booked = sqlx::query_scalar::<_, i64>("SELECT n FROM booked").fetch_all(&pool).await;
    assert_eq!(booked.unwrap(), [1]);
    assert!(idem.check().await.unwrap().iter().any(|finding| !finding.is_safe));
}
