//! The application's values, as they identify a call: keys, scopes, locks and fingerprints.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::json::{self, Equality};
use super::sorted::Sorted;
use super::{Caller, Digest, Hasher, Id, Shape};

/// Why a value cannot identify a call.
#[derive(Clone, Debug)]
pub enum ValueError {
    TooDeep { limit: usize },
    Unserializable(Arc<dyn std::error::Error + Send + Sync>),
}

impl ValueError {
    fn unserializable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Unserializable(cause.into().into())
    }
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

    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self, ValueError> {
        let mut json = Self::with_capacity(64);
        json.write(value).map(|()| json)
    }

    /// Appends `value`, which must come out the same every time.
    pub(crate) fn write<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), ValueError> {
        // A value that has no shape fails as JSON too, with a better message.
        self.needs_nulls |= Shape::of(value).is_ok_and(|shape| shape.has_null_variant);
        serde_json::to_writer(&mut self.text, &Sorted(value)).map_err(ValueError::unserializable)
    }

    pub(crate) fn digest(&self, equality: Equality) -> Result<Digest, ValueError> {
        let equality = if self.needs_nulls { Equality::Numeric } else { equality };
        let canonical = json::canonical(&self.text, json::MAX_DEPTH, equality)?;
        let text = canonical.as_ref().map_or(&self.text, |canonical| &canonical.bytes);
        Ok(Hasher::default().field(text).finish())
    }

    /// Format 1 hashed a fingerprint's value as it does a key.
    pub(crate) fn format_1_digest(&self) -> Result<Digest, ValueError> {
        Ok(Value::of_json(self.text.clone())?.add_to(&mut Hasher::default()).finish())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Json").finish_non_exhaustive()
    }
}

/// A key, scope or lock in canonical form: a string's own text, or else canonical JSON.
#[derive(Clone, PartialEq, Eq, Hash)]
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

    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self, ValueError> {
        Self::of_json(serde_json::to_vec(&Sorted(value)).map_err(ValueError::unserializable)?)
    }

    fn of_json(mut written: Vec<u8>) -> Result<Self, ValueError> {
        if written.starts_with(b"\"") {
            let text = if written.contains(&b'\\') {
                serde_json::from_slice(&written).map_err(ValueError::unserializable)?
            } else {
                written.pop();
                written.remove(0);
                String::from_utf8(written).map_err(ValueError::unserializable)?
            };
            return Ok(Self::string(text));
        }
        let (bytes, blank) = match json::canonical(&written, json::MAX_DEPTH, Equality::Written)? {
            Some(canonical) => (canonical.bytes, canonical.has_blank),
            None => (written, false),
        };
        let text = String::from_utf8(bytes).map_err(ValueError::unserializable)?;
        Ok(Self { text: text.into(), is_string: false, blank })
    }

    /// 128 random bits, in hexadecimal.
    pub(crate) fn random() -> Self {
        Self::string(Id::random().to_string())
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

    pub(crate) fn into_owned(self) -> Value<'static> {
        Value { text: Cow::Owned(self.text.into_owned()), ..self }
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn into_text(self) -> String {
        self.text.into_owned()
    }

    pub(crate) fn add_to<'h>(&self, hasher: &'h mut Hasher) -> &'h mut Hasher {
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
    use crate::identity::Scope;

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
