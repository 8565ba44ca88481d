//! The extractors that cannot see who is calling.

use axum::body::{Body, Bytes};
use axum::extract::{
    Form, Json, MatchedPath, Multipart, NestedPath, OriginalUri, Path, Query, RawForm,
    RawPathParams, RawQuery, State,
};
use axum::http::{Method, Uri, Version};
use bytes::BytesMut;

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
    note = "or `scope = credentials`, to bind each key to the host, headers and cookies of its first request",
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
