//! The process-wide store, in a process that opens a shared one and forgets to install it.

use axum::{Router, routing::post};
use idem_runtime::http::{Callers, Problem};
use idem_runtime::{Error, Idempotency, idempotent, idempotent_fn};
use idem_tests::app::{App, World, serve};
use idem_tests::client::Client;
use idem_tests::sql::Database;

#[idempotent_fn(key = order, on_error = retry, fingerprint = order)]
async fn ship(world: &World, order: u8) -> Result<usize, Error> {
    Ok(world.effect().await)
}

/// Has an effect of its own, and then ships order 1.
async fn plain(world: axum::extract::State<World>) -> Result<String, Problem> {
    world.effect().await;
    Ok(ship(&world, 1).await?.to_string())
}

#[idempotent]
async fn annotated(world: axum::extract::State<World>) -> Result<String, Problem> {
    plain(world).await
}

async fn shared_store() -> (Database, Idempotency) {
    let database = Database::sqlite().await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    (database, idem)
}

#[tokio::test]
async fn a_call_that_would_use_memory_is_refused() {
    let _opened = shared_store().await;
    let world = World::default();
    assert_eq!(ship(&world, 1).await.unwrap_err().code(), "misconfigured");
    let port = serve(Router::new().route("/", post(annotated)).with_state(world.clone())).await;
    let client = Client::new(format!("http://127.0.0.1:{port}"));
    client.post("/", "k").await.refused(500, "misconfigured");
    assert_eq!(world.runs(), 0);
}

#[tokio::test]
async fn each_scope_has_its_own_keys() {
    let world = World::default();
    let [a, b] = [(); 2].map(|()| Idempotency::memory());
    let twice = async || [ship(&world, 1).await.unwrap(), ship(&world, 1).await.unwrap()];
    assert_eq!(tokio::join!(biased; a.scope(twice()), b.scope(twice())), ([1, 1], [2, 2]));
    assert_eq!(a.scope(b.scope(twice())).await, [2, 2]);
}

#[tokio::test]
async fn a_function_uses_its_routers_store_even_after_a_hang_up() {
    for is_protected in [false, true] {
        let (_database, idem) = shared_store().await;
        let protected = post(plain).layer(idem.protect(Callers::global()));
        let route = if is_protected { protected } else { post(annotated) };
        let app = App::serve(&idem, Router::new().route("/pay", route)).await;
        app.hang_up_on_first_run("/pay", "k").await;
        assert_eq!(app.post("/pay", "k").await.text(), "2");
        assert_eq!(idem.scope(ship(&app.world, 1)).await.unwrap(), 2);
    }
}

#[tokio::test]
async fn the_protecting_layer_alone_gives_functions_its_store() {
    let (_database, idem) = shared_store().await;
    let route = post(plain).get(plain).layer(idem.protect(Callers::global()));
    let port = serve(Router::new().route("/", route).with_state(World::default())).await;
    let client = Client::new(format!("http://127.0.0.1:{port}"));
    assert_eq!(client.post("/", "k").await.text(), "2");
    assert_eq!(client.get("/").await.text(), "2");
}
