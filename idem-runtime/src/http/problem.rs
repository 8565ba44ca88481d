//! Refusals as HTTP responses.

use std::sync::Arc;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};

use crate::{Error, Idempotency};

pub(crate) type Render = Arc<dyn Fn(Problem) -> Response + Send + Sync>;

/// A refusal. As a response it is RFC 9457 `application/problem+json`.
#[derive(Clone, Debug)]
pub struct Problem(Error);

impl Problem {
    /// What went wrong. Its `code` and its text are meant for the client.
    pub fn error(&self) -> &Error {
        &self.0
    }

    /// The status that idem answers with.
    pub fn status(&self) -> StatusCode {
        match self.0 {
            Error::KeyMissing { .. } | Error::KeyInvalid { .. } | Error::TooDeep { .. } => {
                StatusCode::BAD_REQUEST
            }
            Error::InProgress(_) => StatusCode::CONFLICT,
            Error::NotReplayable { .. } => StatusCode::GONE,
            Error::KeyReused(_) | Error::CallerMismatch(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::OutcomeUnknown(_) | Error::RecordUnreadable(_) | Error::Misconfigured(_) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Error::StoreUnavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = self.status();
        let mut body = serde_json::json!({
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": self.0.code(),
            "detail": self.0.to_string(),
        });
        if let Some(id) = self.0.id() {
            body["id"] = id.to_string().into();
        }
        let retry_after = self.0.is_transient().then_some([(RETRY_AFTER, ONE_SECOND)]);
        (status, retry_after, [(CONTENT_TYPE, "application/problem+json")], body.to_string())
            .into_response()
    }
}

const ONE_SECOND: HeaderValue = HeaderValue::from_static("1");

impl Idempotency {
    /// Renders refusals in the application's own format. `Retry-After` is still added where due.
    ///
    /// ```
    /// # use idem_runtime::Idempotency;
    /// let idem = Idempotency::memory().render_refusals(|problem| {
    ///     (problem.status(), axum::Json([problem.error().code()]))
    /// });
    /// ```
    pub fn render_refusals<R: IntoResponse>(
        mut self,
        render: impl Fn(Problem) -> R + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).render =
            Some(Arc::new(move |problem| render(problem).into_response()));
        self
    }
}

/// Logs and renders a refusal.
pub(crate) fn refuse(idem: Option<&Idempotency>, error: Error) -> Response {
    error.log();
    let Some(render) = idem.and_then(|idem| idem.0.render.as_ref()) else {
        return Problem(error).into_response();
    };
    let is_transient = error.is_transient();
    let mut response = render(Problem(error));
    if is_transient {
        response.headers_mut().entry(RETRY_AFTER).or_insert(ONE_SECOND);
    }
    response
}
