//! A request's way through an `#[idempotent]` handler.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::pin::pin;

use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use tracing::{Instrument, Span};

use super::head::Head;
use super::recording::Recording;
use super::unit::Accept;
use super::{CallerBlind, problem, recording};
use crate::front::{Admission, Ending, Grant, Options};
use crate::{Error, Idempotency, ambient, observe};

/// Runs `body` at most once for the request's key. `retry` says which failures free the key.
///
/// This is compiled once per handler, so all that can be is left to `Visit`.
pub async fn handle<R, Body: Future<Output = Ran<R>>>(
    head: &Head,
    options: &Options,
    accept: Option<Accept>,
    retry: impl FnOnce(&Response) -> bool,
    body: impl FnOnce(&Grant<'_>) -> Body,
) -> Answer<R> {
    let visit = Visit::new(head, options, accept);
    let mut grant = None;
    let grant = match visit.admit(&mut grant).await {
        Ok(grant) => grant,
        Err(response) => return Answer::new(response),
    };
    let (limit, body) = (limit(grant), body(grant));
    // The predicate and the response's body are the application's code too, and may hang or panic.
    let work = async {
        let Ran { response, is_err, .. } = body.await;
        let Some(response) = response else { return Ending::StillUnknown };
        let frees = visit.frees(&response, is_err, retry);
        recording::record(response, limit.filter(|_| !frees)).await
    };
    // In a block of its own, so that a body past its time limit lets go of its transaction.
    let ending = {
        let work = pin!(AssertUnwindSafe(work).catch_unwind().instrument(visit.span.clone()));
        let accept = visit.accept.as_ref().filter(|_| limit.is_some());
        grant.run(Accept::during(accept, work)).await
    };
    Answer::new(visit.conclude(grant, ending).await)
}

/// How much of the response to record, if it has a key to be recorded under.
pub(super) fn limit(grant: &Grant<'_>) -> Option<usize> {
    grant.claim.as_ref().map(|_| grant.idem.0.engine.limits.stored_size)
}

/// One request, from its head to its answer.
pub(super) struct Visit<'a> {
    head: &'a Head,
    options: &'a Options,
    idem: Result<&'a Idempotency, Error>,
    operation: Cow<'a, str>,
    accept: Option<Accept>,
    pub(super) span: Span,
}

impl<'a> Visit<'a> {
    pub(super) fn new(head: &'a Head, options: &'a Options, accept: Option<Accept>) -> Self {
        let idem =
            options.store.as_ref().or(head.layered.as_ref()).map_or_else(|| ambient::get(), Ok);
        let operation = options.name.map_or_else(|| Cow::Owned(head.operation()), Cow::Borrowed);
        Self { head, options, idem, span: observe::span(&operation), operation, accept }
    }

    /// Lets the body run, or else answers in its place.
    pub(super) async fn admit<'g>(
        &self,
        grant: &'g mut Option<Grant<'a>>,
    ) -> Result<&'g mut Grant<'a>, Response> {
        let idem = self.idem.clone().map_err(|error| self.refuse(error))?;
        match self.options.admit(idem, &self.operation, self.head, &self.span).await {
            Ok(Admission::Run(granted)) => Ok(grant.insert(granted)),
            Ok(Admission::Replay(id, payload)) => {
                Err(self.answer("replayed", recording::replay(id, payload)))
            }
            Err(Error::InProgress(_)) if self.accept.is_some() => {
                Err(self.answer("accepted", Ok(problem::accepted())))
            }
            Err(error) => Err(self.refuse(error)),
        }
    }

    /// Whether `response` is a failure that frees the key. In a transaction, just an `Err` is.
    pub(super) fn frees(
        &self,
        response: &Response,
        is_err: bool,
        retry: impl FnOnce(&Response) -> bool,
    ) -> bool {
        match self.options.transaction {
            Some(_) => is_err,
            None => (is_err || response.status().as_u16() >= 400) && retry(response),
        }
    }

    pub(super) async fn conclude(
        &self,
        grant: &mut Grant<'_>,
        ending: Option<std::thread::Result<Ending<Response, Recording>>>,
    ) -> Response {
        let ending = match ending {
            Some(Ok(ending)) => ending,
            // With no key there is nothing to settle, so the panic is the application's as usual.
            Some(Err(panic)) if grant.claim.is_none() => std::panic::resume_unwind(panic),
            _ => Ending::Interrupted,
        };
        self.answer(grant.outcome(), grant.conclude(ending).await)
    }

    fn answer(&self, outcome: &'static str, response: Result<Response, Error>) -> Response {
        let response = response.inspect(|_| self.observe(outcome));
        response.unwrap_or_else(|error| self.refuse(error))
    }

    fn refuse(&self, error: Error) -> Response {
        self.observe(error.code());
        self.span.in_scope(|| problem::refuse(self.idem.as_ref().ok().copied(), error))
    }

    fn observe(&self, outcome: &'static str) {
        // A client can make up methods, and must not make up labels.
        let is_known = self.options.name.is_some() || self.head.has_standard_method();
        observe::outcome(&self.span, if is_known { &self.operation } else { "other" }, outcome);
    }
}

/// What the body of a handler that returns `R` came to.
pub struct Ran<R> {
    /// `None` if `recover` could not tell what happened.
    response: Option<Response>,
    is_err: bool,
    returned: PhantomData<fn() -> R>,
}

impl<R> Ran<R> {
    pub fn recovered(result: impl IntoResponse) -> Self {
        Self { response: Some(result.into_response()), is_err: false, returned: PhantomData }
    }

    pub fn unknown() -> Self {
        Self { response: None, is_err: false, returned: PhantomData }
    }
}

pub fn ran<R: Responds>(is_err: bool, returned: R) -> Ran<R> {
    Ran { response: Some(returned.respond()), is_err, returned: PhantomData }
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
pub struct Answer<R>(Response, PhantomData<fn() -> R>);

impl<R> Answer<R> {
    pub(super) fn new(response: Response) -> Self {
        Self(response, PhantomData)
    }
}

impl<R> IntoResponse for Answer<R> {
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
        self.response.fmt(f)
    }
}

impl<R> fmt::Debug for Answer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
