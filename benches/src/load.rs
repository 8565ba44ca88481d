//! Calling a router in process, from many tasks.

use std::time::Instant;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderValue, Request, Uri};
use futures_util::future::join_all;
use tower::Service;

use crate::apps::PAYMENT;
use crate::report::percentile;

#[derive(Clone)]
pub struct Load {
    pub path: Uri,
    pub media: &'static str,
    pub body: &'static [u8],
    pub tasks: usize,
    pub requests: usize,
    /// How many different keys the requests have.
    pub keys: usize,
    pub first_key: usize,
}

pub const BASE: usize = 256_000;

pub struct Timing {
    pub rate: f64,
    pub p99_micros: f64,
}

pub fn key(number: usize) -> uuid::Uuid {
    uuid::Uuid::from_u128(
        (number as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835),
    )
}

impl Load {
    pub fn payments(tasks: usize, requests: usize) -> Self {
        Self {
            path: Uri::from_static("/pay"),
            media: "application/json",
            body: PAYMENT.as_bytes(),
            tasks,
            requests,
            keys: requests,
            first_key: 0,
        }
    }

    pub fn with_new_keys(&self) -> Self {
        Self { first_key: rand::random_range(1 << 32..1 << 60), ..self.clone() }
    }

    pub async fn send(&self, router: &mut Router, number: usize) -> usize {
        let key = key(self.first_key + number % self.keys);
        let request = Request::post(self.path.clone())
            .header("content-type", HeaderValue::from_static(self.media))
            .header(
                "authorization",
                HeaderValue::from_static("Bearer sk_test_0123456789abcdefghijklmn"),
            )
            .header("idempotency-key", &*key.hyphenated().encode_lower(&mut [0; 36]))
            .body(Body::from(Bytes::from_static(self.body)));
        let response = router.call(request.unwrap()).await.unwrap();
        assert!(response.status().is_success(), "{response:?}");
        axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap().len()
    }

    pub async fn drive(&self, router: &Router) -> Timing {
        drive(
            self.tasks,
            self.requests,
            (self.clone(), router.clone()),
            |(load, router), number| Box::pin(async move { _ = load.send(router, number).await }),
        )
        .await
    }
}

pub type Step<S> = for<'s> fn(&'s mut S, usize) -> futures_util::future::BoxFuture<'s, ()>;

/// Makes `calls` numbered calls from `tasks` tasks, and times one in seventeen.
pub async fn drive<S: Clone + Send + 'static>(
    tasks: usize,
    calls: usize,
    state: S,
    step: Step<S>,
) -> Timing {
    let start = Instant::now();
    let tasks = (0..tasks).map(|task| {
        let mut state = state.clone();
        tokio::spawn(async move {
            let mut latencies = Vec::new();
            for number in (task..calls).step_by(tasks) {
                let start = (number % 17 == 0).then(Instant::now);
                step(&mut state, number).await;
                latencies.extend(start.map(|start| start.elapsed().as_secs_f64() * 1e6));
            }
            latencies
        })
    });
    let latencies = join_all(tasks.collect::<Vec<_>>()).await;
    let rate = calls as f64 / start.elapsed().as_secs_f64();
    let latencies: Vec<_> = latencies.into_iter().flat_map(Result::unwrap).collect();
    Timing { rate, p99_micros: percentile(&latencies, 0.99).unwrap() }
}
