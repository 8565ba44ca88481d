//! The request headers that idem compares, copied and sorted by what they are for.

use std::net::Ipv4Addr;
use std::ops::Range;

use http::request::Parts;

use super::ignored::{BUILT_IN, Ignored};

/// What a header, or a part of one, tells idem.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Its name is as long as the key header's.
    PossibleKey,
    /// A host that the request was sent to, in lower case and without its port.
    Host,
    /// Nothing is known of it, so it may say who is calling.
    Credential,
    /// One cookie. Its value is the whole `name=value`.
    Cookie,
    ContentType,
    /// It changes what the request asks for, as `If-Match` does.
    Modifier,
    AcceptEncoding,
    /// What logs or traces know the request by. Its name is its rank, so the best comes first.
    RequestId,
}

struct Header {
    role: Role,
    name: Range<usize>,
    value: Range<usize>,
}

/// In order of role and name. Headers of one name keep their order.
pub(crate) struct Headers {
    /// What the ranges index. A copy is cheaper than a share in each header's own buffer.
    text: Vec<u8>,
    list: Vec<Header>,
}

impl Headers {
    pub(super) fn new(request: &Parts, key_length: usize) -> Self {
        let mut headers = Self { text: Vec::with_capacity(512), list: Vec::with_capacity(8) };
        if let Some(host) = request.uri.host() {
            headers.add_host(host.as_bytes());
        }
        for (name, value) in &request.headers {
            if name.as_str().len() == key_length {
                headers.add(Role::PossibleKey, name.as_ref(), value.as_bytes());
            }
            headers.classify(name.as_ref(), value.as_bytes());
        }
        let Self { text, list } = &mut headers;
        list.sort_by_key(|header| (header.role, &text[header.name.clone()]));
        headers
    }

    fn classify(&mut self, name: &[u8], value: &[u8]) {
        match name {
            b"content-type" => self.add(Role::ContentType, b"", value),
            b"accept-encoding" => self.add(Role::AcceptEncoding, b"", value),
            b"x-request-id" | b"request-id" => self.add(Role::RequestId, b"1", value),
            // `version-trace-parent-flags`
            b"traceparent" => self.add(Role::RequestId, b"2", value.get(3..35).unwrap_or_default()),
            b"x-correlation-id" | b"x-amzn-trace-id" | b"x-cloud-trace-context" | b"cf-ray" => {
                self.add(Role::RequestId, b"3", value);
            }
            b"authorization" => self.add(Role::Credential, name, value),
            b"host" | b"x-forwarded-host" | b"x-original-host" => {
                items(value, b",").for_each(|host| self.add_host(host));
            }
            b"forwarded" => parameters(value, b"host=").for_each(|host| self.add_host(host)),
            // A signature is new on each attempt, but the id of its key names the caller.
            b"signature" | b"signature-input" => {
                parameters(value, b"keyid=").for_each(|id| self.add(Role::Credential, name, id));
            }
            // HTTP/2 may split cookies over several headers, and clients order them as they like.
            b"cookie" => {
                for cookie in items(value, b";") {
                    let name = cookie.split(|byte| *byte == b'=').next().unwrap_or_default();
                    self.add(Role::Cookie, name, cookie);
                }
            }
            b"if"
            | b"if-match"
            | b"if-none-match"
            | b"if-modified-since"
            | b"if-unmodified-since"
            | b"if-range"
            | b"range"
            | b"content-range"
            | b"content-encoding"
            | b"prefer"
            | b"x-http-method-override"
            | b"x-http-method"
            | b"x-method-override" => {
                self.add(Role::Modifier, name, value);
            }
            _ if BUILT_IN.headers.contains(name) => {}
            _ => self.add(Role::Credential, name, value),
        }
    }

    /// An IP address or `localhost` counts as no host: it differs between the processes of a service.
    fn add_host(&mut self, authority: &[u8]) {
        let host = authority.split(|byte| *byte == b':').next().unwrap_or_default();
        let host = host.strip_suffix(b".").unwrap_or(host);
        let is_address = host.starts_with(b"[")
            || str::from_utf8(host).is_ok_and(|host| host.parse::<Ipv4Addr>().is_ok());
        if !host.is_empty() && !is_address && !host.eq_ignore_ascii_case(b"localhost") {
            let start = self.text.len();
            self.add(Role::Host, host, b"");
            self.text[start..].make_ascii_lowercase();
        }
    }

    fn add(&mut self, role: Role, name: &[u8], value: &[u8]) {
        let start = self.text.len();
        let middle = start + name.len();
        self.text.extend_from_slice(name);
        self.text.extend_from_slice(value);
        self.list.push(Header { role, name: start..middle, value: middle..self.text.len() });
    }

    /// The name and value of each header with this role.
    pub(super) fn with(&self, role: Role) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        let headers = self.list.iter().filter(move |header| header.role == role);
        headers.map(|header| (&self.text[header.name.clone()], &self.text[header.value.clone()]))
    }

    /// Each host once, since a proxy may repeat `Host` in `X-Forwarded-Host`. There are none if the
    /// application ignores `host`.
    pub(super) fn hosts(&self, added: &Ignored) -> impl Iterator<Item = &[u8]> + Clone {
        let mut last = None;
        let counts = !added.headers.contains(b"host");
        let hosts = self.with(Role::Host).map(|(host, _)| host);
        hosts.filter(move |host| counts && last.replace(*host) != Some(*host))
    }

    pub(super) fn content_type(&self) -> &[u8] {
        self.with(Role::ContentType).next().map_or(b"", |(_, value)| value)
    }
}

/// The items of a list in a header, trimmed, and without the empty ones.
pub(super) fn items<'h>(value: &'h [u8], separators: &[u8]) -> impl Iterator<Item = &'h [u8]> {
    let items = value.split(|byte| separators.contains(byte)).map(<[u8]>::trim_ascii);
    items.filter(|item| !item.is_empty())
}

/// The value of each parameter that starts with `start`, in any case, without its quotes.
fn parameters<'h>(value: &'h [u8], start: &[u8]) -> impl Iterator<Item = &'h [u8]> {
    items(value, b",;").filter_map(|parameter| {
        let (name, value) = parameter.split_at_checked(start.len())?;
        let value = value.strip_prefix(b"\"").unwrap_or(value);
        name.eq_ignore_ascii_case(start).then(|| value.strip_suffix(b"\"").unwrap_or(value))
    })
}
