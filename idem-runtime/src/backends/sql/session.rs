//! idem's statements on one connection.

use std::time::Duration;

use foldhash::HashMap;

use super::client::{Argument, Cell, Column, Connection, SqlError, SqlResult, Statement};
use super::dialect::{Dialect, POOLED_BEGIN, Statements};
use crate::Id;
use crate::store::inspector::Listed;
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

pub(super) struct Session<'c> {
    pub(super) connection: &'c mut dyn Connection,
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

impl Session<'_> {
    /// `statement`, as the connection is to get it.
    fn finish<'a>(&self, statement: Statement<'a>) -> Statement<'a> {
        // Statements for many rows come in too many sizes to keep prepared.
        let may_keep = self.route == Route::Direct && statement.arguments.len() <= 32;
        Statement { sql: self.sql.dialect.number(statement.sql), may_keep, ..statement }
    }

    pub(super) async fn fetch(&mut self, statement: Statement<'_>) -> SqlResult<Vec<Cell>> {
        let statement = self.finish(statement);
        if self.route != Route::Pooled {
            return self.connection.fetch(statement).await;
        }
        let cells = match self.connection.script(POOLED_BEGIN.to_owned()).await {
            Ok(()) => self.connection.fetch(statement).await,
            Err(error) => Err(error),
        };
        let end = if cells.is_ok() { "COMMIT" } else { "ROLLBACK" };
        self.connection.script(end.to_owned()).await.and(cells)
    }

    /// Runs a statement whose first column is an id.
    pub(super) async fn ids(&mut self, statement: Statement<'_>) -> SqlResult<Vec<Id>> {
        self.fetch(statement.giving(&[Column::Bytes])).await?.into_iter().map(id).collect()
    }

    /// Runs a statement that changes rows, and that names them where the dialect can.
    pub(super) async fn change(&mut self, mut statement: Statement<'_>) -> SqlResult<Applied> {
        if self.sql.dialect == Dialect::MySql {
            let statement = self.finish(statement);
            return self.connection.execute(statement).await.map(Applied::Count);
        }
        statement.sql += " RETURNING id";
        self.ids(statement).await.map(Applied::Ids)
    }

    pub(super) async fn select(&mut self, sql: String, ids: &[Id]) -> SqlResult<Found> {
        let statement = Statement::new(sql, ids.iter().map(|id| Argument::Bytes(id.as_bytes())));
        let cells =
            self.fetch(statement.giving(&[Column::Bytes, Column::Bytes, Column::Int])).await?;
        rows(cells).map(|[key, value, left]| Ok((id(key)?, entry(value, left)?))).collect()
    }

    /// A page of rows, expired or not.
    pub(super) async fn page(&mut self, after: &[u8], head: usize) -> SqlResult<Vec<Listed>> {
        let statement = Statement::new(self.sql.page(head), [Argument::Bytes(after)]);
        let columns = &[Column::Bytes, Column::Bytes, Column::Int, Column::Int];
        let listed = |[key, head, size, left]: [Cell; 4]| {
            let Entry { value, expires_in } = entry(head, left)?;
            Ok(Listed::new(id(key)?, value, number(size)? as usize, expires_in))
        };
        rows(self.fetch(statement.giving(columns)).await?).map(listed).collect()
    }

    /// Runs an `update` if `replaces`, or else an `insert`.
    pub(super) async fn apply(
        &mut self,
        sql: String,
        replaces: bool,
        writes: &[&Write],
    ) -> SqlResult<Applied> {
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
        self.change(Statement::new(sql, arguments)).await
    }
}

/// Groups `cells` into rows of `N`.
pub(super) fn rows<const N: usize>(cells: Vec<Cell>) -> impl Iterator<Item = [Cell; N]> {
    let count = cells.len() / N;
    let mut cells = cells.into_iter();
    (0..count).map(move |_| std::array::from_fn(|_| cells.next().unwrap_or(Cell::Int(0))))
}

pub(super) fn bytes(cell: Cell) -> SqlResult<Vec<u8>> {
    let Cell::Bytes(bytes) = cell else { return Err(SqlError::other("a column is not of bytes")) };
    Ok(bytes)
}

/// A number below zero counts as zero.
fn number(cell: Cell) -> SqlResult<u64> {
    let Cell::Int(number) = cell else { return Err(SqlError::other("a column is not a number")) };
    Ok(number.try_into().unwrap_or(0))
}

fn id(cell: Cell) -> SqlResult<Id> {
    bytes(cell)?
        .try_into()
        .map(Id::from_bytes)
        .map_err(|_| SqlError::other("an id is not 16 bytes"))
}

fn entry(value: Cell, millis_left: Cell) -> SqlResult<Entry> {
    Ok(Entry {
        value: bytes(value)?.into(),
        expires_in: Duration::from_millis(number(millis_left)?),
    })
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
