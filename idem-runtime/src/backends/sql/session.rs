//! idem's statements on one connection.

use std::time::Duration;

use foldhash::HashMap;
use sqlx::Result;

use super::database::{Argument, Driver, Statement};
use super::dialect::{Dialect, POOLED_BEGIN, Statements};
use crate::Id;
use crate::store::{Entry, StoreError, Write};

/// The rows that exist. One that has expired has no time left.
pub(super) type Found = HashMap<Id, Entry>;

/// Behind a pooler, only a transaction keeps the same session from one message to the next, and a
/// prepared statement with a name may be another client's.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Direct,
    /// Each statement needs a transaction of its own.
    Pooled,
    PooledInTransaction,
}

pub(super) struct Session<'c, DB: Driver> {
    pub(super) connection: &'c mut DB::Connection,
    pub(super) sql: &'c Statements,
    pub(super) route: Route,
}

/// What the server said of a statement's writes.
pub(super) enum Applied {
    /// It named the rows that it wrote.
    Ids(Vec<Id>),
    /// MySQL only counts them.
    Count(u64),
}

impl Applied {
    /// For a statement of one write.
    pub(super) fn is(&self, id: Id) -> bool {
        match self {
            Self::Ids(ids) => ids[..] == [id],
            Self::Count(count) => *count == 1,
        }
    }
}

impl<DB: Driver> Session<'_, DB> {
    pub(super) async fn fetch(&mut self, mut statement: Statement<DB>) -> Result<Vec<DB::Row>> {
        statement.may_keep = self.route == Route::Direct;
        if self.route != Route::Pooled {
            return DB::fetch(self.connection, statement).await;
        }
        let rows = match DB::script(self.connection, POOLED_BEGIN.to_owned()).await {
            Ok(()) => DB::fetch(self.connection, statement).await,
            Err(error) => Err(error),
        };
        let end = if rows.is_ok() { "COMMIT" } else { "ROLLBACK" };
        DB::script(self.connection, end.to_owned()).await.and(rows)
    }

    /// Runs a statement whose first column is an id.
    pub(super) async fn ids(&mut self, statement: Statement<DB>) -> Result<Vec<Id>> {
        self.fetch(statement).await?.iter().map(id::<DB>).collect()
    }

    /// Runs a statement that changes rows, and that names them where the dialect can.
    pub(super) async fn change(&mut self, mut statement: Statement<DB>) -> Result<Applied> {
        if self.sql.dialect == Dialect::MySql {
            return DB::execute(self.connection, statement).await.map(Applied::Count);
        }
        statement.sql += " RETURNING id";
        self.ids(statement).await.map(Applied::Ids)
    }

    pub(super) async fn select(&mut self, sql: String, ids: &[Id]) -> Result<Found> {
        let statement = Statement::new(sql, ids.iter().map(|id| Argument::Bytes(id.as_bytes())))?;
        entries::<DB>(&self.fetch(statement).await?)
    }

    /// Runs an `update` if `replaces`, or else an `insert`.
    pub(super) async fn apply(
        &mut self,
        sql: String,
        replaces: bool,
        writes: &[&Write],
    ) -> Result<Applied> {
        let mut arguments = Vec::with_capacity(4 * writes.len());
        for write in writes {
            let keep = write.keep.as_millis().max(1).try_into().unwrap_or(i64::MAX / 2);
            arguments.extend([
                Argument::Bytes(&write.value),
                Argument::Int(keep),
                Argument::Bytes(write.id.as_bytes()),
            ]);
            arguments.extend(
                replaces.then(|| Argument::Bytes(write.over.as_deref().unwrap_or_default())),
            );
        }
        self.change(Statement::new(sql, arguments)?).await
    }
}

fn id<DB: Driver>(row: &DB::Row) -> Result<Id> {
    let bytes = DB::bytes(row, 0)?.try_into();
    bytes.map(Id::from_bytes).map_err(|_| sqlx::Error::Decode("an id is not 16 bytes".into()))
}

fn entries<DB: Driver>(rows: &[DB::Row]) -> Result<Found> {
    let entry = |row| {
        let expires_in = Duration::from_millis(DB::int(row, 2)?.try_into().unwrap_or(0));
        Ok((id::<DB>(row)?, Entry { value: DB::bytes(row, 1)?.into(), expires_in }))
    };
    rows.iter().map(entry).collect()
}

pub(super) fn is_live(entry: &Entry) -> bool {
    !entry.expires_in.is_zero()
}

/// Refuses a write that the server would close the connection over.
pub(super) fn check_size(write: &Write, max_packet: usize) -> Result<(), StoreError> {
    if size(write) <= max_packet {
        return Ok(());
    }
    Err(StoreError::permanent(format!(
        "a record of {} bytes does not fit the server's max_allowed_packet of {max_packet}; raise that",
        write.value.len()
    )))
}

/// What a write adds to a statement's packet, with room for its id and the framing.
pub(super) fn size(write: &Write) -> usize {
    write.value.len() + write.over.as_ref().map_or(0, |over| over.len()) + 256
}
