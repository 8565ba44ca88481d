//! Records in Redis or Valkey: one server, a Sentinel group or a cluster.
//!
//! Each record is one string under `<prefix><id in hex>`. This file routes and retries a call;
//! `topology` knows which primary has a key, `node` queues for one primary, and `link` talks to it.

mod batch;
mod dial;
mod health;
mod inspect;
mod link;
mod node;
mod topology;
mod url;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;
use redis::Client;

use self::dial::Dialer;
use self::node::{Command, Fault, KeyCall, Reply};
use self::topology::{Source, Topology};
use crate::store::inspector::Inspector;
use crate::store::{Entry, FailureKind, Store, StoreError, Write, usage};
use crate::{Id, SetupError};

/// How long connecting, or the next reply, may take before the connection is rebuilt.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How many nodes or connections one call may try.
const TRIES: usize = 4;

/// Keeps records in Redis 7 or later, or in Valkey. Clones share the connections.
///
/// ```no_run
/// # use idem_runtime::{Idempotency, store::RedisStore};
/// # async fn setup(client: redis::Client) -> Result<(), idem_runtime::SetupError> {
/// let store = RedisStore::single(client).prefix("shop:").connect().await?;
/// Idempotency::new(store).install()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore(Arc<Topology>);

/// The settings of a [`RedisStore`] that is not yet connected.
#[must_use]
pub struct RedisBuilder {
    source: Source,
    settings: Settings,
}

#[derive(Clone, Debug)]
struct Settings {
    prefix: String,
    /// `None` asks for one replica while any is online.
    replicas: Option<u16>,
    accept_eviction: bool,
    is_persistence_optional: bool,
    dialer: Dialer,
}

impl Settings {
    fn key_length(&self) -> usize {
        self.prefix.len() + 32
    }

    /// The keys of `ids`, one after the other.
    fn keys(&self, ids: impl IntoIterator<Item = Id>) -> Vec<u8> {
        let ids = ids.into_iter();
        let mut keys = Vec::with_capacity(ids.size_hint().0 * self.key_length());
        for id in ids {
            keys.extend_from_slice(self.prefix.as_bytes());
            keys.extend_from_slice(&id.to_hex());
        }
        keys
    }
}

impl RedisStore {
    /// One server, with the address, credentials and TLS settings of `client`.
    pub fn single(client: Client) -> RedisBuilder {
        RedisBuilder::new(Source::Single(client.get_connection_info().clone()))
    }

    /// A cluster, found through any of `seeds`. Every node takes the seeds' credentials and
    /// TLS settings.
    pub fn cluster(seeds: impl IntoIterator<Item = Client>) -> RedisBuilder {
        RedisBuilder::new(Source::Cluster(infos(seeds)))
    }

    /// The primary that `sentinels` know as `name`. It takes the credentials, database and TLS
    /// settings of `primary`, whose address is ignored.
    pub fn sentinel(
        sentinels: impl IntoIterator<Item = Client>,
        name: impl Into<String>,
        primary: Client,
    ) -> RedisBuilder {
        let primary = primary.get_connection_info().clone();
        RedisBuilder::new(Source::Sentinel {
            sentinels: infos(sentinels),
            name: name.into(),
            primary,
        })
    }

    /// Sends `call` to the key's primary, following redirects and failovers.
    async fn call(&self, mut call: KeyCall) -> Result<Reply, StoreError> {
        let topology = &self.0;
        let id = call.id;
        let mut node = topology.route(id);
        let mut tries = 1;
        loop {
            let fault = match node.send(call.clone()).await {
                Ok(reply) => match reply.unreplicated_since {
                    Some(since) if !call.asking && !topology.confirm(&node, since).await => {
                        Fault::deposed()
                    }
                    _ => return Ok(reply),
                },
                Err(fault) => fault,
            };
            call.maybe_sent |= fault.maybe_applied;
            call.asking = fault.cause.code() == Some("ASK");
            if fault.reroute && !call.asking {
                Box::pin(topology.refresh()).await;
            }
            if !fault.reroute || tries == TRIES {
                // A full server refuses a claim even when the key exists.
                if fault.cause.code() == Some("OOM")
                    && !call.maybe_sent
                    && matches!(call.command, Command::Write(_))
                    && let Ok(reply) = Box::pin(self.call(KeyCall::new(id, Command::Read))).await
                    && reply.found.is_some()
                {
                    return Ok(reply);
                }
                let kind = if fault.is_permanent() {
                    FailureKind::Permanent
                } else {
                    FailureKind::Transient
                };
                return Err(StoreError::new(fault.cause, kind, call.maybe_sent));
            }
            tries += 1;
            node = topology.redirected(&node, &fault.cause).unwrap_or_else(|| topology.route(id));
        }
    }
}

