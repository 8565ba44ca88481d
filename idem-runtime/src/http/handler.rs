//! A request's way through an `#[idempotent]` handler.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::pin::pin;

use axum::http::{HeaderName, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;

use super::head::Head;
use super::recording::Recording;
use super::{CallerBlind, caller, fingerprint, key, problem, recording};
use crate::engine::{Begun, Call, Claim, Policy, Request};
use crate::identity::{ANY, Scope, Value};
use crate::{Attempt, Error, Id, Idempotency, ambient};

/// A handler's options, with their expressions evaluated.
#[derive(Debug)]
pub struct Options {
    pub key: Key,
    pub scope: Result<Scope, Error>,
    pub fingerprint: Fingerprint,
    pub optional: bool,
    pub name: Option<&'static str>,
    pub store: Option<Idempotency>,
    pub policy: Policy,
}

#[derive(Debug)]
pub enum Key {
    /// The header, and its name as the application spells it.
    Header(HeaderName, &'static str),
    Value(Result<Value<'static>, Error>),
}

impl Key {
    pub const fn header(lower_case: &'static str, spelled: &'static str) -> Self {
        Self::Header(HeaderName::from_static(lower_case), spelled)
    }

    fn missing(&self) -> Error {
        let place = match self {
            Self::Header(_, spelled) => format!("the {spelled} header"),
            Self::Value(_) => "the field that this endpoint takes it from".to_owned(),
        };
        Error::KeyMissing { place }
    }
}

#[derive(Debug)]
pub enum Fingerprint {
    Request,
    None,
    Value(Result<Value<'static>, Error>),
}

/// Runs `body` at most once for the request's key. `retry` says which failures free the key.
///
/// This is compiled once per handler, so all that can be is left to the functions below.
pub async fn handle<R, Body: Future<Output = Ran<R>>>(
    head: &Head,
    options: &Options,
    retry: impl FnOnce(&Response) -> bool,
    body: impl FnOnce(Attempt) -> Body,
) -> Answer<R> {
    let idem =
        match options.store.as_ref().or(head.layered.as_ref()).map_or_else(|| ambient::get(), Ok) {
            Ok(idem) => idem,
            Err(error) => return Answer(problem::refuse(None, error), PhantomData),
        };
    let mut claim = None;
    let attempt = match admit(idem, head, options, &mut claim).await {
        Ok(attempt) => attempt,
        Err(response) => return Answer(response, PhantomData),
    };
    let (id, limit) = (attempt.id(), claim.as_ref().map(|_| idem.0.engine.limits.stored_size));

    // The predicate and the response's body are the application's code too, and may hang or panic.
    let work = pin!(async {
        let Ran { response, is_err, .. } = body(attempt).await;
        let response = response?;
        let frees = (is_err || response.status().as_u16() >= 400) && retry(&response);
        Some(recording::record(response, limit.filter(|_| !frees)).await)
    });
    let answer = match &mut claim {
        Some(claim) => {
            let outcome = claim.run(AssertUnwindSafe(work).catch_unwind()).await;
            conclude(claim, outcome.and_then(Result::ok)).await
        }
        None => work.await.map(|(response, _)| response).ok_or(Error::OutcomeUnknown(id)),
    };
    Answer(answer.unwrap_or_else(|error| problem::refuse(Some(idem), error)), PhantomData)
}

/// Lets the body run, under a `claim` if there is a key, or else answers in its place.
async fn admit<'e>(
    idem: &'e Idempotency,
    head: &Head,
    options: &Options,
    claim: &mut Option<Claim<'e>>,
) -> Result<Attempt, Response> {
    let (engine, refuse) = (&idem.0.engine, |error| problem::refuse(Some(idem), error));
    let operation = options.name.map_or_else(|| Cow::Owned(head.operation()), Cow::Borrowed);
    let identity = identify(head, options, &operation, engine.limits.json_depth);
    let Some((key, call)) = identity.map_err(refuse)? else { return Ok(Attempt::unprotected()) };
    match engine.begin(&call).await.map_err(refuse)? {
        Begun::Replay(payload) => Err(recording::replay(call.id, payload).unwrap_or_else(refuse)),
        Begun::Run(won) => Ok(Attempt::new(key, claim.insert(won))),
    }
}

/// Settles the claim of a body that was interrupted (`None`), or that answered, or whose recovery
/// could not.
async fn conclude(
    claim: &mut Claim<'_>,
    outcome: Option<Option<(Response, Option<Recording>)>>,
) -> Result<Response, Error> {
    match outcome {
        Some(Some((response, recording))) => {
            match recording {
                Some(recording) => claim.finish(&recording.parts()).await,
                None => claim.free().await,
            }
            Ok(response)
        }
        Some(None) => Err(claim.still_unknown().await),
        None => Err(claim.crash().await),
    }
}

/// The request's key and identity, or `None` if it has no key and needs none.
fn identify<'a>(
    head: &'a Head,
    options: &'a Options,
    operation: &'a str,
    json_depth: usize,
) -> Result<Option<(Value<'a>, Call<'a>)>, Error> {
    let key = match &options.key {
        Key::Header(name, _) => Value::string(key::read(head.values(name))?),
        Key::Value(value) => value.clone()?,
    };
    if key.is_blank() {
        return if options.optional { Ok(None) } else { Err(options.key.missing()) };
    }

    let scope = options.scope.as_ref().map_err(Error::clone)?;
    let id = Id::new(operation, scope, &key);
    let caller = match scope {
        Scope::Global => ANY,
        Scope::Value(value) if !value.is_blank() => ANY,
        // A blank value, such as a guest's `None`, names no one caller.
        Scope::Value(_) | Scope::Credentials => caller::credentials(id, head),
    };
    let fingerprint = match &options.fingerprint {
        Fingerprint::Request => fingerprint::request(
            &head.method,
            &head.uri,
            head.values(&CONTENT_TYPE).next(),
            &head.body,
            json_depth,
        )?,
        Fingerprint::None => ANY,
        Fingerprint::Value(value) => value.as_ref().map_err(Error::clone)?.digest(),
    };
    let request = Request { caller, fingerprint };
    Ok(Some((key, Call { id, request, operation, policy: options.policy })))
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
