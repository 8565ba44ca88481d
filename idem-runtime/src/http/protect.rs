//! The service that the protecting layer makes.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{Either, select};
use futures_util::{FutureExt, stream};
use http::StatusCode;
use http_body::{Body as HttpBody, Frame};
use http_body_util::{Limited, StreamBody};
use tower_service::Service;

use super::ProtectLayer;
use super::buffering::buffer_in_place;
use super::detach::DetachOnDrop;
use super::exchange::{self, Exchange, Unrecorded};
use super::handover::Handover;
use super::head::Head;
use crate::call::options::{Fingerprint, Key, Options};
use crate::call::{Ending, ambient, execute};
use crate::framework::{self, Body, IntoResponse, Request, Response};
use crate::store::BoxError;
use crate::{Error, Idempotency};

/// The service that [`ProtectLayer`] makes. It takes any HTTP body of [`Bytes`], and gives the inner
/// service a [`Body`].
///
/// An error of the inner service goes on to the first caller. The service may have had its effect, so
/// retries get `outcome_unknown`.
#[derive(Clone, Debug)]
pub struct Protect<S> {
    pub(super) inner: S,
    pub(super) layer: Arc<ProtectLayer>,
}

impl<S, B> Service<http::Request<B>> for Protect<S>
where
    S: Service<Request, Response: IntoResponse, Error: Send, Future: Send> + Clone + Send + 'static,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = DetachOnDrop<Result<Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let mut request = request.map(Body::new);
        // The service that was polled ready is the one to call.
        let fresh = self.inner.clone();
        let inner = std::mem::replace(&mut self.inner, fresh);
        // A store that is layered outside this one stays the store of whatever is inside.
        let idem = match request.extensions().get::<Idempotency>() {
            Some(outer) => ambient::scoped().unwrap_or_else(|| outer.clone()),
            None => {
                request.extensions_mut().insert(self.layer.idem.clone());
                self.layer.idem.clone()
            }
        };
        if request.method().is_safe() {
            let response = ambient::scope(idem, respond(inner, request));
            return DetachOnDrop::new(Box::pin(response)).cancellable();
        }
        let response = Arc::clone(&self.layer).serve(inner, request);
        DetachOnDrop::new(Box::pin(ambient::scope(idem, response)))
    }
}

async fn respond<S: Service<Request, Response: IntoResponse>>(
    mut inner: S,
    request: Request,
) -> Result<Response, S::Error> {
    inner.call(request).await.map(IntoResponse::into_response)
}

impl ProtectLayer {
    async fn serve<S: Service<Request, Response: IntoResponse>>(
        self: Arc<Self>,
        inner: S,
        request: Request,
    ) -> Result<Response, S::Error> {
        let has_header = request.headers().contains_key(&self.header);
        if self.optional && !has_header {
            return respond(inner, request).await;
        }
        let (mut parts, body) = request.into_parts();
        let mut head = Head::new(&mut parts, self.header.as_str().len(), false);
        // The layer's operations are apart from the attribute's.
        head.operation.insert_str(0, "layer ");
        head.layered = Some(self.idem.clone());
        let options = Options {
            scope: (self.callers.0)(&parts),
            fingerprint: Fingerprint::Request,
            policy: self.policy,
            replays: self.replays,
            ..Options::new(Key::Header(self.header.as_str().to_owned().into()))
        };
        let handover = Handover::offer(&mut parts.extensions);
        let mut request = Request::from_parts(parts, body);
        // Without a key the request is refused anyway.
        if has_header {
            request = self.limited(request);
            match buffer_in_place(request.body_mut(), &mut head).await {
                Ok(()) => {}
                Err(unread) if unread.is_too_large() => {
                    let error = Error::TooLarge { limit: self.limit(request) };
                    return Ok(exchange::refuse_early(&head, &options, error));
                }
                Err(unread) => return Ok(unread.reject(&head)),
            }
        }
        let mut exchange = match Exchange::open(&mut head, &options).await {
            Ok(exchange) => exchange,
            Err(refusal) => return Ok(refusal),
        };
        // The claim in the way may be one that this layer is about to withdraw for a handler, to whose
        // options the two requests do not conflict.
        exchange.call.awaits_withdrawal = true;

        // It outlives the layer's claim if a handler takes the request over.
        let mut response = pin!(respond(inner, request));
        let mut is_handed_over = false;
        let mut failure = None;
        let run = async {
            let caught = AssertUnwindSafe(response.as_mut()).catch_unwind();
            let ending = match select(caught, pin!(handover.wanted())).await {
                Either::Left((Ok(Ok(response)), _)) => self.judge(&exchange, &handover, response),
                Either::Left((failed, _)) => {
                    failure = failed.ok().and_then(Result::err);
                    interrupted(&handover)
                }
                Either::Right(_) => {
                    is_handed_over = true;
                    Ending::NotStarted(Response::default())
                }
            };
            exchange.record(ending, true).await
        };
        let executed =
            execute(exchange.call, |_| run, |id, payload| exchange.replay(id, payload)).await;
        if is_handed_over {
            handover.finish(executed.map(drop));
            return response.await;
        }
        handover.finish(Ok(()));
        failure.map_or_else(|| Ok(exchange.answer(executed)), Err)
    }

    fn judge(
        &self,
        exchange: &Exchange<'_>,
        handover: &Handover,
        response: Response,
    ) -> Unrecorded {
        if handover.try_free() {
            // The request was rejected before the handler's body started.
            Ending::NoEffect(response)
        } else if (self.unknown_if)(&response) {
            Ending::Interrupted
        } else {
            exchange.judge(response, false, &mut &*self.retry_if)
        }
    }

    fn limited(&self, request: Request) -> Request {
        match self.max_body {
            Some(limit) => request.map(|body| Body::new(Limited::new(body, limit))),
            None => framework::with_default_limit(request),
        }
    }

    /// The limit on `request`. axum keeps its own private, but it shows on a body of unknown size.
    fn limit(&self, request: Request) -> u64 {
        let endless = StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
        let limited = self.limited(request.map(|_| Body::new(endless)));
        limited.body().size_hint().upper().unwrap_or(u64::MAX)
    }
}

/// The ending of an inner service that panicked or failed.
fn interrupted(handover: &Handover) -> Unrecorded {
    if !handover.try_free() {
        return Ending::Interrupted;
    }
    // It was in an annotated handler's extractors, and that handler's body has not started.
    let mut response = Response::default();
    *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
    Ending::NoEffect(response)
}
