//! Refusals as HTTP responses.

use std::sync::Arc;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, StatusCode};

use crate::framework::{IntoResponse, Response};
use crate::{Error, Id, Idempotency};

/// The application's own format for refusals.
#[derive(Clone, Default)]
struct Render(Option<Arc<dyn Fn(Problem) -> Response + Send + Sync>>);

/// A refusal. As a response it is RFC 9457 `application/problem+json`.
#[derive(Clone, Debug)]
pub struct Problem {
    error: Error,
    /// For `caller_mismatch`, the names of the request's credentials.
    bound: Option<String>,
}

impl Problem {
    /// What went wrong. Its `code` and its text are meant for the client.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error's text, and for `caller_mismatch` the names of what was compared.
    pub fn detail(&self) -> String {
        match &self.bound {
            Some(names) => format!("{} This request's credentials are: {names}.", self.error),
            None => self.error.to_string(),
        }
    }

    pub(crate) fn naming(self, bound: String) -> Self {
        Self { bound: Some(bound), ..self }
    }

    /// The status that idem answers with.
    pub fn status(&self) -> StatusCode {
        match self.error {
            Error::KeyMissing { .. } | Error::KeyInvalid { .. } | Error::TooDeep { .. } => {
                StatusCode::BAD_REQUEST
            }
            Error::InProgress(_) | Error::Locked => StatusCode::CONFLICT,
            Error::NotReplayable { .. } => StatusCode::GONE,
            Error::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Error::KeyReused(_) | Error::CallerMismatch(_) | Error::TokenInvalid => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Error::OutcomeUnknown(_)
            | Error::RecordUnreadable(_)
            | Error::Misconfigured(_)
            | Error::StepNameReused
            | Error::StoreRejected(_)
            | Error::TransactionFailed(_)
            | Error::RolledBack => StatusCode::INTERNAL_SERVER_ERROR,
            Error::StoreUnavailable(_) | Error::CommitUnknown(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self { error, bound: None }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let document = document(self.status(), self.error.code(), &self.detail(), self.error.id());
        if self.error.is_transient() { retry_later(document) } else { document }
    }
}

pub(super) fn response(status: StatusCode, media_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

fn retry_later(mut response: Response) -> Response {
    response.headers_mut().entry(RETRY_AFTER).or_insert(HeaderValue::from_static("1"));
    response
}

pub(crate) fn document(status: StatusCode, code: &str, detail: &str, id: Option<Id>) -> Response {
    let mut body = serde_json::json!({
        "type": format!("urn:idem:problem:{code}"),
        "title": status.canonical_reason(),
        "status": status.as_u16(),
        "code": code,
        "detail": detail,
        // Some SDKs take any JSON without this member for a success, whatever its status.
        "error": { "code": code, "message": detail },
    });
    if let Some(id) = id {
        body["id"] = id.to_string().into();
    }
    response(status, "application/problem+json", body.to_string())
}

/// The answer while a body goes on past `accept_after`.
pub(crate) fn accepted() -> Response {
    let detail =
        "The request is still running. Send it again, with the same key, to collect its result.";
    let body = serde_json::json!({ "code": "accepted", "detail": detail });
    retry_later(response(StatusCode::ACCEPTED, "application/json", body.to_string()))
}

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
        self,
        render: impl Fn(Problem) -> R + Send + Sync + 'static,
    ) -> Self {
        let render = Arc::new(move |problem| render(problem).into_response());
        self.with_extension(|current: &mut Render| current.0 = Some(render))
    }
}

/// Renders a refusal, in the application's format if it has one.
pub(super) fn render(idem: Option<&Idempotency>, problem: Problem) -> Response {
    let Some(Render(Some(render))) = idem.and_then(Idempotency::extension) else {
        return problem.into_response();
    };
    let is_transient = problem.error.is_transient();
    let response = render(problem);
    if is_transient { retry_later(response) } else { response }
}
