//! `idem proxy`, in front of a service that knows nothing of keys.

use std::convert::Infallible;
use std::process::{Command, Stdio};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::IntoResponse;
use axum::{Router, routing::any};
use futures_util::future::join_all;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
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
    let world = World::default();
    let port = free_port();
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
    let world = World::default();
    let database = Database::sqlite().await;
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

#[tokio::test]
async fn an_answer_from_before_the_services_work_frees_the_key() {
    let world = World::default();
    let status = async |world: State<World>, headers: HeaderMap| {
        world.effect().await;
        StatusCode::from_bytes(headers["x-request-id"].as_bytes()).unwrap()
    };
    let router = service(&world)
        .route("/pay/", any(async || axum::response::Redirect::temporary("/pay")))
        .route("/status", any(status).with_state(world.clone()));
    let (_proxy, client) = proxy(serve(router).await, &[]).await;
    client.post("/pay/", "k").await.ran(307);
    let first = client.post("/pay", "k").await.ran(200);
    client.post("/pay", "k").await.replays(&first);

    let answer = |key: u16, status: u16| {
        client.post("/status", &key.to_string()).header("x-request-id", status.to_string())
    };
    for status in [308, 401, 407, 408, 421, 425, 429] {
        answer(status, status).await.ran(status);
        let first = answer(status, 201).header("authorization", "fresh").await.ran(201);
        answer(status, 200).header("authorization", "fresh").await.replays(&first);
    }
    let first = answer(503, 503).await.ran(503);
    answer(503, 200).await.replays(&first);
    assert_eq!(world.runs(), 16);
}

#[tokio::test]
async fn what_is_recorded_does_not_depend_on_what_the_first_client_accepts() {
    let negotiate = async |headers: HeaderMap| match headers.get("accept-encoding") {
        Some(accepted) if accepted == "gzip" => [("content-encoding", "gzip")].into_response(),
        _ => "plain".into_response(),
    };
    let (_proxy, client) = proxy(serve(Router::new().fallback(negotiate)).await, &[]).await;
    let first = client.post("/", "k").header("accept-encoding", "gzip").await.ran(200);
    let again = client.post("/", "k").header("accept-encoding", "identity").await;
    assert_eq!(again.replays(&first).text(), "plain");
    let keyless = client.keyless("/").header("accept-encoding", "gzip").await;
    assert_eq!(keyless.headers["content-encoding"], "gzip");
}

#[tokio::test]
async fn an_empty_key_is_refused() {
    let world = World::default();
    let (_proxy, client) = proxy(serve(service(&world)).await, &[]).await;
    client.post("/pay", "").await.refused(400, "key_missing");
    assert_eq!(world.runs(), 0);
}

fn with_trailer(data: Bytes, value: HeaderValue) -> Body {
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), value)]);
    let frames = [Frame::data(data), Frame::trailers(trailers)];
    Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))))
}

#[tokio::test]
async fn trailers_chunked_bodies_and_the_clients_address_are_passed_on() {
    let echo = async |headers: HeaderMap, body: Body| {
        let body = body.collect().await.unwrap();
        let sum = body.trailers().map_or(0.into(), |trailers| trailers["x-sum"].clone());
        let seen = |name| Vec::from_iter(headers.get_all(name).iter().cloned());
        let text = format!("{:?} {:?} {:?}", body.to_bytes(), seen("x-forwarded-for"), seen("via"));
        ([("trailer", "x-sum")], with_trailer(text.into(), sum))
    };
    let (_proxy, client) = proxy(serve(Router::new().fallback(echo)).await, &[]).await;
    for call in [client.post("/", "k"), client.post("/", "k"), client.keyless("/"), client.get("/")]
    {
        let call = call
            .header("te", "trailers")
            .header("trailer", "x-sum")
            .header("transfer-encoding", "chunked")
            .header("x-forwarded-for", "192.0.2.1")
            .body("a/b", with_trailer("sent".into(), 7.into()));
        let body = call.open().await.unwrap().collect().await.unwrap();
        assert_eq!(body.trailers().expect("trailers")["x-sum"], "7");
        assert_eq!(body.to_bytes(), r#"b"sent" ["192.0.2.1, 127.0.0.1"] ["1.1 idem"]"#);
    }
}

#[tokio::test]
async fn a_browser_on_a_named_origin_can_read_refusals() {
    let world = World::default();
    let flags = ["--allow-origin", "https://shop.example"];
    let (_proxy, client) = proxy(serve(service(&world)).await, &flags).await;
    let from = |origin, key| client.post("/pay", key).header("origin", origin);
    let headers = from("https://shop.example", "").await.refused(400, "key_missing").headers;
    assert_eq!(headers["access-control-allow-origin"], "https://shop.example");
    assert_eq!(headers["access-control-allow-credentials"], "true");
    assert_eq!(headers["access-control-expose-headers"], "retry-after");

    // The service's own answers keep the service's own policy.
    for call in [from("https://other.example", ""), from("https://shop.example", "k")] {
        assert!(!call.await.headers.contains_key("access-control-allow-origin"));
    }
}

#[tokio::test]
async fn flags_add_to_the_freeing_statuses_and_to_what_is_not_bound() {
    let world = World::default();
    let flags = ["--retry-on", "404,503", "--ignore-header", "X-Try", "--ignore-cookie", "seen_*"];
    let (_proxy, client) = proxy(serve(service(&world)).await, &flags).await;
    client.post("/missing", "k").await.ran(404);
    let first = client.post("/pay", "k").header("x-try", "1").await.ran(200);
    let retry = client.post("/pay", "k").header("x-try", "2").header("cookie", "seen_at=2");
    retry.await.replays(&first);
}

#[tokio::test]
async fn stalled_uploads_are_timed_out_and_use_no_key() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let world = World::default();
    let (_proxy, client) = proxy(serve(service(&world)).await, &["--read-timeout", "1s"]).await;
    let stall = async |sent: String| {
        let mut socket = tokio::net::TcpStream::connect(client.authority()).await.unwrap();
        socket.write_all(sent.as_bytes()).await.unwrap();
        let mut answer = String::new();
        let closed =
            tokio::time::timeout(Duration::from_secs(60), socket.read_to_string(&mut answer));
        closed.await.expect("the connection is still held").unwrap();
        answer
    };
    let upload = |header: &str| {
        format!("POST /pay HTTP/1.1\r\n{header}: k\r\nContent-Length: 9\r\n\r\nhalf")
    };
    let keyed = join_all((0..200).map(|_| stall(upload("Idempotency-Key"))));
    let (keyed, ..) = tokio::join!(keyed, stall(upload("X-Other")), stall("POST /pay HT".into()));
    assert!(keyed.iter().all(|answer| answer.starts_with("HTTP/1.1 408")), "{}", keyed[0]);
    assert_eq!(client.post("/pay", "k").await.ran(200).text(), "1 /pay ");
}
