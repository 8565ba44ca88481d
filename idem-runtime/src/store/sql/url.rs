//! The SQL URLs.

use std::num::NonZeroU32;

use sqlx::Connection;
use sqlx::pool::PoolOptions;

use super::open::{PREFIX, failed};
use super::{Database, SqlStore, TIMEOUT};
use crate::SetupError;
use crate::connect::{StoreUrl, invalid};

/// The parameters that sqlx reads. It would log any other, value and all.
const DRIVER_SETTINGS: &str = "application_name cache charset collation dbname host hostaddr mode options \
    password port socket ssl-ca ssl-cert ssl-key ssl-mode ssl-root-cert sslca sslcert sslkey sslmode \
    sslrootcert statement-cache-capacity time-zone timezone user vfs";

impl<DB: Database> SqlStore<DB> {
    pub(crate) async fn from_url(mut url: StoreUrl<'_>) -> Result<Self, SetupError> {
        let prefix = url.setting("prefix", "text")?.unwrap_or_else(|| PREFIX.to_owned());
        let connections: Option<NonZeroU32> = url.setting("connections", "a number above zero")?;
        let is_drivers = |pair: &mut &str| {
            DRIVER_SETTINGS.split(' ').any(|name| pair.split(['=', '[']).next() == Some(name))
        };
        let mut query: Vec<_> = url.pairs.extract_if(.., is_drivers).collect();
        url.no_other_settings()?;

        let is_sqlite = url.scheme == "sqlite";
        if is_sqlite
            && (url.address.is_empty()
                || url.address.contains(":memory:")
                || query.contains(&"mode=memory"))
        {
            return Err(invalid("name a file, as in sqlite://idem.db, or write memory://"));
        }
        if is_sqlite && !query.iter().any(|pair| pair.starts_with("mode=")) {
            query.push("mode=rwc");
        }
        let has_stray_slash = !is_sqlite
            && url.address.rsplit_once('@').is_some_and(|(login, _)| login.contains('/'));
        let options = format!("{}://{}?{}", url.scheme, url.address, query.join("&")).parse().ok();
        let options = options.filter(|_| !has_stray_slash).ok_or_else(|| {
                invalid("write [user:password@]host[:port]/database, and percent-encode `/`, `?` and `#` in a password")
            })?;

        // A pool would retry a refused connection for half a minute, and then not say why.
        let first = tokio::time::timeout(TIMEOUT, DB::Connection::connect_with(&options)).await;
        let mut first = first.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map_err(failed)?;
        if is_sqlite {
            // It fails only while another process does the same, and the setting is the file's.
            _ = DB::script(&mut first, "PRAGMA journal_mode = WAL".to_owned()).await;
        }
        first.close().await.map_err(failed)?;
        let pool = PoolOptions::new().max_connections(connections.map_or(10, NonZeroU32::get));
        Self::with_prefix(pool.connect_lazy_with(options), &prefix).await
    }
}
