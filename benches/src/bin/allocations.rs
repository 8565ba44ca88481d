//! Counts the allocations of one request. It is a program of its own, because counting slows them.
//!
//! It takes a contender and a store, and prints the count for a first request and for a replay.

use ::idempotent::middleware::IdempotencyLayer;
use ::idempotent::{memory::MemoryStore, valkey::ValkeyStore};
use axum::body::Body;
use axum::http::Request;
use axum::routing::post;
use axum::{Json, Router};
use idem_runtime::{Idempotency, idempotent};
use serde_json::Value;
use tower::Service;

const REQUESTS: u32 = 10_000;

async fn plain(Json(payment): Json<Value>) -> Json<Value> {
    Json(payment)
}

#[idempotent]
async fn protected(Json(payment): Json<Value>) -> Json<Value> {
    Json(payment)
}

async fn router(who: &str, url: &str) -> Router {
    let unprotected = Router::new().route("/pay", post(plain));
    let router = match who {
        "Plain" => unprotected,
        "Idem" => {
            Idempotency::connect(url).await.unwrap().install().unwrap();
            Router::new().route("/pay", post(protected))
        }
        _ if url.starts_with("memory") => {
            unprotected.layer(IdempotencyLayer::new(MemoryStore::builder().try_build().unwrap()))
        }
        _ => unprotected
            .layer(IdempotencyLayer::new(ValkeyStore::with_url(url).try_build().await.unwrap())),
    };
    router.with_state(())
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    // One thread, since only this thread's allocations are counted.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut router = runtime.block_on(router(&arguments[1], &arguments[2]));
    for _first_and_replay in 0..2 {
        let request = |key: u32| {
            let request = Request::post("/pay").header("content-type", "application/json");
            let request =
                request.header("authorization", "Bearer t").header("idempotency-key", key);
            request.body(Body::from(r#"{"amount":129900}"#)).unwrap()
        };
        let requests: Vec<_> = (0..REQUESTS).map(request).collect();
        let counted = allocation_counter::measure(|| {
            for request in requests {
                assert!(runtime.block_on(router.call(request)).unwrap().status().is_success());
            }
        });
        println!("{}", counted.count_total as f64 / f64::from(REQUESTS));
    }
}
