//! The process-wide store, in a process that starts on the built-in one.

use axum::{Router, routing::post};
use idem_runtime::store::MemoryStore;
use idem_runtime::{Idempotency, SetupError, idempotent};
use idem_tests::app::{World, serve};
use idem_tests::client::Client;
use idem_tests::hooked::Hooked;

#[idempotent]
async fn pay(world: axum::extract::State<World>) -> String {
    world.effect().await.to_string()
}

#[tokio::test]
async fn nothing_falls_back_to_memory_unnoticed() {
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

    let (_, shared) = Hooked::over(MemoryStore::new());
    let _: Router<World> = Router::new().route("/covered", post(pay)).layer(shared);
    client.post("/pay", "new").await.refused(500, "misconfigured");
    client.post("/own", "new").await.ran(200);
    assert_eq!(world.runs(), 2);
}
