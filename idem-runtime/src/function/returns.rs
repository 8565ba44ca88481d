//! What idem needs of a function's return type.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::mem::discriminant;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::probe::Probe;
use crate::call::{Ending, Recorded};
use crate::identity::Shape;
use crate::payload::{self, Payload};
use crate::{Error, Id, Outcome};

/// How results are stored, and which errors free the key instead.
#[derive(Debug)]
pub(crate) struct Results<T, E, P = fn(&E) -> bool> {
    pub(super) ok: Codec<T>,
    pub(super) err: Codec<E>,
    pub(super) frees: P,
}

/// How a value is written and read, if it can be.
#[derive(Debug)]
pub struct Codec<T> {
    encode: fn(&T, Equal<T>) -> Option<Vec<u8>>,
    pub(super) decode: fn(&[u8]) -> Option<T>,
    equal: Equal<T>,
}

/// The type's own equality. One that has none takes any two values for equal.
pub type Equal<T> = fn(&T, &T) -> bool;

impl<T> Codec<T> {
    pub(super) const NONE: Self =
        Self { encode: |_, _| None, decode: |_| None, equal: |_, _| true };

    /// The JSON of `value`, if it reads back as the same value.
    pub(super) fn encode(&self, value: &T) -> Option<Vec<u8>> {
        (self.encode)(value, self.equal)
    }
}

impl<T: Stored> Codec<T> {
    pub(super) const JSON: Self = Self { encode: T::encode, decode: T::decode, equal: |_, _| true };
}

impl<T: Stored, E> Results<T, E> {
    /// Every error frees the key, so none needs to be serializable.
    pub(crate) const RETRY: Self = Self { ok: Codec::JSON, err: Codec::NONE, frees: |_| true };
}

impl<T, E, P: Fn(&E) -> bool> Results<T, E, P> {
    /// What becomes of the key of a body that returned `result`.
    pub(super) fn ending(
        &self,
        result: Result<T, E>,
        limit: usize,
    ) -> Ending<Result<T, E>, Recorded> {
        let json = match &result {
            Ok(value) => self.ok.encode(value),
            Err(error) if (self.frees)(error) => return Ending::Failed(result),
            Err(error) => self.err.encode(error),
        };
        let payload = Payload::of_json(result.is_ok(), json, limit);
        Ending::Done(result, Recorded::Now(payload))
    }

    /// The function that reads a stored result.
    pub(super) fn replay(
        &self,
    ) -> impl FnOnce(Id, Bytes) -> Result<Result<T, E>, Error> + use<T, E, P> {
        let decode_ok = self.ok.decode;
        let decode_err = self.err.decode;
        move |id, stored| {
            let result = match payload::json(id, &stored)? {
                Ok(json) => decode_ok(json).map(Ok),
                Err(json) => decode_err(json).map(Err),
            };
            result.ok_or(Error::RecordUnreadable(id))
        }
    }
}

/// A return type `R`, taken apart. Only the functions that make one have bounds, so that rustc
/// reports a bad type once, and not again at each `await`.
#[derive(Debug)]
pub struct Returns<R, T, E, P = fn(&E) -> bool> {
    pub(super) results: Results<T, E, P>,
    pub(super) open: fn(R) -> Result<T, E>,
    close: fn(Result<T, E>) -> R,
    refused: fn(Error) -> E,
}

pub fn retry<R: Fallible<Ok: Stored, Err: Refusable>>() -> Returns<R, R::Ok, R::Err> {
    Returns {
        results: Results::RETRY,
        open: R::into_result,
        close: R::from_result,
        refused: Refusable::refused,
    }
}

impl<R, T, E> Returns<R, T, E> {
    /// Every error is stored.
    pub fn replay(mut self) -> Self
    where
        E: Stored,
    {
        self.results.err = Codec::JSON;
        self.results.frees = |_| false;
        self
    }

    /// Only the errors that `frees` accepts free the key. The others are stored if they can be.
    pub fn only_if<P: Fn(&E) -> bool>(
        self,
        frees: P,
        codec: impl FnOnce(Probe<E>) -> Codec<E>,
    ) -> Returns<R, T, E, P> {
        let Self { results, open, close, refused } = self;
        let results = Results { ok: results.ok, err: codec(Probe::new()), frees };
        Returns { results, open, close, refused }
    }
}

impl<R, T, E, P> Returns<R, T, E, P> {
    pub fn replay_stored(&self, id: Id, payload: Bytes) -> Result<Result<T, E>, Error>
    where
        P: Fn(&E) -> bool,
    {
        self.results.replay()(id, payload)
    }

    /// The function's return value for `outcome`.
    pub fn close(&self, outcome: Result<Outcome<Result<T, E>>, Error>) -> R {
        (self.close)(outcome.map_or_else(|error| Err((self.refused)(error)), Outcome::into_inner))
    }

    /// Keeps only the results that also read back equal by their own `PartialEq`.
    pub fn compared(
        mut self,
        ok: impl FnOnce(Probe<T>) -> Equal<T>,
        err: impl FnOnce(Probe<E>) -> Equal<E>,
    ) -> Self {
        self.results.ok.equal = ok(Probe::new());
        self.results.err.equal = err(Probe::new());
        self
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
    note = "an error type needs neither under `on_error = retry` or `retry_if`"
)]
pub trait Stored: Sized {
    fn encode(&self, equal: Equal<Self>) -> Option<Vec<u8>>;
    fn decode(json: &[u8]) -> Option<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Stored for T {
    fn encode(&self, equal: Equal<Self>) -> Option<Vec<u8>> {
        let json = serde_json::to_vec(self).ok()?;
        let read = Self::decode(&json)?;
        // serde does not say which variant of an untagged enum it writes.
        let is_same_variant = discriminant(self) == discriminant(&read);
        let is_same_shape = Shape::of(self).ok()? == Shape::of(&read).ok()?;
        (is_same_variant && is_same_shape && equal(self, &read)).then_some(json)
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
