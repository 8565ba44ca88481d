//! The connections for idem's own statements.
//!
//! They are made as the application's pool makes its own, and then kept apart from it. So no body
//! can use them up, and none of the application's code can leave a setting or a transaction on one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::client::{Client, Connection, SqlError, SqlResult};
use super::dialect::{DIRECTNESS, Dialect, Statements};
use super::failure::Failure;
use super::session::{Route, Session};

/// Past these, a firewall may have forgotten the connection, or its address may lead elsewhere.
const MAX_IDLE: Duration = Duration::from_secs(60);
const MAX_AGE: Duration = Duration::from_secs(1800);

pub(super) struct Connections {
    pub(super) client: Box<dyn Client>,
    /// The one used last is last.
    idle: Mutex<Vec<Own>>,
    /// A SQLite database in memory lives in the application's connections, so there are no others.
    is_in_memory: AtomicBool,
    /// What the newest connection learned of the server.
    is_pooled: AtomicBool,
    max_packet: AtomicUsize,
}

struct Own {
    connection: Box<dyn Connection>,
    is_pooled: bool,
    opened: Instant,
    used: Instant,
}

/// A connection in use. Unless it is given back, it is closed.
pub(super) struct Lease(Source);

enum Source {
    Own(Own),
    Borrowed(Box<dyn Connection>),
}

impl Lease {
    pub(super) fn connection(&mut self) -> &mut dyn Connection {
        match &mut self.0 {
            Source::Own(own) => &mut *own.connection,
            Source::Borrowed(connection) => &mut **connection,
        }
    }

    pub(super) fn session<'c>(&'c mut self, sql: &'c Statements) -> Session<'c> {
        let is_pooled = matches!(&self.0, Source::Own(own) if own.is_pooled);
        let route = if is_pooled { Route::Pooled } else { Route::Direct };
        Session { connection: self.connection(), sql, route }
    }
}

impl Connections {
    pub(super) fn new(client: Box<dyn Client>) -> Self {
        Self {
            client,
            idle: Mutex::default(),
            is_in_memory: false.into(),
            is_pooled: false.into(),
            max_packet: usize::MAX.into(),
        }
    }

    /// Whether a pooler may stand in front of the server, and give each transaction another session.
    pub(super) fn is_pooled(&self) -> bool {
        self.is_pooled.load(Relaxed)
    }

    /// The most bytes that one statement's arguments may have.
    pub(super) fn max_packet(&self) -> usize {
        self.max_packet.load(Relaxed)
    }

    pub(super) async fn acquire(&self) -> SqlResult<Lease> {
        if self.client.is_closed() {
            self.close_idle();
            return Err(SqlError::other("the application has closed its pool"));
        }
        if !self.is_in_memory.load(Relaxed) {
            self.close_stale();
            let idle = self.idle.lock().pop();
            let own = match idle {
                Some(own) => own,
                None => Box::pin(self.open()).await?,
            };
            if !self.is_in_memory.load(Relaxed) {
                return Ok(Lease(Source::Own(own)));
            }
        }
        Ok(Lease(Source::Borrowed(self.client.borrow().await?)))
    }

    /// Takes back a connection whose last statement came to `outcome`. If that puts it in doubt, the
    /// idle ones go with it, since they lead to the same server.
    pub(super) fn release<T>(&self, lease: Lease, outcome: &SqlResult<T>) {
        if outcome.as_ref().is_err_and(|error| !Failure::of(error).spares_connection()) {
            self.close_idle();
        } else if let Source::Own(own) = lease.0 {
            self.idle.lock().push(Own { used: Instant::now(), ..own });
        }
    }

    fn close_idle(&self) {
        self.idle.lock().clear();
    }

    fn close_stale(&self) {
        let now = Instant::now();
        self.idle.lock().retain(|own| now < own.used + MAX_IDLE && now < own.opened + MAX_AGE);
    }

    /// Opens a connection, and gives its session the settings that idem's statements need.
    async fn open(&self) -> SqlResult<Own> {
        let mut connection = self.client.open().await?;
        let dialect = connection.dialect();
        let is_pooled = is_pooled(&mut *connection).await?;
        self.is_pooled.store(is_pooled, Relaxed);
        if !is_pooled {
            let facts = connection.texts(dialect.start_session().to_owned()).await?;
            let fact = facts.first().map_or("", String::as_str);
            match dialect {
                Dialect::MySql => {
                    self.max_packet.store(fact.parse().unwrap_or(usize::MAX), Relaxed)
                }
                Dialect::Sqlite => self.is_in_memory.store(fact.is_empty(), Relaxed),
                Dialect::Postgres => {}
            }
        }
        let now = Instant::now();
        Ok(Own { connection, is_pooled, opened: now, used: now })
    }
}

/// Whether `connection` lacks the proof that it has a Postgres session to itself.
pub(super) async fn is_pooled(connection: &mut dyn Connection) -> SqlResult<bool> {
    let is_postgres = connection.dialect() == Dialect::Postgres;
    Ok(is_postgres && connection.texts(DIRECTNESS.to_owned()).await? != ["client"])
}
