//! What idem needs of a function's return type.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::lossy::Losses;

/// How results are stored, and which errors free the key instead.
#[derive(Debug)]
pub(crate) struct Results<T, E, P = fn(&E) -> bool> {
    pub(super) ok: Codec<T>,
    pub(super) err: Codec<E>,
    pub(super) frees: P,
}

#[derive(Debug)]
pub(super) struct Codec<T> {
    pub(super) encode: fn(&T) -> Option<Vec<u8>>,
    pub(super) decode: fn(&[u8]) -> Option<T>,
}

impl<T: Stored> Codec<T> {
    const JSON: Self = Self { encode: T::encode, decode: T::decode };
}

impl<T: Stored, E> Results<T, E> {
    /// Every error frees the key, so none needs to be serializable.
    pub(crate) const RETRY: Self = Self {
        ok: Codec::JSON,
        err: Codec { encode: |_| None, decode: |_| None },
        frees: |_| true,
    };
}

/// A return type `R`, taken apart. Only the functions that make one have bounds, so that rustc
/// reports a bad type once, and not again at each `await`.
#[derive(Debug)]
pub struct Returns<R, T, E, P = fn(&E) -> bool> {
    pub(super) results: Results<T, E, P>,
    pub(super) open: fn(R) -> Result<T, E>,
    pub(super) close: fn(Result<T, E>) -> R,
    pub(super) refused: fn(Error) -> E,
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
    /// Only the errors that `frees` accepts free the key, and the others are stored.
    pub fn only_if<P: Fn(&E) -> bool>(self, frees: P) -> Returns<R, T, E, P>
    where
        E: Stored,
    {
        let Self { results, open, close, refused } = self;
        Returns {
            results: Results { ok: results.ok, err: Codec::JSON, frees },
            open,
            close,
            refused,
        }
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
