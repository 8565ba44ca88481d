//! The digest of what a request asked, and of where it went.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::content;
use super::head::Head;
use super::headers::Role;
use super::ignored::Ignored;
use crate::Error;
use crate::call::{Call, options::Fingerprint};
use crate::engine::Format;
use crate::framework::Parameters;
use crate::identity::json::Equality;
use crate::identity::{Digest, Hasher};

pub(super) fn digest(head: &Head, call: &Call<'_>) -> Result<Digest, Error> {
    let options = call.options;
    let mut hasher = Hasher::default();
    if options.name.is_none() {
        hash_place(&mut hasher, head, Ignored::of(call.idem));
    }
    if !matches!(options.fingerprint, Fingerprint::Request) {
        hasher.field(options.fingerprint.digest(Format::Two, Equality::Numeric)?);
        return Ok(hasher.finish());
    }

    if options.name.is_some() {
        hash_parameters(hasher.field(head.operation_method()), head);
    }
    // As options, since comparing two empty strings makes some processors stall on their dangling pointers.
    let queries =
        [&head.sent, &head.routed].map(|uri| uri.query().filter(|query| !query.is_empty()));
    let distinct = if queries[0] == queries[1] { &queries[..1] } else { &queries };
    hasher.count(distinct.len());
    for query in distinct {
        content::hash_fields(&mut hasher, query.unwrap_or_default().as_bytes());
    }
    let modifiers = head.headers.with(Role::Modifier);
    hasher.count(modifiers.clone().count());
    for (name, value) in modifiers {
        hasher.field(name).field(value);
    }
    let json_depth = call.idem.engine().limits.json_depth;
    content::hash(&mut hasher, head.headers.content_type(), &head.body, json_depth, Format::Two)?;
    Ok(hasher.finish())
}

/// The host, the path as sent and the path as routed. The method and the route are in the id.
fn hash_place(hasher: &mut Hasher, head: &Head, ignored: &Ignored) {
    let hosts = head.headers.hosts(ignored);
    hasher.count(hosts.clone().count());
    for host in hosts {
        hasher.field(host);
    }
    hash_path(hasher, head.sent.path());
    hash_parameters(hasher, head);
    hasher.field(head.mount.as_ref().map_or("", |mount| mount.as_str()));
    // Nesting only strips a prefix, and must not make a route differ from the same one written flat.
    let routed = head.routed.path();
    let is_rewritten =
        !head.sent.path().trim_end_matches('/').ends_with(routed.trim_end_matches('/'));
    hasher.field(if is_rewritten { routed } else { "" });
}

/// The values that the route captured. With no route, the whole path counts as one.
fn hash_parameters(hasher: &mut Hasher, head: &Head) {
    let values = || head.parameters.iter().flat_map(Parameters::values);
    hasher.count(values().count());
    for value in values() {
        hasher.field(value);
    }
    if head.is_matched {
        hasher.count(0);
    } else {
        hash_path(hasher, head.routed.path());
    }
}

pub(super) fn hash_path(hasher: &mut Hasher, path: &str) {
    hasher.count(path.split('/').count());
    for segment in path.split('/') {
        hasher.field(Cow::from(percent_decode_str(segment)));
    }
}
