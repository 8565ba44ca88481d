//! Duplicates that wait. The peer answers them 409, so only idem is timed.

use std::time::{Duration, Instant};

use axum::routing::post;
use axum::{Router, extract::State};
use idem_runtime::{Idempotency, idempotent};
use idem_tests::redis::Redis;

use crate::apps::{Who, ran, take_runs};
use crate::load::Load;
use crate::report::{Report, Unit};

#[idempotent]
async fn slow(State(time): State<Duration>) -> String {
    tokio::time::sleep(time).await;
    ran().to_string()
}

async fn router(url: &str, millis: u64) -> Router {
    let idem = Idempotency::connect(url).await.unwrap();
    Router::new().route("/pay", post(slow)).layer(idem).with_state(Duration::from_millis(millis))
}

pub async fn all(report: &mut Report) {
    let server = Redis::start("").await;
    for (store, url) in [("moka", "memory://"), ("Redis", &server.url())] {
        let router = router(url, 50).await;
        for who in Who::rounds(&[Who::Idem], 9) {
            let storm = Load { keys: 1, ..Load::payments(8_000, 8_000) }.with_new_keys();
            let took = 1e4 / storm.drive(&router).await.rate;
            assert_eq!(take_runs(), 1);
            report.add(
                format!("{store}, 8,000 duplicates of a 50 ms body: time to answer all"),
                Unit::Micros,
                who,
                took * 1e6,
            );
        }
    }

    // Two stores share nothing but Redis, as two processes would.
    for millis in [20, 200, 1000] {
        let mut owner = router(&server.url(), millis).await;
        let mut other = router(&server.url(), millis).await;
        for who in Who::rounds(&[Who::Idem], 9) {
            let load = Load::payments(1, 1).with_new_keys();
            let answered = async |router, after| {
                tokio::time::sleep(Duration::from_millis(after)).await;
                load.send(router, 0).await;
                Instant::now()
            };
            let (first, second) = tokio::join!(
                answered(&mut owner, 0),
                answered(&mut other, rand::random_range(2..millis / 2))
            );
            assert_eq!(take_runs(), 1);
            let name =
                format!("Redis, a {millis} ms body: how much later a waiter elsewhere is answered");
            report.add(name, Unit::Micros, who, second.duration_since(first).as_secs_f64() * 1e6);
        }
    }
}
