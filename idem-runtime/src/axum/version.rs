//! A row's version, in and out of HTTP.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use axum::http::header::{ETAG, IF_MATCH};
use axum::http::{StatusCode, request::Parts};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};

use crate::CallerBlind;
use crate::Versioned;
use crate::http::problem;

/// The version that the client last saw, from `If-Match: "7"`.
///
/// With no header, or `*`, the request gets 428. With a value that no [`ETag`] gave, it gets 412.
/// The quotes are optional, and so is the `W/` that a compressing proxy adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IfMatch(pub i64);

impl CallerBlind for IfMatch {}

impl<S: Sync> FromRequestParts<S> for IfMatch {
    type Rejection = IfMatchRejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, IfMatchRejection> {
        let tags = parts.headers.get_all(IF_MATCH).iter();
        let tags: Vec<_> = tags.map(|tag| tag.to_str().unwrap_or("?").trim()).collect();
        match tags[..] {
            [] | ["*" | ""] => Err(IfMatchRejection::Missing),
            [tag] => {
                let version = tag.trim_start_matches("W/").trim_matches('"').parse();
                version.map(Self).map_err(|_| IfMatchRejection::Invalid)
            }
            _ => Err(IfMatchRejection::Invalid),
        }
    }
}

/// Why [`IfMatch`] refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IfMatchRejection {
    /// The header is absent, empty or `*`: 428 `version_required`.
    #[error("Send the ETag that you last read in the If-Match header.")]
    Missing,
    /// It holds something that no [`ETag`] gave: 412 `version_stale`.
    #[error("If-Match must hold exactly one ETag of this resource. Read it again.")]
    Invalid,
}

impl IntoResponse for IfMatchRejection {
    fn into_response(self) -> Response {
        let (status, code) = match self {
            Self::Missing => (StatusCode::PRECONDITION_REQUIRED, "version_required"),
            Self::Invalid => (StatusCode::PRECONDITION_FAILED, "version_stale"),
        };
        problem::document(status, code, &self.to_string(), None)
    }
}

/// A version, as the `ETag` of a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ETag(pub i64);

impl IntoResponseParts for ETag {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.headers_mut().extend(format!("\"{}\"", self.0).try_into().map(|tag| (ETAG, tag)));
        Ok(parts)
    }
}

/// 204 with the new `ETag`, 412 or 404.
impl IntoResponse for Versioned {
    fn into_response(self) -> Response {
        match self {
            Self::Applied(version) => (StatusCode::NO_CONTENT, ETag(version), ()).into_response(),
            Self::Stale => {
                let detail = "This resource has changed. Read it again, and send the update under a new key.";
                problem::document(StatusCode::PRECONDITION_FAILED, "version_stale", detail, None)
            }
            Self::Missing => problem::document(
                StatusCode::NOT_FOUND,
                "not_found",
                "There is no such resource.",
                None,
            ),
        }
    }
}
