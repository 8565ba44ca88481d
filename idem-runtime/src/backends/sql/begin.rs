//! Beginning a body's transaction: taking a connection and writing the claim in it, or else finding
//! what the key holds.

use std::any::TypeId;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::timeout;

use super::failure::{Failure, unapplied};
use super::table::Table;
use super::transaction::Open;
use super::{SqlStore, session};
use crate::store::transaction::{Began, Transactions};
use crate::store::{Reply, StoreError, Write};

/// How long a call waits for a body's connection before it asks whether it needs one.
const PATIENCE: Duration = Duration::from_millis(20);

impl<C> Transactions for SqlStore<C> {
    fn connection(&self) -> TypeId {
        self.table.connections.client.body_connection()
    }

    fn begin(&self, claim: Write) -> Reply<'_, Began> {
        Box::pin(async move { begin(&self.table, &claim).await })
    }
}

/// What a claim's row was seen to hold.
enum Row {
    Absent,
    /// It has expired, or is what the claim may replace.
    Replaceable,
    Taken(Began),
}

async fn look(table: &Table, sql: String, claim: &Write) -> Result<Row, StoreError> {
    Ok(match table.select(sql, claim.id).await? {
        Ok(None) => Row::Absent,
        Ok(Some(row)) if session::is_live(&row) && Some(&row.value) != claim.over.as_ref() => {
            Row::Taken(Began::Held(row.value))
        }
        Ok(Some(_)) => Row::Replaceable,
        Err(error) if Failure::of(&error) == Failure::Conflict => Row::Taken(Began::Busy),
        Err(error) => return Err(unapplied(error)),
    })
}

/// Nothing is committed here, whatever fails.
async fn begin(table: &Arc<Table>, claim: &Write) -> Result<Began, StoreError> {
    let mut replaces = claim.over.is_some();
    let mut probe = table.sql.probe();
    for has_tried in [false, true, true] {
        if let Some(sql) = if has_tried { Some(table.sql.select(1)) } else { probe.take() } {
            let has_row = match look(table, sql, claim).await? {
                Row::Taken(began) => return Ok(began),
                row => matches!(row, Row::Replaceable),
            };
            // The right statement was tried, and so it met an open transaction.
            if has_tried && has_row == replaces {
                break;
            }
            replaces = has_row;
        }
        if let Some(began) = try_claim(table, claim, replaces).await? {
            return Ok(began);
        }
    }
    Ok(Began::Busy)
}

/// Opens a transaction and writes `claim` in it, unless the row is not as `replaces` expects.
async fn try_claim(
    table: &Arc<Table>,
    claim: &Write,
    replaces: bool,
) -> Result<Option<Began>, StoreError> {
    loop {
        let was_idle = table.connections.client.has_idle();
        let mut open = match acquire_unless_held(table, claim).await? {
            Ok(open) => open,
            Err(held) => return Ok(Some(held)),
        };
        match open.claim(claim, replaces).await {
            Ok(true) => return Ok(Some(Began::Claimed(Box::new(open)))),
            Ok(false) => {}
            Err(error) => match Failure::of(&error) {
                Failure::Conflict => {}
                // The idle connections lead to a demoted primary. Each is closed in its turn.
                Failure::ReadOnly if was_idle => continue,
                _ => return Err(unapplied(error)),
            },
        }
        open.end(false).await.map_err(StoreError::refused)?;
        return Ok(None);
    }
}

/// Takes one of the bodies' connections, or gives what the row holds: a replay must not wait for the
/// bodies that have them all.
async fn acquire_unless_held(
    table: &Arc<Table>,
    claim: &Write,
) -> Result<Result<Open, Began>, StoreError> {
    let mut acquired = pin!(async {
        let turn = table.turn().await;
        let connection = table.connections.client.borrow().await.map_err(StoreError::refused)?;
        Ok(Ok(Open::new(table, connection, turn)))
    });
    if let Ok(open) = timeout(PATIENCE, &mut acquired).await {
        return open;
    }
    match select(acquired, pin!(look(table, table.sql.select(1), claim))).await {
        Either::Left((open, look)) => {
            // Dropping a statement closes its connection.
            _ = timeout(PATIENCE, look).await;
            open
        }
        Either::Right((Ok(Row::Taken(held @ Began::Held(_))), _)) => Ok(Err(held)),
        Either::Right((_, acquired)) => acquired.await,
    }
}
