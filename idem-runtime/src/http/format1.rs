//! A request's digests by the rules of format 1. They decide whether a retry matches a record in
//! that format, and keys are derived from them. Golden vectors pin them.

use super::content;
use super::fingerprint::hash_path;
use super::head::Head;
use super::headers::Role;
use crate::call::{Call, options::Fingerprint};
use crate::engine::{Format, Header, Kept, Request};
use crate::identity::json::Equality;
use crate::identity::{ANY, Digest, Hasher};
use crate::store::Write;
use crate::{Error, Id};

/// Format 1 binds `Authorization`, `X-API-Key` and every cookie, and nothing else.
pub(super) fn caller(head: &Head, id: Id) -> Digest {
    let headers = head.headers.with(Role::Credential).filter_map(|(name, value)| match name {
        b"authorization" => Some((0, value)),
        b"x-api-key" => Some((1, value)),
        _ => None,
    });
    let cookies = head.headers.with(Role::Cookie).map(|(_, cookie)| (2, cookie));
    let mut credentials = headers.chain(cookies).peekable();
    if credentials.peek().is_none() {
        return ANY;
    }
    let mut hasher = Hasher::default();
    hasher.field(id.as_bytes());
    for (kind, value) in credentials {
        hasher.count(kind).field(value);
    }
    hasher.finish()
}

pub(super) fn fingerprint(head: &Head, call: &Call<'_>) -> Result<Digest, Error> {
    if !matches!(call.options.fingerprint, Fingerprint::Request) {
        return call.options.fingerprint.digest(Format::One, Equality::Written);
    }
    let mut hasher = Hasher::default();
    hasher.field(head.method.as_str());
    hash_path(&mut hasher, head.sent.path());
    content::hash_fields(&mut hasher, head.sent.query().unwrap_or_default().as_bytes());
    let json_depth = call.idem.engine().limits.json_depth;
    content::hash(&mut hasher, head.headers.content_type(), &head.body, json_depth, Format::One)?;
    Ok(hasher.finish())
}

/// Format 1 kept `HEAD` apart from `GET`. Returns whether a `HEAD` request must stay under its own
/// operation, which `call` names, because its key is in use there. If not, it closes that key to
/// processes of the last release, with a record that they cannot read.
pub(super) async fn stays_apart(call: &Call<'_>) -> Result<bool, Error> {
    let key = call.key()?;
    let Some(claimant) = call.claimant(&key)? else { return Ok(false) };
    // A token's id has no operation in it.
    if claimant.is_token {
        return Ok(true);
    }
    let closed =
        Header::bare(Request { format: Format::Two, ..Request::ANY }).empty_result(Kept::Payload);
    let close = Write::claim(claimant.id, closed, claimant.policy.lease + claimant.policy.ttl);
    Ok(call.idem.engine().write(close).await?.is_some())
}
