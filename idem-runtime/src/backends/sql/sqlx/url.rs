//! The SQL URLs.

use std::num::NonZeroU32;
use std::time::Duration;

use sqlx::Connection;
use sqlx::pool::PoolOptions;

use super::driver::Database;
use super::{PREFIX, Pools, Sqlx};
use crate::SetupError;
use crate::backends::sql::open::failed;
use crate::backends::sql::table::TIMEOUT;
use crate::backends::sql::{SqlStore, connections};
use crate::backends::url::{StoreUrl, Upkeep, invalid};

/// The parameters that sqlx reads. It would log any other, value and all.
const DRIVER_SETTINGS: &str = "application_name cache charset collation dbname host hostaddr mode options \
    password port socket ssl-ca ssl-cert ssl-key ssl-mode ssl-root-cert sslca sslcert sslkey sslmode \
    sslrootcert statement-cache-capacity time-zone timezone tls-sni-servername user vfs";

impl<DB: Database> SqlStore<DB> {
    pub(crate) async fn from_url(mut url: StoreUrl<'_>) -> Result<Self, SetupError> {
        let prefix = url.setting("prefix", "text")?.unwrap_or_else(|| PREFIX.to_owned());
        let connections: Option<NonZeroU32> = url.setting("connections", "a number above zero")?;
        let seconds: Option<u32> = url.setting("connect_timeout", "a number of seconds")?;
        let patience = seconds
            .filter(|seconds| *seconds > 0)
            .map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        let is_pooled = url.setting("pgbouncer", "`true` or `false`")?.unwrap_or(false);
        let binding: Option<String> = url.setting("channel_binding", "text")?;
        if binding.is_some_and(|binding| binding != "disable" && binding != "prefer") {
            return Err(invalid(
                "sqlx cannot honour `channel_binding=require`; write `sslmode=verify-full` in its place, which also proves the server",
            ));
        }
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
            query.push(if url.upkeep == Upkeep::Done { "mode=rwc" } else { "mode=rw" });
        }
        let has_stray_slash = !is_sqlite
            && url.address.rsplit_once('@').is_some_and(|(login, _)| login.contains('/'));
        let options = format!("{}://{}?{}", url.scheme, url.address, query.join("&")).parse().ok();
        let options = options.filter(|_| !has_stray_slash).ok_or_else(|| {
                invalid("write [user:password@]host[:port]/database, and percent-encode `/`, `?` and `#` in a password")
            })?;

        // A pool would retry a refused connection for half a minute, and then not say why.
        let connect = async |options| {
            let connected =
                tokio::time::timeout(patience, DB::Connection::connect_with(&options)).await;
            connected.unwrap_or(Err(sqlx::Error::PoolTimedOut))
        };
        let mut options = if is_pooled { DB::for_pooler(options) } else { options };
        let first = match connect(options.clone()).await {
            // With its defaults, PgBouncer refuses this setting of sqlx's.
            Err(sqlx::Error::Database(error)) if error.message().contains("extra_float_digits") => {
                connect(DB::for_pooler(options.clone())).await
            }
            connected => connected,
        }
        .map_err(failed)?;
        let mut first = Sqlx::<DB>::Own(first);
        if connections::is_pooled(&mut first).await.map_err(failed)? {
            options = DB::for_pooler(options);
        }
        if is_sqlite && url.upkeep == Upkeep::Done {
            // It fails only while another process does the same, and the setting is the file's.
            _ = DB::script(first.get_mut(), "PRAGMA journal_mode = WAL".to_owned()).await;
        }
        if let Sqlx::Own(first) = first {
            first.close().await.map_err(failed)?;
        }
        let pool =
            PoolOptions::<DB>::new().max_connections(connections.map_or(10, NonZeroU32::get));
        Self::open_table(Box::new(Pools::new(pool.connect_lazy_with(options))), &prefix, url.upkeep)
            .await
    }
}
