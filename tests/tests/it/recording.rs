//! What is kept of a response, and which failures free a key.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{Stream, StreamExt, stream};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use idem_runtime::{Attempt, Idempotency, NoEffect, idempotent};
use idem_tests::app::App;

use crate::{Counted, counted, pay};

#[tokio::test]
async fn headers_replay_in_order_without_the_private_ones() {
    #[idempotent]
    async fn handler(world: Counted) -> impl IntoResponse {
        let headers = [
            ("link", "b"),
            ("link", "a"),
            ("cache-control", "no-store"),
            ("set-cookie", "secret=1"),
            ("date", "Mon, 01 Jan 2001 00:00:00 GMT"),
            ("connection", "X-Hop"),
            ("x-hop", "1"),
            ("keep-alive", "timeout=5"),
            ("idempotent-replayed", "true"),
        ];
        (StatusCode::CREATED, AppendHeaders(headers), Json(world.effect().await))
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    let first = app.post("/pay", "k").await.ran(201);
    let again = app.post("/pay", "k").await.replays(&first).headers;

    assert_eq!(first.headers["set-cookie"], "secret=1");
    assert_eq!(again.get_all("link").iter().collect::<Vec<_>>(), ["b", "a"]);
    assert_ne!(again["date"], first.headers["date"]);
    let mut names: Vec<_> = again.keys().map(|name| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(
        names,
        ["cache-control", "content-length", "content-type", "date", "idempotent-replayed", "link"]
    );
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn a_stream_flows_to_the_first_caller_and_is_gone_for_the_rest() {
    #[idempotent]
    async fn events(world: Counted) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
        let held = stream::once(async move { world.effect().await });
        Sse::new(
            stream::iter([0]).chain(held).map(|n| Event::default().data(n.to_string())).map(Ok),
        )
    }
    let app = App::serve(&Idempotency::memory(), pay(post(events))).await;
    app.world.hold(1);
    let mut body = app.post("/pay", "k").open().await.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "data: 0\n\n");

    let refusal = app.post("/pay", "k").await.refused(410, "not_replayable");
    assert!(refusal.text().contains("status 200"));
    app.world.release();
    assert_eq!(body.collect().await.unwrap().to_bytes(), "data: 1\n\n");
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn the_size_limit_is_exact() {
    #[idempotent]
    async fn sized(world: Counted, Json(size): Json<usize>) -> Vec<u8> {
        vec![world.effect().await as u8; size]
    }
    let app = App::serve(&Idempotency::memory(), pay(post(sized))).await;
    let first = app.post("/pay", "fits").json(2 << 20).await;
    assert!(app.post("/pay", "fits").json(2 << 20).await.body == first.body);
    assert_eq!(app.post("/pay", "over").json((2 << 20) + 1).await.body.len(), (2 << 20) + 1);
    app.post("/pay", "over").json((2 << 20) + 1).await.refused(410, "not_replayable");
    assert_eq!(app.runs(), 2);
}

#[tokio::test]
async fn a_body_of_known_size_is_recorded_only_if_it_ends_well() {
    /// Promises four bytes, and gives these frames.
    struct Promised(std::vec::IntoIter<Result<&'static str, &'static str>>);

    impl http_body::Body for Promised {
        type Data = Bytes;
        type Error = &'static str;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, &'static str>>> {
            Poll::Ready(self.0.next().map(|frame| frame.map(|text| Frame::data(text.into()))))
        }

        fn size_hint(&self) -> SizeHint {
            SizeHint::with_exact(4)
        }
    }

    #[idempotent]
    async fn handler(world: Counted, Json(whole): Json<bool>) -> Body {
        world.effect().await;
        Body::new(Promised(
            vec![Ok("ab"), Ok("c"), if whole { Ok("d") } else { Err("broken") }].into_iter(),
        ))
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    let first = app.post("/pay", "whole").json(true).await;
    assert_eq!(app.post("/pay", "whole").json(true).await.replays(&first).text(), "abcd");
    assert!(app.post("/pay", "broken").json(false).attempt().await.is_none());
    app.post("/pay", "broken").json(false).await.refused(410, "not_replayable");
    assert_eq!(app.runs(), 2);
}

#[tokio::test]
async fn on_error_decides_which_failures_are_final() {
    macro_rules! failing {
        ($($options:tt)*) => {{
            #[idempotent($($options)*)]
            async fn handler(world: Counted, Path((is_ok, status)): Path<(bool, u16)>) -> Result<StatusCode, StatusCode> {
                world.effect().await;
                let status = StatusCode::from_u16(status).unwrap();
                if is_ok { Ok(status) } else { Err(status) }
            }
            post(handler)
        }};
    }
    let router = Router::new()
        .route("/default/{ok}/{status}", failing!())
        .route("/retry/{ok}/{status}", failing!(on_error = retry))
        .route(
            "/if/{ok}/{status}",
            failing!(on_error = retry_if(|response| response.status() != 402)),
        );
    let app = App::serve(&Idempotency::memory(), router).await;
    for (path, runs) in [
        ("/default/false/500", 1),
        ("/retry/true/200", 1),
        ("/retry/true/303", 1),
        ("/retry/true/400", 2),
        ("/retry/false/303", 2),
        ("/if/false/402", 1),
        ("/if/false/503", 2),
        ("/if/true/200", 1),
    ] {
        let before = app.runs();
        assert_eq!(app.post(path, path).await.status, app.post(path, path).await.status);
        assert_eq!(app.runs() - before, runs, "{path}");
    }
    // A freed key takes a corrected request.
    app.post("/retry/true/200", "/retry/true/400").await.ran(200);
}

#[tokio::test]
async fn attempts_are_numbered_and_share_their_derived_keys() {
    #[idempotent(on_error = retry)]
    async fn handler(attempt: Attempt) -> impl IntoResponse {
        let keys = (attempt.derive_key("charge"), attempt.derive_key("mail"));
        (
            StatusCode::BAD_GATEWAY,
            Json((attempt.key().to_owned(), attempt.number(), keys.0, keys.1)),
        )
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    let first = app.post("/pay", "k").await.json();
    let second = app.post("/pay", "\"k\"").await.json();
    assert_eq!((&first[0], &first[1], &second[1]), (&"k".into(), &1.into(), &2.into()));
    assert_eq!(first[2], second[2]);
    assert_ne!(first[2], first[3]);
    assert_ne!(first[2], app.post("/pay", "other").await.json()[2]);
    assert_ne!(first[2], app.post("/pay", "k").header("authorization", "other").await.json()[2]);
}

#[tokio::test]
async fn an_application_can_render_refusals() {
    let idem =
        Idempotency::memory().render_refusals(|problem| (problem.status(), problem.error().code()));
    let app = App::serve(&idem, pay(counted!(wait = "0s"))).await;
    assert_eq!(app.keyless("/pay").await.text(), "key_missing");
    app.world.hold(1);
    let _first = app.post("/pay", "k").spawn();
    app.world.started(1).await;
    let refusal = app.post("/pay", "k").await;
    assert_eq!((refusal.status, refusal.text()), (409, "in_progress"));
    assert_eq!(refusal.headers["retry-after"], "1");
}

#[tokio::test]
async fn an_answer_that_middleware_renders_is_not_replayed_bare() {
    #[derive(Clone)]
    struct Declined;
    #[idempotent]
    async fn handler(world: Counted, Json(status): Json<u16>) -> impl IntoResponse {
        world.effect().await;
        (StatusCode::from_u16(status).unwrap(), axum::Extension(Declined), ())
    }
    let render = async |response: axum::response::Response| match response.extensions().get() {
        Some(Declined) if response.status() == 500 => {
            (StatusCode::PAYMENT_REQUIRED, "declined").into_response()
        }
        _ => response,
    };
    let router = pay(post(handler)).layer(axum::middleware::map_response(render));
    let app = App::serve(&Idempotency::memory(), router).await;
    app.post("/pay", "k").json(500).await.ran(402);
    let refusal = app.post("/pay", "k").json(500).await.refused(410, "not_replayable");
    assert!(!refusal.text().contains("status 500"), "{refusal:?}");

    let first = app.post("/pay", "no body is expected").json(204).await.ran(204);
    app.post("/pay", "no body is expected").json(204).await.replays(&first);
    assert_eq!(app.runs(), 2);
}

#[tokio::test]
async fn a_replay_does_not_ask_the_client_to_wait() {
    #[idempotent]
    async fn handler() -> impl IntoResponse {
        (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "5")])
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    let first = app.post("/pay", "k").await;
    assert_eq!(first.headers["retry-after"], "5");
    assert!(!app.post("/pay", "k").await.replays(&first).headers.contains_key("retry-after"));
}

/// Stripe's Node client takes any JSON without a member `error` for a success.
#[tokio::test]
async fn a_refusal_has_a_type_and_an_error_member() {
    let app = App::serve(&Idempotency::memory(), pay(counted!())).await;
    let refusal = app.keyless("/pay").await.refused(400, "key_missing").json();
    assert_eq!(refusal["type"], "urn:idem:problem:key_missing");
    assert_eq!(
        refusal["error"],
        serde_json::json!({ "code": "key_missing", "message": refusal["detail"] })
    );
}

#[tokio::test]
async fn no_effect_frees_the_key_for_any_request() {
    async fn plain(world: Counted, card: String) -> Result<String, NoEffect<StatusCode>> {
        let run = world.effect().await;
        if card.is_empty() { Err(NoEffect(StatusCode::OK)) } else { Ok(run.to_string()) }
    }
    #[idempotent]
    async fn annotated(world: Counted, attempt: Attempt, card: String) -> impl IntoResponse {
        attempt.derive_key("charge");
        plain(world, card).await
    }
    let idem = Idempotency::memory();
    let layered = post(plain).layer(idem.protect(idem_runtime::http::Callers::credentials()));
    let app = App::serve(&idem, pay(post(annotated)).route("/layer", layered)).await;
    for path in ["/pay", "/layer"] {
        app.post(path, "k").await.ran(200);
        app.post(path, "k").await.ran(200);
        let first = app.post(path, "k").json(1).await.ran(200);
        app.post(path, "k").json(1).await.replays(&first);
    }
    assert_eq!(app.runs(), 6);
}
