//! A claim written, completed and committed in the body's own transaction.

use std::any::{Any, TypeId};
use std::time::Duration;

use sqlx::error::ErrorKind;
use tokio::sync::OwnedSemaphorePermit;

use super::database::{Argument, Driver, Statement, is_conflict};
use super::dialect::{Dialect, Statements};
use super::{SqlStore, Table, rows};
use crate::Id;
use crate::store::transaction::{Began, Reply, Transaction, Transactions};
use crate::store::{Entry, StoreError, Write};

impl<DB: Driver> Transactions for SqlStore<DB> {
    fn connection(&self) -> TypeId {
        TypeId::of::<DB::Connection>()
    }

    fn begin(&self, claim: Write) -> Reply<'_, Began> {
        // Nothing is committed here, whatever fails.
        Box::pin(async move { self.table.begin(&claim).await.map_err(StoreError::refused) })
    }
}

impl<DB: Driver> Table<DB> {
    async fn begin(&self, claim: &Write) -> sqlx::Result<Began> {
        let (mut replaces, mut probe) = (claim.over.is_some(), self.sql.probe());
        for has_tried in [false, true, true] {
            if let Some(sql) = if has_tried { Some(self.sql.select(1)) } else { probe.take() } {
                let found =
                    match rows::select::<DB>(&mut *self.pools.own().await?, sql, &[claim.id]).await
                    {
                        Err(error) if is_conflict(&error) => return Ok(Began::Busy),
                        found => found?.remove(&claim.id),
                    };
                match found {
                    Some(Some(entry)) if Some(&entry.value) != claim.over.as_ref() => {
                        return Ok(Began::Held(entry.value));
                    }
                    // The right statement was tried, and so it met an open transaction.
                    row if has_tried && row.is_some() == replaces => break,
                    row => replaces = row.is_some(),
                }
            }
            let turn = self.turn().await;
            let mut transaction = self.pools.bodies.begin_with(self.sql.begin()).await?;
            match rows::apply::<DB>(&mut transaction, self.sql.claim(replaces), replaces, &[claim])
                .await
            {
                Ok(true) => {
                    return Ok(Began::Claimed(Box::new(Open {
                        transaction: Some(transaction),
                        sql: self.sql.clone(),
                        turn,
                    })));
                }
                Err(error) if !is_conflict(&error) => return Err(error),
                _ => transaction.rollback().await?,
            }
        }
        Ok(Began::Busy)
    }
}

struct Open<DB: Driver> {
    transaction: Option<sqlx::Transaction<'static, DB>>,
    sql: Statements,
    turn: Option<OwnedSemaphorePermit>,
}

fn ended() -> StoreError {
    StoreError::refused(
        "the transaction ended before its record was written; a body must return the database's errors",
    )
}

impl<DB: Driver> Transaction for Open<DB> {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        Some(self.transaction.as_deref_mut()?)
    }

    fn lock(&mut self, id: Id, wait: Duration) -> Reply<'_, Option<Option<Entry>>> {
        Box::pin(async move {
            let connection = self.transaction.as_deref_mut().ok_or_else(ended)?;
            let (limit, restore) = self.sql.lock_timeout(wait);
            let held = async {
                DB::script(connection, limit).await?;
                let twice = [(); 2].map(|()| Argument::Bytes(id.as_bytes()));
                DB::execute(connection, Statement::new(self.sql.lock(), twice)?).await?;
                // On MySQL a plain read would fix the snapshot, and could see an old one.
                let current = if self.sql.dialect == Dialect::MySql { " FOR UPDATE" } else { "" };
                rows::select::<DB>(connection, self.sql.select(1) + current, &[id]).await
            };
            match (held.await, DB::script(connection, restore.to_owned()).await) {
                (Ok(mut held), Ok(())) => Ok(Some(held.remove(&id).flatten())),
                (Err(error), _) if is_conflict(&error) => Ok(None),
                (Err(error), _) | (_, Err(error)) => Err(StoreError::refused(error)),
            }
        })
    }

    fn replace(&mut self, write: Write) -> Reply<'_, ()> {
        Box::pin(async move {
            let connection = self.transaction.as_deref_mut().ok_or_else(ended)?;
            let applied = rows::apply::<DB>(connection, self.sql.update(1), true, &[&write]).await;
            applied.map_err(StoreError::refused)?.then_some(()).ok_or_else(ended)
        })
    }

    fn commit(&mut self) -> Reply<'_, ()> {
        Box::pin(async {
            let _turn = self.turn.take();
            self.transaction.take().ok_or_else(ended)?.commit().await.map_err(|error| {
                let broke_a_constraint =
                    error.as_database_error().is_some_and(|error| error.kind() != ErrorKind::Other);
                if broke_a_constraint || is_conflict(&error) {
                    StoreError::refused(error)
                } else {
                    StoreError::uncertain(error)
                }
            })
        })
    }

    fn roll_back(&mut self) -> Reply<'_, ()> {
        Box::pin(async {
            let _turn = self.turn.take();
            self.transaction.take().ok_or_else(ended)?.rollback().await.map_err(StoreError::refused)
        })
    }
}
