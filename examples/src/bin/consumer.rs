//! A RabbitMQ consumer that applies each order exactly once, however often it is delivered.
//!
//! Messages are `{"id": 1, "cents": 250}` on the queue `orders`. Those that can never succeed are
//! rejected without requeueing, which sends them to the queue's dead-letter exchange if it has one.

use std::time::Duration;

use clap::Parser;
use futures_util::TryStreamExt;
use idem_runtime::{Idempotency, idempotent_fn};
use lapin::message::Delivery;
use lapin::options::BasicRejectOptions;
use lapin::{Connection, ConnectionProperties};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

/// Applies the orders on a RabbitMQ queue to the table `applied (id BIGINT, cents BIGINT)`.
#[derive(Parser)]
struct Arguments {
    /// Such as amqp://127.0.0.1
    broker: String,
    /// Such as postgres://127.0.0.1/shop
    database: String,
}

#[derive(Deserialize, Serialize)]
struct Order {
    id: i64,
    cents: i64,
}

#[idempotent_fn(key = order.id, name = "apply order", ttl = "7d", transaction = tx)]
async fn apply(tx: &mut PgConnection, order: &Order) -> anyhow::Result<()> {
    sqlx::query("INSERT INTO applied VALUES ($1, $2)")
        .bind(order.id)
        .bind(order.cents)
        .execute(tx)
        .await?;
    Ok(())
}

async fn handle(delivery: Delivery) -> lapin::Result<()> {
    let applied = async { apply(&serde_json::from_slice(&delivery.data)?).await };
    let Err(error) = applied.await else { return delivery.ack(Default::default()).await.map(drop) };
    let requeue = match error.downcast_ref::<idem_runtime::Error>() {
        // The message is not at fault, and must still be there once the service is mended.
        Some(idem_runtime::Error::Misconfigured(_)) => true,
        Some(refusal) => refusal.is_transient(),
        None => error.is::<sqlx::Error>(),
    };
    eprintln!("{}: {error}", if requeue { "trying later" } else { "setting aside" });
    tokio::time::sleep(Duration::from_millis(100)).await;
    delivery.reject(BasicRejectOptions { requeue }).await.map(drop)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { broker, database } = Arguments::parse();
    Idempotency::connect(&database).await?.install()?;
    let connection = Connection::connect(&broker, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(8, Default::default()).await?;
    let deliveries = channel
        .basic_consume("orders".into(), "".into(), Default::default(), Default::default())
        .await?;
    Ok(deliveries.try_for_each_concurrent(8, handle).await?)
}
