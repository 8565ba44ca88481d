//! A store outlives the runtime that opened it, as an installed one must across `#[tokio::test]`s.

use idem_runtime::{Idempotency, Outcome};
use idem_tests::sql::Database;
use tokio::runtime::Builder;

/// Runs `future` on a runtime that ends with it.
async fn briefly<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let run = || Builder::new_current_thread().enable_all().build().unwrap().block_on(future);
    tokio::task::spawn_blocking(run).await.unwrap()
}

pub async fn outlives_its_runtime(url: &str) {
    let url = url.to_owned();
    let idem = briefly(async move { Idempotency::connect(&url).await.unwrap() }).await;
    for round in 0..3_u8 {
        let ship = idem.operation("outlives");
        let outcomes = briefly(async move {
            let new = ship.once(&round, async { round }).await.unwrap();
            (new, ship.once(&0, async { u8::MAX }).await.unwrap())
        });
        assert_eq!(outcomes.await, (Outcome::Ran(round), Outcome::Replayed(0)));
    }
}

#[tokio::test]
async fn on_sqlite() {
    outlives_its_runtime(&Database::sqlite().await.url).await;
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn on_servers() {
    outlives_its_runtime(&idem_tests::redis::Redis::start("").await.url()).await;
    outlives_its_runtime(&Database::postgres().await.url).await;
    outlives_its_runtime(&Database::mysql().await.url).await;
}
