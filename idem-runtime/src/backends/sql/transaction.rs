//! A claim written, completed and committed in the body's own transaction.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use super::client::{Argument, Connection, SqlError, SqlResult, Statement};
use super::dialect::Dialect;
use super::failure::{Failure, unapplied};
use super::role::Role;
use super::session::{self, Route, Session};
use super::table::Table;
use crate::Id;
use crate::store::transaction::{RolledBack, Transaction};
use crate::store::{Entry, FailureKind, Reply, StoreError, Write};

/// The SQLSTATE of a statement that needs a transaction, and has none.
const NO_ACTIVE_TRANSACTION: &str = "25P01";

/// A body's transaction. Unless it ends cleanly, its connection is closed, which rolls it back.
pub(super) struct Open {
    table: Arc<Table>,
    /// `None` once the transaction has ended.
    connection: Option<Box<dyn Connection>>,
    turn: Option<(OwnedSemaphorePermit, Arc<()>)>,
    /// While this is set, SQLite turns a commit into a rollback.
    is_open: Arc<AtomicBool>,
    /// If the transaction ends under the body, none of the body's later statements commits.
    is_guarded: bool,
    has_lost_claim: bool,
    has_changed_role: bool,
}

fn ended() -> SqlError {
    SqlError::other("the transaction has ended")
}

fn bodys_fault(cause: impl Into<crate::store::BoxError>) -> StoreError {
    StoreError::new(cause, FailureKind::Application, false)
}

/// The claim went through on this connection, so a failure that would repeat is the body's doing.
fn after_body(error: SqlError) -> StoreError {
    if Failure::of(&error) == Failure::Permanent {
        bodys_fault(error)
    } else {
        StoreError::refused(error)
    }
}

impl Open {
    pub(super) fn new(
        table: &Arc<Table>,
        connection: Box<dyn Connection>,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self {
            table: Arc::clone(table),
            connection: Some(connection),
            turn: turn.map(|turn| (turn, Arc::clone(&table.open_transactions))),
            is_open: Arc::new(AtomicBool::new(true)),
            is_guarded: table.sql.dialect == Dialect::MySql,
            has_lost_claim: false,
            has_changed_role: false,
        }
    }

    fn session(&mut self) -> SqlResult<Session<'_>> {
        let is_pooled = self.table.connections.is_pooled();
        Ok(Session {
            connection: &mut **self.connection.as_mut().ok_or_else(ended)?,
            sql: &self.table.sql,
            route: if is_pooled { Route::PooledInTransaction } else { Route::Direct },
        })
    }

    pub(super) async fn claim(&mut self, claim: &Write, replaces: bool) -> SqlResult<bool> {
        let is_open = Arc::clone(&self.is_open);
        let mut session = self.session()?;
        session.connection.begin(session.sql.begin()).await?;
        let applied = session.apply(session.sql.claim(replaces), replaces, &[claim]).await?;
        self.is_guarded |= session.connection.veto_commits(is_open).await?;
        Ok(applied.is(claim.id))
    }

    /// Returns whether the row still held what this transaction wrote to it.
    async fn write_as_store(&mut self, write: &Write) -> SqlResult<bool> {
        let table = Arc::clone(&self.table);
        let mut session = self.session()?;
        let current = Role::current(&mut session).await?;
        let roles = table.role.as_ref().zip(current).filter(|(store, body)| *store != body);
        if let Some((store, _)) = &roles {
            store.assume(&mut session).await?;
        }
        let sql = if write.claim { table.sql.update(1) } else { table.sql.update_claimed() };
        let applied = session.apply(sql, true, &[write]).await?;
        // Deferred triggers run at the commit, with the rights of that moment.
        if let Some((_, body)) = &roles {
            body.assume(&mut session).await?;
            self.has_changed_role = true;
        }
        Ok(applied.is(write.id))
    }

    /// Whether the server says that no transaction is open.
    async fn has_ended(&mut self) -> bool {
        let Ok(Session { connection, sql, .. }) = self.session() else { return false };
        if sql.dialect == Dialect::Sqlite {
            return connection.script("BEGIN".to_owned()).await.is_ok();
        }
        let error = connection.script("SAVEPOINT idem".to_owned()).await.err();
        error.and_then(|error| error.code).is_some_and(|code| code == NO_ACTIVE_TRANSACTION)
    }

    /// Commits or rolls back, and gives the connection back if it is as the transaction found it.
    pub(super) async fn end(&mut self, commits: bool) -> SqlResult<()> {
        self.is_open.store(false, SeqCst);
        let table = Arc::clone(&self.table);
        let has_changed_role = self.has_changed_role;
        let mut session = self.session()?;
        // The body's prepared statements would stay in the pooler's session, in the next client's way.
        if session.route == Route::PooledInTransaction {
            session.connection.close_statements().await?;
        }
        session.connection.end(commits).await?;
        let mut is_clean = session.connection.transaction_depth() == 0;
        if let Some(sql) = table.sql.after_end().filter(|_| is_clean) {
            is_clean = session.connection.script(sql.to_owned()).await.is_ok();
        }
        // A `SET ROLE` without `LOCAL` outlasts its transaction.
        if has_changed_role && session.route == Route::Direct {
            is_clean &= Role::current(&mut session).await.is_ok_and(|role| role == table.role);
        }
        if is_clean {
            self.connection = None;
        }
        self.discard();
        Ok(())
    }

    fn discard(&mut self) {
        self.is_open.store(false, SeqCst);
        if let Some(connection) = self.connection.take() {
            connection.discard();
        }
        self.turn = None;
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.discard();
    }
}

