//! The consumer, on a real RabbitMQ and Postgres, while consumers are killed.

#![cfg(feature = "servers")]

use std::process::{Command, Stdio};

use idem_tests::process::Process;
use idem_tests::rabbit::Rabbit;
use idem_tests::sql::Database;
use idem_tests::{eventually, until};
use lapin::options::QueueDeclareOptions;
use lapin::{Connection, ConnectionProperties};

const MESSAGES: i64 = 5000;
const ORDERS: i64 = MESSAGES - MESSAGES / 3;

#[tokio::test(flavor = "multi_thread")]
async fn each_order_is_applied_once_and_none_is_lost() {
    let (rabbit, database) = tokio::join!(Rabbit::start(), Database::postgres());
    database.run("CREATE TABLE applied (id BIGINT, cents BIGINT)").await;
    let connection = eventually("the broker", async || {
        Connection::connect(&rabbit.url, ConnectionProperties::default()).await.ok()
    })
    .await;
    let channel = connection.create_channel().await.unwrap();
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    let queued =
        async || channel.queue_declare("orders".into(), durable, Default::default()).await.unwrap();
    queued().await;
    // Every third message repeats the one before it, so the two are in flight together.
    for id in (0..MESSAGES).map(|number| number - (number + 1) / 3) {
        let order = format!(r#"{{"id":{id},"cents":{}}}"#, id + 1);
        channel
            .basic_publish(
                "".into(),
                "orders".into(),
                Default::default(),
                order.as_bytes(),
                Default::default(),
            )
            .await
            .unwrap();
    }

    let mut consumers = [(); 3].map(|()| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_consumer"));
        command.args([&rabbit.url, &database.url]).stderr(Stdio::null());
        Process::start(command)
    });
    for (kill, due) in (100..ORDERS).step_by(250).enumerate() {
        until("more orders", async || database.count("applied").await >= due).await;
        consumers[kill % 3].restart();
    }
    until("the last order", async || {
        database.count("applied").await >= ORDERS && queued().await.message_count() == 0
    })
    .await;

    let applied = sqlx::query_as::<_, (i64, i64)>("SELECT id, cents FROM applied ORDER BY id");
    assert!(
        applied
            .fetch_all(&database.pool)
            .await
            .unwrap()
            .into_iter()
            .eq((0..ORDERS).map(|id| (id, id + 1)))
    );
}
