//! What identifies a request, kept while the request itself goes on to the handler.

use std::fmt;

use axum::extract::{MatchedPath, OriginalUri};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, COOKIE};
use axum::http::{HeaderName, HeaderValue, Method, Uri, request::Parts};
use bytes::Bytes;

use super::caller::API_KEY;
use crate::{Idempotency, ambient};

pub struct Head {
    pub(super) method: Method,
    /// As the client sent it, before `nest` stripped any prefix.
    pub(super) uri: Uri,
    route: Option<MatchedPath>,
    headers: Vec<(HeaderName, HeaderValue)>,
    pub(super) body: Bytes,
    pub(super) layered: Option<Idempotency>,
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
        })
    }

    pub(super) fn values<'h>(&'h self, name: &HeaderName) -> impl Iterator<Item = &'h [u8]> {
        self.headers.iter().filter(move |(kept, _)| kept == name).map(|(_, value)| value.as_bytes())
    }

    /// The method and the route's template, without the names of its parameters.
    pub(super) fn operation(&self) -> String {
        let mut rest = self.route.as_ref().map_or("", MatchedPath::as_str);
        let mut operation = String::with_capacity(8 + rest.len());
        operation.extend([self.method.as_str(), " "]);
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

/// A head holds credentials, so it is never printed.
impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head").finish_non_exhaustive()
    }
}
