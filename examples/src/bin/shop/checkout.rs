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
    // A step that fails or is cut off runs again, so each one here is safe to repeat.
    let reserve = orders::insert_as(attempt.derive_key("order"), &shop.pool, &user, &new, PENDING);
    let id = attempt.repeatable_step("reserve", reserve).await?;
    pause(&shop, &id, "reserve").await?;
    attempt.repeatable_step("charge", charge(&shop, &id, &attempt.derive_key("charge"))).await?;
    pause(&shop, &id, "charge").await?;
    let confirm = async {
        let mut tx = shop.pool.begin().await?;
        orders::advance(&mut tx, &id, PAID).await?;
        Ok::<_, Failure>(tx.commit().await?)
    };
    attempt.repeatable_step("confirm", confirm).await?;
    Ok(id)
}

/// Stands for a payment provider, which charges once for each idempotency key.
async fn charge(shop: &Shop, order: &str, key: &str) -> Result<(), Failure> {
    let mut tx = shop.pool.begin().await?;
    let insert = sqlx::query("INSERT INTO charges VALUES ($1) ON CONFLICT DO NOTHING").bind(key);
    if insert.execute(&mut *tx).await?.rows_affected() == 1 {
        data::log(&mut *tx, order, "charged").await?;
    }
    Ok(tx.commit().await?)
}

async fn pause(shop: &Shop, order: &str, step: &str) -> Result<(), Failure> {
    if shop.pause_after.as_deref() == Some(step) {
        data::log(&shop.pool, order, "paused").await?;
        std::future::pending().await
    }
    Ok(())
}
