//! The digests that name a record, its caller and its request.
//!
//! Stored records depend on every byte hashed here. Golden vectors pin them.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::Serialize;
use sha2::{Digest as _, Sha256};
use twox_hash::XxHash3_128;

use crate::Error;
use crate::fairness::Caller;
use crate::json::{self, Equality};
use crate::shape::Shape;

/// The first 128 bits of a SHA-256 hash.
pub(crate) type Digest = [u8; 16];

/// Stands for a caller or a request that is not compared.
pub(crate) const ANY: Digest = [0; 16];

/// Hashes a sequence of fields, each behind its length, so that no two sequences hash alike.
#[derive(Default)]
pub(crate) struct Hasher(Sha256);

impl Hasher {
    pub(crate) fn field(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.count(bytes.len()).0.update(bytes);
        self
    }

    /// Like `field`, for the bulk of a request: over 1 KiB, its XXH3 hash stands in for the bytes.
    ///
    /// That is many times as fast, and not proof against a client who crafts two bodies that collide.
    /// Such a client would get its own first answer in place of `key_reused`, and nothing more.
    pub(crate) fn content(&mut self, bytes: &[u8]) -> &mut Self {
        if bytes.len() <= 1024 {
            return self.field(bytes);
        }
        self.count(bytes.len()).0.update(XxHash3_128::oneshot(bytes).to_be_bytes());
        self
    }

    /// Hashes a number in LEB128, which keeps short inputs within few blocks.
    pub(crate) fn count(&mut self, mut count: usize) -> &mut Self {
        while count >= 0x80 {
            self.0.update([count as u8 | 0x80]);
            count >>= 7;
        }
        self.0.update([count as u8]);
        self
    }

    pub(crate) fn finish(&mut self) -> Digest {
        let hash = self.0.finalize_reset();
        std::array::from_fn(|index| hash[index])
    }
}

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
            Scope::Value(value) => value.hash(hasher.count(2)),
        };
        Self(key.hash(&mut hasher).finish())
    }

    // No operation's name starts with a zero byte, so these share no id with a key.
    pub(crate) fn of_token(caller: &Scope, token: &Value<'_>) -> Self {
        Self::new("\0token", caller, token)
    }

    pub(crate) fn of_lock(resource: &Value<'_>) -> Self {
        Self::new("\0lock", &Scope::Global, resource)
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
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let reason = "a record's id is 32 hexadecimal digits";
        hex::FromHex::from_hex(text).map(Self).map_err(|_| Error::KeyInvalid { reason })
    }
}

/// Whose keys a call's key is among.
#[derive(Debug)]
#[doc(hidden)]
pub enum Scope {
    Global,
    Credentials,
    Value(Value<'static>),
}

/// The value of a `fingerprint`, or a function's arguments, as serde_json writes it.
#[derive(Clone)]
pub struct Json {
    pub(crate) text: Vec<u8>,
    /// Without their nulls, `Ok(())` and `Err(())` would be alike.
    needs_nulls: bool,
}

impl Json {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { text: Vec::with_capacity(bytes), needs_nulls: false }
    }

    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        let mut json = Self::with_capacity(64);
        json.write(value).map(|()| json)
    }

    /// Appends `value`, which must come out the same every time.
    pub(crate) fn write<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        // A value that has no shape fails as JSON too, with a better message.
        let shape = Shape::of(value).unwrap_or_default();
        if shape.has_hash_set {
            return Err(Error::misconfigured(
                "a `HashSet` has no fixed order, so it cannot identify a call; use a `BTreeSet`, or name the other fields",
            ));
        }
        self.needs_nulls |= shape.has_null_variant;
        serde_json::to_writer(&mut self.text, value).map_err(Error::misconfigured)
    }

    pub(crate) fn digest(&self, equality: Equality) -> Result<Digest, Error> {
        let equality = if self.needs_nulls { Equality::Numeric } else { equality };
        let canonical = json::canonical(&self.text, json::MAX_DEPTH, equality)?;
        let text = canonical.as_ref().map_or(&self.text, |canonical| &canonical.bytes);
        Ok(Hasher::default().field(text).finish())
    }

    /// Format 1 hashed a fingerprint's value as it does a key.
    pub(crate) fn format_1_digest(&self) -> Result<Digest, Error> {
        Ok(Value::of_json(self.text.clone())?.hash(&mut Hasher::default()).finish())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Json").finish_non_exhaustive()
    }
}

