//! The bytes that the last release stored, put into each store from outside.

use idem_runtime::Idempotency;
use idem_tests::node::{Ledger, Node};
use idem_tests::sql::Database;
use idem_tests::upgrade::{Fixture, pick_up_records};

fn fixture() -> Fixture {
    serde_json::from_str(include_str!("../../fixtures/format1.json")).unwrap()
}

async fn pick_up(store: &str) {
    let ledger = Ledger::default();
    let node = Node::start(env!("CARGO_BIN_EXE_service"), store, &ledger).await;
    pick_up_records(&node, &ledger, &fixture().answers).await;
}

async fn in_sql(database: Database) {
    drop(Idempotency::connect(&database.url).await.unwrap());
    let is_postgres = database.url.starts_with("postgres");
    let bytes = |hex| if is_postgres { format!("'\\x{hex}'") } else { format!("X'{hex}'") };
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    for (id, (value, millis)) in fixture().records {
        let row = format!("{}, {}, {}", bytes(id), bytes(value), now + millis);
        database
            .run(&format!("INSERT INTO idem_records (id, value, expires_at) VALUES ({row})"))
            .await;
    }
    pick_up(&database.url).await;
}

#[tokio::test]
async fn in_sqlite() {
    in_sql(Database::sqlite().await).await;
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn in_postgres_and_mysql() {
    in_sql(Database::postgres().await).await;
    in_sql(Database::mysql().await).await;
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn in_redis() {
    let server = idem_tests::redis::Redis::start("appendonly yes").await;
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    for (id, (value, millis)) in fixture().records {
        let mut set = redis::cmd("PSETEX");
        set.arg(format!("idem:{id}")).arg(millis).arg(hex::decode(value).unwrap());
        set.exec(&mut connection).unwrap();
    }
    pick_up(&server.url()).await;
}
