//! Making a connection: with today's credentials, and to a server whose certificate may not have the
//! address that it announces.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, RedisFuture, RedisResult,
};

use super::TIMEOUT;
use super::node::failure;
use crate::store::BoxError;

/// A user's name, and the password or token.
pub(super) type Login = (String, String);
type Credentials = Arc<dyn Fn() -> BoxFuture<'static, Result<Login, BoxError>> + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct Dialer {
    pub(super) credentials: Option<Credentials>,
    /// The host names that the application gave. A certificate for one of them is good for any node.
    pub(super) names: Vec<String>,
}

impl Dialer {
    /// The connection has no time limit on its replies.
    pub(super) async fn connect(
        &self,
        info: &ConnectionInfo,
    ) -> RedisResult<MultiplexedConnection> {
        let mut info = info.clone().set_tcp_settings(info.tcp_settings().clone().set_nodelay(true));
        if let Some(credentials) = &self.credentials {
            let login = within_limit(async { Ok(credentials().await) }).await?;
            let (user, password) =
                login.map_err(|cause| failure(format!("no credentials: {cause}")))?;
            let settings = info.redis_settings().clone().set_username(user).set_password(password);
            info = info.set_redis_settings(settings);
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(None)
            // The queue in front of the connection limits what is on its way.
            .set_pipeline_buffer_size(1 << 16);
        let error = match open(info.clone(), &config).await {
            Err(error) if !error.is_timeout() && !error.is_connection_refusal() => error,
            connected => return connected,
        };
        for name in &self.names {
            let mut named = info.addr().clone();
            let ConnectionAddr::TcpTls { host, .. } = &mut named else { break };
            let Ok(address) = std::mem::replace(host, name.clone()).parse() else { break };
            let config = config.clone().set_dns_resolver(Only(address));
            if let Ok(connection) = open(info.clone().set_addr(named), &config).await {
                return Ok(connection);
            }
        }
        Err(error)
    }

    /// Asks one question on a connection of its own.
    pub(super) async fn ask<T: redis::FromRedisValue>(
        &self,
        info: &ConnectionInfo,
        question: &redis::Cmd,
    ) -> RedisResult<T> {
        let mut connection = self.connect(info).await?;
        within_limit(question.query_async(&mut connection)).await
    }
}

pub(super) async fn within_limit<T>(call: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    tokio::time::timeout(TIMEOUT, call).await.unwrap_or_else(|_| Err(failure("no answer in time")))
}

async fn open(
    info: ConnectionInfo,
    config: &AsyncConnectionConfig,
) -> RedisResult<MultiplexedConnection> {
    Client::open(info)?.get_multiplexed_async_connection_with_config(config).await
}

/// Resolves every name to one address.
struct Only(IpAddr);

impl redis::io::AsyncDNSResolver for Only {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once((self.0, port).into())) as _) })
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").finish_non_exhaustive()
    }
}
