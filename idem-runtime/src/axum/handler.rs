//! What `#[idempotent]` expands to. It is compiled once per handler, so all that can be is left to
//! `exchange`.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::fmt;
use std::marker::PhantomData;

use axum::response::{IntoResponse, Response};

use super::future::Accept;
use crate::CallerBlind;
use crate::call::options::Options;
use crate::call::{Ending, Grant, InProgress, execute};
use crate::http::exchange::Exchange;
use crate::http::head::Head;

/// Runs `body` at most once for the request's key. `retry` says which failures free the key.
pub async fn handle<R, Body: Future<Output = Ran<R>>>(
    mut head: Box<Head>,
    options: &Options,
    accept: Option<Accept>,
    mut retry: impl FnMut(&Response) -> bool,
    body: impl FnOnce(Grant) -> Body,
) -> HandlerResponse<R> {
    let mut exchange = match Exchange::open(&mut head, options).await {
        Ok(exchange) => exchange,
        Err(refusal) => return HandlerResponse::new(refusal),
    };
    if accept.is_some() {
        exchange.call.in_progress = InProgress::Accepted;
    }
    let exchange = &exchange;
    let run = move |grant: Grant| async move {
        let has_key = grant.has_key;
        if let Err(error) = exchange.start() {
            return Ending::Refused(error);
        }
        accept.filter(|_| has_key).inspect(Accept::allow);
        let ending = match body(grant).await.returned {
            Some((response, is_err)) => exchange.judge(response, is_err, &mut retry),
            None => Ending::StillUnknown,
        };
        exchange.record(ending, has_key).await
    };
    let executed = execute(exchange.call, run, |id, payload| exchange.replay(id, payload)).await;
    HandlerResponse::new(exchange.answer(executed))
}

/// What the body of a handler that returns `R` came to.
pub struct Ran<R> {
    /// The response, and whether it was an `Err`. `None` if `recover` could not tell what happened.
    returned: Option<(Response, bool)>,
    declared: PhantomData<fn() -> R>,
}

impl<R> Ran<R> {
    pub fn recovered(result: impl IntoResponse) -> Self {
        Self { returned: Some((result.into_response(), false)), declared: PhantomData }
    }

    pub fn unknown() -> Self {
        Self { returned: None, declared: PhantomData }
    }
}

pub fn ran<R: Responds>(is_err: bool, returned: R) -> Ran<R> {
    Ran { returned: Some((returned.respond(), is_err)), declared: PhantomData }
}

#[diagnostic::on_unimplemented(
    message = "an `#[idempotent]` handler must return a response, and `{Self}` is not one",
    label = "does not implement `IntoResponse`",
    note = "wrap it, as in `Json<{Self}>`, or implement `axum::response::IntoResponse` for it"
)]
pub trait Responds {
    fn respond(self) -> Response;
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse> Responds for R {
    fn respond(self) -> Response {
        self.into_response()
    }
}

/// The response of a handler declared to return `R`. Naming `R` in the signature lets its
/// `impl Trait` bounds guide the inference of the body, as they do without the attribute.
pub struct HandlerResponse<R>(Response, PhantomData<fn() -> R>);

impl<R> HandlerResponse<R> {
    pub(crate) fn new(response: Response) -> Self {
        Self(response, PhantomData)
    }
}

impl<R> From<HandlerResponse<R>> for Response {
    fn from(response: HandlerResponse<R>) -> Self {
        response.0
    }
}

impl<R> IntoResponse for HandlerResponse<R> {
    fn into_response(self) -> Response {
        self.0
    }
}

/// Tells an `Err` from any other return value: the inherent method wins where it applies.
#[derive(Debug)]
pub struct Returned<'a, R>(pub &'a R);

impl<T, E> Returned<'_, Result<T, E>> {
    pub fn is_err(&self) -> bool {
        self.0.is_err()
    }
}

pub trait NotAResult {
    fn is_err(&self) -> bool {
        false
    }
}

impl<R> NotAResult for Returned<'_, R> {}

pub fn blind<T: CallerBlind>(_: &T) {}

impl<R> fmt::Debug for Ran<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.returned.fmt(f)
    }
}

impl<R> fmt::Debug for HandlerResponse<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
