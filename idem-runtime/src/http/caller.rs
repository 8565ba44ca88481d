//! Telling callers apart.

use axum::body::{Body, Bytes};
use axum::extract::{
    Form, Json, MatchedPath, Multipart, NestedPath, OriginalUri, Path, Query, RawForm,
    RawPathParams, RawQuery, State,
};
use axum::http::{Method, Uri, Version};
use bytes::BytesMut;

use crate::Id;
use crate::identity::{ANY, Digest, Hasher};

/// A header that tells who is calling. Its number is hashed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Credential {
    Authorization,
    ApiKey,
    Cookie,
}

/// A digest of the request's credentials, salted with the record's id so that equal credentials
/// cannot be spotted across records.
pub(super) fn digest<'h>(id: Id, headers: impl Iterator<Item = (Credential, &'h [u8])>) -> Digest {
    let mut credentials = Vec::new();
    for (kind, value) in headers {
        if kind != Credential::Cookie {
            credentials.push((kind, &[][..], value));
            continue;
        }
        // HTTP/2 may split cookies over several headers, and clients order them as they like.
        let cookies = value.split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
        for cookie in cookies.filter(|cookie| !cookie.is_empty()) {
            let name = cookie.split(|byte| *byte == b'=').next().unwrap_or_default();
            credentials.push((kind, name, cookie));
        }
    }
    if credentials.is_empty() {
        return ANY;
    }
    credentials.sort_by_key(|(kind, name, _)| (*kind, *name));
    let mut hasher = Hasher::default();
    hasher.field(id.as_bytes());
    for (kind, _, value) in credentials {
        hasher.count(kind as usize).field(value);
    }
    hasher.finish()
}

/// Marks an extractor that cannot see who is calling.
///
/// A handler with no `scope` compiles only if all its extractors are marked. Otherwise it might
/// answer each caller differently, by something that idem does not know to compare.
///
/// Mark your own extractor if it reads nothing but the state, method, URL and body:
///
/// ```
/// struct Validated<T>(T);
///
/// impl<T> idem_runtime::CallerBlind for Validated<T> {}
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` may see who is calling, so this handler needs a `scope`",
    label = "one caller's answer could be replayed to another",
    note = "write `scope = user.id`, or any expression over the arguments, to give each caller their own keys",
    note = "or `scope = credentials`, to bind each key to the Authorization, Cookie and X-API-Key headers",
    note = "or `scope = global`, to answer anyone who has the key, as for webhooks",
    note = "if this extractor is yours and cannot tell callers apart, implement `CallerBlind` for it"
)]
pub trait CallerBlind {}

macro_rules! blind {
    ($($extractor:ident $(<$inner:ident>)?),*) => {$(
        #[diagnostic::do_not_recommend]
        impl $(<$inner>)? CallerBlind for $extractor $(<$inner>)? {}
    )*};
}

blind!(State<T>, Path<T>, Query<T>, Json<T>, Form<T>, Bytes, BytesMut, String, Body, Multipart);
blind!(
    RawForm,
    RawPathParams,
    RawQuery,
    MatchedPath,
    NestedPath,
    OriginalUri,
    Method,
    Uri,
    Version
);

#[diagnostic::do_not_recommend]
impl<T: CallerBlind> CallerBlind for Option<T> {}

#[diagnostic::do_not_recommend]
impl<T: CallerBlind, E> CallerBlind for Result<T, E> {}

macro_rules! blind_tuples {
    () => {
        #[diagnostic::do_not_recommend]
        impl CallerBlind for () {}
    };
    ($first:ident $($rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$first: CallerBlind, $($rest: CallerBlind),*> CallerBlind for ($first, $($rest),*) {}
        blind_tuples!($($rest)*);
    };
}

blind_tuples!(A B C D E F G H I J K L M N O P);
