//! Functions against the peer's `execute_or_replay`, batches, tokens and locks.

use std::time::{Duration, Instant};

use ::idempotent::{IdempotencyKey, IdempotencyStore};
use idem_runtime::{Error, Idempotency, idempotent_fn};
use idem_tests::redis::Redis;
use idem_tests::sql::Database;

use crate::apps::{
    PAYMENT, Payment, Receipt, Who, charge, peer_memory, peer_redis, ran, take_runs,
};
use crate::load::{BASE, drive, key};
use crate::report::{Report, Unit};

#[idempotent_fn(key = id, fingerprint = payment, on_error = retry, store = idem)]
async fn ours(idem: &Idempotency, id: &str, payment: &Payment) -> Result<Receipt, Error> {
    Ok(charge(payment.clone()))
}

#[idempotent_fn(key = token(token), scope = user, fingerprint = none, on_error = retry, store = idem)]
async fn redeem(idem: &Idempotency, user: usize, token: &str) -> Result<usize, Error> {
    Ok(ran())
}

/// The peer's fingerprint hashes the value as it stands, which is its fastest way.
async fn theirs(store: &impl IdempotencyStore, id: &str, payment: &Payment) {
    let key = IdempotencyKey::new(id).unwrap();
    let claim = store
        .claim(&key, Duration::from_secs(30))
        .fingerprint("pay", &::idempotent::fingerprint::body(payment));
    let outcome = claim
        .json()
        .execute_or_replay(Duration::from_secs(86_400), |_| async { Ok(charge(payment.clone())) });
    assert!(outcome.await.is_ok());
}

fn payment() -> Payment {
    serde_json::from_str(PAYMENT).unwrap()
}

pub async fn calls(report: &mut Report) {
    macro_rules! passes {
        ($name:expr, $who:expr, $calls:expr, $store:expr, $call:ident) => {{
            let state = ($store, payment());
            for (pass, runs) in [("first call", $calls), ("replay", 0)] {
                let timing = drive(64, $calls, state.clone(), |(store, payment), number| {
                    Box::pin(
                        async move { _ = $call(store, &key(number).to_string(), payment).await },
                    )
                });
                report.add(
                    format!("function, {}, {pass}", $name),
                    Unit::PerSecond,
                    $who,
                    timing.await.rate,
                );
                assert_eq!(take_runs(), runs);
            }
        }};
    }
    for who in Who::rounds(&[Who::Idem, Who::Peer], 7) {
        let server = Redis::start("").await;
        if who == Who::Idem {
            passes!("moka", who, BASE, Idempotency::memory(), ours);
            passes!(
                "Redis",
                who,
                BASE / 4,
                Idempotency::connect(&server.url()).await.unwrap(),
                ours
            );
        } else {
            passes!("moka", who, BASE, peer_memory(), theirs);
            passes!("Redis", who, BASE / 4, peer_redis(&server.url()).await, theirs);
        }
    }
}

pub async fn batches(report: &mut Report) {
    let redis = Redis::start("").await;
    let postgres = Database::postgres().await;
    let payment = payment();
    for (store, url) in [("Redis", &redis.url()), ("Postgres", &postgres.url)] {
        let idem = Idempotency::connect(url).await.unwrap();
        for who in Who::rounds(&[Who::Idem], 3) {
            for size in [1, 10, 100, 1000, 10_000] {
                let items = (size * 200).min(10_000);
                let start = Instant::now();
                for _ in 0..items / size {
                    let mut batch: Vec<_> = (0..size)
                        .map(|_| (key(rand::random_range(0..1 << 60)).to_string(), &payment))
                        .collect();
                    if size == 1 {
                        ours(&idem, &batch.remove(0).0, &payment).await.unwrap();
                        continue;
                    }
                    let bulk = async |new: Vec<(String, &Payment)>| {
                        new.iter().map(|item| Ok::<_, Error>(charge(item.1.clone()))).collect()
                    };
                    assert!(
                        idem.operation("pay")
                            .batch(batch, |item| item.0.clone(), bulk)
                            .await
                            .iter()
                            .all(Result::is_ok)
                    );
                }
                let name = if size == 1 {
                    format!("{store}, calls in turn")
                } else {
                    format!("{store}, items in batches of {size}")
                };
                report.add(
                    name,
                    Unit::PerSecond,
                    who,
                    items as f64 / start.elapsed().as_secs_f64(),
                );
                assert_eq!(take_runs(), items);
            }
        }
    }
}

pub async fn guards(report: &mut Report) {
    let server = Redis::start("").await;
    for (store, url, calls) in
        [("moka", "memory://", BASE / 4), ("Redis", &server.url(), BASE / 16)]
    {
        for who in Who::rounds(&[Who::Idem], 3) {
            let idem = Idempotency::connect(url).await.unwrap();
            let tokens = drive(64, calls, idem.clone(), |idem, user| {
                Box::pin(async move {
                    let token = idem.issue_token(&user, Duration::from_secs(60)).await.unwrap();
                    redeem(idem, user, &token).await.unwrap();
                })
            });
            report.add(
                format!("{store}, a token issued and used"),
                Unit::PerSecond,
                who,
                tokens.await.rate,
            );
            assert_eq!(take_runs(), calls);
            for (name, resources, calls) in
                [("a free lock", calls, calls), ("one lock for 64 tasks", 1, calls / 8)]
            {
                let locks =
                    drive(64, calls, (idem.clone(), resources), |(idem, resources), number| {
                        Box::pin(async move {
                            _ = idem
                                .lock(&(number % *resources))
                                .run(|_| async { ran() })
                                .await
                                .unwrap()
                        })
                    });
                report.add(format!("{store}, {name}"), Unit::PerSecond, who, locks.await.rate);
                assert_eq!(take_runs(), calls);
            }
        }
    }
}
