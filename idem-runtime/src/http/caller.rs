//! Telling callers apart where no `scope` names them: by everything that is not known to be harmless.

use super::headers::{Headers, Role};
use super::ignored::{BUILT_IN, Ignored};
use crate::Id;
use crate::call::{Call, options::Key};
use crate::identity::Caller;
use crate::identity::{ANY, Digest, Hasher};

/// A digest of what is bound, salted with the record's id so that equal credentials cannot be
/// spotted across records.
pub(super) fn digest(headers: &Headers, call: &Call<'_>, id: Id) -> Digest {
    let mut bound = bound(headers, call).peekable();
    if bound.peek().is_none() {
        return ANY;
    }
    let mut hasher = Hasher::default();
    hasher.field(id.as_bytes());
    for (role, name, value) in bound {
        match role {
            Role::Host => hasher.count(0).field(name),
            Role::Cookie => hasher.count(2).field(value),
            _ => hasher.count(1).field(name).field(value),
        };
    }
    hasher.finish()
}

/// Whose share of each limit a request takes. Unlike the digest, it is known before the key is, and a
/// caller who signs in with `Authorization` cannot escape it by adding headers.
pub(super) fn for_limits(headers: &Headers, added: &Ignored) -> Caller {
    let credentials = headers.with(Role::Credential);
    if let Some(authorization) = credentials.clone().find(|(name, _)| *name == b"authorization") {
        return Caller::of([authorization]);
    }
    let may_be_key = |name: &[u8]| headers.with(Role::PossibleKey).any(|(key, _)| key == name);
    let credentials =
        credentials.filter(|(name, _)| !may_be_key(name) && !added.headers.contains(name));
    Caller::of(credentials.chain(cookies(headers, added)))
}

fn cookies<'h>(
    headers: &'h Headers,
    added: &'h Ignored,
) -> impl Iterator<Item = (&'h [u8], &'h [u8])> {
    let is_bound = |name: &[u8]| !BUILT_IN.cookies.contains(name) && !added.cookies.contains(name);
    headers.with(Role::Cookie).filter(move |(name, _)| is_bound(name))
}

/// The names of what is bound, and no value, as a list for people.
pub(super) fn names(headers: &Headers, call: &Call<'_>) -> String {
    const MOST: usize = 50;
    let name = |(role, name, value): (Role, &[u8], &[u8])| match role {
        Role::Host => "host".to_owned(),
        // With no `=`, what looks like a name is the cookie's value.
        Role::Cookie if name == value => "a cookie with no name".to_owned(),
        Role::Cookie => format!("cookie {}", name.escape_ascii()),
        _ => name.escape_ascii().to_string(),
    };
    let mut names: Vec<_> = bound(headers, call).map(name).take(MOST).collect();
    names.dedup();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}

fn bound<'h>(
    headers: &'h Headers,
    call: &'h Call<'_>,
) -> impl Iterator<Item = (Role, &'h [u8], &'h [u8])> {
    let added = Ignored::of(call.idem);
    let is_key = |name: &[u8]| matches!(&call.options.key, Key::Header(key) if name.eq_ignore_ascii_case(key.as_bytes()));
    let hosts = headers.hosts(added).map(|host| (Role::Host, host, &b""[..]));
    let credentials = (headers.with(Role::Credential))
        .filter(move |(name, _)| !is_key(name) && !added.headers.contains(name))
        .map(|(name, value)| (Role::Credential, name, value));
    let cookies = cookies(headers, added).map(|(name, cookie)| (Role::Cookie, name, cookie));
    hosts.chain(credentials).chain(cookies)
}
