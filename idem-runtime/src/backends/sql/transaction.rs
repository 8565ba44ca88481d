//! A claim written, completed and committed in the body's own transaction.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::{Result, SqlStr};
use sqlx_core::transaction::TransactionManager;
use tokio::sync::OwnedSemaphorePermit;

use super::database::{Argument, Driver, Statement};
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
pub(super) struct Open<DB: Driver> {
    table: Arc<Table<DB>>,
    /// `None` once the transaction has ended.
    connection: Option<PoolConnection<DB>>,
    turn: Option<(OwnedSemaphorePermit, Arc<()>)>,
    /// While this is set, SQLite turns a commit into a rollback.
    is_open: Arc<AtomicBool>,
    /// If the transaction ends under the body, none of the body's later statements commits.
    is_guarded: bool,
    has_lost_claim: bool,
    has_changed_role: bool,
}

fn ended() -> sqlx::Error {
    sqlx::Error::Protocol("the transaction has ended".to_owned())
}

fn bodys_fault(cause: impl Into<crate::store::BoxError>) -> StoreError {
    StoreError::new(cause, FailureKind::Application, false)
}

/// The claim went through on this connection, so a failure that would repeat is the body's doing.
fn after_body(error: sqlx::Error) -> StoreError {
    if Failure::of(&error) == Failure::Permanent {
        bodys_fault(error)
    } else {
        StoreError::refused(error)
    }
}

impl<DB: Driver> Open<DB> {
    pub(super) fn new(
        table: &Arc<Table<DB>>,
        connection: PoolConnection<DB>,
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

    fn session(&mut self) -> Result<Session<'_, DB>> {
        let is_pooled = self.table.connections.is_pooled();
        Ok(Session {
            connection: self.connection.as_mut().ok_or_else(ended)?,
            sql: &self.table.sql,
            route: if is_pooled { Route::PooledInTransaction } else { Route::Direct },
        })
    }

    pub(super) async fn claim(&mut self, claim: &Write, replaces: bool) -> Result<bool> {
        let is_open = Arc::clone(&self.is_open);
        let mut session = self.session()?;
        let begin = SqlStr::from_static(session.sql.begin());
        DB::TransactionManager::begin(session.connection, Some(begin)).await?;
        let applied = session.apply(session.sql.claim(replaces), replaces, &[claim]).await?;
        self.is_guarded |= DB::veto_commits(session.connection, is_open).await?;
        Ok(applied.is(claim.id))
    }

    /// Returns whether the row still held what this transaction wrote to it.
    async fn write_as_store(&mut self, write: &Write) -> Result<bool> {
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
            return DB::script(connection, "BEGIN".to_owned()).await.is_ok();
        }
        let error = DB::script(connection, "SAVEPOINT idem".to_owned()).await.err();
        let code = error.as_ref().and_then(|error| error.as_database_error()?.code());
        code.is_some_and(|code| code == NO_ACTIVE_TRANSACTION)
    }

    /// Commits or rolls back, and gives the connection back if it is as the transaction found it.
    pub(super) async fn end(&mut self, commits: bool) -> Result<()> {
        self.is_open.store(false, SeqCst);
        let (table, has_changed_role) = (Arc::clone(&self.table), self.has_changed_role);
        let mut session = self.session()?;
        // The body's prepared statements would stay in the pooler's session, in the next client's way.
        if session.route == Route::PooledInTransaction {
            DB::close_statements(session.connection).await?;
        }
        if commits {
            DB::TransactionManager::commit(session.connection).await?;
        } else {
            DB::TransactionManager::rollback(session.connection).await?;
        }
        let mut is_clean = DB::TransactionManager::get_transaction_depth(session.connection) == 0;
        if let Some(sql) = table.sql.after_end().filter(|_| is_clean) {
            is_clean = DB::script(session.connection, sql.to_owned()).await.is_ok();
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
        if let Some(mut connection) = self.connection.take() {
            // SQLite has no wire to lose its place on, and a database in memory ends with its connection.
            if self.table.sql.dialect == Dialect::Sqlite {
                for _ in 0..DB::TransactionManager::get_transaction_depth(&connection) {
                    DB::TransactionManager::start_rollback(&mut connection);
                }
            } else {
                connection.close_on_drop();
            }
        }
        self.turn = None;
    }
}

impl<DB: Driver> Drop for Open<DB> {
    fn drop(&mut self) {
        self.discard();
    }
}

impl<DB: Driver> Transaction for Open<DB> {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        Some(self.connection.as_deref_mut()?)
    }

    fn lock(&mut self, id: Id, wait: Duration) -> Reply<'_, Option<Option<Entry>>> {
        Box::pin(async move {
            let mut session = self.session().map_err(StoreError::refused)?;
            let sql = session.sql;
            let (limit, restore) = sql.lock_timeout(wait);
            let held = async {
                DB::script(session.connection, limit).await?;
                let twice = [(); 2].map(|()| Argument::Bytes(id.as_bytes()));
                session.fetch(Statement::new(sql.lock(), twice)?).await?;
                // On MySQL a plain read would fix the snapshot, and could see an old one.
                let current = if sql.dialect == Dialect::MySql { " FOR UPDATE" } else { "" };
                session.select(sql.select(1) + current, &[id]).await
            };
            match (held.await, DB::script(session.connection, restore.to_owned()).await) {
                (Ok(mut held), Ok(())) => Ok(Some(held.remove(&id).filter(session::is_live))),
                (Err(error), _) if Failure::of(&error) == Failure::Conflict => Ok(None),
                (Err(error), _) | (_, Err(error)) => Err(unapplied(error)),
            }
        })
    }

    fn replace(&mut self, write: Write) -> Reply<'_, ()> {
        Box::pin(async move {
            session::check_size(&write, self.table.connections.max_packet())?;
            let depth =
                self.connection.as_deref().map(DB::TransactionManager::get_transaction_depth);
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
