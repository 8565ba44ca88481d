//! The front end for functions: `#[idempotent_fn]`, [`Operation`] and steps.
//!
//! ```text
//! payload  3  JSON of Ok   |   4  JSON of Err   |   5  Ok, not kept   |   6  Err, not kept
//! ```

mod batch;
mod name;
mod operation;

use std::pin::pin;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;

pub use self::operation::{Operation, Outcome};
use crate::front::{Admission, Ending, Evaluated, Grant, Options, Payload};
use crate::identity::Value;
use crate::lossy::{self, Losses};
use crate::{Error, Id, Idempotency, ambient, observe};

const OK: u8 = 3;
const ERR: u8 = 4;
const OK_UNKEPT: u8 = 5;
const ERR_UNKEPT: u8 = 6;

/// Runs a function's `body` at most once for its key. `site` is a closure written in the function.
pub async fn call<R: Fallible, Body: Future<Output = Option<R>>>(
    options: &Options,
    site: &'static str,
    errors: impl Errors<R::Err>,
    body: impl FnOnce(&Grant<'_>) -> Body,
) -> R
where
    R::Ok: Stored,
    R::Err: Refusable,
{
    let operation = options.name.map_or_else(|| name::of_function(site), Into::into);
    let idem = options.store.as_ref().map_or_else(|| ambient::get(), Ok).inspect_err(Error::log);
    let body = |grant: &Grant<'_>| {
        futures_util::FutureExt::map(body(grant), |ran| ran.map(R::into_result))
    };
    let outcome = match idem {
        Ok(idem) => run(idem, &operation, options, errors, body).await,
        Err(error) => Err(error),
    };
    R::from_result(outcome.map_or_else(|error| Err(R::Err::refused(error)), Outcome::into_inner))
}

