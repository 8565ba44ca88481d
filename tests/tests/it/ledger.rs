//! Clients retry until they succeed, while processes and the database are killed, connections cut
//! and calls dropped at random.
//!
//! `IDEM_TRANSFERS` sets how many transfers are made.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::{StreamExt, stream};
use idem_runtime::admin::{Inspected, State};
use idem_tests::client::{Client, persist};
use idem_tests::node::{Ledger, Node};
use idem_tests::relay::{Cut, Relay, contains};
use idem_tests::sql::{Database, Pooler};
use idem_tests::until;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

async fn banks(url: &str, ledger: &Ledger) -> [Node; 2] {
    let start = || Node::start(env!("CARGO_BIN_EXE_bank"), url, ledger);
    tokio::join!(start(), start()).into()
}

/// The banks reach `database` through `port`.
async fn every_transfer_is_applied_once(mut database: Database, port: u16) {
    let transfers = idem_tests::size("IDEM_TRANSFERS", 300) as usize;
    database.run("CREATE TABLE accounts (id INT PRIMARY KEY, cents BIGINT); CREATE TABLE transfers (id INT, receipt BIGINT)").await;
    database.run("INSERT INTO accounts VALUES (0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0), (7, 0)").await;
    let relay = Relay::to(port);
    let ledger = Ledger::default();
    let mut nodes = banks(&database.url_at(relay.port), &ledger).await;
    let clients: Vec<Client> = nodes.iter().map(|node| (**node).clone()).collect();

    let mut rng = SmallRng::seed_from_u64(1);
    let commits_cut = Arc::new(AtomicUsize::new(0));
    let plan: Vec<(usize, usize, i64)> = (0..transfers)
        .map(|_| (rng.random_range(0..8), rng.random_range(0..8), rng.random_range(1..1000)))
        .collect();
    let counter = Arc::clone(&commits_cut);
    relay.rule(move |sent| {
        let is_commit = contains(sent, "COMMIT");
        let cut = rng.random_ratio(1, if is_commit { 10 } else { 150 });
        counter.fetch_add(usize::from(cut && is_commit), SeqCst);
        if cut { [Cut::Before, Cut::After][rng.random_range(0..2)] } else { Cut::None }
    });

    let restart_every = (transfers / 600).max(2);
    let done = Cell::new(0);
    let send = async |(id, (from, to, cents)): (usize, &(usize, usize, i64))| {
        let route = if id % 3 == 0 { "impatient" } else { "transfer" };
        let path = format!("/{route}/{id}/{from}/{to}/{cents}");
        let call = || persist(|| clients[rand::random_range(0..2)].post(&path, &id.to_string()));
        let (a, b) = tokio::join!(call(), call());
        assert!(a.status == 200 && a.body == b.body, "{a:?} {b:?}");
        done.set(done.get() + 1);
        (id as i64, a.text().parse::<i64>().unwrap())
    };
    let kills = async {
        for (kill, due) in (30..transfers).step_by(60).enumerate() {
            until("more transfers", async || done.get() >= due).await;
            nodes[kill % 2].restart().await;
            if kill % restart_every == 1 {
                database.restart().await;
            }
        }
    };
    let (mut receipts, ()) = tokio::join!(
        stream::iter(plan.iter().enumerate()).map(send).buffer_unordered(6).collect::<Vec<_>>(),
        kills
    );

    receipts.sort_unstable();
    let applied = sqlx::query_as::<_, (i64, i64)>("SELECT id, receipt FROM transfers ORDER BY id");
    assert_eq!(applied.fetch_all(&database.pool).await.unwrap(), receipts);
    let mut balances = [0; 8];
    for (from, to, cents) in plan {
        balances[from] -= cents;
        balances[to] += cents;
    }
    let held = sqlx::query_scalar::<_, i64>("SELECT cents FROM accounts ORDER BY id");
    assert_eq!(held.fetch_all(&database.pool).await.unwrap(), balances);
    assert!(database.port == 0 || commits_cut.load(SeqCst) > 0);
    println!(
        "{transfers} transfers, {} kills, {commits_cut:?} commits cut",
        (30..transfers).step_by(60).len()
    );
}

async fn directly(database: Database) {
    let port = database.port;
    every_transfer_is_applied_once(database, port).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres() {
    directly(Database::postgres().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_behind_pgbouncer() {
    let database = Database::postgres().await;
    let settings = "ignore_startup_parameters = extra_float_digits\nserver_round_robin = 1";
    let pooler = Pooler::start(&database, settings).await;
    every_transfer_is_applied_once(database, pooler.port).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql() {
    directly(Database::mysql().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_sqlite() {
    directly(Database::sqlite().await).await;
}

#[tokio::test]
async fn a_lock_holder_frozen_past_its_lease_is_fenced_out() {
    let database = Database::postgres().await;
    let ledger = Ledger::default();
    database
        .run("CREATE TABLE stock (value INT, fence BIGINT); INSERT INTO stock VALUES (0, 0)")
        .await;
    let [a, b] = banks(&database.url, &ledger).await;
    let first = a.post("/fenced/1", "first").spawn();
    ledger.started("first").await;
    a.process.freeze();
    ledger.release();
    persist(|| b.post("/fenced/2", "second")).await.ran(200);
    a.process.thaw();
    first.await.unwrap().ran(412);
    assert_eq!(database.count("stock WHERE value = 2").await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_killed_after_its_charge_keeps_its_derived_key() {
    for database in [Database::sqlite().await, Database::postgres().await, Database::mysql().await]
    {
        let ledger = Ledger::default();
        let [mut a, b] = banks(&database.url, &ledger).await;
        let charge = |node: &Node, total| node.post("/charge", "k").json(total);
        tokio::spawn(charge(&a, "1.50").attempt());
        until("the charge", async || !ledger.keys().is_empty()).await;
        a.process.kill();
        ledger.release();

        persist(|| charge(&b, "2")).await.refused(422, "key_reused");
        persist(|| charge(&b, "1.50").header("authorization", "new"))
            .await
            .refused(422, "caller_mismatch");
        persist(|| charge(&b, "1.5")).await.ran(200);
        let charges = ledger.keys();
        assert_eq!(charges, vec![charges[0].clone(); 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_killed_under_the_layer_runs_on_its_retry() {
    for (database, calls) in [(Database::sqlite().await, 1), (Database::postgres().await, 30)] {
        database.run("CREATE TABLE booked (n INT)").await;
        let ledger = Ledger::default();
        let [mut a, b] = banks(&database.url, &ledger).await;
        for key in 0..calls {
            tokio::spawn(a.post("/layered", &key.to_string()).attempt());
        }
        ledger.started("booking").await;
        let store = idem_runtime::Idempotency::connect(&database.url).await.unwrap();
        until("the layer to withdraw every claim", async || {
            let records = store.scan().next_page().await.unwrap().unwrap();
            let is_free = |record: &&Inspected| record.state == State::Free;
            records.iter().filter(is_free).count() == calls
        })
        .await;
        a.process.kill();
        ledger.release();
        for key in 0..calls {
            persist(|| b.post("/layered", &key.to_string())).await.ran(200);
        }
        assert_eq!(database.count("booked").await, calls as i64);
    }
}
