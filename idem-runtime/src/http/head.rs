//! What identifies a request, kept while the request itself goes on to the handler.

use std::fmt;

use axum::extract::{MatchedPath, OriginalUri};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, COOKIE};
use axum::http::{HeaderName, HeaderValue, Method, Uri, request::Parts};
use bytes::Bytes;

use super::caller::{self, API_KEY};
use super::{fingerprint, key};
use crate::engine::Front;
use crate::front::Source;
use crate::identity::{Digest, Value};
use crate::{Error, Id, Idempotency, ambient};

pub struct Head {
    method: Method,
    /// As the client sent it, before `nest` stripped any prefix.
    uri: Uri,
    route: Option<MatchedPath>,
    headers: Vec<(HeaderName, HeaderValue)>,
    pub(super) body: Bytes,
    pub(super) layered: Option<Idempotency>,
    /// It was seen by the protecting layer, whose operations are apart from the attribute's.
    pub(super) is_layer: bool,
}

impl Head {
    /// Keeps the headers that idem reads, and those that `may_be_key` picks.
    pub(super) fn new(parts: &Parts, may_be_key: impl Fn(&HeaderName) -> bool) -> Box<Self> {
        let matters = |name: &HeaderName| {
            matches!(*name, AUTHORIZATION | CONTENT_TYPE | COOKIE)
                || may_be_key(name)
                || name == API_KEY
        };
        let headers = parts.headers.iter().filter(|(name, _)| matters(name));
        let original = parts.extensions.get::<OriginalUri>();
        Box::new(Self {
            method: parts.method.clone(),
            uri: original.map_or(&parts.uri, |original| &original.0).clone(),
            route: parts.extensions.get().cloned(),
            headers: headers.map(|(name, value)| (name.clone(), value.clone())).collect(),
            body: Bytes::new(),
            layered: parts.extensions.get().cloned().inspect(ambient::layered),
            is_layer: false,
        })
    }

    pub(super) fn has_standard_method(&self) -> bool {
        matches!(self.method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
            || self.method.is_safe()
    }

    pub(super) fn values<'h>(&'h self, name: &HeaderName) -> impl Iterator<Item = &'h [u8]> {
        self.headers.iter().filter(move |(kept, _)| kept == name).map(|(_, value)| value.as_bytes())
    }

    /// The method and the route's template, without the names of its parameters.
    pub(super) fn operation(&self) -> String {
        let mut rest = self.route.as_ref().map_or("", MatchedPath::as_str);
        let mut operation = String::with_capacity(16 + rest.len());
        operation.extend([if self.is_layer { "layer " } else { "" }, self.method.as_str(), " "]);
        while let Some((literal, tail)) = rest.split_once('{') {
            let (mark, tail) = match (tail.strip_prefix('{'), tail.split_once('}')) {
                (Some(tail), _) => ("{{", tail),
                (None, Some((name, tail))) => {
                    (if name.starts_with('*') { "{*}" } else { "{}" }, tail)
                }
                (None, None) => ("{", tail),
            };
            operation.extend([literal, mark]);
            rest = tail;
        }
        operation + rest
    }
}

impl Source for Head {
    fn front(&self) -> Front {
        Front::Handler
    }

    fn header(&self, name: &str) -> Result<Value<'_>, Error> {
        let headers =
            self.headers.iter().filter(|(kept, _)| kept.as_str().eq_ignore_ascii_case(name));
        key::read(headers.map(|(_, value)| value.as_bytes())).map(Value::string)
    }

    fn credentials(&self, id: Id) -> Digest {
        caller::credentials(id, self)
    }

    fn fingerprint(&self, json_depth: usize) -> Result<Digest, Error> {
        let content_type = self.values(&CONTENT_TYPE).next();
        fingerprint::request(&self.method, &self.uri, content_type, &self.body, json_depth)
    }
}

/// A head holds credentials, so it is never printed.
impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head").finish_non_exhaustive()
    }
}
