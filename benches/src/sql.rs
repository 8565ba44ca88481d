//! The SQL stores, and `transaction` against the same transaction unprotected.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Json, Router, routing::post};
use idem_runtime::store::SqlStore;
use idem_runtime::{Idempotency, idempotent};
use idem_tests::sql::Database;
use sqlx::pool::PoolOptions;

use crate::apps::{Payment, Receipt, Who, charge};
use crate::load::Load;
use crate::report::{Report, Unit};
use crate::throughput::{compare, pass};

macro_rules! measure {
    ($report:ident, $name:literal, $start:ident, $db:ident, $connection:ident, $begin:literal, $first:literal, $second:literal) => {{
        async fn book(tx: &mut sqlx::$connection, payment: Payment) -> Result<Json<Receipt>, StatusCode> {
            let account = rand::random_range(0..1000_i64);
            let cents = payment.amount as i64;
            for sql in [
                concat!("UPDATE accounts SET cents = cents + ", $first, " WHERE id = ", $second),
                concat!("INSERT INTO payments VALUES (", $first, ", ", $second, ")"),
            ] {
                sqlx::query(sql).bind(cents).bind(account).execute(&mut *tx).await.unwrap();
            }
            Ok(Json(charge(payment)))
        }
        async fn plain(pool: State<sqlx::Pool<sqlx::$db>>, Json(payment): Json<Payment>) -> Result<Json<Receipt>, StatusCode> {
            let mut tx = pool.begin_with($begin).await.unwrap();
            let receipt = book(&mut tx, payment).await;
            tx.commit().await.unwrap();
            receipt
        }
        #[idempotent(transaction = tx)]
        async fn protected(tx: &mut sqlx::$connection, Json(payment): Json<Payment>) -> Result<Json<Receipt>, StatusCode> {
            book(tx, payment).await
        }

        let database = Database::$start().await;
        compare($report, $name, &Load::payments(64, 12_800), &database.url, &[Who::Idem], true).await;
        let accounts: Vec<_> = (0..1000).map(|id| format!("({id}, 0)")).collect();
        database.run("CREATE TABLE accounts (id BIGINT PRIMARY KEY, cents BIGINT); CREATE TABLE payments (cents BIGINT, account BIGINT)").await;
        database.run(&format!("INSERT INTO accounts VALUES {}", accounts.join(", "))).await;
        // SQLite has one writer, and is fastest with one connection.
        let connections = if database.port == 0 { 1 } else { 16 };
        let pool = PoolOptions::<sqlx::$db>::new().max_connections(connections).connect(&database.url).await.unwrap();
        let idem = Idempotency::new(SqlStore::open(pool.clone()).await.unwrap());
        for who in Who::rounds(&[Who::Plain, Who::Idem], 5) {
            let handler = if who == Who::Plain { post(plain) } else { post(protected) };
            let router = Router::new().route("/pay", handler).layer(idem.clone()).with_state(pool.clone());
            let load = Load::payments(16, if database.port == 0 { 800 } else { 3200 }).with_new_keys();
            $report.add(concat!($name, ", `transaction`"), Unit::PerSecond, who, pass(&load, &router, who, true).await.rate);
        }
    }};
}

pub async fn all(report: &mut Report) {
    measure!(report, "Postgres", postgres, Postgres, PgConnection, "BEGIN", "$1", "$2");
    measure!(report, "MariaDB", mysql, MySql, MySqlConnection, "BEGIN", "?", "?");
    measure!(report, "SQLite", sqlite, Sqlite, SqliteConnection, "BEGIN IMMEDIATE", "?", "?");
}
