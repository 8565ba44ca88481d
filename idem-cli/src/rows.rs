//! How a record is printed.

use std::time::SystemTime;

use idem_runtime::admin::{Inspected, State};
use serde_json::{Value, json};

use crate::output;

const COLUMNS: [&str; 11] = [
    "id",
    "state",
    "operation",
    "step",
    "step_of",
    "note",
    "request_id",
    "attempt",
    "outcome",
    "age_seconds",
    "seconds_left",
];

pub fn row(record: &Inspected) -> Value {
    let mut row = json!({
        "id": record.id.to_string(),
        "state": record.state.name(),
        "operation": record.operation,
        "step": record.step,
        "step_of": record.parent.map(|parent| parent.to_string()),
        "note": record.note,
        "request_id": record.request_id,
        "age_seconds": age(record.started),
        "seconds_left": record.expires_in.as_secs(),
        "bytes": record.size,
    });
    match &record.state {
        State::Running { attempt, .. } | State::Unknown { attempt, .. } => {
            row["attempt"] = (*attempt).into()
        }
        State::Done { outcome, .. } => row["outcome"] = outcome.as_str().into(),
        _ => {}
    }
    row
}

pub fn age(started: Option<SystemTime>) -> Option<u64> {
    started.map(|started| started.elapsed().unwrap_or_default().as_secs())
}

/// A table leaves out the columns that no record has.
pub fn print(rows: &[Value], json: bool) {
    let is_used = |column: &&str| {
        matches!(*column, "id" | "state") || rows.iter().any(|row| !row[column].is_null())
    };
    output::print(rows, &Vec::from_iter(COLUMNS.into_iter().filter(is_used)), json);
}
