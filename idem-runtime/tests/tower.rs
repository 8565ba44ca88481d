//! The layer on a bare tower service. `.ci/run` also runs this without the `axum` feature.

#![cfg(all(feature = "http", feature = "moka"))]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use idem_runtime::http::{Body, Callers, IntoResponse, REPLAYED};
use idem_runtime::{Idempotency, NoEffect};
use tower::{Layer, ServiceExt, service_fn};

#[derive(Debug, PartialEq)]
struct Broken;

#[tokio::test]
async fn it_takes_any_body_and_error() {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&runs);
    let inner = service_fn(move |request: Request<Body>| {
        let run = counter.fetch_add(1, SeqCst) + 1;
        async move {
            let answer = Response::new(Full::<Bytes>::from(run.to_string()));
            match &request.collect().await.unwrap().to_bytes()[..] {
                b"break" => Err(Broken),
                b"decline" => Ok(NoEffect(answer).into_response()),
                _ => Ok(answer.into_response()),
            }
        }
    });
    let service = Idempotency::memory().protect(Callers::credentials()).max_body(10).layer(inner);
    let send = async |path, key, body: &str| {
        let request = Request::post(path).header("idempotency-key", key).body(body.to_owned());
        let response = service.clone().oneshot(request.unwrap()).await?;
        let status = response.status().as_u16();
        let is_replay = response.headers().contains_key(REPLAYED);
        let text = response.collect().await.unwrap().to_bytes();
        Ok((status, is_replay, if status == 200 { text } else { Bytes::new() }))
    };
    let refused = |status| Ok((status, false, Bytes::new()));

    assert_eq!(send("/pay", "a", "1").await, Ok((200, false, "1".into())));
    assert_eq!(send("/pay", "a", "1").await, Ok((200, true, "1".into())));
    assert_eq!(send("/pay", "a", "2").await, refused(422));
    assert_eq!(send("/refund", "a", "1").await, refused(422));
    assert_eq!(send("/pay", "b", "more than ten").await, refused(413));

    assert_eq!(send("/pay", "b", "break").await, Err(Broken));
    assert_eq!(send("/pay", "b", "break").await, refused(500));
    assert_eq!(runs.load(SeqCst), 2);

    assert_eq!(send("/pay", "c", "decline").await, Ok((200, false, "3".into())));
    assert_eq!(send("/pay", "c", "1").await, Ok((200, false, "4".into())));
}
