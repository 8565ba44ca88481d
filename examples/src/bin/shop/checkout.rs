//! A checkout in three steps, which resumes after a crash and answers 202 while it is slow.

use axum::Json;
use axum::extract::State;
use idem_runtime::{Attempt, idempotent};

use crate::Shop;
use crate::auth::User;
use crate::data::{self, Failure, PAID, PENDING};
use crate::orders::{self, NewOrder};

#[idempotent(key = header("X-Idempotency-Key"), scope = user.id, on_crash = retry, on_error = retry, lease = "3s", accept_after = "2s")]
pub async fn checkout(
    State(shop): State<Shop>,
    user: User,
    attempt: Attempt,
    Json(new): Json<NewOrder>,
) -> Result<String, Failure> {
    let id = attempt.step("reserve", orders::insert(&shop.pool, &user, &new, PENDING)).await?;
    pause(&shop, &id, "reserve").await?;
    // Stands for the call to a payment provider.
    attempt.step("charge", data::log(&shop.pool, &id, "charged")).await?;
    pause(&shop, &id, "charge").await?;
    let confirm = async {
        let mut tx = shop.pool.begin().await?;
        orders::advance(&mut tx, &id, PAID).await?;
        Ok::<_, Failure>(tx.commit().await?)
    };
    attempt.repeatable_step("confirm", confirm).await?;
    Ok(id)
}

async fn pause(shop: &Shop, order: &str, step: &str) -> Result<(), Failure> {
    if shop.pause_after.as_deref() == Some(step) {
        data::log(&shop.pool, order, "paused").await?;
        std::future::pending().await
    }
    Ok(())
}
