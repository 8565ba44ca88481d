//! What `#[idempotent]` expands to. It is compiled once per handler, so all that can be is left to
//! `exchange`.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::pin;
use std::task::{Poll, ready};

use axum::response::{IntoResponse, Response};

use crate::CallerBlind;
use crate::call::options::{Ending, Grant, Options};
use crate::http::detach::Accept;
use crate::http::exchange::Exchange;
use crate::http::head::Head;

/// Runs `body` at most once for the request's key. `retry` says which failures free the key.
pub async fn handle<R, Body: Future<Output = Ran<R>>>(
    head: &Head,
    options: &Options,
    accept: Option<Accept>,
    mut retry: impl FnMut(&Response) -> bool,
    body: impl FnOnce(&Grant<'_>) -> Body,
) -> HandlerResponse<R> {
    let exchange = Exchange::new(head, options, accept);
    let mut grant = match exchange.admit().await {
        Ok(grant) => grant,
        Err(response) => return HandlerResponse::new(response),
    };
    // In a block of its own, so that a body past its time limit lets go of its transaction.
    let ending = {
        let (mut body, mut supervisor) = (pin!(body(&grant)), exchange.supervise(&mut grant));
        poll_fn(|cx| {
            supervisor.poll(cx, &mut |cx| {
                Poll::Ready(match ready!(body.as_mut().poll(cx)).returned {
                    Some((response, is_err)) => exchange.judge(response, is_err, &mut retry),
                    None => Ending::StillUnknown,
                })
            })
        })
        .await
    };
    HandlerResponse::new(exchange.conclude(grant, ending.unwrap_or(Ending::Interrupted)).await)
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
