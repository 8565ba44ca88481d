//! Streamed responses are recorded as they pass.

use std::io;

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::routing::{any, post};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use idem_runtime::http::Callers;
use idem_runtime::store::MemoryStore;
use idem_runtime::{Idempotency, Limits, idempotent};
use idem_tests::app::{App, World};
use idem_tests::hooked::{Fate, Hooked};
use tower_http::compression::CompressionLayer;

use crate::{Counted, pay, plain, settle};

/// Streams `ab`, then has its effect, and then ends as the path says.
#[idempotent(wait = "1m")]
async fn streams(world: Counted, Path(ending): Path<String>) -> Body {
    let rest = async move {
        let run = world.effect().await;
        match &*ending {
            "error" => Err(io::Error::other("the stream broke")),
            "panic" => panic!("this stream is meant to panic"),
            _ => Ok(format!("cd{run}")),
        }
    };
    Body::from_stream(stream::iter([Ok("ab".to_owned())]).chain(stream::once(rest)))
}

async fn serve(idem: &Idempotency) -> App {
    App::serve(idem, axum::Router::new().route("/{ending}", post(streams))).await
}

#[tokio::test]
async fn a_stream_flows_at_once_and_replays_even_after_a_hang_up() {
    let app = serve(&Idempotency::memory()).await;
    app.world.hold(1);
    let mut body = app.post("/well", "k").open().await.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "ab");
    drop(body);

    let retry = app.post("/well", "k").spawn();
    app.has_requests(1).await;
    app.world.release();
    let retry = retry.await.unwrap();
    assert_eq!((retry.is_replay(), retry.text(), app.runs()), (true, "abcd1", 1));
}

#[tokio::test]
async fn its_last_frame_waits_for_the_save() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = serve(&idem).await;
    let (save, saved) = tokio::sync::oneshot::channel::<()>();
    app.world.hold(1);
    let mut body = app.post("/well", "k").open().await.unwrap().into_body();
    body.frame().await.unwrap().unwrap();
    store.next_write(Fate::After(Box::pin(async { saved.await.unwrap() })));
    app.world.release();

    let last = tokio::spawn(async move { body.frame().await.unwrap().unwrap().into_data() });
    idem_tests::until("the save", async || store.last_write().value.ends_with(b"abcd1")).await;
    // A whole round trip on the same server, in which a frame that had been sent would arrive.
    app.post("/well", "other").await.ran(200);
    assert!(!last.is_finished());
    save.send(()).unwrap();
    assert_eq!(last.await.unwrap().unwrap(), "cd1");
}

#[tokio::test]
async fn a_stream_that_breaks_is_broken_for_its_caller_and_gone_for_retries() {
    let app = serve(&Idempotency::memory()).await;
    for path in ["/error", "/panic"] {
        assert!(app.post(path, path).attempt().await.is_none());
        app.post(path, path).await.refused(410, "not_replayable");
    }
    assert_eq!(app.runs(), 2);
}

#[tokio::test]
async fn a_stream_past_a_limit_still_reaches_its_caller() {
    let limits = Limits::default();
    for (limits, is_kept) in [(limits.stored_size(5), true), (limits.stored_size(4), false)] {
        let app = serve(&Idempotency::memory().limits(limits)).await;
        assert_eq!(app.post("/well", "k").await.ran(200).text(), "abcd1");
        assert_eq!(app.post("/well", "k").await.status, if is_kept { 200 } else { 410 });
    }

    let idem = Idempotency::memory().limits(limits.run_time(std::time::Duration::from_millis(20)));
    let app = serve(&idem).await;
    app.world.hold(1);
    let first = app.post("/well", "k").spawn();
    app.world.started(1).await;
    settle(&idem).await;
    app.post("/well", "k").await.refused(410, "not_replayable");
    app.world.release();
    assert_eq!(first.await.unwrap().text(), "abcd1");
}

#[tokio::test]
async fn trailers_replay() {
    #[idempotent]
    async fn handler(world: Counted) -> impl IntoResponse {
        let sum = HeaderMap::from_iter([("x-sum".parse().unwrap(), world.effect().await.into())]);
        let frames = [Frame::data(Bytes::from("hello")), Frame::trailers(sum)];
        let frames = stream::iter(frames.map(Ok::<_, io::Error>));
        ([("trailer", "x-sum")], Body::new(StreamBody::new(frames)))
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    for _ in 0..2 {
        let response = app.post("/pay", "k").header("te", "trailers").open().await.unwrap();
        let body = response.collect().await.unwrap();
        assert_eq!(body.trailers().expect("trailers")["x-sum"], "1");
        assert_eq!(body.to_bytes(), "hello");
    }
}

#[tokio::test]
async fn a_compressed_answer_replays_to_a_client_that_can_read_it() {
    let idem = Idempotency::memory();
    let router = pay(any(plain)).layer(CompressionLayer::new());
    let router: axum::Router<World> = router.layer(idem.protect(Callers::global()));
    let app = App::serve(&idem, router).await;
    let send =
        |accepts| app.post("/pay", "k").json("x".repeat(999)).header("accept-encoding", accepts);
    let first = send("gzip").await.ran(200);
    assert_eq!(first.headers["content-encoding"], "gzip");
    for accepts in ["gzip", "br, GZIP;q=0.5", "*"] {
        assert_eq!(send(accepts).await.replays(&first).headers["content-encoding"], "gzip");
    }
    for accepts in ["identity", "*, gzip;q=0"] {
        assert!(send(accepts).await.refused(410, "not_replayable").text().contains("gzip"));
    }
    assert_eq!(app.runs(), 1);
}
