//! The same handlers, three ways.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ::idempotent::middleware::IdempotencyLayer;
use ::idempotent::{memory::MemoryStore, valkey::ValkeyStore};
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Form, Json, Router};
use idem_runtime::{Idempotency, idempotent};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    Plain,
    Idem,
    Peer,
}

impl Who {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Idem, Self::Peer];

    /// The contenders of each round, in an order that rotates.
    pub fn rounds(contenders: &[Self], rounds: u64) -> Vec<Self> {
        let only = std::env::var("ONLY").ok();
        let rounds = 0..idem_tests::size("ROUNDS", rounds) as usize;
        let turns =
            rounds.flat_map(|round| contenders.iter().cycle().skip(round).take(contenders.len()));
        turns
            .copied()
            .filter(|who| only.as_ref().is_none_or(|only| *only == format!("{who:?}")))
            .collect()
    }
}

static RUNS: AtomicUsize = AtomicUsize::new(0);

pub fn ran() -> usize {
    RUNS.fetch_add(1, Relaxed)
}

/// How many bodies ran since the last call.
pub fn take_runs() -> usize {
    RUNS.swap(0, Relaxed)
}

pub const PAYMENT: &str = r#"{"order_id":"ord_20270102_000123","amount":129900,"currency":"EUR","card":"tok_4242424242424242","capture":true}"#;

#[derive(Clone, Deserialize, Hash, Serialize)]
pub struct Payment {
    pub order_id: String,
    pub amount: u64,
    currency: String,
    card: String,
    capture: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Receipt {
    id: usize,
    order_id: String,
    amount: u64,
    status: std::borrow::Cow<'static, str>,
}

pub fn charge(Payment { order_id, amount, .. }: Payment) -> Receipt {
    Receipt { id: ran(), order_id, amount, status: "captured".into() }
}

macro_rules! routes {
    ($(#[$attribute:meta])?) => {{
        $(#[$attribute])?
        async fn pay(Json(payment): Json<Payment>) -> (StatusCode, Json<Receipt>) {
            (StatusCode::CREATED, Json(charge(payment)))
        }
        $(#[$attribute])?
        async fn awaits(Json(payment): Json<Payment>) -> Json<Receipt> {
            tokio::task::yield_now().await;
            Json(charge(payment))
        }
        $(#[$attribute])?
        async fn many(Json(payments): Json<Vec<Payment>>) -> String {
            format!("{} {}", ran(), payments.len())
        }
        $(#[$attribute])?
        async fn form(Form(fields): Form<Vec<(String, String)>>) -> String {
            format!("{} {}", ran(), fields.len())
        }
        $(#[$attribute])?
        async fn parts(mut parts: axum::extract::Multipart) -> String {
            let mut size = 0;
            while let Some(part) = parts.next_field().await.unwrap() {
                size += part.bytes().await.unwrap().len();
            }
            format!("{} {size}", ran())
        }
        $(#[$attribute])?
        async fn raw(body: Bytes) -> String {
            format!("{} {}", ran(), body.len())
        }
        $(#[$attribute])?
        async fn large(Path(size): Path<usize>) -> Vec<u8> {
            vec![ran() as u8 | 1; size]
        }
        Router::new()
            .route("/pay", post(pay))
            .route("/awaits", post(awaits))
            .route("/many", post(many))
            .route("/form", post(form))
            .route("/parts", post(parts))
            .route("/raw", post(raw))
            .route("/large/{size}", post(large))
            .route("/runs", get(async || take_runs().to_string()))
    }};
}

/// A router with a new store at `url`. Both libraries keep their defaults, but for the peer's size
/// limit, which is raised to idem's.
pub async fn router(who: Who, url: &str) -> Router {
    let router = match who {
        Who::Plain => routes!(),
        Who::Idem => protected(Idempotency::connect(url).await.unwrap()),
        Who::Peer if url.starts_with("memory") => {
            routes!().layer(IdempotencyLayer::new(peer_memory()).max_body_size(2 << 20))
        }
        Who::Peer => {
            routes!().layer(IdempotencyLayer::new(peer_redis(url).await).max_body_size(2 << 20))
        }
    };
    router.with_state(())
}

pub fn peer_memory() -> MemoryStore {
    MemoryStore::builder().try_build().unwrap()
}

pub async fn peer_redis(url: &str) -> ValkeyStore {
    ValkeyStore::with_url(url).try_build().await.unwrap()
}

/// A process can install one store only, so each round's store is a layer instead.
pub fn protected(idem: Idempotency) -> Router {
    routes!(#[idempotent]).layer(idem).with_state(())
}

pub fn layered(idem: &Idempotency) -> Router {
    routes!().layer(idem.protect(idem_runtime::http::Callers::credentials())).with_state(())
}

/// As the README has it: the attribute, and an installed store.
pub async fn installed(url: &str) -> Router {
    Idempotency::connect(url).await.unwrap().install().unwrap();
    routes!(#[idempotent]).with_state(())
}
