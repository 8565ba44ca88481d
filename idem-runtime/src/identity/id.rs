//! The name of a record.

use std::fmt;
use std::str::FromStr;

use super::{Digest, Hasher, Value};

/// Names a record: a digest of operation, scope and key. It prints as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(Digest);

/// The second half of the hash whose first half is a record's id. It is never stored, so only someone
/// who has the client's key can have it.
#[derive(Clone, Copy)]
pub(crate) struct RecordSecret(pub(crate) Digest);

impl RecordSecret {
    pub(crate) fn random() -> Self {
        Self(rand::random())
    }

    /// Anyone can work out a step's id from its body's, so its secret comes from its body's secret.
    pub(crate) fn of_step(self, step: Id) -> Self {
        Self(Hasher::default().field("step").field(self.0).field(step.0).finish())
    }
}

impl fmt::Debug for RecordSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordSecret").finish_non_exhaustive()
    }
}

impl Id {
    /// The operation under which every step has its id.
    pub(crate) const STEP: &str = "idem step";
    // No operation's name starts with a zero byte, so these share no id with a key.
    pub(crate) const TOKEN: &str = "\0token";
    const LOCK: &str = "\0lock";

    pub(crate) fn new(operation: &str, scope: &Scope, key: &Value<'_>) -> Self {
        Self::with_secret(operation, scope, key).0
    }

    pub(crate) fn with_secret(
        operation: &str,
        scope: &Scope,
        key: &Value<'_>,
    ) -> (Self, RecordSecret) {
        let mut hasher = Hasher::default();
        hasher.field(operation);
        match scope {
            Scope::Global => hasher.count(0),
            Scope::Credentials => hasher.count(1),
            Scope::Value(value) => value.add_to(hasher.count(2)),
        };
        let (id, secret) = key.add_to(&mut hasher).finish_in_halves();
        (Self(id), RecordSecret(secret))
    }

    /// The key of this record's step `name`, under [`Id::STEP`] and the global scope.
    pub(crate) fn step_key(self, name: &str) -> Value<'static> {
        Value::string(format!("{self} {name}"))
    }

    pub(crate) fn of_step(self, name: &str) -> Self {
        Self::new(Self::STEP, &Scope::Global, &self.step_key(name))
    }

    pub(crate) fn of_lock(resource: &Value<'_>) -> Self {
        Self::new(Self::LOCK, &Scope::Global, resource)
    }

    pub(crate) fn random() -> Self {
        Self(rand::random())
    }

    /// The id with these bytes.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The id's bytes, for a store to key on.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }

    pub(crate) fn to_hex(self) -> [u8; 32] {
        let mut digits = [0; 32];
        // Fails only on a buffer of the wrong length.
        _ = hex::encode_to_slice(self.0, &mut digits);
        digits
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from_utf8_lossy(&self.to_hex()))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Id {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| InvalidId)
    }
}

/// The error of parsing an [`Id`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record's id is 32 hexadecimal digits")]
#[non_exhaustive]
pub struct InvalidId;

/// Whose keys a call's key is among.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub enum Scope {
    Global,
    Credentials,
    Value(Value<'static>),
}
