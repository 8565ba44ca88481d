//! Tests of idem from outside. Those that start a server need the `servers` feature.

mod asked;
mod attempts;
mod callers;
mod contract;
mod encryption;
mod engine;
mod expansion;
mod extension;
mod formats;
mod functions;
mod greedy;
mod guards;
mod handlers;
mod layer;
mod layout;
mod memory;
mod moving;
mod openapi;
mod operators;
mod recording;
mod released;
mod requests;
mod results;
mod runtimes;
mod simulation;
mod sql;
mod sqlite;
mod streams;
mod urls;

#[cfg(feature = "servers")]
mod alerts;
#[cfg(feature = "servers")]
mod crashes;
#[cfg(feature = "servers")]
mod deploys;
#[cfg(feature = "servers")]
mod failover;
#[cfg(feature = "servers")]
mod ledger;
#[cfg(feature = "servers")]
mod managed_redis;
#[cfg(feature = "servers")]
mod mysql;
#[cfg(feature = "servers")]
mod postgres;
#[cfg(feature = "servers")]
mod redis;
#[cfg(feature = "servers")]
mod sql_client;

use axum::extract::State;
use idem_tests::app::World;

/// A handler with these options whose side effect is counted, and whose answer is that count.
macro_rules! counted {
    ($($options:tt)*) => {{
        #[idem_runtime::idempotent($($options)*)]
        async fn handler(world: $crate::Counted) -> String {
            world.effect().await.to_string()
        }
        axum::routing::any(handler)
    }};
}
use counted;

type Counted = State<World>;

/// A handler without the attribute, whose side effect is counted.
async fn plain(world: Counted, body: String) -> String {
    let run = world.effect().await;
    assert_ne!(body, "panic", "this run is meant to panic");
    format!("{run}{body}")
}

/// A router with one route, `/pay`.
fn pay(handler: axum::routing::MethodRouter<World>) -> axum::Router<World> {
    axum::Router::new().route("/pay", handler)
}

/// Waits for a store's background writes.
async fn settle(idem: &idem_runtime::Idempotency) {
    assert_eq!(idem.drain(std::time::Duration::from_secs(60)).await, 0);
}
