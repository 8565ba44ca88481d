//! What the targets in `fuzz/` check of the private parsers.

use bytes::Bytes;

use super::{content, key};
use crate::Id;
use crate::engine::{Format, Record};
use crate::identity::Hasher;
use crate::identity::json::{self, Equality};
use crate::payload::response;

/// An accepted key means the same when quoted.
pub fn key(input: &[u8]) {
    if let Ok(key) = key::parse(input) {
        let quoted = format!("\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
        assert_eq!(key::parse(quoted.as_bytes()).ok(), Some(key));
    }
}

/// What decodes is exactly a record, and no payload makes a replay panic.
pub fn record(input: &[u8]) {
    let Some(record) = Record::decode(input) else { return };
    assert_eq!(record.encode(), input);
    if let Record::Result { payload, .. } = record {
        _ = response::replay(Id::from_bytes([0; 16]), Bytes::copy_from_slice(payload));
    }
}

/// No body or media type makes a fingerprint panic, and canonical JSON means what its input did.
pub fn fingerprint(input: &[u8]) {
    let body = Bytes::copy_from_slice(input);
    for media in
        [&b"application/x-www-form-urlencoded"[..], b"multipart/form-data; boundary=b", input]
    {
        _ = content::hash(&mut Hasher::default(), media, &body, 128, Format::Two);
    }
    let numeric = |input: &[u8]| {
        let canonical = json::canonical(input, 128, Equality::NumericWithoutNulls);
        canonical.ok().flatten().map(|canonical| canonical.bytes)
    };
    if let Some(once) = numeric(input) {
        assert_eq!(numeric(&once), Some(once));
    }
    let canonical = json::canonical(input, 128, Equality::Written);
    if let Ok(value) = serde_json::from_slice::<serde_json::Value>(input) {
        let canonical =
            canonical.ok().flatten().map(|canonical| canonical.bytes).unwrap_or_default();
        assert_eq!(serde_json::from_slice(&canonical).ok(), Some(value));
    }
}
