//! How a handler says that nothing happened.

use crate::framework::{IntoResponse, Response};

/// A response that frees its key, because the body has had no effect. A retry runs the body again,
/// and may be a corrected request, unless a crash, a rollback or an earlier attempt has
/// [bound the key](crate::Attempt::derive_key). Under `transaction` it also rolls back.
///
/// Return it from a handler, or use it in an error type's `IntoResponse`:
///
/// ```
/// use http::StatusCode;
/// use axum::response::{IntoResponse, Response};
/// use idem_runtime::NoEffect;
///
/// enum PayError {
///     /// The provider was never asked.
///     NoConnection,
///     /// It may have charged.
///     TimedOut,
/// }
///
/// impl IntoResponse for PayError {
///     fn into_response(self) -> Response {
///         match self {
///             Self::NoConnection => NoEffect(StatusCode::SERVICE_UNAVAILABLE).into_response(),
///             Self::TimedOut => StatusCode::GATEWAY_TIMEOUT.into_response(),
///         }
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NoEffect<R>(pub R);

/// The extension by which such a response is known.
#[derive(Clone, Copy)]
pub(super) struct Marker;

impl<R: IntoResponse> IntoResponse for NoEffect<R> {
    fn into_response(self) -> Response {
        let mut response = self.0.into_response();
        response.extensions_mut().insert(Marker);
        response
    }
}
