//! One request and its response, under the attribute or the layer: admit, run, record.
//!
//! The futures here are boxed. Otherwise rustc would prove, again and again for each handler, that
//! the whole engine is `Send`.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::task::{Context, Poll};

use axum::http::Method;
use axum::response::Response;
use futures_util::future::BoxFuture;
use tracing::{Instrument, Span};

use super::detach::Accept;
use super::head::Head;
use super::no_effect::Marker;
use super::recording::Recording;
use super::{Problem, caller, encoding, format1, handover, problem, recording, stream};
use crate::call::options::{Admission, Ending, Grant, Input, Options};
use crate::call::{ambient, observe};
use crate::engine::{Buffer, LeaseKeeper};
use crate::{Error, Idempotency};

/// How a body ended, before its response is recorded.
pub(crate) type Unrecorded = Ending<Response, ()>;

pub(crate) struct Exchange<'a> {
    head: &'a Head,
    options: &'a Options,
    accept: Option<Accept>,
    is_layer: bool,
    span: Span,
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(head: &'a Head, options: &'a Options, accept: Option<Accept>) -> Self {
        let span = observe::span(options.name.unwrap_or(&head.operation));
        Self { head, options, accept, is_layer: false, span }
    }

    pub(crate) fn of_layer(head: &'a Head, options: &'a Options) -> Self {
        Self { is_layer: true, ..Self::new(head, options, None) }
    }

    fn operation(&self) -> &'a str {
        self.options.name.unwrap_or(&self.head.operation)
    }

    fn idem(&self) -> Result<&'a Idempotency, Error> {
        self.options
            .store
            .as_ref()
            .or(self.head.layered.as_ref())
            .map_or_else(|| ambient::get(), Ok)
    }

    fn input(&self, idem: &'a Idempotency) -> Input<'a, 'a> {
        Input { idem, operation: self.operation(), options: self.options, source: self.head }
    }

    /// Counts an HTTP body that was read before the call's store was known.
    fn count_body(&self, idem: &Idempotency) -> Result<(), Error> {
        let Head { body, buffer, .. } = self.head;
        if body.len() > Buffer::FREE_SIZE && buffer.get().is_none() {
            let mut counted = self.head.new_buffer(idem);
            counted.grow_to(body.len())?;
            _ = buffer.set(counted);
        }
        Ok(())
    }

    /// Lets the body run, or else answers in its place.
    pub(crate) fn admit(&self) -> BoxFuture<'_, Result<Grant<'a>, Response>> {
        Box::pin(async {
            let idem = self.idem().map_err(|error| self.refuse(error))?;
            self.count_body(idem).map_err(|error| self.refuse(error))?;
            let mut input = self.input(idem);
            let mut declined = None;
            if let Some(handover) = &self.head.handover {
                if self.options.optional && input.key().is_ok_and(|key| key.is_blank()) {
                    declined = Some(handover);
                } else {
                    Box::pin(handover.accept()).await.map_err(|error| self.refuse(error))?;
                }
            }
            let own_operation;
            if self.head.method == Method::HEAD && self.options.name.is_none() {
                own_operation = input.operation.replacen("GET", "HEAD", 1);
                let apart = Input { operation: &own_operation, ..input };
                let stays_apart = Box::pin(format1::stays_apart(&apart)).await;
                if stays_apart.map_err(|error| self.refuse(error))? {
                    input = apart;
                }
            }
            let admitted = match self.is_layer {
                true => Box::pin(handover::admit(&input, &self.span)).await,
                false => input.admit(&self.span).await,
            };
            match admitted {
                Ok(Admission::Run(grant)) => {
                    // Not before now, or the layer would record a refusal such as `locked`.
                    declined.inspect(|handover| handover.decline());
                    Ok(grant)
                }
                Ok(Admission::Replay(id, payload)) => {
                    let replay = recording::replay(id, payload);
                    let replay =
                        replay.and_then(|replay| encoding::check(id, replay, &self.head.headers));
                    Err(self.answer("replayed", replay))
                }
                Err(Error::InProgress(_)) if self.accept.is_some() => {
                    Err(self.answer("accepted", Ok(problem::accepted())))
                }
                Err(error) => Err(self.refuse(error)),
            }
        })
    }

    /// Marks the body as started, and gives the means to poll it.
    pub(crate) fn supervise<'w>(&'w self, grant: &'w mut Grant<'_>) -> Supervisor<'w> {
        let has_claim = grant.claim.is_some();
        // Without a key, a 202 could never be followed by the result.
        let accept = self.accept.as_ref().filter(|_| grant.has_key).map(Accept::alarm);
        Supervisor { lease_keeper: grant.keep_lease(), span: &self.span, has_claim, accept }
    }

    /// Decides whether `response` is a failure that frees the key. In a transaction, just an `Err` is.
    pub(crate) fn judge(
        &self,
        response: Response,
        is_err: bool,
        retry: &mut dyn FnMut(&Response) -> bool,
    ) -> Unrecorded {
        if response.extensions().get::<Marker>().is_some() {
            return Ending::NoEffect(response);
        }
        let frees = match self.options.transaction {
            Some(_) => is_err,
            None => (is_err || response.status().as_u16() >= 400) && retry(&response),
        };
        if frees { Ending::Free(response) } else { Ending::Keep(response, ()) }
    }

    /// Records the response, ends the claim, and answers.
    pub(crate) fn conclude<'v>(
        &'v self,
        mut grant: Grant<'v>,
        ending: Unrecorded,
    ) -> BoxFuture<'v, Response> {
        Box::pin(async move {
            let limit = grant.idem.0.engine.max_result_size();
            let ending = match ending {
                Ending::Keep(response, ()) if !grant.has_key => {
                    let recording = Recording::unrecorded(response.status());
                    Ending::Keep(recording::unmarked(response), recording)
                }
                Ending::Keep(response, ()) => {
                    if stream::is_recordable(&response, limit)
                        && let Some(claim) = grant.claim.take()
                    {
                        let recorded =
                            stream::record(claim, response, limit).instrument(self.span.clone());
                        return self.answer("ran", Box::pin(recorded).await);
                    }
                    // The response's body is the application's code too, and may hang or panic.
                    let mut recorded = pin!(recording::record(response, limit));
                    let mut supervisor = self.supervise(&mut grant);
                    poll_fn(|cx| supervisor.poll(cx, &mut |cx| recorded.as_mut().poll(cx)))
                        .await
                        .map_or(Ending::Interrupted, |(response, recording)| {
                            Ending::Keep(response, recording)
                        })
                }
                Ending::Free(response) => Ending::Free(recording::unmarked(response)),
                Ending::NoEffect(mut response) => {
                    // It speaks for this body, and not for one that passed the request on to it.
                    if grant.has_key {
                        response.extensions_mut().remove::<Marker>();
                    }
                    Ending::NoEffect(recording::unmarked(response))
                }
                Ending::StillUnknown => Ending::StillUnknown,
                Ending::Interrupted => Ending::Interrupted,
            };
            self.answer(grant.outcome(), grant.conclude(ending).await)
        })
    }

    fn answer(&self, outcome: &'static str, response: Result<Response, Error>) -> Response {
        let response = response.inspect(|_| observe::outcome(&self.span, self.label(), outcome));
        response.unwrap_or_else(|error| self.refuse(error))
    }

    pub(crate) fn refuse(&self, error: Error) -> Response {
        observe::refusal(&self.span, self.label(), &error);
        let idem = self.idem().ok();
        let mut problem = Problem::from(error);
        if let (Error::CallerMismatch(id), Some(idem)) = (problem.error(), idem) {
            let bound = caller::names(&self.head.headers, &self.input(idem));
            tracing::warn!(
                parent: &self.span,
                %id,
                bound,
                "a key came back with other credentials; if that was a retry, name the caller with \
                 a `scope`, or ignore what changes between attempts with `ignore_header` or \
                 `ignore_cookie`"
            );
            problem = problem.naming(bound);
        }
        problem::render(idem, problem)
    }

    fn label(&self) -> &str {
        self.options.name.unwrap_or_else(|| self.head.label())
    }
}

/// Polls the application's code in the request's span, and makes an interruption of a panic or of
/// passing the time limit.
pub(crate) struct Supervisor<'w> {
    lease_keeper: LeaseKeeper<'w>,
    span: &'w Span,
    has_claim: bool,
    accept: Option<BoxFuture<'w, ()>>,
}

impl Supervisor<'_> {
    /// Gives `None` for an interruption.
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        code: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        let caught = |cx: &mut Context<'_>| {
            match observe::within(self.span, || catch_unwind(AssertUnwindSafe(|| code(cx)))) {
                Ok(poll) => poll.map(Some),
                Err(_) if self.has_claim => Poll::Ready(None),
                // With no key there is nothing to settle, so the panic is the application's as usual.
                Err(panic) => resume_unwind(panic),
            }
        };
        let poll = self.lease_keeper.poll(cx, caught);
        if poll.is_pending() {
            self.accept.take_if(|alarm| alarm.as_mut().poll(cx).is_ready());
        }
        poll.map(Option::flatten)
    }
}
