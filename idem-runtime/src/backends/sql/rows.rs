//! Conditional writes and reads of many rows, in a few statements on one connection.
//!
//! The unique index and the `WHERE` clause decide every race; a `select` afterwards only learns who won.

use super::client::SqlResult;
use super::failure::Failure;
use super::session::{self, Applied, Session};
use crate::Id;
use crate::store::{Entry, StoreError, Write};

#[derive(Clone)]
pub(super) enum RowCall {
    Write(Write),
    Read(Id),
}

/// What a read found, or what is in a write's way.
pub(super) type RowResult = Result<Option<Entry>, StoreError>;

/// A call, and how far it has come.
pub(super) struct Pending {
    call: RowCall,
    next: Next,
    may_be_written: bool,
}

enum Next {
    Insert,
    Update,
    Select,
    /// The server counted it as written. A claim needs more proof than that.
    Confirm,
    Done(RowResult),
}

impl Pending {
    pub(super) fn new(call: RowCall) -> Self {
        let next = match &call {
            RowCall::Write(Write { over: None, .. }) => Next::Insert,
            RowCall::Write(_) => Next::Update,
            RowCall::Read(_) => Next::Select,
        };
        Self { call, next, may_be_written: false }
    }

    /// Its answer, or else `failure`, which is what stopped the batch.
    pub(super) fn into_answer(self, failure: Option<&StoreError>) -> RowResult {
        let answer = match self.next {
            Next::Done(answer) => answer,
            _ => Err(failure
                .cloned()
                .unwrap_or_else(|| StoreError::refused("the records kept changing"))),
        };
        answer.map_err(|error| if self.may_be_written { error.into_uncertain() } else { error })
    }

    fn id(&self) -> Id {
        let (RowCall::Write(Write { id, .. }) | RowCall::Read(id)) = &self.call;
        *id
    }

    fn write(&self) -> Option<&Write> {
        if let RowCall::Write(write) = &self.call { Some(write) } else { None }
    }

    /// What it needs next, given its row.
    fn after(&self, row: Option<&Entry>) -> Next {
        let live = row.filter(|row| session::is_live(row));
        let Some(write) = self.write() else { return Next::Done(Ok(live.cloned())) };
        match (row, live) {
            (None, _) => Next::Insert,
            (Some(row), _) if matches!(self.next, Next::Confirm) && row.value == write.value => {
                Next::Done(Ok(None))
            }
            (_, Some(live)) if Some(&live.value) != write.over.as_ref() => {
                Next::Done(Ok((live.value != write.value).then(|| live.clone())))
            }
            _ => Next::Update,
        }
    }
}

/// Takes each call as far as it can go. After an error, it can be run again on another connection.
pub(super) async fn advance(
    session: &mut Session<'_>,
    calls: &mut [Pending],
    max_packet: usize,
) -> SqlResult<()> {
    let mut outcome = Ok(());
    for _ in 0..8 {
        outcome = round(session, calls, max_packet).await;
        let is_done = |call: &Pending| matches!(call.next, Next::Done(_));
        if calls.iter().all(is_done)
            || outcome.as_ref().is_err_and(|error| Failure::of(error) != Failure::Conflict)
        {
            break;
        }
    }
    outcome
}

async fn round(
    session: &mut Session<'_>,
    calls: &mut [Pending],
    max_packet: usize,
) -> SqlResult<()> {
    for replaces in [true, false] {
        let mut due = Vec::new();
        for call in &mut *calls {
            if matches!((&call.next, replaces), (Next::Update, true) | (Next::Insert, false)) {
                match call.write().map(|write| session::check_size(write, max_packet)) {
                    Some(Err(error)) => call.next = Next::Done(Err(error)),
                    _ => due.push(call),
                }
            }
        }
        // In one order everywhere, so that two batches seldom deadlock.
        due.sort_by_key(|call| call.id());
        write(session, replaces, &mut due, max_packet).await?;
    }

    let is_due = |call: &&mut Pending| matches!(call.next, Next::Select | Next::Confirm);
    let due: Vec<_> = calls.iter_mut().filter(is_due).collect();
    if !due.is_empty() {
        let ids: Vec<Id> = due.iter().map(|call| call.id()).collect();
        let found = session.select(session.sql.select(ids.len()), &ids).await?;
        for call in due {
            call.next = call.after(found.get(&call.id()));
        }
    }
    Ok(())
}

/// Writes `calls` in one statement. If that is too large, or one of them is bad, it halves them.
async fn write(
    session: &mut Session<'_>,
    replaces: bool,
    calls: &mut [&mut Pending],
    max_packet: usize,
) -> SqlResult<()> {
    let mut groups = vec![calls];
    while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
        let size: usize = group.iter().filter_map(|call| call.write()).map(session::size).sum();
        if size <= max_packet || group.len() == 1 {
            match write_at_once(session, replaces, group).await {
                Err(error) if Failure::of(&error) == Failure::Permanent => {
                    if let [only] = group {
                        only.next = Next::Done(Err(StoreError::permanent(error)));
                        continue;
                    }
                }
                written => {
                    written?;
                    continue;
                }
            }
        }
        let (first, second) = group.split_at_mut(group.len() / 2);
        groups.extend([second, first]);
    }
    Ok(())
}

async fn write_at_once(
    session: &mut Session<'_>,
    replaces: bool,
    calls: &mut [&mut Pending],
) -> SqlResult<()> {
    // Set beforehand, in case this future is dropped.
    let before: Vec<_> =
        calls.iter_mut().map(|call| std::mem::replace(&mut call.may_be_written, true)).collect();
    let writes: Vec<_> = calls.iter().filter_map(|call| call.write()).collect();
    let sql =
        if replaces { session.sql.update(writes.len()) } else { session.sql.insert(writes.len()) };
    let mut applied = match session.apply(sql, replaces, &writes).await {
        Ok(applied) => applied,
        Err(error) => {
            if Failure::of(&error) != Failure::Lost {
                calls
                    .iter_mut()
                    .zip(before)
                    .for_each(|(call, before)| call.may_be_written = before);
            }
            return Err(error);
        }
    };
    if let Applied::Ids(ids) = &mut applied {
        ids.sort_unstable();
    }
    let count = calls.len() as u64;
    for rivals in calls.chunk_by_mut(|a, b| a.id() == b.id()) {
        // An id that two writes share does not say whose was written.
        let is_alone = rivals.len() == 1;
        for call in rivals {
            call.next = match &applied {
                Applied::Ids(ids) if is_alone && ids.binary_search(&call.id()).is_ok() => {
                    Next::Done(Ok(None))
                }
                Applied::Count(written) if is_alone && *written == count => {
                    let is_claim = call.write().is_some_and(|write| write.claim);
                    if is_claim { Next::Confirm } else { Next::Done(Ok(None)) }
                }
                _ => Next::Select,
            };
        }
    }
    Ok(())
}
