//! The shop's tables, in SQL that both SQLite and Postgres take, and its errors.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use idem_runtime::StateMachine;
use idem_runtime::http::Problem;
use idem_runtime::sql::Table;
use sqlx::encode::IsNull;
use sqlx::{Any, AnyExecutor, AnyPool, Database, Encode, Type};

pub const ORDERS: Table = Table::new("orders", "id");
pub const PRODUCTS: Table = Table::new("products", "sku");

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS products (sku TEXT PRIMARY KEY, stock BIGINT NOT NULL, version BIGINT NOT NULL);
    CREATE TABLE IF NOT EXISTS orders (
        id TEXT PRIMARY KEY, buyer BIGINT NOT NULL, sku TEXT NOT NULL, quantity BIGINT NOT NULL, status TEXT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS events (order_id TEXT NOT NULL, what TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS charges (provider_key TEXT PRIMARY KEY);
    INSERT INTO products VALUES ('tea', 100, 1), ('mug', 100, 1) ON CONFLICT DO NOTHING;
";

pub async fn open(url: &str) -> sqlx::Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let is_sqlite = url.starts_with("sqlite:");
    let create = if is_sqlite && !url.contains('?') { "?mode=rwc" } else { "" };
    let pool = AnyPool::connect(&format!("{url}{create}")).await?;
    if is_sqlite {
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&pool).await?;
    }
    sqlx::raw_sql(SCHEMA).execute(&pool).await?;
    Ok(pool)
}

/// Notes something that happened to an order: a charge, a refund, a shipment.
pub async fn log(database: impl AnyExecutor<'_>, order: &str, what: &str) -> Result<(), Failure> {
    sqlx::query("INSERT INTO events VALUES ($1, $2)")
        .bind(order)
        .bind(what)
        .execute(database)
        .await?;
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub struct Status(pub &'static str);

pub const PENDING: Status = Status("pending");
pub const PAID: Status = Status("paid");
pub const SHIPPED: Status = Status("shipped");
pub const COMPLETED: Status = Status("completed");
pub const REFUNDED: Status = Status("refunded");

impl StateMachine for Status {
    const MOVES: &[(Self, Self)] =
        &[(PENDING, PAID), (PAID, SHIPPED), (SHIPPED, COMPLETED), (PAID, REFUNDED)];
}

// With one kind of database, `#[derive(sqlx::Type)]` on an enum would write these two.
impl Type<Any> for Status {
    fn type_info() -> sqlx::any::AnyTypeInfo {
        <str as Type<Any>>::type_info()
    }
}

impl Encode<'_, Any> for Status {
    fn encode_by_ref(
        &self,
        out: &mut <Any as Database>::ArgumentBuffer,
    ) -> Result<IsNull, sqlx::error::BoxDynError> {
        <&str as Encode<Any>>::encode_by_ref(&self.0, out)
    }
}

pub enum Failure {
    NotFound,
    Conflict(&'static str),
    Database(sqlx::Error),
    Idem(idem_runtime::Error),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        if let sqlx::Error::RowNotFound = error { Self::NotFound } else { Self::Database(error) }
    }
}

impl From<idem_runtime::Error> for Failure {
    fn from(error: idem_runtime::Error) -> Self {
        Self::Idem(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self {
            Self::NotFound => StatusCode::NOT_FOUND.into_response(),
            Self::Conflict(reason) => (StatusCode::CONFLICT, reason).into_response(),
            Self::Idem(error) => Problem::from(error).into_response(),
            Self::Database(error) => {
                eprintln!("the database failed: {error}");
                StatusCode::INTERNAL_SERVER_ERROR.into_response()
            }
        }
    }
}
