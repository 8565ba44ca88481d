//! Making orders one at a time, in bulk or from a form; and paying, shipping and refunding them.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Html;
use axum::{Form, Json};
use idem_runtime::{Attempt, Moved, Outcome, idempotent};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use sqlx::{AnyConnection, AnyExecutor};

use crate::Shop;
use crate::auth::User;
use crate::data::{self, COMPLETED, Failure, ORDERS, PAID, PENDING, REFUNDED, SHIPPED, Status};

#[derive(Deserialize, Serialize)]
pub struct NewOrder {
    pub sku: String,
    pub quantity: u16,
}

pub async fn insert(
    database: impl AnyExecutor<'_>,
    user: &User,
    new: &NewOrder,
    status: Status,
) -> Result<String, Failure> {
    insert_as(format!("{:016x}", rand::random::<u64>()), database, user, new, status).await
}

/// Does nothing if the order exists. So it is safe to run again after an error, which may have come
/// after the row was written.
pub async fn insert_as(
    id: String,
    database: impl AnyExecutor<'_>,
    user: &User,
    new: &NewOrder,
    status: Status,
) -> Result<String, Failure> {
    let insert =
        sqlx::query("INSERT INTO orders VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING");
    insert
        .bind(&id)
        .bind(user.id)
        .bind(&new.sku)
        .bind(i64::from(new.quantity))
        .bind(status)
        .execute(database)
        .await?;
    Ok(id)
}

#[idempotent(key = header("X-Idempotency-Key"), ttl = "30m", scope = user.id)]
pub async fn create(
    State(shop): State<Shop>,
    user: User,
    Json(new): Json<NewOrder>,
) -> Result<(StatusCode, Json<Value>), Failure> {
    let id = insert(&shop.pool, &user, &new, PENDING).await?;
    Ok((StatusCode::CREATED, Json(json!({ "id": id, "sku": new.sku, "quantity": new.quantity }))))
}

#[derive(Deserialize, Serialize)]
pub struct Line {
    reference: String,
    #[serde(flatten)]
    order: NewOrder,
}

/// Each line has its own key, so a client can send a whole file again after adding to it.
pub async fn bulk(
    State(shop): State<Shop>,
    user: User,
    Json(lines): Json<Vec<Line>>,
) -> Json<Vec<Value>> {
    // An `Err` frees a line's key, so its order has an id that a second run would meet.
    let id = |line: &Line| hex::encode(&Sha256::digest(json!([user.id, line]).to_string())[..16]);
    let insert_all = async |new: Vec<Line>| {
        futures_util::future::join_all(
            new.iter().map(|line| insert_as(id(line), &shop.pool, &user, &line.order, PENDING)),
        )
        .await
    };
    let operation = shop.idem.operation("bulk order").scope(&user.id);
    let outcomes = operation.batch(lines, |line| line.reference.clone(), insert_all).await;
    let describe = |outcome| match outcome {
        Ok(Outcome::Ran(id)) => json!({ "id": id, "new": true }),
        Ok(Outcome::Replayed(id)) => json!({ "id": id, "new": false }),
        Err(Failure::Idem(refusal)) => json!({ "error": refusal.code() }),
        Err(_) => json!({ "error": "failed" }),
    };
    Json(outcomes.into_iter().map(describe).collect())
}

/// A browser cannot make a key, so the form carries a token.
pub async fn form(State(shop): State<Shop>, user: User) -> Result<Html<String>, Failure> {
    let token = shop.idem.issue_token(&user.id, std::time::Duration::from_secs(900)).await?;
    Ok(Html(format!(
        "<form method=post><input type=hidden name=token value='{token}'>\
         <input name=sku value=tea><input name=quantity value=1><button>Order</button></form>"
    )))
}

#[derive(Deserialize)]
pub struct Submitted {
    token: String,
    sku: String,
    quantity: u16,
}

#[idempotent(key = token(form.token), scope = user.id)]
pub async fn submit(
    State(shop): State<Shop>,
    user: User,
    Form(form): Form<Submitted>,
) -> Result<String, Failure> {
    insert(&shop.pool, &user, &NewOrder { sku: form.sku, quantity: form.quantity }, PENDING).await
}

async fn status(database: impl AnyExecutor<'_>, user: &User, id: &str) -> Result<String, Failure> {
    let select = sqlx::query_scalar("SELECT status FROM orders WHERE id = $1 AND buyer = $2");
    Ok(select.bind(id).bind(user.id).fetch_one(database).await?)
}

pub async fn show(
    State(shop): State<Shop>,
    user: User,
    Path(id): Path<String>,
) -> Result<Json<Value>, Failure> {
    Ok(Json(json!({ "id": id, "status": status(&shop.pool, &user, &id).await? })))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Pay,
    Refund,
    Ship,
    Complete,
}

/// The key stops one request from acting twice, and the state machine stops two from clashing.
#[idempotent(key = header("X-Idempotency-Key"), scope = user.id, transaction = tx, store = shop.ledger)]
pub async fn act(
    tx: &mut AnyConnection,
    State(shop): State<Shop>,
    user: User,
    Path((id, action)): Path<(String, Action)>,
    attempt: Attempt,
) -> Result<Json<Value>, Failure> {
    status(&mut *tx, &user, &id).await?;
    let to = match action {
        Action::Pay => PAID,
        Action::Refund => REFUNDED,
        Action::Ship => SHIPPED,
        Action::Complete => COMPLETED,
    };
    advance(tx, &id, to).await?;
    Ok(Json(json!({ "id": id, "status": to.0, "receipt": attempt.derive_key("receipt") })))
}

pub async fn advance(tx: &mut AnyConnection, id: &str, to: Status) -> Result<(), Failure> {
    match ORDERS.row::<sqlx::Any, _>(id.to_owned()).move_to("status", to, tx).await? {
        Moved::Applied => data::log(tx, id, to.0).await,
        Moved::Already => Ok(()),
        Moved::Illegal => Err(Failure::Conflict("the order's status does not allow that\n")),
        Moved::Missing => Err(Failure::NotFound),
    }
}
