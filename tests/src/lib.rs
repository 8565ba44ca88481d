//! What the tests stand on: a client, an app whose side effects are counted, and real servers.

pub mod app;
pub mod client;
pub mod hooked;
pub mod log;
pub mod node;
pub mod process;
pub mod rabbit;
pub mod redis;
pub mod relay;
pub mod sql;
pub mod upgrade;

use std::time::{Duration, Instant};

/// Polls `condition` until it gives a value.
///
/// # Panics
///
/// After a minute, naming `what`.
pub async fn eventually<T>(what: &str, mut condition: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition().await {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Polls `condition` until it holds.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually(what, async || condition().await.then_some(())).await;
}

/// A number from the environment, for running a test at another size.
pub fn size(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |size| size.parse().expect("a whole number"))
}

/// Makes the examples in the manual doctests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/data.md")]
#[doc = include_str!("../../docs/extending.md")]
#[doc = include_str!("../../docs/functions.md")]
#[doc = include_str!("../../docs/getting-started.md")]
#[doc = include_str!("../../docs/guards.md")]
#[doc = include_str!("../../docs/operations.md")]
#[doc = include_str!("../../docs/options.md")]
#[doc = include_str!("../../docs/responses.md")]
#[doc = include_str!("../../docs/routers.md")]
#[doc = include_str!("../../docs/stores.md")]
#[doc = include_str!("../../docs/transactions.md")]
struct Manual;
