//! Why a call was refused.

use std::sync::Arc;

use crate::Id;
use crate::identity::ValueError;
use crate::store::{BoxError, FailureKind, StoreError};

/// Why a call got no result. Its text is safe to show to the caller, and says what to do.
///
/// A step or a nested call can be refused after its caller has had effects, so no text denies them.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The key, or a part of it, is absent, empty or null.
    #[error(
        "The idempotency key is missing or empty. Send a unique one, such as a UUID, in {place}, \
         and the same one with each retry."
    )]
    #[non_exhaustive]
    KeyMissing {
        /// Where the key belongs.
        place: String,
    },
    /// The key is malformed.
    #[error("The idempotency key is invalid: {reason}.")]
    #[non_exhaustive]
    KeyInvalid {
        /// The rule that it breaks.
        reason: &'static str,
    },
    /// The first call with this key is still running.
    #[error("The first request with this key is still running. Retry later with the same key.")]
    InProgress(Id),
    /// The key was first used with another request.
    #[error(
        "This key was first used for a different request. Repeat that request unchanged, or use \
         a new key for a new operation."
    )]
    KeyReused(Id),
    /// The key was first used with other credentials.
    #[error(
        "This key was first used with other credentials, and that request may have succeeded. \
         Retry with those, and use a new key only for a new operation."
    )]
    CallerMismatch(Id),
    /// The body started, then died, panicked or passed its time limit.
    #[error(
        "The first request with this key was interrupted, and may have taken effect. Find out \
         whether it did before you send it under a new key."
    )]
    OutcomeUnknown(Id),
    /// The body finished, but its result could not be kept, or would not replay as it was.
    #[error(
        "The first request with this key finished with {outcome}, but its answer cannot be \
         replayed. Look up the result; do not send the request under a new key."
    )]
    #[non_exhaustive]
    NotReplayable {
        /// The key's record.
        id: Id,
        /// How it finished, such as `status 200`.
        outcome: String,
    },
    /// The key has a record that this program cannot decode.
    #[error(
        "This key has a record that cannot be read, so its request may have taken effect. Find \
         out whether it did before you send it under a new key."
    )]
    RecordUnreadable(Id),
    /// The store is down, slow or full. This call has not run the body, or has rolled it back.
    #[error(
        "The idempotency store is unavailable, so the work could not go on. Retry later with \
         the same key."
    )]
    StoreUnavailable(#[source] StoreError),
    /// The store refuses the call, and will until an operator mends it, as by granting a right.
    #[error(
        "The idempotency store refuses this service's calls, so the work could not go on. Its \
         operator will find the cause in the log."
    )]
    StoreRejected(#[source] StoreError),
    /// The body's own statements kept its transaction from committing: it broke a deferred
    /// constraint, or went on after a database error. Nothing was committed, and the key is free.
    #[error(
        "The database refused this request's changes, so its transaction was rolled back. Sending \
         it again unchanged may fail the same way."
    )]
    TransactionFailed(#[source] StoreError),
    /// The token was never issued, has expired, or is another caller's.
    #[error(
        "This token is unknown, has expired, or was issued to someone else. If it was used before, look up the result; otherwise ask for a new one."
    )]
    TokenInvalid,
    /// Another body held the `lock` for longer than `wait`. The key is still free.
    #[error(
        "Another request is working on the same resource, so the work could not go on. Retry later with the same key."
    )]
    Locked,
    /// The body panicked or passed its time limit, and its transaction was rolled back.
    #[error(
        "The work failed, and its transaction was rolled back. It is safe to retry with the same key."
    )]
    RolledBack,
    /// The commit got no answer. The record commits with the body's writes, so a retry is safe.
    #[error(
        "The database did not confirm this request. Retry with the same key: it takes effect exactly once."
    )]
    CommitUnknown(#[source] StoreError),
    /// JSON is nested deeper than [`Limits::json_depth`](crate::Limits::json_depth).
    #[error("The JSON is nested more than {limit} levels deep. Send a flatter document.")]
    #[non_exhaustive]
    TooDeep {
        /// The deepest nesting allowed.
        limit: usize,
    },
    /// The request's HTTP body is larger than the protecting layer buffers.
    #[error(
        "The request is larger than the idempotency layer's limit of {limit} bytes. Send less, or \
         have this service raise the layer's `max_body`."
    )]
    #[non_exhaustive]
    TooLarge {
        /// The largest size allowed, in bytes.
        limit: u64,
    },
    /// One attempt ran two steps under one name, so the second would have got the first's result.
    /// Its code is `misconfigured`.
    #[error(
        "Two steps of this operation have the same name, so the second was not run. Its author \
         must give each step its own name, as in `format!(\"payout {{seller}}\")`."
    )]
    StepNameReused,
    /// The application is set up wrongly. The cause says how; the body has not run.
    #[error(
        "This service's retry protection is set up wrongly, so the work could not go on. Its \
         operator will find the cause in the log."
    )]
    Misconfigured(#[source] Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// A stable name for the kind of error, such as `key_reused`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::KeyMissing { .. } => "key_missing",
            Self::KeyInvalid { .. } => "key_invalid",
            Self::InProgress(_) => "in_progress",
            Self::KeyReused(_) => "key_reused",
            Self::CallerMismatch(_) => "caller_mismatch",
            Self::OutcomeUnknown(_) => "outcome_unknown",
            Self::NotReplayable { .. } => "not_replayable",
            Self::RecordUnreadable(_) => "record_unreadable",
            Self::StoreUnavailable(_) => "store_unavailable",
            Self::StoreRejected(_) => "store_rejected",
            Self::TransactionFailed(_) => "transaction_failed",
            Self::TokenInvalid => "token_invalid",
            Self::Locked => "locked",
            Self::RolledBack => "rolled_back",
            Self::CommitUnknown(_) => "commit_unknown",
            Self::TooDeep { .. } => "too_deep",
            Self::TooLarge { .. } => "too_large",
            Self::Misconfigured(_) | Self::StepNameReused => "misconfigured",
        }
    }

    /// The record that caused the refusal, if one did.
    pub fn id(&self) -> Option<Id> {
        match self {
            Self::InProgress(id)
            | Self::KeyReused(id)
            | Self::CallerMismatch(id)
            | Self::OutcomeUnknown(id)
            | Self::NotReplayable { id, .. }
            | Self::RecordUnreadable(id) => Some(*id),
            _ => None,
        }
    }

    /// Whether the same call is worth repeating later. A queue consumer should then have the
    /// message redelivered, and otherwise set it aside.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::InProgress(_)
                | Self::StoreUnavailable(_)
                | Self::Locked
                | Self::CommitUnknown(_)
                | Self::RolledBack
        )
    }

    pub(crate) fn misconfigured(cause: impl Into<BoxError>) -> Self {
        Self::Misconfigured(cause.into().into())
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error.kind() {
            FailureKind::Transient => Self::StoreUnavailable(error),
            FailureKind::Permanent => Self::StoreRejected(error),
            FailureKind::Application => Self::TransactionFailed(error),
        }
    }
}

impl From<ValueError> for Error {
    fn from(error: ValueError) -> Self {
        match error {
            ValueError::TooDeep { limit } => Self::TooDeep { limit },
            ValueError::Unserializable(cause) => Self::Misconfigured(cause),
        }
    }
}
