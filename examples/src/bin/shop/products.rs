//! Stock, guarded by a lock for buyers and by a version for those who edit it.

use axum::Json;
use axum::extract::{Path, State};
use idem_runtime::http::{ETag, IfMatch};
use idem_runtime::{Versioned, idempotent};
use sqlx::{Any, AnyConnection, AnyExecutor};

use crate::Shop;
use crate::auth::User;
use crate::data::{Failure, PENDING, PRODUCTS};
use crate::orders::{self, NewOrder};

async fn stock(database: impl AnyExecutor<'_>, sku: &str) -> Result<(i64, i64), Failure> {
    Ok(sqlx::query_as("SELECT stock, version FROM products WHERE sku = $1")
        .bind(sku)
        .fetch_one(database)
        .await?)
}

pub async fn show(
    State(shop): State<Shop>,
    Path(sku): Path<String>,
) -> Result<(ETag, Json<i64>), Failure> {
    let (stock, version) = stock(&shop.pool, &sku).await?;
    Ok((ETag(version), Json(stock)))
}

/// Buyers take turns, so none is turned away while stock lasts.
#[idempotent(key = header("X-Idempotency-Key"), scope = user.id, lock = ("sku", &sku), transaction = tx, store = shop.ledger)]
pub async fn buy(
    tx: &mut AnyConnection,
    State(shop): State<Shop>,
    user: User,
    Path(sku): Path<String>,
) -> Result<String, Failure> {
    let (stock @ 1.., version) = stock(&mut *tx, &sku).await? else {
        return Err(Failure::Conflict("sold out\n"));
    };
    // Only an edit, which takes no lock, can have changed the row.
    match PRODUCTS
        .row::<Any, _>(sku.clone())
        .set("stock", stock - 1)
        .if_version("version", version, tx)
        .await?
    {
        Versioned::Applied(_) => {
            orders::insert(tx, &user, &NewOrder { sku, quantity: 1 }, PENDING).await
        }
        _ => Err(Failure::Conflict("the stock has just been edited; try again\n")),
    }
}

/// Sets the stock, if it is still as the client last read it.
#[idempotent(key = header("X-Idempotency-Key"), scope = user.id, transaction = tx, store = shop.ledger)]
pub async fn restock(
    tx: &mut AnyConnection,
    State(shop): State<Shop>,
    user: User,
    Path(sku): Path<String>,
    IfMatch(version): IfMatch,
    Json(stock): Json<u32>,
) -> Result<Versioned, Failure> {
    Ok(PRODUCTS
        .row::<Any, _>(sku)
        .set("stock", i64::from(stock))
        .if_version("version", version, tx)
        .await?)
}
