//! The stores that come with idem.

#[cfg(any(feature = "redis", feature = "sql-client"))]
mod background;
#[cfg(feature = "moka")]
pub(crate) mod memory;
#[cfg(any(feature = "redis", feature = "sql-client"))]
mod queue;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "sql-client")]
pub(crate) mod sql;
mod url;

use self::url::{StoreUrl, Upkeep, unknown_scheme};
use crate::SetupError;
use crate::store::BoxedStore;

/// Opens the store at `url`, as [`Idempotency::connect`](crate::Idempotency::connect) does, so that
/// it can be wrapped.
///
/// # Errors
///
/// The URL is malformed, or the server is unreachable or unsuitable, or a call has already used the
/// built-in store.
pub async fn connect(url: &str) -> Result<BoxedStore, SetupError> {
    open(StoreUrl::parse(url)?).await
}

/// Like [`connect`], for looking into a store that a service keeps. It creates no file and no table, and
/// purges nothing.
///
/// # Errors
///
/// As for `connect`, or the table is missing.
pub async fn connect_existing(url: &str) -> Result<BoxedStore, SetupError> {
    let mut url = StoreUrl::parse(url)?;
    url.upkeep = Upkeep::LeftToOthers;
    open(url).await
}

async fn open(url: StoreUrl<'_>) -> Result<BoxedStore, SetupError> {
    macro_rules! sql {
        ($feature:literal, $database:ident) => {{
            #[cfg(feature = $feature)]
            return sql::SqlStore::<sqlx::$database>::from_url(url).await.map(BoxedStore::new);
            #[cfg(not(feature = $feature))]
            Err(SetupError::Feature($feature))
        }};
    }
    match url.scheme.as_str() {
        #[cfg(feature = "moka")]
        "memory" => memory::MemoryStore::from_url(url).map(BoxedStore::new),
        #[cfg(not(feature = "moka"))]
        "memory" => Err(SetupError::Feature("moka")),
        "redis" | "rediss" | "redis+cluster" | "rediss+cluster" | "redis+sentinel"
        | "rediss+sentinel" => {
            #[cfg(feature = "redis")]
            return redis::RedisStore::from_url(url).await.map(BoxedStore::new);
            #[cfg(not(feature = "redis"))]
            Err(SetupError::Feature("redis"))
        }
        "postgres" | "postgresql" => sql!("postgres", Postgres),
        "mysql" | "mariadb" => sql!("mysql", MySql),
        "sqlite" => sql!("sqlite", Sqlite),
        _ => Err(unknown_scheme()),
    }
}
