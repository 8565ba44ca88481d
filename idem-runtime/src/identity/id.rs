//! The name of a record.

use std::fmt;
use std::str::FromStr;

use super::{Digest, Hasher, Value};

/// Names a record: a digest of operation, scope and key. It prints as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(Digest);

impl Id {
    pub(crate) fn new(operation: &str, scope: &Scope, key: &Value<'_>) -> Self {
        let mut hasher = Hasher::default();
        hasher.field(operation);
        match scope {
            Scope::Global => hasher.count(0),
            Scope::Credentials => hasher.count(1),
            Scope::Value(value) => value.add_to(hasher.count(2)),
        };
        Self(key.add_to(&mut hasher).finish())
    }

    // No operation's name starts with a zero byte, so these share no id with a key.
    pub(crate) fn of_token(caller: &Scope, token: &Value<'_>) -> Self {
        Self::new("\0token", caller, token)
    }

    pub(crate) fn of_lock(resource: &Value<'_>) -> Self {
        Self::new("\0lock", &Scope::Global, resource)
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
#[derive(Debug)]
#[doc(hidden)]
pub enum Scope {
    Global,
    Credentials,
    Value(Value<'static>),
}
