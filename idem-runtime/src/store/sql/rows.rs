//! Conditional writes and reads of many rows, in a few statements on one connection.

use std::time::Duration;

use foldhash::HashMap;
use sqlx::Result;

use super::database::{Argument, Driver, Statement, is_conflict};
use super::dialect::Statements;
use crate::Id;
use crate::store::{Entry, Write};

pub(super) enum Call {
    Write(Write),
    Read(Id),
}

impl Call {
    fn id(&self) -> &Id {
        let (Self::Write(Write { id, .. }) | Self::Read(id)) = self;
        id
    }
}

/// The rows that exist, and for each the value, unless it has expired.
pub(super) type Found = HashMap<Id, Option<Entry>>;

pub(super) async fn select<DB: Driver>(
    connection: &mut DB::Connection,
    sql: String,
    ids: &[Id],
) -> Result<Found> {
    let statement = Statement::new(sql, ids.iter().map(|id| Argument::Bytes(id.as_bytes())))?;
    let entry = |row| {
        let (id, value, left) = DB::columns(row)?;
        let id = id.try_into().map_err(|_| sqlx::Error::Decode("an id is not 16 bytes".into()))?;
        let expires_in =
            u64::try_from(left).ok().filter(|left| *left > 0).map(Duration::from_millis);
        Ok((
            Id::from_bytes(id),
            expires_in.map(|expires_in| Entry { value: value.into(), expires_in }),
        ))
    };
    DB::fetch(connection, statement).await?.iter().map(entry).collect()
}

/// Runs an `update` if `replaces`, or else an `insert`. Returns whether every write was applied.
pub(super) async fn apply<DB: Driver>(
    connection: &mut DB::Connection,
    sql: String,
    replaces: bool,
    writes: &[&Write],
) -> Result<bool> {
    let mut arguments = Vec::with_capacity(4 * writes.len());
    for write in writes {
        let keep = write.keep.as_millis().max(1).try_into().unwrap_or(i64::MAX / 2);
        arguments.extend([
            Argument::Bytes(&write.value),
            Argument::Int(keep),
            Argument::Bytes(write.id.as_bytes()),
        ]);
        arguments
            .extend(replaces.then(|| Argument::Bytes(write.over.as_deref().unwrap_or_default())));
    }
    Ok(DB::execute(connection, Statement::new(sql, arguments)?).await? == writes.len() as u64)
}

/// What a call needs next.
enum Next {
    Insert,
    Update,
    Select,
    /// What a read found, or what is in a write's way.
    Done(Option<Entry>),
}

/// Answers each call. The unique index and the `WHERE` clause decide every race; a `select`
/// afterwards only learns who won.
pub(super) async fn answer<DB: Driver>(
    connection: &mut DB::Connection,
    sql: &Statements,
    calls: &[Call],
) -> Result<Vec<Option<Entry>>> {
    let first = |call: &Call| match call {
        Call::Write(Write { over: None, .. }) => Next::Insert,
        Call::Write(_) => Next::Update,
        Call::Read(_) => Next::Select,
    };
    let mut steps: Vec<_> = calls.iter().map(first).collect();
    let mut failure = sqlx::Error::Protocol("the records kept changing".into());
    for _ in 0..8 {
        match round::<DB>(connection, sql, calls, &mut steps).await {
            Err(error) if is_conflict(&error) => failure = error,
            result => result?,
        }
        if steps.iter().all(|step| matches!(step, Next::Done(_))) {
            return Ok(steps
                .into_iter()
                .map(|step| if let Next::Done(found) = step { found } else { None })
                .collect());
        }
    }
    Err(failure)
}

async fn round<DB: Driver>(
    connection: &mut DB::Connection,
    sql: &Statements,
    calls: &[Call],
    steps: &mut [Next],
) -> Result<()> {
    for replaces in [true, false] {
        let is_due =
            |step: &Next| matches!((step, replaces), (Next::Update, true) | (Next::Insert, false));
        let due = calls.iter().zip(&*steps).filter(|(_, step)| is_due(step));
        let mut writes: Vec<_> = due
            .filter_map(|(call, _)| if let Call::Write(write) = call { Some(write) } else { None })
            .collect();
        if writes.is_empty() {
            continue;
        }
        // In one order everywhere, so that two batches seldom deadlock.
        writes.sort_by_key(|write| write.id);
        let statement = if replaces { sql.update(writes.len()) } else { sql.insert(writes.len()) };
        let all = apply::<DB>(connection, statement, replaces, &writes).await?;
        for step in steps.iter_mut().filter(|step| is_due(step)) {
            *step = if all { Next::Done(None) } else { Next::Select };
        }
    }

    let unsure: Vec<_> =
        calls.iter().zip(steps).filter(|(_, step)| matches!(step, Next::Select)).collect();
    let ids: Vec<Id> = unsure.iter().map(|(call, _)| *call.id()).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let found = select::<DB>(connection, sql.select(ids.len()), &ids).await?;
    for (call, step) in unsure {
        *step = match (call, found.get(call.id())) {
            (Call::Read(_), row) => Next::Done(row.cloned().flatten()),
            (_, None) => Next::Insert,
            (_, Some(None)) => Next::Update,
            (Call::Write(write), Some(Some(entry)))
                if Some(&entry.value) == write.over.as_ref() =>
            {
                Next::Update
            }
            (Call::Write(write), Some(Some(entry))) => {
                Next::Done((entry.value != write.value).then(|| entry.clone()))
            }
        };
    }
    Ok(())
}
