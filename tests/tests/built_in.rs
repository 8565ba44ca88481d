//! The process-wide store, in a process that starts on the built-in one.

use std::time::Duration;

use axum::{Router, routing::post};
use idem_runtime::store::MemoryStore;
use idem_runtime::{Idempotency, SetupError, idempotent};
use idem_tests::app::{World, serve};
use idem_tests::client::Client;
use idem_tests::hooked::Hooked;
use idem_tests::log::Log;
use idem_tests::sql::Database;

#[idempotent]
async fn pay(world: axum::extract::State<World>) -> String {
    world.effect().await.to_string()
}

#[tokio::test]
async fn nothing_falls_back_to_memory_unnoticed() {
    let log = Log::install();
    let world = World::default();
    let router = Router::new()
        .route("/own", post(pay))
        .layer(Idempotency::memory())
        .route("/pay", post(pay));
    let client =
        Client::new(format!("http://127.0.0.1:{}", serve(router.with_state(world.clone())).await));
    let first = client.post("/pay", "k").await.ran(200);
    client.post("/pay", "k").await.replays(&first);
    assert!(matches!(Idempotency::memory().install(), Err(SetupError::BuiltInUsed)));

    let opened = Idempotency::connect(&Database::sqlite().await.url).await;
    assert!(matches!(opened, Err(SetupError::BuiltInUsed)));
    client.post("/pay", "k").await.replays(&first);
    world.hold_only(2);
    let running = client.post("/pay", "running").spawn();
    world.started(2).await;
    assert_eq!(Idempotency::current().unwrap().drain(Duration::ZERO).await, 1);
    world.release();
    running.await.unwrap().ran(200);
    assert_eq!(log.text().matches("one process only").count(), 1);

    // An application's own store is open by the time that idem sees it.
    let _shared = Hooked::over(MemoryStore::new());
    assert!(log.text().contains("their keys can run again"));
    client.post("/pay", "new").await.refused(500, "misconfigured");
    client.post("/own", "new").await.ran(200);
    assert_eq!(world.runs(), 3);
}
