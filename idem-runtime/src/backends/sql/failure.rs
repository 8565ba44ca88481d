//! What a client's error says about the statement and its connection.

use super::client::SqlError;
use crate::store::StoreError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// It lost to another transaction, and changed nothing.
    Conflict,
    /// It changed nothing, because the server is short of something for now.
    Rejected,
    /// It changed nothing, because the server is not the primary. A new connection may find that.
    ReadOnly,
    /// It changed nothing, and would fail again.
    Permanent,
    /// There is no telling what became of it, or of the connection.
    Lost,
}

impl Failure {
    pub(super) fn of(error: &SqlError) -> Self {
        let Some(code) = &error.code else { return Self::Lost };
        match error.mysql_number {
            // A lock's timeout, a deadlock, `NOWAIT`, and a row that changed since the snapshot.
            Some(1205 | 1213 | 3572 | 1020) => Self::Conflict,
            Some(1290 | 1792 | 1836) => Self::ReadOnly,
            // Quotas, a full table, and a statement's time limit.
            Some(1203 | 1226 | 1461 | 1114 | 3024 | 1969) => Self::Rejected,
            // A check constraint.
            Some(3819) => Self::Permanent,
            _ if code.len() == 5 => Self::of_sqlstate(code),
            _ => code.parse().map_or(Self::Lost, Self::of_sqlite),
        }
    }

    fn of_sqlstate(state: &str) -> Self {
        match (state, state.get(..2).unwrap_or_default()) {
            // The completion is unknown, or the connection has another's prepared statements.
            ("40003" | "42P05", _) => Self::Lost,
            // The server ended the session for its age.
            ("25P03" | "25P04", _) => Self::Lost,
            ("55P03", _) | (_, "40") => Self::Conflict,
            ("25006", _) => Self::ReadOnly,
            ("57014", _) | (_, "53" | "55") => Self::Rejected,
            (_, "22" | "23" | "25" | "27" | "2F" | "3F" | "42" | "44" | "45" | "54" | "P0") => {
                Self::Permanent
            }
            _ => Self::Lost,
        }
    }

    fn of_sqlite(extended_code: u32) -> Self {
        match extended_code & 0xff {
            // Busy, locked, read-only or full.
            5 | 6 | 8 | 13 => Self::Rejected,
            // A bad statement, too large a value, or a constraint.
            1 | 18 | 19 => Self::Permanent,
            _ => Self::Lost,
        }
    }

    /// Whether the connection is fit for another statement.
    pub(super) fn spares_connection(self) -> bool {
        !matches!(self, Self::ReadOnly | Self::Lost)
    }
}

/// The error of a call that is known to have changed nothing.
pub(super) fn unapplied(error: SqlError) -> StoreError {
    match Failure::of(&error) {
        Failure::Permanent => StoreError::permanent(error),
        _ => StoreError::refused(error),
    }
}
