//! What identifies a request, kept while the request itself goes on to the handler.

use std::fmt;

use bytes::Bytes;
use http::{Method, Uri, request::Parts};

use super::handover::Handover;
use super::headers::{Headers, Role};
use super::ignored::Ignored;
use super::{caller, fingerprint, format1, key};
use crate::call::{Call, Source, ambient};
use crate::engine::{Buffer, Format, Front};
use crate::framework::{self, Mount, Parameters, Template};
use crate::identity::{Caller, Digest, Value};
use crate::{Error, Id, Idempotency};

#[doc(hidden)]
pub struct Head {
    pub(crate) method: Method,
    /// The method and the route's template, without the names of its parameters.
    pub(crate) operation: String,
    /// As the outermost router got it.
    pub(crate) sent: Uri,
    /// As the handler gets it, after any rewrite, and without the prefix that `nest` stripped.
    pub(crate) routed: Uri,
    /// Whether the route's template and `parameters` together give the whole path as routed.
    pub(crate) is_matched: bool,
    pub(crate) parameters: Option<Parameters>,
    /// Where a service is nested, if it has no route to say so.
    pub(crate) mount: Option<Mount>,
    pub(crate) headers: Headers,
    pub(crate) body: Bytes,
    /// Counts `body` against the limit on buffered bytes.
    pub(crate) buffer: Buffer,
    pub(crate) layered: Option<Idempotency>,
    /// From a protecting layer around this call.
    pub(crate) handover: Option<Handover>,
}

impl Head {
    pub(crate) fn new(request: &mut Parts, key_length: usize, is_optional: bool) -> Box<Self> {
        let route = framework::template(&request.extensions).map(Template::as_str);
        let operation = operation(operation_method(&request.method), route.unwrap_or_default());
        let has_route = route.is_some();
        let is_literal = route.is_some_and(|route| !route.contains('{'));
        let parameters = if is_literal { None } else { Parameters::of(request) };
        let extensions = &request.extensions;
        Box::new(Self {
            method: request.method.clone(),
            operation,
            sent: framework::original_uri(request).clone(),
            routed: request.uri.clone(),
            is_matched: is_literal || (has_route && parameters.is_some()),
            parameters,
            mount: if has_route { None } else { framework::mount(extensions).cloned() },
            headers: Headers::new(request, key_length),
            body: Bytes::new(),
            buffer: Buffer::default(),
            handover: Handover::reach(extensions, is_optional).cloned(),
            layered: ambient::scoped().or_else(|| extensions.get().cloned()),
        })
    }

    pub(crate) fn operation_method(&self) -> &str {
        operation_method(&self.method)
    }

    /// `operation`, for metrics. A client can make up methods, and must not make up labels.
    pub(super) fn label<'o>(&self, operation: &'o str) -> &'o str {
        let is_standard =
            matches!(self.method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
                || self.method.is_safe();
        if is_standard { operation } else { "other" }
    }
}

/// axum serves `HEAD` with the `GET` handler, so the two must share their keys.
fn operation_method(method: &Method) -> &str {
    if method == Method::HEAD { "GET" } else { method.as_str() }
}

fn operation(method: &str, route: &str) -> String {
    let mut operation = String::with_capacity(16 + route.len());
    operation.push_str(method);
    operation.push(' ');
    let mut rest = route;
    while let Some(at) = rest.bytes().position(|byte| byte == b'{') {
        let literal = &rest[..at];
        let tail = &rest[at + 1..];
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

    fn label<'c>(&self, call: &Call<'c>) -> &'c str {
        call.options.name.unwrap_or_else(|| Head::label(self, call.operation))
    }

    fn request_id(&self) -> Option<&str> {
        str::from_utf8(self.headers.with(Role::RequestId).next()?.1).ok()
    }

    fn header(&self, name: &str) -> Result<Option<Value<'_>>, Error> {
        let keys = self.headers.with(Role::PossibleKey);
        let keys = keys.filter(|(kept, _)| kept.eq_ignore_ascii_case(name.as_bytes()));
        Ok(key::read(keys.map(|(_, key)| key))?.map(Value::string))
    }

    fn caller(&self, call: &Call<'_>) -> Caller {
        caller::for_limits(&self.headers, Ignored::of(call.idem))
    }

    fn credentials(&self, call: &Call<'_>, format: Format, id: Id) -> Digest {
        match format {
            Format::One => format1::caller(self, id),
            Format::Two => caller::digest(&self.headers, call, id),
        }
    }

    fn fingerprint(&self, call: &Call<'_>, format: Format) -> Result<Digest, Error> {
        match format {
            Format::One => format1::fingerprint(self, call),
            Format::Two => fingerprint::digest(self, call),
        }
    }
}

/// A head holds credentials, so it is never printed.
impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head").finish_non_exhaustive()
    }
}
