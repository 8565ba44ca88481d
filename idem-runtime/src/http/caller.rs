//! Telling callers apart.

use axum::body::{Body, Bytes};
use axum::extract::{
    Form, Json, MatchedPath, Multipart, NestedPath, OriginalUri, Path, Query, RawForm,
    RawPathParams, RawQuery, State,
};
use axum::http::header::{AUTHORIZATION, COOKIE};
use axum::http::{HeaderName, Method, Uri, Version};
use bytes::BytesMut;

use super::head::Head;
use crate::Id;
use crate::identity::{ANY, Digest, Hasher};

pub(super) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// A digest of the request's credentials, salted with the record's id so that equal credentials
/// cannot be spotted across records.
pub(super) fn credentials(id: Id, head: &Head) -> Digest {
    let names = [AUTHORIZATION, API_KEY, COOKIE];
    let [authorization, api_keys, cookies] = names.each_ref().map(|name| head.values(name));
    // HTTP/2 may split cookies over several headers, and clients order them as they like.
    let cookies = cookies.flat_map(|value| value.split(|byte| *byte == b';'));
    let mut cookies: Vec<_> =
        cookies.map(<[u8]>::trim_ascii).filter(|cookie| !cookie.is_empty()).collect();
    cookies.sort_by_key(|cookie| cookie.split(|byte| *byte == b'=').next());

    let mut credentials = (authorization.map(|value| (0, value)))
        .chain(api_keys.map(|value| (1, value)))
        .chain(cookies.into_iter().map(|cookie| (2, cookie)))
        .peekable();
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
