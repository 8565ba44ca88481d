//! `idem proxy`, in front of a service that knows nothing of keys.

use std::convert::Infallible;
use std::process::{Command, Stdio};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::{Router, routing::any};
use futures_util::stream;
use idem_tests::app::{World, listen, serve};
use idem_tests::client::Client;
use idem_tests::process::{Process, free_port};
use idem_tests::relay::{Cut, Relay};
use idem_tests::sql::Database;
use idem_tests::until;

fn service(world: &World) -> Router {
    let pay = async |world: State<World>, uri: axum::http::Uri, body: String| {
        format!("{} {uri} {body}", world.effect().await)
    };
    let chunks = async |world: State<World>, Path(count): Path<usize>| {
        world.effect().await;
        Body::from_stream(stream::iter(vec![Ok::<_, Infallible>("0123456789"); count]))
    };
    Router::new()
        .route("/pay", any(pay))
        .route("/chunks/{count}", any(chunks))
        .with_state(world.clone())
}

async fn proxy(upstream: u16, flags: &[&str]) -> (Process, Client) {
    let port = free_port();
    let mut command = Command::new(env!("CARGO_BIN_EXE_idem"));
    command.args([
        "proxy",
        "--listen",
        &format!("127.0.0.1:{port}"),
        "--upstream",
        &format!("http://127.0.0.1:{upstream}"),
    ]);
    command.args(flags).env("IDEM_STORE", "memory://").stderr(Stdio::null());
    let mut process = Process::start(command);
    process.listens(port).await;
    (process, Client::new(format!("http://127.0.0.1:{port}")))
}

#[tokio::test]
async fn it_protects_keyed_requests_and_passes_the_rest_through() {
    let world = World::default();
    let (_proxy, client) =
        proxy(serve(service(&world)).await, &["--max-body", "1KB", "--ttl", "7d"]).await;
    let first = client.post("/pay?a=1", "k").json("[1]").await.ran(200);
    assert_eq!(first.text(), "1 /pay?a=1 [1]");
    client.post("/pay?a=1", "k").json("[1]").await.replays(&first);
    client.post("/chunks/1", "k").await.refused(422, "key_reused");
    client
        .post("/pay?a=1", "k")
        .json("[1]")
        .header("x-api-key", "other")
        .await
        .refused(422, "caller_mismatch");
    assert_eq!(client.post("/pay", "large").json("1".repeat(1001)).await.status, 413);
    client.keyless("/pay").json("1".repeat(1001)).await.ran(200);
    client.get("/pay").await.ran(200);

    let first = client.post("/chunks/100", "fits").await.ran(200);
    client.post("/chunks/100", "fits").await.replays(&first);
    assert_eq!(client.post("/chunks/500", "over").await.body.len(), 5000);
    client.post("/chunks/500", "over").await.refused(410, "not_replayable");
    assert_eq!(world.runs(), 5);
}

#[tokio::test]
async fn a_named_header_is_the_scope() {
    let world = World::default();
    let (_proxy, client) = proxy(serve(service(&world)).await, &["--scope-header", "X-User"]).await;
    let first = client.post("/pay", "k").header("x-user", "1").await.ran(200);
    client.post("/pay", "k").header("x-user", "2").await.ran(200);
    client.post("/pay", "k").header("x-user", "1").header("cookie", "new=1").await.replays(&first);
}

#[tokio::test]
async fn an_unreached_service_frees_the_key_and_a_lost_connection_does_not() {
    let (world, port) = (World::default(), free_port());
    let (_proxy, client) = proxy(port, &[]).await;
    client.post("/pay", "k").await.ran(502);
    tokio::spawn(axum::serve(listen(port), service(&world)).into_future());
    client.post("/pay", "k").await.ran(200);

    let relay = Relay::to(port);
    let (_proxy, client) = proxy(relay.port, &[]).await;
    relay.once("POST", Cut::After);
    for _ in 0..2 {
        client.post("/pay", "k").await.refused(500, "outcome_unknown");
    }
    assert_eq!(world.runs(), 2);
}

#[tokio::test]
async fn it_drains_on_sigterm() {
    let (world, database) = (World::default(), Database::sqlite().await);
    let upstream = serve(service(&world)).await;
    let (mut process, client) = proxy(upstream, &["--store", &database.url]).await;
    world.hold(1);
    let first = client.post("/pay", "k").spawn();
    world.started(1).await;
    first.abort();
    process.terminate();
    until("the proxy to stop listening", async || client.get("/none").attempt().await.is_none())
        .await;
    world.release();
    assert!(process.exit().await.success());

    let (_next, client) = proxy(upstream, &["--store", &database.url]).await;
    assert_eq!((client.post("/pay", "k").await.is_replay(), world.runs()), (true, 1));
}