fn infos(clients: impl IntoIterator<Item = Client>) -> Vec<redis::ConnectionInfo> {
    clients.into_iter().map(|client| client.get_connection_info().clone()).collect()
}

impl Store for RedisStore {
    fn write(&self, write: Write) -> impl Future<Output = Result<Option<Bytes>, StoreError>> {
        self.call(KeyCall::new(write.id, Command::Write(write))).map_ok(|reply| reply.found)
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        let Reply { found, expires_in, .. } = self.call(KeyCall::new(id, Command::Read)).await?;
        Ok(found.map(|value| Entry { value, expires_in }))
    }

    /// The default of `proto-max-bulk-len`.
    fn max_value_size(&self) -> usize {
        512 << 20
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        Some(self)
    }
}

impl RedisBuilder {
    fn new(source: Source) -> Self {
        let settings = Settings {
            prefix: "idem:".to_owned(),
            replicas: None,
            accept_eviction: false,
            is_persistence_optional: false,
            dialer: Dialer { credentials: None, names: source.host_names() },
        };
        Self { source, settings }
    }

    /// Starts every Redis key with `prefix` rather than `idem:`. Services that share a server
    /// need one each.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// Starts a body only once `count` replicas have its claim, whether or not any is online.
    /// Zero never waits. By default one replica must have it, while any is online.
    pub fn replicas(mut self, count: u16) -> Self {
        self.settings.replicas = Some(count);
        self
    }

    /// Accepts a server that may evict records, or does not say whether it does. A retry of an evicted key runs the body again.
    pub fn accept_eviction(mut self) -> Self {
        self.settings.accept_eviction = true;
        self
    }

    /// Accepts a server with neither an append-only file nor a replica. If it is killed, its recent
    /// keys run again.
    pub fn optional_persistence(mut self) -> Self {
        self.settings.is_persistence_optional = true;
        self
    }

    /// Asks `login` for the user's name and password before each connection, for credentials that
    /// rotate, such as IAM tokens. Sentinels keep their own.
    ///
    /// ```no_run
    /// # use idem_runtime::store::RedisStore;
    /// # async fn setup(client: redis::Client) -> Result<(), idem_runtime::SetupError> {
    /// let login = async || std::fs::read_to_string("/run/secrets/redis").map(|token| ("shop".into(), token));
    /// let store = RedisStore::single(client).credentials(login).connect().await?;
    /// # Ok(()) }
    /// ```
    pub fn credentials<F, E>(mut self, login: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        self.settings.dialer.credentials = Some(Arc::new(move || Box::pin(login().err_into())));
        self
    }

    /// Connects to every primary, and checks that it can keep the promise.
    ///
    /// Over TLS, this makes aws-lc the process's rustls provider if it has none.
    ///
    /// # Errors
    ///
    /// A primary is unreachable, too old, may evict or forget records, or has replicas that it cannot
    /// wait for; or a call has already used the built-in store.
    pub async fn connect(self) -> Result<RedisStore, SetupError> {
        #[cfg(feature = "tls")]
        if self.source.uses_tls() {
            // Fails only if there is a provider already.
            _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let topology = Topology::open(self.source, self.settings).await?;
        usage::open_shared()?;
        Ok(RedisStore(Arc::new(topology)))
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(&self.0.settings).finish()
    }
}

impl fmt::Debug for RedisBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisBuilder").field(&self.settings).finish()
    }
}
