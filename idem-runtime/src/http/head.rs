//! What identifies a request, kept while the request itself goes on to the handler.

use std::fmt;
use std::ops::Range;

use axum::extract::{MatchedPath, OriginalUri, Request};
use axum::http::Method;
use bytes::Bytes;

use super::caller::{self, Credential};
use super::fingerprint::{self, Target};
use super::key;
use crate::engine::Front;
use crate::front::Source;
use crate::identity::{Digest, Value};
use crate::{Error, Id, Idempotency, ambient};

pub struct Head {
    method: Method,
    /// The method and the route's template, without the names of its parameters.
    pub(super) operation: String,
    /// What the ranges index. A copy is cheaper than a share in each one's own buffer.
    text: Vec<u8>,
    /// As the client sent it, before `nest` stripped any prefix.
    path: Range<usize>,
    query: Range<usize>,
    content_type: Option<Range<usize>>,
    credentials: Vec<(Credential, Range<usize>)>,
    /// The name and value of each header that may be the key.
    keys: Vec<[Range<usize>; 2]>,
    pub(super) body: Bytes,
    pub(super) layered: Option<Idempotency>,
}

impl Head {
    /// Keeps the headers that idem reads, and any whose name is as long as the key header's.
    pub(super) fn new(request: &Request, key_length: usize) -> Box<Self> {
        let mut text = Vec::with_capacity(256);
        let mut keep = |bytes: &[u8]| {
            text.extend_from_slice(bytes);
            text.len() - bytes.len()..text.len()
        };
        let (mut content_type, mut credentials, mut keys) = (None, Vec::new(), Vec::new());
        for (name, value) in request.headers() {
            let (name, value) = (name.as_str(), value.as_bytes());
            match name {
                "content-type" => _ = content_type.get_or_insert_with(|| keep(value)),
                "authorization" => credentials.push((Credential::Authorization, keep(value))),
                "x-api-key" => credentials.push((Credential::ApiKey, keep(value))),
                "cookie" => credentials.push((Credential::Cookie, keep(value))),
                _ => {}
            }
            if name.len() == key_length {
                keys.push([keep(name.as_bytes()), keep(value)]);
            }
        }
        let (method, extensions) = (request.method(), request.extensions());
        let uri = extensions.get().map_or(request.uri(), |OriginalUri(original)| original);
        Box::new(Self {
            method: method.clone(),
            operation: operation(method, extensions.get().map_or("", MatchedPath::as_str)),
            path: keep(uri.path().as_bytes()),
            query: keep(uri.query().unwrap_or_default().as_bytes()),
            text,
            content_type,
            credentials,
            keys,
            body: Bytes::new(),
            layered: extensions.get().cloned().inspect(ambient::layered),
        })
    }

    pub(super) fn has_standard_method(&self) -> bool {
        matches!(self.method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
            || self.method.is_safe()
    }

    fn get(&self, range: &Range<usize>) -> &[u8] {
        &self.text[range.clone()]
    }
}

fn operation(method: &Method, route: &str) -> String {
    let mut operation = String::with_capacity(16 + route.len());
    operation.push_str(method.as_str());
    operation.push(' ');
    let mut rest = route;
    while let Some(at) = rest.bytes().position(|byte| byte == b'{') {
        let (literal, tail) = (&rest[..at], &rest[at + 1..]);
        let (mark, tail) = match (tail.strip_prefix('{'), tail.split_once('}')) {
            (Some(tail), _) => ("{{", tail),
            (None, Some((name, tail))) => (if name.starts_with('*') { "{*}" } else { "{}" }, tail),
            (None, None) => ("{", tail),
        };
        operation.extend([literal, mark]);
        rest = tail;
    }
    operation + rest
}

impl Source for Head {
    fn front(&self) -> Front {
        Front::Handler
    }

    fn header(&self, name: &str) -> Result<Value<'_>, Error> {
        let is_key = |[kept, _]: &&[_; 2]| self.get(kept).eq_ignore_ascii_case(name.as_bytes());
        key::read(self.keys.iter().filter(is_key).map(|[_, key]| self.get(key))).map(Value::string)
    }

    fn credentials(&self, id: Id) -> Digest {
        caller::digest(id, self.credentials.iter().map(|(kind, value)| (*kind, self.get(value))))
    }

    fn fingerprint(&self, json_depth: usize) -> Result<Digest, Error> {
        let (method, path, query) = (&self.method, self.get(&self.path), self.get(&self.query));
        let content_type = self.content_type.as_ref().map_or(&[][..], |range| self.get(range));
        fingerprint::request(&Target { method, path, query }, content_type, &self.body, json_depth)
    }
}

/// A head holds credentials, so it is never printed.
impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head").finish_non_exhaustive()
    }
}
