//! Telling callers apart where no `scope` names them: by everything that is not known to be harmless.

use super::headers::{Headers, Role};
use super::ignored::BUILT_IN;
use crate::Id;
use crate::front::{Input, Key};
use crate::identity::{ANY, Digest, Hasher};

/// A digest of what is bound, salted with the record's id so that equal credentials cannot be
/// spotted across records.
pub(super) fn digest(headers: &Headers, input: &Input<'_, '_>, id: Id) -> Digest {
    let mut bound = bound(headers, input).peekable();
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

/// The names of what is bound, and no value, as a list for people.
pub(super) fn names(headers: &Headers, input: &Input<'_, '_>) -> String {
    const MOST: usize = 50;
    let name = |(role, name, value): (Role, &[u8], &[u8])| match role {
        Role::Host => "host".to_owned(),
        // With no `=`, what looks like a name is the cookie's value.
        Role::Cookie if name == value => "a cookie with no name".to_owned(),
        Role::Cookie => format!("cookie {}", name.escape_ascii()),
        _ => name.escape_ascii().to_string(),
    };
    let mut names: Vec<_> = bound(headers, input).map(name).take(MOST).collect();
    names.dedup();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}

fn bound<'h>(
    headers: &'h Headers,
    input: &'h Input<'_, '_>,
) -> impl Iterator<Item = (Role, &'h [u8], &'h [u8])> {
    let added = &input.idem.0.ignored;
    let is_key = |name: &[u8]| matches!(&input.options.key, Key::Header(key) if name.eq_ignore_ascii_case(key.as_bytes()));
    let hosts = headers.hosts(added).map(|host| (Role::Host, host, &b""[..]));
    let credentials = (headers.with(Role::Credential))
        .filter(move |(name, _)| !is_key(name) && !added.headers.contains(name))
        .map(|(name, value)| (Role::Credential, name, value));
    let cookies = (headers.with(Role::Cookie))
        .filter(|(name, _)| !BUILT_IN.cookies.contains(name) && !added.cookies.contains(name))
        .map(|(name, cookie)| (Role::Cookie, name, cookie));
    hosts.chain(credentials).chain(cookies)
}
