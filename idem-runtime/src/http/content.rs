//! Hashing an HTTP body, blind to what a client may write differently on a retry.
//!
//! A body that does not parse as its media type counts byte for byte.

use std::borrow::Cow;
use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};

use crate::Error;
use crate::engine::Format;
use crate::identity::json::{self, Equality};
use crate::identity::{Digest, Hasher};

/// How the body was read. Hashed before it, so that no form can pass for another.
enum Reading {
    Bytes,
    Json,
    Form,
    Multipart,
}

pub(super) fn hash(
    hasher: &mut Hasher,
    content_type: &[u8],
    body: &Bytes,
    json_depth: usize,
    format: Format,
) -> Result<(), Error> {
    let media = MediaType::of(content_type);
    media.hash(hasher);
    let equality = if format == Format::One { Equality::Written } else { Equality::Numeric };
    if media.is_json()
        && let Some(canonical) = json::canonical(body, json_depth, equality)?
    {
        hasher.count(Reading::Json as usize).content(&canonical.bytes);
    } else if *media.essence == *b"application/x-www-form-urlencoded" {
        hash_fields(hasher.count(Reading::Form as usize), body);
    } else if let Some(parts) = media.parts(body, format) {
        hasher.count(Reading::Multipart as usize);
        parts.iter().fold(hasher, |hasher, (_, digest)| hasher.field(digest));
    } else {
        hasher.count(Reading::Bytes as usize).content(body);
    }
    Ok(())
}

/// Hashes a query or form by name. Fields of one name keep their order.
pub(super) fn hash_fields(hasher: &mut Hasher, encoded: &[u8]) {
    if encoded.is_empty() {
        hasher.count(0);
        return;
    }
    let spaced: Vec<_> =
        encoded.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    // Decoded to bytes, since lossy text would make `%FE` equal to `%FF`.
    let mut text = Vec::with_capacity(spaced.len());
    let mut decode = |mut piece: &[u8]| {
        let start = text.len();
        while let Some(at) = piece.iter().position(|byte| *byte == b'%') {
            let mut byte = [b'%'];
            let digits = piece.get(at + 1..at + 3).unwrap_or_default();
            let length = hex::decode_to_slice(digits, &mut byte).map_or(1, |()| 3);
            text.extend_from_slice(&piece[..at]);
            text.extend(byte);
            piece = &piece[at + length..];
        }
        text.extend_from_slice(piece);
        start..text.len()
    };
    let mut fields = Vec::new();
    let mut start = 0;
    for end in memchr::memchr_iter(b'&', &spaced).chain([spaced.len()]) {
        let mut halves = spaced[start..end].splitn(2, |byte| *byte == b'=');
        if end > start {
            fields.push([(); 2].map(|()| decode(halves.next().unwrap_or_default())));
        }
        start = end + 1;
    }
    fields.sort_by_key(|[name, _]| &text[name.clone()]);
    hasher.count(fields.len());
    for [name, value] in fields {
        hasher.field(&text[name]).content(&text[value]);
    }
}

#[derive(Default)]
struct MediaType<'a> {
    /// Type and subtype, in lower case.
    essence: Cow<'a, [u8]>,
    /// In order of name, without the boundary or a UTF-8 charset.
    parameters: Vec<(String, String)>,
    boundary: Option<String>,
}

impl<'a> MediaType<'a> {
    fn of(header: &'a [u8]) -> Self {
        // The commonest spellings need no parser.
        if let b"application/json"
        | b"application/json; charset=utf-8"
        | b"application/json; charset=UTF-8"
        | b"application/json;charset=UTF-8" = header
        {
            return Self { essence: b"application/json".into(), ..Self::default() };
        }
        let is_plain = |byte: &u8| matches!(byte, b'a'..=b'z' | b'/' | b'-' | b'+' | b'.');
        let parsed = (!header.iter().all(is_plain))
            .then(|| str::from_utf8(header).ok()?.parse::<mime::Mime>().ok())
            .flatten();
        let Some(parsed) = parsed else {
            return Self { essence: header.into(), ..Self::default() };
        };

        let mut media = Self {
            essence: parsed.essence_str().as_bytes().to_ascii_lowercase().into(),
            ..Self::default()
        };
        for (name, value) in parsed.params() {
            let name = name.as_str().to_ascii_lowercase();
            let value = value.as_str();
            match name.as_str() {
                "boundary" => _ = media.boundary.get_or_insert_with(|| value.to_owned()),
                "charset" if value.eq_ignore_ascii_case("utf-8") => {}
                "charset" => media.parameters.push((name, value.to_ascii_lowercase())),
                _ => media.parameters.push((name, value.to_owned())),
            }
        }
        media.parameters.sort();
        media
    }

