//! `crowded STORE_URL PORT`: a service with default settings and 2 GiB of address space, for one
//! caller to flood.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::FutureExt;
use idem_runtime::http::Callers;
use idem_runtime::{Idempotency, idempotent};
use rustix::process::{Resource, Rlimit, setrlimit};
use tower::Service;

static STARTED: AtomicUsize = AtomicUsize::new(0);

#[idempotent]
async fn pay(body: Bytes) -> String {
    body.len().to_string()
}

#[idempotent]
async fn slow(_body: Bytes) {
    STARTED.fetch_add(1, SeqCst);
    std::future::pending().await
}

/// Its rejection quotes the request.
async fn typed(Json(_): Json<u8>) {}

/// Sends `/slow` this many requests of one caller's, each of which hangs up. So many would take
/// more sockets than a test has.
async fn flood(State(mut service): State<Router>, Json(count): Json<usize>) {
    for key in 0..count {
        let request =
            Request::post("/slow").header("idempotency-key", key).header("authorization", "greedy");
        tokio::task::unconstrained(service.call(request.body(Body::empty()).unwrap()))
            .now_or_never();
        tokio::task::yield_now().await;
    }
}

// Each thread reserves address space for its allocator, so their number is fixed.
#[tokio::main(worker_threads = 2)]
async fn main() {
    let [_, store, port] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: crowded STORE_URL PORT")
    };
    setrlimit(Resource::As, Rlimit { current: Some(2 << 30), maximum: Some(2 << 30) }).unwrap();
    let idem = Idempotency::connect(store).await.unwrap();
    idem.install().unwrap();
    let service = Router::new()
        .route("/layer/typed", post(typed))
        .route(
            "/layer/slow",
            post(async |_: Bytes| {
                STARTED.fetch_add(1, SeqCst);
                std::future::pending::<()>().await;
            }),
        )
        .route_layer(idem.protect(Callers::credentials()))
        .route("/pay", post(pay))
        .route("/slow", post(slow))
        .route("/started", get(async || STARTED.load(SeqCst).to_string()));
    let app = service.clone().route("/flood", post(flood).with_state(service));
    axum::serve(idem_tests::app::listen(port.parse().unwrap()), app).await.unwrap();
}
