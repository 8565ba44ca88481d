//! The Redis URLs.

use percent_encoding::percent_decode_str;
use redis::{ConnectionInfo, IntoConnectionInfo};

use super::{RedisBuilder, RedisStore, Source};
use crate::SetupError;
use crate::backends::url::{StoreUrl, invalid};

impl RedisStore {
    pub(crate) async fn from_url(url: StoreUrl<'_>) -> Result<Self, SetupError> {
        builder(url)?.connect().await
    }
}

fn builder(mut url: StoreUrl<'_>) -> Result<RedisBuilder, SetupError> {
    let scheme = url.scheme.clone();
    let (scheme, kind) = scheme.split_once('+').unwrap_or((&scheme, ""));
    if scheme == "rediss" && !cfg!(feature = "tls") {
        return Err(SetupError::Feature("tls"));
    }
    let (login, place) = url.address.split_at(url.address.rfind('@').map_or(0, |at| at + 1));
    let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
    let info = |login: &str, host: &str, db: &str| {
        let parsed = format!("{scheme}://{login}{host}/{db}").into_connection_info();
        parsed.ok().filter(|_| !login.contains('/')).ok_or_else(|| {
            invalid("write [user:password@]host[:port][/db], and percent-encode `/`, `?` and `#` in a password")
        })
    };

    let source = match kind {
        "" if hosts.contains(',') => {
            return Err(invalid("for several hosts, write redis+cluster:// or redis+sentinel://"));
        }
        "" => Source::Single(info(login, hosts, path)?),
        "cluster" => Source::Cluster(
            hosts.split(',').map(|host| info(login, host, path)).collect::<Result<_, _>>()?,
        ),
        _ => {
            let (name, db) = path.split_once('/').unwrap_or((path, ""));
            let name = percent_decode_str(name).decode_utf8().ok().filter(|name| !name.is_empty());
            let name = name.ok_or_else(|| {
                invalid("name the primary, as in redis+sentinel://host:26379/mymaster")
            })?;
            let username: Option<String> = url.setting("sentinel_username", "text")?;
            let password: Option<String> = url.setting("sentinel_password", "text")?;
            let sentinel = |host: &str| -> Result<ConnectionInfo, SetupError> {
                let has_port = host.contains(':') && !host.ends_with(']');
                let info =
                    info("", &format!("{host}{}", if has_port { "" } else { ":26379" }), "")?;
                let login = info.redis_settings().clone();
                let login = username.iter().fold(login, |login, name| login.set_username(name));
                Ok(info.set_redis_settings(
                    password.iter().fold(login, |login, word| login.set_password(word)),
                ))
            };
            let sentinels = hosts.split(',').map(sentinel).collect::<Result<_, _>>()?;
            Source::Sentinel {
                sentinels,
                name: name.into_owned(),
                // Its address is ignored.
                primary: info(login, hosts.split(',').next().unwrap_or_default(), db)?,
            }
        }
    };

    let mut builder = RedisBuilder::new(source);
    if let Some(prefix) = url.setting("prefix", "text")? {
        builder.settings.prefix = prefix;
    }
    builder.settings.replicas = url.setting("replicas", "a whole number")?;
    builder.settings.accept_eviction = match url.setting::<String>("eviction", "text")?.as_deref() {
        None | Some("refuse") => false,
        Some("accept") => true,
        Some(_) => return Err(invalid("`eviction` must be `refuse` or `accept`")),
    };
    builder.settings.is_persistence_optional =
        match url.setting::<String>("persistence", "text")?.as_deref() {
            None | Some("required") => false,
            Some("optional") => true,
            Some(_) => return Err(invalid("`persistence` must be `required` or `optional`")),
        };
    url.no_other_settings()?;
    Ok(builder)
}
