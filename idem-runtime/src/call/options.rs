//! What the application asked for: an attribute's options, or a builder's.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::any::TypeId;
use std::borrow::Cow;

use crate::engine::{Format, Policy};
use crate::identity::json::Equality;
use crate::identity::{ANY, Digest, Json, Scope, Value};
use crate::{Error, Idempotency};

/// An expression's value, which may have failed to serialize.
pub type Evaluated = Result<Value<'static>, Error>;

pub(crate) fn evaluate(value: &(impl serde::Serialize + ?Sized)) -> Evaluated {
    Ok(Value::of(value)?)
}

/// An attribute's options, with their expressions evaluated.
#[derive(Debug)]
pub struct Options {
    pub key: Key,
    pub is_token: bool,
    pub scope: Result<Scope, Error>,
    pub fingerprint: Fingerprint,
    pub lock: Option<Evaluated>,
    pub note: Option<Evaluated>,
    pub optional: bool,
    /// `false` under `replay = never`.
    pub replays: bool,
    pub takes_attempt: bool,
    pub name: Option<&'static str>,
    pub store: Option<Idempotency>,
    pub transaction: Option<TypeId>,
    pub policy: Policy,
}

#[derive(Debug)]
pub enum Key {
    /// The header's name, as the application spells it.
    Header(Cow<'static, str>),
    Value(Evaluated),
}

#[derive(Debug)]
pub enum Fingerprint {
    Request,
    None,
    Value(Result<Json, Error>),
}

impl Fingerprint {
    /// The digest of its value, if it has one.
    pub(crate) fn digest(&self, format: Format, equality: Equality) -> Result<Digest, Error> {
        let Self::Value(value) = self else { return Ok(ANY) };
        let value = value.as_ref().map_err(Error::clone)?;
        Ok(match format {
            Format::One => value.format_1_digest()?,
            Format::Two => value.digest(equality)?,
        })
    }
}

impl Options {
    pub(crate) fn new(key: Key) -> Self {
        Self {
            key,
            is_token: false,
            scope: Ok(Scope::Global),
            fingerprint: Fingerprint::None,
            lock: None,
            note: None,
            optional: false,
            replays: true,
            takes_attempt: false,
            name: None,
            store: None,
            transaction: None,
            policy: Policy::DEFAULT,
        }
    }
}

impl Key {
    pub const fn header(name: &'static str) -> Self {
        Self::Header(Cow::Borrowed(name))
    }

    pub(crate) fn missing(&self) -> Error {
        let place = match self {
            Self::Header(name) => format!("the {name} header"),
            Self::Value(_) => "the field that this operation takes it from".to_owned(),
        };
        Error::KeyMissing { place }
    }
}
