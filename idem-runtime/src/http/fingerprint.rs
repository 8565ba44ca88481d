//! The digest of a request, blind to what a client may write differently on a retry.
//!
//! A body that does not parse as its media type counts byte for byte.

use std::borrow::Cow;
use std::convert::Infallible;

use axum::http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{Method, Uri};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use percent_encoding::percent_decode;

use crate::identity::{Digest, Hasher};
use crate::{Error, json};

/// How the body was read. Hashed before it, so that no form can pass for another.
enum Reading {
    Bytes,
    Json,
    Form,
    Multipart,
}

pub(crate) fn request(
    method: &Method,
    uri: &Uri,
    content_type: Option<&[u8]>,
    body: &Bytes,
    json_depth: usize,
) -> Result<Digest, Error> {
    let mut hasher = Hasher::default();
    hasher.field(method.as_str());

    let segments = || uri.path().as_bytes().split(|byte| *byte == b'/');
    hasher.count(segments().count());
    for segment in segments() {
        hasher.field(Cow::from(percent_decode(segment)));
    }
    hash_fields(&mut hasher, uri.query().unwrap_or_default().as_bytes());

    let media = MediaType::of(content_type);
    media.hash(&mut hasher);
    if media.is_json()
        && let Some(canonical) = json::canonical(body, json_depth)?
    {
        hasher.count(Reading::Json as usize).content(&canonical.bytes);
    } else if *media.essence == *b"application/x-www-form-urlencoded" {
        hash_fields(hasher.count(Reading::Form as usize), body);
    } else if let Some(parts) = media.parts(body) {
        hasher.count(Reading::Multipart as usize);
        parts.iter().fold(&mut hasher, |hasher, (_, digest)| hasher.field(digest));
    } else {
        hasher.count(Reading::Bytes as usize).content(body);
    }
    Ok(hasher.finish())
}

/// Hashes a query or form by name. Fields of one name keep their order.
fn hash_fields(hasher: &mut Hasher, encoded: &[u8]) {
    // Decoded to bytes, since lossy text would make `%FE` equal to `%FF`.
    fn decode(text: &[u8]) -> Cow<'_, [u8]> {
        if memchr::memchr2(b'+', b'%', text).is_none() {
            return text.into();
        }
        let mut decoded = Vec::with_capacity(text.len());
        for word in text.split(|byte| *byte == b'+') {
            decoded.extend(percent_decode(word).chain([b' ']));
        }
        decoded.pop();
        decoded.into()
    }

    if encoded.is_empty() {
        hasher.count(0);
        return;
    }
    let fields = encoded.split(|byte| *byte == b'&').filter(|field| !field.is_empty());
    let mut fields: Vec<_> = fields
        .map(|field| {
            let mut halves = field.splitn(2, |byte| *byte == b'=');
            (decode(halves.next().unwrap_or_default()), halves.next().unwrap_or_default())
        })
        .collect();
    fields.sort_by(|a, b| a.0.cmp(&b.0));
    hasher.count(fields.len());
    for (name, value) in fields {
        hasher.field(name).content(&decode(value));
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
    fn of(content_type: Option<&'a [u8]>) -> Self {
        let Some(header) = content_type else { return Self::default() };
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
            let (name, value) = (name.as_str().to_ascii_lowercase(), value.as_str());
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
    fn parts(&self, body: &Bytes) -> Option<Vec<(Option<String>, Digest)>> {
        let boundary =
            self.boundary.as_ref().filter(|_| self.essence.starts_with(b"multipart/"))?;
        let is_form = *self.essence == *b"multipart/form-data";
        let mut multipart =
            multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
        let mut parts = Vec::new();
        // The whole body is at hand, so the parser never has to wait.
        while let Some(part) = multipart.next_field().now_or_never()?.ok()? {
            let mut hasher = Hasher::default();
            for text in [part.name(), part.file_name()] {
                hasher.count(text.is_some().into()).field(text.unwrap_or_default());
            }
            MediaType::of(part.headers().get(CONTENT_TYPE).map(AsRef::as_ref)).hash(&mut hasher);
            let mut others: Vec<_> = (part.headers().iter())
                .filter(|(name, _)| ![CONTENT_TYPE, CONTENT_LENGTH].contains(name))
                .filter(|(name, _)| *name != CONTENT_DISPOSITION || part.name().is_none())
                .collect();
            others.sort_by_key(|(name, _)| name.as_str());
            hasher.count(others.len());
            for (name, value) in others {
                hasher.field(name).field(value);
            }
            let name = part.name().map(str::to_owned);
            parts.push((name, hasher.content(&part.bytes().now_or_never()?.ok()?).finish()));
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
        request(&Method::POST, &Uri::from_static("/"), Some(media.as_bytes()), &body.into(), 128)
            .unwrap()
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
