//! A front end and a wrapping store, written on the public API alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use idem_runtime::admin::{self, Resolution, Whose};
use idem_runtime::call::{Ending, Grant};
use idem_runtime::store::{
    self, BoxedStore, Bytes, Entry, MemoryStore, Store, StoreError, Write, conformance,
};
use idem_runtime::{Error, Id, Idempotency, Outcome, idempotent_fn};
use idem_tests::app::World;
use idem_tests::sql::Database;
use sqlx::SqliteConnection;

/// A front end for a text protocol, whose lines are `USER KEY COMMAND`.
async fn serve_line(idem: &Idempotency, world: &World, line: &str) -> String {
    let [user, key, command] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { unreachable!() };
    let operation = idem.operation("line").scope(user).fingerprint(command).lock(user);
    let body = async |_| {
        let answer = format!("{command} {}", world.effect().await);
        match command {
            "fail" => Ending::Failed(answer),
            "crash" => Ending::Interrupted,
            _ => Ending::Done(answer.clone(), answer.into()),
        }
    };
    match operation.execute(key, body, |bytes| String::from_utf8(bytes.to_vec()).ok()).await {
        Ok(Outcome::Ran(answer)) => format!("+{answer}"),
        Ok(Outcome::Replayed(answer)) => format!("={answer}"),
        Err(refusal) => format!("-{}", refusal.code()),
    }
}

#[tokio::test]
async fn a_front_end_gets_the_whole_contract() {
    let idem = Idempotency::memory();
    let world = World::default();
    for (line, answer) in [
        ("ann k pay", "+pay 1"),
        ("ann k pay", "=pay 1"),
        ("ann k refund", "-key_reused"),
        ("bob k pay", "+pay 2"),
        ("ann  pay", "-key_missing"),
        ("ann f fail", "+fail 3"),
        ("ann f fail", "+fail 4"),
        ("ann c crash", "-outcome_unknown"),
        ("ann c crash", "-outcome_unknown"),
    ] {
        assert_eq!(serve_line(&idem, &world, line).await, answer, "{line}");
    }
    let id = admin::id("line", Whose::Value(&"ann".into()), "c").unwrap();
    idem.resolve(id, Resolution::Bytes("by hand".into())).await.unwrap();
    assert_eq!(serve_line(&idem, &world, "ann c crash").await, "=by hand");
    assert_eq!(world.runs(), 5);
}

/// Counts the writes that reach a store, and takes no large value.
struct Metered {
    store: BoxedStore,
    writes: Arc<AtomicUsize>,
}

const MAX_VALUE: usize = 8192;

impl Store for Metered {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        assert!(write.value.len() <= MAX_VALUE);
        self.writes.fetch_add(1, SeqCst);
        self.store.write(write).await
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.store.read(id).await
    }

    fn wrapped(&self) -> Option<&BoxedStore> {
        Some(&self.store)
    }

    fn max_value_size(&self) -> usize {
        MAX_VALUE
    }
}

fn metered(store: impl Store) -> Metered {
    Metered { store: BoxedStore::new(store), writes: Arc::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrapper_passes_the_suite_within_the_size_that_it_declares() {
    conformance::check(metered(MemoryStore::new())).await;

    let large = Idempotency::new(metered(MemoryStore::new())).operation("large");
    let text = || async { "x".repeat(MAX_VALUE) };
    large.once("k", text()).await.unwrap();
    assert_eq!(large.once("k", text()).await.unwrap_err().code(), "not_replayable");
}

#[tokio::test]
async fn a_wrapper_keeps_transactions_and_inspection() {
    #[idempotent_fn(key = order, transaction = tx)]
    async fn pay(tx: &mut SqliteConnection, order: u8) -> Result<(), Error> {
        sqlx::query("INSERT INTO paid VALUES (?)").bind(order).execute(tx).await.unwrap();
        Ok(())
    }
    let database = Database::sqlite().await;
    database.run("CREATE TABLE paid (id INTEGER)").await;
    let store = metered(metered(store::connect(&database.url).await.unwrap()));
    let writes = Arc::clone(&store.writes);
    let idem = Idempotency::new(store);
    for _ in 0..2 {
        idem.scope(pay(1)).await.unwrap();
    }
    assert_eq!(database.count("paid").await, 1);

    let operation = idem.operation("insert").transaction::<SqliteConnection, _>();
    for (commits, rows) in [(false, 1), (true, 2), (true, 2)] {
        let body = async |grant: Grant| {
            let mut tx = grant.connection::<SqliteConnection>().unwrap();
            sqlx::query("INSERT INTO paid VALUES (2)").execute(&mut *tx).await.unwrap();
            if commits { Ending::Done((), Bytes::new()) } else { Ending::Failed(()) }
        };
        operation.execute("k", body, |_| Some(())).await.unwrap();
        assert_eq!(database.count("paid").await, rows);
    }
    assert_eq!(operation.once("other", async {}).await.unwrap_err().code(), "misconfigured");

    idem.operation("plain").once("k", async {}).await.unwrap();
    assert_eq!(writes.load(SeqCst), 2);
    assert_eq!(idem.scan().next_page().await.unwrap().unwrap().len(), 3);
}