    fn hash(&self, hasher: &mut Hasher) {
        hasher.field(&self.essence).count(self.parameters.len());
        for (name, value) in &self.parameters {
            hasher.field(name).field(value);
        }
    }

    fn is_json(&self) -> bool {
        self.essence.ends_with(b"/json") || self.essence.ends_with(b"+json")
    }

    /// The name and digest of each part of a multipart body. A form's come in order of name.
    fn parts(&self, body: &Bytes, format: Format) -> Option<Vec<(Option<String>, Digest)>> {
        let boundary =
            self.boundary.as_ref().filter(|_| self.essence.starts_with(b"multipart/"))?;
        let is_form = *self.essence == *b"multipart/form-data";
        let mut multipart =
            multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
        let mut parts = Vec::new();
        // The whole body is at hand, so the parser never has to wait.
        while let Some(mut part) = multipart.next_field().now_or_never()?.ok()? {
            let mut hasher = Hasher::default();
            for text in [part.name(), part.file_name()] {
                hasher.count(text.is_some().into()).field(text.unwrap_or_default());
            }
            MediaType::of(part.headers().get(CONTENT_TYPE).map_or(b"", AsRef::as_ref))
                .hash(&mut hasher);
            // The name and file name stand for the disposition, unless it has more, such as `filename*`.
            let is_summed_up = |disposition: &[u8]| {
                let parameters = memchr::memchr_iter(b';', disposition).count();
                let known = 1 + usize::from(part.file_name().is_some());
                part.name().is_some() && (format == Format::One || parameters == known)
            };
            let mut others: Vec<_> = (part.headers().iter())
                .filter(|(name, _)| ![CONTENT_TYPE, CONTENT_LENGTH].contains(name))
                .filter(|(name, value)| {
                    *name != CONTENT_DISPOSITION || !is_summed_up(value.as_bytes())
                })
                .collect();
            others.sort_by_key(|(name, _)| name.as_str());
            hasher.count(others.len());
            for (name, value) in others {
                hasher.field(name).field(value);
            }
            let name = part.name().map(str::to_owned);
            // It also gives each part in one chunk, which spares a copy.
            let mut chunk = || part.chunk().now_or_never()?.ok();
            let (content, None) = (chunk()?.unwrap_or_default(), chunk()?) else { return None };
            parts.push((name, hasher.content(&content).finish()));
        }
        if is_form {
            parts.sort_by(|a, b| a.0.cmp(&b.0));
        }
        Some(parts)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
    use proptest::prelude::*;

    use super::*;

    fn digest(media: &str, body: Vec<u8>) -> Digest {
        let mut hasher = Hasher::default();
        hash(&mut hasher, media.as_bytes(), &body.into(), 128, Format::Two).unwrap();
        hasher.finish()
    }

    fn form<'a>(fields: impl Iterator<Item = (&'a String, &'a Vec<u8>)>, space: &str) -> Digest {
        let field = |(name, value): (_, &Vec<u8>)| {
            format!("{name}={}&", percent_encode(value, NON_ALPHANUMERIC))
        };
        let body = fields.map(field).collect::<String>().replace("%20", space);
        digest("application/x-www-form-urlencoded", body.into())
    }

    fn multipart<'a>(
        fields: impl Iterator<Item = (&'a String, &'a Vec<u8>)>,
        boundary: &str,
    ) -> Digest {
        let mut body = Vec::new();
        for (name, value) in fields {
            body.extend(
                format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n")
                    .bytes(),
            );
            body.extend(value.iter().chain(b"\r\n"));
        }
        body.extend(format!("--{boundary}--\r\n").bytes());
        digest(&format!("multipart/form-data; boundary={boundary}"), body)
    }

    fn fields() -> impl Strategy<Value = BTreeMap<String, Vec<u8>>> {
        let byte = prop::sample::select(b" +&=%\r\n-\xfe\xff".to_vec());
        prop::collection::btree_map("[ab]{1,2}", prop::collection::vec(byte, 0..3), 1..4)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn forms_match_exactly_when_their_fields_do(a in fields(), b in fields()) {
            prop_assert_eq!(form(a.iter(), "+"), form(a.iter().rev(), "%20"));
            prop_assert_eq!(form(a.iter(), "+") == form(b.iter(), "+"), a == b);
            prop_assert_eq!(multipart(a.iter(), "One"), multipart(a.iter().rev(), "two"));
            prop_assert_eq!(multipart(a.iter(), "One") == multipart(b.iter(), "One"), a == b);
        }
    }
}
