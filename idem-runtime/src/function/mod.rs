//! The front end for functions: `#[idempotent_fn]`, [`Operation`] and steps.
//!
//! ```text
//! payload  3  JSON of Ok   |   4  JSON of Err   |   5  Ok, not kept   |   6  Err, not kept
//! ```

mod arguments;
mod batch;
mod name;
mod operation;
mod probe;
mod returns;
mod step;

use std::future::poll_fn;
use std::pin::pin;

use futures_util::FutureExt;

pub use self::arguments::Arguments;
pub use self::name::scope_of_named;
pub use self::operation::{Operation, Outcome};
pub use self::probe::Fallback;
pub(crate) use self::returns::Results;
use self::returns::Returns;
pub use self::returns::{Fallible, retry};
use crate::call::options::{Admission, Ending, Grant, Input, Options, Payload, Source};
use crate::call::{ambient, observe};
use crate::{Error, Id, Idempotency};

const OK: u8 = 3;
const ERR: u8 = 4;
const OK_UNKEPT: u8 = 5;
const ERR_UNKEPT: u8 = 6;

/// Runs a function's `body` at most once for its key. `site` names a closure written in the function.
pub async fn call<R, T, E, Body: Future<Output = Option<R>>>(
    options: &Options,
    site: &'static str,
    returns: Returns<R, T, E, impl Fn(&E) -> bool>,
    body: impl FnOnce(&Grant<'_>) -> Body,
) -> R {
    let Returns { results, open, close, refused } = returns;
    let operation = options.name.map_or_else(|| name::of_function(site), Into::into);
    let body = |grant: &Grant<'_>| body(grant).map(move |ran| ran.map(open));
    let scoped = ambient::scoped();
    let outcome =
        match options.store.as_ref().or(scoped.as_ref()).map_or_else(|| ambient::get(), Ok) {
            Ok(idem) => run(idem, &operation, options, &(), results, body).await,
            Err(error) => {
                observe::refusal(&tracing::Span::none(), &operation, &error);
                Err(error)
            }
        };
    close(outcome.map_or_else(|error| Err(refused(error)), Outcome::into_inner))
}

/// `body` gives `None` if it was asked to recover, and could not.
pub(crate) async fn run<T, E, Body: Future<Output = Option<Result<T, E>>>>(
    idem: &Idempotency,
    operation: &str,
    options: &Options,
    source: &dyn Source,
    results: Results<T, E, impl Fn(&E) -> bool>,
    body: impl FnOnce(&Grant<'_>) -> Body,
) -> Result<Outcome<Result<T, E>>, Error> {
    let span = observe::span(operation);
    let input = Input { idem, operation, options, source };
    let (name, outcome) = match input.admit(&span).boxed().await {
        Err(error) => ("", Err(error)),
        Ok(Admission::Replay(id, payload)) => {
            ("replayed", replay(id, &payload, &results).map(Outcome::Replayed))
        }
        Ok(Admission::Run(mut grant)) => {
            // A panic, like a drop, goes on to the caller, and the claim marks the crash.
            let ran = {
                let mut body = pin!(body(&grant));
                let body = poll_fn(|cx| observe::within(&span, || body.as_mut().poll(cx)));
                grant.keep_lease().over(body).await
            };
            let ending = match ran {
                Some(Some(result)) => ending(result, &results, idem),
                Some(None) => Ending::StillUnknown,
                None => Ending::Interrupted,
            };
            (grant.outcome(), grant.conclude(ending).await.map(Outcome::Ran))
        }
    };
    match &outcome {
        Ok(_) => observe::outcome(&span, operation, name),
        Err(error) => observe::refusal(&span, operation, error),
    }
    outcome
}

pub(crate) struct Encoded([u8; 1], Vec<u8>);

impl Encoded {
    pub(crate) fn ok(json: Vec<u8>) -> Self {
        Self([OK], json)
    }
}

impl Payload for Encoded {
    fn parts(&self) -> [&[u8]; 2] {
        [&self.0, &self.1]
    }
}

fn ending<T, E>(
    result: Result<T, E>,
    results: &Results<T, E, impl Fn(&E) -> bool>,
    idem: &Idempotency,
) -> Ending<Result<T, E>, Encoded> {
    let (json, kept, unkept) = match &result {
        Ok(value) => (results.ok.encode(value), OK, OK_UNKEPT),
        Err(error) if (results.frees)(error) => return Ending::Free(result),
        Err(error) => (results.err.encode(error), ERR, ERR_UNKEPT),
    };
    let encoded = match json.filter(|json| json.len() <= idem.0.engine.max_result_size()) {
        Some(json) => Encoded([kept], json),
        None => Encoded([unkept], Vec::new()),
    };
    Ending::Keep(result, encoded)
}

fn replay<T, E>(
    id: Id,
    payload: &[u8],
    results: &Results<T, E, impl Fn(&E) -> bool>,
) -> Result<Result<T, E>, Error> {
    let unkept = |outcome: &str| Err(Error::NotReplayable { id, outcome: outcome.to_owned() });
    match payload {
        [OK, json @ ..] => (results.ok.decode)(json).map(Ok),
        [ERR, json @ ..] => (results.err.decode)(json).map(Err),
        [OK_UNKEPT] => return unkept("success"),
        [ERR_UNKEPT] => return unkept("an error"),
        _ => None,
    }
    .ok_or(Error::RecordUnreadable(id))
}

/// A function's payload: whether it is `Ok`, and its JSON if that was kept.
pub(crate) fn describe(payload: &[u8]) -> Option<(bool, Option<&[u8]>)> {
    let (kind @ OK..=ERR_UNKEPT, json) = payload.split_first().map(|(kind, json)| (*kind, json))?
    else {
        return None;
    };
    Some((matches!(kind, OK | OK_UNKEPT), (kind <= ERR).then_some(json)))
}