/// A key, scope or lock in canonical form: a string's own text, or else canonical JSON.
#[derive(Clone)]
pub struct Value<'a> {
    text: Cow<'a, str>,
    is_string: bool,
    /// It is, or contains, a null, an empty string or an empty collection.
    blank: bool,
}

impl<'a> Value<'a> {
    pub(crate) fn string(text: impl Into<Cow<'a, str>>) -> Self {
        let text = text.into();
        Self { blank: text.is_empty(), is_string: true, text }
    }

    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        Self::of_json(Json::of(value)?.text)
    }

    fn of_json(mut written: Vec<u8>) -> Result<Self, Error> {
        if written.starts_with(b"\"") {
            let text = if written.contains(&b'\\') {
                serde_json::from_slice(&written).map_err(Error::misconfigured)?
            } else {
                written.pop();
                written.remove(0);
                String::from_utf8(written).map_err(Error::misconfigured)?
            };
            return Ok(Self::string(text));
        }
        let (bytes, blank) = match json::canonical(&written, json::MAX_DEPTH, Equality::Written)? {
            Some(canonical) => (canonical.bytes, canonical.has_blank),
            None => (written, false),
        };
        let text = String::from_utf8(bytes).map_err(Error::misconfigured)?;
        Ok(Self { text: text.into(), is_string: false, blank })
    }

    /// 128 random bits, in hexadecimal.
    pub(crate) fn random() -> Self {
        Self::string(Id(rand::random()).to_string())
    }

    pub(crate) fn borrowed(&self) -> Value<'_> {
        Value { text: Cow::Borrowed(&self.text), ..*self }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.blank
    }

    /// The caller whose scope this is.
    pub(crate) fn caller(&self) -> Caller {
        Caller::of([&self.text])
    }

    pub(crate) fn into_text(self) -> String {
        self.text.into_owned()
    }

    fn hash<'h>(&self, hasher: &'h mut Hasher) -> &'h mut Hasher {
        hasher.count(self.is_string.into()).field(&*self.text)
    }
}

/// Scope values identify people, so no value is ever printed.
impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Value").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn id(scope: impl Serialize, key: impl Serialize) -> Id {
        let scope = Scope::Value(Value::of(&scope).unwrap());
        Id::new("op", &scope, &Value::of(&key).unwrap())
    }

    #[test]
    fn parts_do_not_run_together() {
        assert_ne!(id("a:b", "c"), id("a", "b:c"));
        assert_ne!(id("ab", "c"), id("a", "bc"));
        assert_ne!(id(1, "k"), id("1", "k"));
        assert_ne!(id("s", ("a", "b")), id("s", r#"["a","b"]"#));
    }

    #[test]
    fn map_order_does_not_count() {
        let map = || (0..50).map(|n| (n, n)).collect::<HashMap<_, _>>();
        assert_eq!(id("s", map()), id("s", map()));
    }

    #[test]
    fn absent_parts_are_blank() {
        fn blank(value: impl Serialize) -> bool {
            Value::of(&value).unwrap().is_blank()
        }
        assert!(blank(None::<u8>) && blank("") && blank(()) && blank([0u8; 0]));
        assert!(blank((1, None::<u8>)) && blank((1, "")) && blank(f64::NAN));
        assert!(!blank(0) && !blank(false) && !blank("null") && !blank((1, "a")));
    }

    #[test]
    fn an_id_reads_back_from_its_text() {
        let id = id("s", "k");
        assert_eq!(id.to_string().parse::<Id>().unwrap(), id);
        assert!("12".parse::<Id>().is_err());
    }
}
