//! One request and its response, under the attribute or the layer: what comes before and after `execute`.

use std::future::ready;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Method;

use super::head::Head;
use super::no_effect::Marker;
use super::{Problem, buffering, caller, encoding, format1, problem, stream};
use crate::call::options::Options;
use crate::call::{Call, Ending, InProgress, Recorded, ambient, observe};
use crate::framework::Response;
use crate::payload::{Payload, response};
use crate::{Error, Id, Outcome};

/// How a body ended, before its response is recorded.
pub(crate) type Unrecorded = Ending<Response, ()>;

pub(crate) struct Exchange<'a> {
    head: &'a Head,
    pub(crate) call: Call<'a>,
    /// The request has no key for this call, so the key of the layer around it stays in force.
    declines_handover: bool,
}

impl<'a> Exchange<'a> {
    /// Readies the call, or else gives the response that refuses it.
    pub(crate) fn open(
        head: &'a mut Head,
        options: &'a Options,
    ) -> impl Future<Output = Result<Self, Response>> {
        if head.handover.is_none() && head.method != Method::HEAD {
            return ready(Self::new(head, options)).left_future();
        }
        Self::open_slowly(head, options).boxed().right_future()
    }

    fn new(head: &'a mut Head, options: &'a Options) -> Result<Self, Response> {
        // The HTTP body was read before the call's own store was known.
        let Head { layered, buffer, headers, body, .. } = head;
        let counted = ambient::store(options, layered)
            .and_then(|idem| buffering::count(buffer, headers, idem, body.len()));
        let head = &*head;
        let idem = counted.and(ambient::store(options, &head.layered));
        let idem = idem.map_err(|error| refuse_early(head, options, error))?;
        let call = Call {
            source: head,
            catches_panics: true,
            ..Call::new(idem, options.name.unwrap_or(&head.operation), options)
        };
        let declines_handover = head.handover.is_some()
            && options.optional
            && call.key().is_ok_and(|key| key.is_blank());
        Ok(Self { head, call, declines_handover })
    }

    /// Like `new`, for a request that comes from a protecting layer or whose method is `HEAD`.
    async fn open_slowly(head: &'a mut Head, options: &'a Options) -> Result<Self, Response> {
        if let Some(operation) = Exchange::new(head, options)?.own_operation().await? {
            head.operation = operation;
        }
        let exchange = Self::new(head, options)?;
        if let Some(handover) = &exchange.head.handover
            && !exchange.declines_handover
        {
            handover.accept().await.map_err(|error| refuse_early(exchange.head, options, error))?;
        }
        Ok(exchange)
    }

    /// The operation of a `HEAD` request that cannot share that of `GET`.
    async fn own_operation(&self) -> Result<Option<String>, Response> {
        if self.head.method != Method::HEAD || self.call.options.name.is_some() {
            return Ok(None);
        }
        let operation = self.call.operation.replacen("GET", "HEAD", 1);
        match format1::stays_apart(&Call { operation: &operation, ..self.call }).await {
            Ok(stays_apart) => Ok(stays_apart.then_some(operation)),
            Err(error) => Err(refuse_early(self.head, self.call.options, error)),
        }
    }

    /// Called as the body starts. If the layer were told sooner, it would record a refusal such as `locked`.
    pub(crate) fn start(&self) -> Result<(), Error> {
        let declined = self.head.handover.as_ref().filter(|_| self.declines_handover);
        declined.map_or(Ok(()), |handover| handover.decline())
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
        let frees = match self.call.options.transaction {
            Some(_) => is_err,
            None => (is_err || response.status().as_u16() >= 400) && retry(&response),
        };
        if frees { Ending::Failed(response) } else { Ending::Done(response, ()) }
    }

    /// Reads the response into a result, if its ending calls for one.
    pub(crate) async fn record(
        &self,
        ending: Unrecorded,
        has_key: bool,
    ) -> Ending<Response, Recorded> {
        let limit = self.call.idem.engine().max_result_size();
        match ending {
            Ending::Done(response, ()) if !has_key || !self.call.options.replays => {
                let payload = Payload::unrecorded(response.status());
                Ending::Done(response::unmarked(response), Recorded::Now(payload))
            }
            Ending::Done(response, ()) if stream::is_recordable(&response, limit) => {
                let (response, recorded) = stream::record(response, self.call.idem, limit);
                Ending::Done(response, recorded)
            }
            Ending::Done(response, ()) => {
                let (response, payload) = response::record(response, limit).await;
                Ending::Done(response, Recorded::Now(payload))
            }
            Ending::Failed(response) => Ending::Failed(response::unmarked(response)),
            Ending::NoEffect(mut response) => {
                // It speaks for this body, and not for one that passed the request on to it.
                if has_key {
                    response.extensions_mut().remove::<Marker>();
                }
                Ending::NoEffect(response::unmarked(response))
            }
            Ending::NotStarted(response) => Ending::NotStarted(response),
            Ending::Refused(error) => Ending::Refused(error),
            Ending::StillUnknown => Ending::StillUnknown,
            Ending::Interrupted => Ending::Interrupted,
        }
    }

    pub(crate) fn replay(&self, id: Id, payload: Bytes) -> Result<Response, Error> {
        encoding::check(id, response::replay(id, payload)?, &self.head.headers)
    }

    /// The response to send, given what `execute` returned.
    pub(crate) fn answer(&self, executed: Result<Outcome<Response>, Error>) -> Response {
        let problem = match (executed, self.call.in_progress) {
            (Ok(outcome), _) => return outcome.into_inner(),
            (Err(Error::InProgress(_)), InProgress::Accepted) => return problem::accepted(),
            (Err(error @ Error::CallerMismatch(id)), _) => {
                let bound = caller::names(&self.head.headers, &self.call);
                tracing::warn!(
                    %id,
                    bound,
                    "a key came back with other credentials; if that was a retry, name the caller with \
                     a `scope`, or ignore what changes between attempts with `ignore_header` or \
                     `ignore_cookie`"
                );
                Problem::from(error).naming(bound)
            }
            (Err(error), _) => error.into(),
        };
        problem::render(Some(self.call.idem), problem)
    }
}

/// Refuses a request that does not get as far as `execute`.
pub(super) fn refuse_early(head: &Head, options: &Options, error: Error) -> Response {
    observe::early_refusal(options.name.unwrap_or_else(|| head.label(&head.operation)), &error);
    problem::render(ambient::store(options, &head.layered).ok(), error.into())
}
