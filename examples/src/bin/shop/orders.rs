//! Orders, payments and refunds.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use idem_runtime::idempotent;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::auth::User;

pub type Orders = Arc<Mutex<Vec<Order>>>;
type Answer = Result<Json<Order>, (StatusCode, &'static str)>;

#[derive(Clone, Serialize)]
pub struct Order {
    id: usize,
    #[serde(skip)]
    user: i64,
    sku: String,
    quantity: u16,
    status: &'static str,
}

#[derive(Deserialize)]
pub struct NewOrder {
    sku: String,
    quantity: u16,
}

#[idempotent(key = header("X-Idempotency-Key"), ttl = "30m", scope = user.id)]
pub async fn create(
    State(orders): State<Orders>,
    user: User,
    Json(new): Json<NewOrder>,
) -> (StatusCode, Json<Order>) {
    let mut orders = orders.lock().await;
    let order = Order {
        id: orders.len() + 1,
        user: user.id,
        sku: new.sku,
        quantity: new.quantity,
        status: "pending",
    };
    orders.push(order.clone());
    (StatusCode::CREATED, Json(order))
}

pub async fn show(State(orders): State<Orders>, user: User, Path(id): Path<usize>) -> Answer {
    Ok(Json(find(&mut orders.lock().await, &user, id)?.clone()))
}

#[idempotent(key = header("X-Idempotency-Key"), ttl = "30m", scope = user.id)]
pub async fn pay(State(orders): State<Orders>, user: User, Path(id): Path<usize>) -> Answer {
    let paid = advance(&orders, &user, id, "pending", "paid").await?;
    // Stands for the call to a payment provider.
    tokio::time::sleep(Duration::from_millis(200)).await;
    Ok(paid)
}

#[idempotent(key = header("X-Idempotency-Key"), ttl = "30m", scope = user.id)]
pub async fn refund(State(orders): State<Orders>, user: User, Path(id): Path<usize>) -> Answer {
    advance(&orders, &user, id, "paid", "refunded").await
}

async fn advance(orders: &Orders, user: &User, id: usize, from: &str, to: &'static str) -> Answer {
    let mut orders = orders.lock().await;
    let order = find(&mut orders, user, id)?;
    if order.status != from {
        return Err((StatusCode::CONFLICT, "the order's status does not allow that\n"));
    }
    order.status = to;
    Ok(Json(order.clone()))
}

fn find<'o>(
    orders: &'o mut [Order],
    user: &User,
    id: usize,
) -> Result<&'o mut Order, (StatusCode, &'static str)> {
    let order = orders.get_mut(id.wrapping_sub(1)).filter(|order| order.user == user.id);
    order.ok_or((StatusCode::NOT_FOUND, "no such order\n"))
}
