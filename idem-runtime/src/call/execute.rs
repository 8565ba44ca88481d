//! The one way that a body is run. Every front end calls [`execute`].

use bytes::Bytes;
use tokio::sync::Barrier;

use super::options::Options;
use super::{Grant, PendingResult, Source};
use crate::payload::Payload;
use crate::{Error, Id, Idempotency};

/// Runs `body` unless the call's key has run before, in which case `replay` decodes that result.
/// It also gives the call its span, and counts and logs how it ended.
pub(crate) async fn execute<T, Body: Future<Output = Ending<T, Recorded>>>(
    call: Call<'_>,
    body: impl FnOnce(Grant) -> Body,
    replay: impl FnOnce(Id, Bytes) -> Result<T, Error>,
) -> Result<Outcome<T>, Error> {
    execute_here!(call, grant => body(grant), |ending| ending, replay)
}

/// The text of `execute`. `$ending` turns the output of `$body` into an [`Ending`].
///
/// `#[idempotent_fn]` expands it in place. rustc follows types only 128 deep to prove them `Send`, and
/// an `async fn` between a function and its body would halve how many such functions can call each other.
/// Since it is compiled once for each body, its steps are left to `Execution`, which is not.
#[doc(hidden)]
#[macro_export]
macro_rules! __execute_here {
    ($call:expr, $grant:pat => $body:expr, $ending:expr, $replay:expr) => {{
        // A plain name could be a unit struct or a constant in the function's module.
        let __idem_call = $call;
        let mut __idem_execution = $crate::__private::Execution::new(&__idem_call);
        let __idem_outcome = match __idem_execution.admit().await {
            $crate::__private::Admission::Refuse(__idem_error) => $crate::__private::Err(__idem_error),
            $crate::__private::Admission::Replay(__idem_id, __idem_payload) => {
                ($replay)(__idem_id, __idem_payload).map($crate::Outcome::Replayed)
            }
            $crate::__private::Admission::Run($grant) => {
                // The body is dropped here, so one that passed its time limit lets go of its transaction.
                let __idem_output = __idem_execution.supervise($crate::__private::pin!($body)).await;
                let __idem_ending = __idem_output.map_or($crate::call::Ending::Interrupted, $ending);
                __idem_execution.conclude(__idem_ending).await.map($crate::Outcome::Ran)
            }
        };
        __idem_execution.report(__idem_outcome.as_ref().err());
        __idem_outcome
    }};
}
pub use __execute_here as execute_here;

/// All that is known of a call before the store is asked.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations)]
pub struct Call<'a> {
    pub(crate) idem: &'a Idempotency,
    pub(crate) operation: &'a str,
    pub(crate) options: &'a Options,
    pub(crate) source: &'a dyn Source,
    pub(crate) in_progress: InProgress,
    /// A panic in the body becomes a refusal, where it would otherwise go on to the caller.
    pub(crate) catches_panics: bool,
    /// A claim for another caller or request may be about to be withdrawn, so it gets a moment to go.
    pub(crate) awaits_withdrawal: bool,
    /// For calls that share one body: none starts until each has claimed its key or failed to.
    pub(crate) barrier: Option<&'a Barrier>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(idem: &'a Idempotency, operation: &'a str, options: &'a Options) -> Self {
        Self {
            idem,
            operation,
            options,
            source: &(),
            in_progress: InProgress::Refused,
            catches_panics: false,
            awaits_withdrawal: false,
            barrier: None,
        }
    }
}

/// What the front end makes of [`Error::InProgress`], and so how that is reported.
#[derive(Clone, Copy)]
pub(crate) enum InProgress {
    Refused,
    /// It answers 202.
    Accepted,
    /// It makes the call again, and that is the one reported.
    Repeated,
}

/// How a body ended, and so what becomes of its key. `T` is the answer for the caller.
#[derive(Debug)]
#[non_exhaustive]
pub enum Ending<T, Result = Bytes> {
    /// It finished. The result is recorded, with any transaction, and retries replay it.
    Done(T, Result),
    /// It failed, and may run again. The key stays with this request if the body has
    /// [derived a key](crate::Attempt::derive_key).
    Failed(T),
    /// It says that nothing happened, so the key is free for any request.
    NoEffect(T),
    /// It did not start. The key is left as it was found, and the call fails unless the store confirms that.
    NotStarted(T),
    /// It did not start. The key is left as it was found, and the call gets this refusal.
    Refused(Error),
    /// It did not start, because it [follows a crash](Grant::follows_crash) whose outcome it cannot tell.
    StillUnknown,
    /// It may have had an effect, and has no result: [`Error::OutcomeUnknown`].
    Interrupted,
}

impl<T, R> Ending<T, R> {
    pub(crate) fn map_result<S>(self, map: impl FnOnce(R) -> S) -> Ending<T, S> {
        match self {
            Self::Done(answer, result) => Ending::Done(answer, map(result)),
            Self::Failed(answer) => Ending::Failed(answer),
            Self::NoEffect(answer) => Ending::NoEffect(answer),
            Self::NotStarted(answer) => Ending::NotStarted(answer),
            Self::Refused(error) => Ending::Refused(error),
            Self::StillUnknown => Ending::StillUnknown,
            Self::Interrupted => Ending::Interrupted,
        }
    }
}

/// A finished body's result.
#[expect(missing_debug_implementations)]
pub enum Recorded {
    Now(Payload),
    /// The answer is still being produced, as a streamed response is. `finish` is given the means to
    /// save it, and `fallback` is saved if it does not.
    Later {
        fallback: Payload,
        finish: Box<dyn FnOnce(PendingResult) + Send>,
    },
}

/// A result, and whether this call is the one that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome<T> {
    /// The body ran for this call.
    Ran(T),
    /// An earlier call ran the body.
    Replayed(T),
}

impl<T> Outcome<T> {
    /// The result, whichever call made it.
    pub fn into_inner(self) -> T {
        let (Self::Ran(result) | Self::Replayed(result)) = self;
        result
    }
}

impl<T, E> Outcome<Result<T, E>> {
    pub(crate) fn transpose(self) -> Result<Outcome<T>, E> {
        match self {
            Self::Ran(result) => result.map(Outcome::Ran),
            Self::Replayed(result) => result.map(Outcome::Replayed),
        }
    }
}