/// `body` gives `None` if it was asked to recover, and could not.
pub(crate) async fn run<T: Stored, E, Body: Future<Output = Option<Result<T, E>>>>(
    idem: &Idempotency,
    operation: &str,
    options: &Options,
    errors: impl Errors<E>,
    body: impl FnOnce(&Grant<'_>) -> Body,
) -> Result<Outcome<Result<T, E>>, Error> {
    let span = observe::span(operation);
    let (name, outcome) = match options.admit(idem, operation, &(), &span).await {
        Err(error) => ("", Err(error)),
        Ok(Admission::Replay(id, payload)) => {
            ("replayed", replay(id, &payload, &errors).map(Outcome::Replayed))
        }
        Ok(Admission::Run(mut grant)) => {
            let body = body(&grant).instrument(span.clone());
            // A panic, like a drop, goes on to the caller, and the claim marks the crash.
            let ending = match grant.run(pin!(body)).await {
                Some(Some(result)) => ending(result, &errors, idem),
                Some(None) => Ending::StillUnknown,
                None => Ending::Interrupted,
            };
            (grant.outcome(), grant.conclude(ending).await.map(Outcome::Ran))
        }
    };
    observe::outcome(&span, operation, outcome.as_ref().map_or_else(Error::code, |_| name));
    outcome.inspect_err(|error| span.in_scope(|| error.log()))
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

fn ending<T: Stored, E>(
    result: Result<T, E>,
    errors: &impl Errors<E>,
    idem: &Idempotency,
) -> Ending<Result<T, E>, Encoded> {
    let (json, kept, unkept) = match &result {
        Ok(value) => (value.encode(), OK, OK_UNKEPT),
        Err(error) if errors.frees(error) => return Ending::Free(result),
        Err(error) => (errors.encode(error), ERR, ERR_UNKEPT),
    };
    let encoded = match json.filter(|json| json.len() <= idem.0.engine.limits.stored_size) {
        Some(json) => Encoded([kept], json),
        None => Encoded([unkept], Vec::new()),
    };
    Ending::Keep(result, encoded)
}

fn replay<T: Stored, E>(
    id: Id,
    payload: &[u8],
    errors: &impl Errors<E>,
) -> Result<Result<T, E>, Error> {
    let unkept = |outcome: &str| Err(Error::NotReplayable { id, outcome: outcome.to_owned() });
    match payload {
        [OK, json @ ..] => T::decode(json).map(Ok),
        [ERR, json @ ..] => errors.decode(json).map(Err),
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

/// What becomes of a function's errors.
pub trait Errors<E> {
    fn frees(&self, error: &E) -> bool;

    fn encode(&self, _: &E) -> Option<Vec<u8>> {
        None
    }

    fn decode(&self, _: &[u8]) -> Option<E> {
        None
    }
}

/// Every error frees the key, so none needs to be serializable.
#[derive(Debug)]
pub struct RetryAll;

impl<E> Errors<E> for RetryAll {
    fn frees(&self, _: &E) -> bool {
        true
    }
}

/// The errors that the predicate accepts free the key, and the others are stored.
#[derive(Debug)]
pub struct RetryIf<P>(P);

/// `like` names the function's return type, so that the predicate needs no annotation.
pub fn retry_if<R: Fallible, P: Fn(&R::Err) -> bool>(_like: Option<R>, predicate: P) -> RetryIf<P> {
    RetryIf(predicate)
}

impl<E: Stored, P: Fn(&E) -> bool> Errors<E> for RetryIf<P> {
    fn frees(&self, error: &E) -> bool {
        self.0(error)
    }

    fn encode(&self, error: &E) -> Option<Vec<u8>> {
        error.encode()
    }

    fn decode(&self, json: &[u8]) -> Option<E> {
        E::decode(json)
    }
}

#[diagnostic::on_unimplemented(
    message = "this function must return a `Result`, and `{Self}` is not one",
    label = "not a `Result`",
    note = "return `Result<{Self}, E>`: idem needs an `Err` to refuse a call or to roll one back"
)]
pub trait Fallible {
    type Ok;
    type Err;

    fn into_result(self) -> Result<Self::Ok, Self::Err>;
    fn from_result(result: Result<Self::Ok, Self::Err>) -> Self;
    fn failed(&self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T, E> Fallible for Result<T, E> {
    type Ok = T;
    type Err = E;

    fn into_result(self) -> Self {
        self
    }

    fn from_result(result: Self) -> Self {
        result
    }

    fn failed(&self) -> bool {
        self.is_err()
    }
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be stored for a replay",
    note = "derive `serde::Serialize` and `serde::Deserialize` for it",
    note = "an error type needs neither under `on_error = retry`"
)]
pub trait Stored: Sized {
    fn encode(&self) -> Option<Vec<u8>>;
    fn decode(json: &[u8]) -> Option<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Stored for T {
    fn encode(&self) -> Option<Vec<u8>> {
        serde_json::to_vec(self).ok().filter(|_| !Losses::of(self).meaning)
    }

    fn decode(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold idem's refusals",
    note = "implement `From<idem_runtime::Error>` for it"
)]
pub trait Refusable {
    fn refused(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<Error>> Refusable for E {
    fn refused(error: Error) -> Self {
        error.into()
    }
}

/// A function's arguments, as one JSON array.
#[derive(Debug)]
pub struct Arguments(Result<Vec<u8>, serde_json::Error>);

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be serialized, so this argument cannot be fingerprinted",
    label = "does not implement `serde::Serialize`",
    note = "name the arguments that a retry must repeat, as in `fingerprint = order`, or write `fingerprint = none`"
)]
pub trait Argument {
    fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Argument for T {
    fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        lossy::write_identity(out, self)
    }
}

impl Default for Arguments {
    fn default() -> Self {
        Self(Ok(Vec::with_capacity(256)))
    }
}

impl Arguments {
    pub fn and<T: Argument + ?Sized>(self, argument: &T) -> Self {
        Self(self.0.and_then(|mut out| {
            out.push(if out.is_empty() { b'[' } else { b',' });
            argument.write(&mut out).map(|()| out)
        }))
    }

    pub fn value(self) -> Evaluated {
        let mut json = self.0.map_err(Error::misconfigured)?;
        json.extend_from_slice(if json.is_empty() { b"[]" } else { b"]" });
        Value::of_json(json)
    }
}
