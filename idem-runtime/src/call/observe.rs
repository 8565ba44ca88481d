//! Spans, and under the `metrics` feature, measurements. No label ever holds a key or a caller.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use tracing::Span;
use tracing::field::{Empty, display};
use tracing::span::Entered;

use crate::{Error, Id};

pub(crate) fn span(operation: &str) -> Span {
    tracing::info_span!("idempotent", operation, id = Empty, outcome = Empty)
}

// With tracing's `log` feature, which axum turns on, even a disabled span costs something to use.
pub(super) fn identify(span: &Span, id: Id) {
    if !span.is_disabled() {
        span.record("id", display(id));
    }
}

pub(super) fn enter(span: &Span) -> Option<Entered<'_>> {
    (!span.is_disabled()).then(|| span.enter())
}

/// Notes how a call ended: `ran`, `replayed`, `accepted`, `unprotected`, or a refusal's code.
pub(super) fn outcome(span: &Span, operation: &str, outcome: &'static str) {
    if !span.is_disabled() {
        span.record("outcome", outcome);
    }
    #[cfg(feature = "metrics")]
    metrics::counter!("idem_calls_total", "operation" => operation.to_owned(), "outcome" => outcome).increment(1);
}

/// Counts and logs a refusal, with the cause that callers are not shown.
pub(super) fn refusal(span: &Span, operation: &str, error: &Error) {
    let code = error.code();
    outcome(span, operation, code);
    let _entered = span.enter();
    let id = error.id().map(display);
    match error {
        Error::Misconfigured(cause) => {
            tracing::error!(operation, code, %cause, "idem is set up wrongly");
        }
        Error::StoreRejected(cause) => {
            tracing::error!(operation, code, %cause, "the store refuses a call for good");
        }
        Error::TransactionFailed(cause) => {
            tracing::error!(operation, code, %cause, "a body's transaction cannot commit");
        }
        Error::StepNameReused | Error::RecordUnreadable(_) => {
            tracing::error!(operation, code, id, "{error}");
        }
        Error::StoreUnavailable(cause) | Error::CommitUnknown(cause) => {
            tracing::warn!(operation, code, %cause, "the store is unavailable");
        }
        Error::OutcomeUnknown(_) | Error::RolledBack => {
            tracing::warn!(operation, code, id, "a body was interrupted");
        }
        _ => tracing::info!(operation, code, id, "a call was refused"),
    }
}

/// Reports the refusal of a call that did not get as far as `execute`.
pub(crate) fn early_refusal(operation: &str, error: &Error) {
    refusal(&Span::none(), operation, error);
}