impl Transaction for Open {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        Some(self.connection.as_mut()?.for_body())
    }

    fn lock(&mut self, id: Id, wait: Duration) -> Reply<'_, Option<Option<Entry>>> {
        Box::pin(async move {
            let mut session = self.session().map_err(StoreError::refused)?;
            let sql = session.sql;
            let (limit, restore) = sql.lock_timeout(wait);
            let held = async {
                session.connection.script(limit).await?;
                let twice = [(); 2].map(|()| Argument::Bytes(id.as_bytes()));
                session.fetch(Statement::new(sql.lock(), twice)).await?;
                // On MySQL a plain read would fix the snapshot, and could see an old one.
                let current = if sql.dialect == Dialect::MySql { " FOR UPDATE" } else { "" };
                session.select(sql.select(1) + current, &[id]).await
            };
            match (held.await, session.connection.script(restore.to_owned()).await) {
                (Ok(mut held), Ok(())) => Ok(Some(held.remove(&id).filter(session::is_live))),
                (Err(error), _) if Failure::of(&error) == Failure::Conflict => Ok(None),
                (Err(error), _) | (_, Err(error)) => Err(unapplied(error)),
            }
        })
    }

    fn replace(&mut self, write: Write) -> Reply<'_, ()> {
        Box::pin(async move {
            session::check_size(&write, self.table.connections.max_packet())?;
            let depth = self.connection.as_deref().map(Connection::transaction_depth);
            if depth > Some(1) {
                return Err(bodys_fault("the body left a nested transaction open"));
            }
            self.has_lost_claim = !self.write_as_store(&write).await.map_err(after_body)?;
            if self.has_lost_claim {
                let fix = "the transaction ended under its body; a body must return the database's errors";
                return Err(bodys_fault(fix));
            }
            Ok(())
        })
    }

    fn commit(&mut self) -> Reply<'_, ()> {
        Box::pin(async {
            let committed = self.end(true).await;
            self.discard();
            committed.map_err(|error| match Failure::of(&error) {
                Failure::Lost => StoreError::uncertain(error),
                _ => after_body(error),
            })
        })
    }

    fn roll_back(&mut self) -> Reply<'_, RolledBack> {
        Box::pin(async {
            if self.connection.is_none() {
                return Ok(RolledBack::Wholly);
            }
            let is_partial = !self.is_guarded && (self.has_lost_claim || self.has_ended().await);
            // If it fails, the connection is closed, and the database rolls back by itself.
            _ = self.end(false).await;
            self.discard();
            Ok(if is_partial { RolledBack::Partly } else { RolledBack::Wholly })
        })
    }
}
