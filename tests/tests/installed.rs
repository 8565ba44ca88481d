//! The process-wide store, in a process that installs one.

use axum::{Router, routing::post};
use idem_runtime::store::MemoryStore;
use idem_runtime::{SetupError, idempotent};
use idem_tests::app::serve;
use idem_tests::client::Client;
use idem_tests::hooked::Hooked;

#[idempotent]
async fn pay() {}

#[tokio::test]
async fn the_installed_store_takes_the_routes_without_a_layer() {
    let [(installed, idem), (layered, layer)] = [(); 2].map(|()| Hooked::over(MemoryStore::new()));
    idem.install().unwrap();
    assert!(matches!(idem.install(), Err(SetupError::AlreadyInstalled)));

    let router = Router::new().route("/layered", post(pay)).layer(layer).route("/pay", post(pay));
    let client = Client::new(format!("http://127.0.0.1:{}", serve(router).await));
    client.post("/pay", "k").await.ran(200);
    assert_eq!((installed.calls(), layered.calls()), (2, 0));
    client.post("/layered", "k").await.ran(200);
    assert_eq!((installed.calls(), layered.calls()), (2, 2));
}
