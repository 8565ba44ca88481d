//! The tower layer that protects whole routers.

use std::convert::Infallible;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::RequestExt;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderName, StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use http_body_util::Limited;
use serde::Serialize;
use tower_service::Service;

use super::buffering::buffer_in_place;
use super::detach::DetachOnDrop;
use super::exchange::{Exchange, Unrecorded};
use super::handover::Handover;
use super::head::Head;
use crate::axum::handler::HandlerResponse;
use crate::call::ambient;
use crate::call::options::{Ending, Fingerprint, Key, Options};
use crate::engine::Policy;
use crate::identity::Scope;
use crate::{Error, Idempotency};

type ScopeOf = Arc<dyn Fn(&Parts) -> Result<Scope, Error> + Send + Sync>;
type Predicate = Arc<dyn Fn(&Response) -> bool + Send + Sync>;

/// Whose keys a request's key is among. A layer replays before any extractor runs, so it must be told.
#[derive(Clone)]
pub struct Callers(ScopeOf);

impl Callers {
    /// Each value that `scope` gives has its own keys. A `None` is bound to its credentials.
    pub fn by<T: Serialize>(scope: impl Fn(&Parts) -> T + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |parts| crate::call::options::evaluate(&scope(parts)).map(Scope::Value)))
    }

    /// Each key is bound to the host, headers and cookies of its first request, but for those
    /// that [change between attempts](Idempotency::ignore_header).
    pub fn credentials() -> Self {
        Self(Arc::new(|_| Ok(Scope::Credentials)))
    }

    /// Anyone with the key gets its answer.
    pub fn global() -> Self {
        Self(Arc::new(|_| Ok(Scope::Global)))
    }
}

/// Protects every request whose method is not safe. See [`Idempotency::protect`].
#[derive(Clone)]
#[must_use]
pub struct ProtectLayer {
    idem: Idempotency,
    callers: Callers,
    header: HeaderName,
    optional: bool,
    max_body: Option<usize>,
    policy: Policy,
    retry_if: Predicate,
    unknown_if: Predicate,
}

impl Idempotency {
    /// A layer that gives every POST, PUT, PATCH and DELETE the contract of `#[idempotent]`.
    ///
    /// Put it inside authentication: it replays without running anything inside it.
    ///
    /// ```
    /// # use axum::{Router, routing::post};
    /// # use idem_runtime::{Idempotency, http::Callers};
    /// # #[derive(Clone)] struct User { id: u64 }
    /// let callers = Callers::by(|request| request.extensions.get::<User>().map(|user| user.id));
    /// let app: Router = Router::new()
    ///     .route("/orders", post(async || "created"))
    ///     .route_layer(Idempotency::memory().protect(callers));
    /// ```
    pub fn protect(&self, callers: Callers) -> ProtectLayer {
        let never: Predicate = Arc::new(|_| false);
        ProtectLayer {
            idem: self.clone(),
            callers,
            header: HeaderName::from_static("idempotency-key"),
            optional: false,
            max_body: None,
            policy: Policy::DEFAULT,
            retry_if: Arc::clone(&never),
            unknown_if: never,
        }
    }
}

impl ProtectLayer {
    /// Reads the key from `header` rather than `Idempotency-Key`.
    pub fn header(self, header: HeaderName) -> Self {
        Self { header, ..self }
    }

    /// Passes a request with no key through, unprotected and unbuffered.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// The largest request with a key, in bytes, since the layer buffers it. By default it is axum's
    /// `DefaultBodyLimit` outside the layer, or 2 MiB. A route's own limit still holds inside.
    pub fn max_body(self, bytes: usize) -> Self {
        Self { max_body: Some(bytes), ..self }
    }

    /// How long a result is kept; 24 hours by default.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { policy: self.policy.with_ttl(ttl), ..self }
    }

    /// How long a duplicate waits for the running original; 10 seconds by default.
    pub fn wait(self, wait: Duration) -> Self {
        Self { policy: self.policy.with_wait(wait), ..self }
    }

    /// Frees the key after a response of 400 or above that `predicate` accepts.
    pub fn retry_if(self, predicate: impl Fn(&Response) -> bool + Send + Sync + 'static) -> Self {
        Self { retry_if: Arc::new(predicate), ..self }
    }

    /// Answers `outcome_unknown`, now and to retries, in place of a response that `predicate` accepts.
    pub fn unknown_if(self, predicate: impl Fn(&Response) -> bool + Send + Sync + 'static) -> Self {
        Self { unknown_if: Arc::new(predicate), ..self }
    }

    async fn serve<S: Inner>(&self, mut inner: S, request: Request) -> Response {
        if self.optional && !request.headers().contains_key(&self.header) {
            return inner.respond(request).await;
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
            ..Options::new(Key::Header(self.header.as_str().to_owned().into()))
        };
        let handover = Handover::offer(&mut parts.extensions);
        let mut request = Request::from_parts(parts, body);
        // Without a key the request is refused anyway.
        if request.headers().contains_key(&self.header) {
            request = self.limited(request);
            match buffer_in_place(&mut request, &mut head).await {
                Ok(()) => {}
                Err(unread) if unread.is_too_large() => {
                    let limit = self.limit(request);
                    return Exchange::of_layer(&head, &options).refuse(Error::TooLarge { limit });
                }
                Err(unread) => return unread.reject(&head),
            }
        }

        let exchange = Exchange::of_layer(&head, &options);
        let mut grant = match exchange.admit().await {
            Ok(grant) => grant,
            Err(response) => return response,
        };
        let mut response = pin!(async { inner.respond(request).await });
        let ending = {
            let mut wanted = pin!(handover.wanted());
            let mut poll_inner = |cx: &mut Context<'_>| match response.as_mut().poll(cx) {
                Poll::Ready(response) => {
                    Poll::Ready(Some(self.judge(&exchange, &handover, response)))
                }
                Poll::Pending => wanted.as_mut().poll(cx).map(|()| None),
            };
            let mut supervisor = exchange.supervise(&mut grant);
            poll_fn(move |cx| supervisor.poll(cx, &mut poll_inner)).await
        };
        let interrupted = || match handover.is_reached() {
            // An extractor panicked, and the handler's body has not started.
            true => Ending::NoEffect(StatusCode::INTERNAL_SERVER_ERROR.into_response()),
            false => Ending::Interrupted,
        };
        match ending.unwrap_or_else(|| Some(interrupted())) {
            Some(ending) => {
                handover.finish(Ok(()));
                exchange.conclude(grant, ending).await
            }
            None => {
                handover.finish(grant.withdraw().await);
                response.await
            }
        }
    }

    fn judge(
        &self,
        exchange: &Exchange<'_>,
        handover: &Handover,
        response: Response,
    ) -> Unrecorded {
        if handover.is_reached() {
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
            None => request.with_limited_body(),
        }
    }

    /// The limit on `request`. axum keeps its own private, but it shows on a body of unknown size.
    fn limit(&self, request: Request) -> u64 {
        let endless = Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
        self.limited(request.map(|_| endless)).body().size_hint().upper().unwrap_or(u64::MAX)
    }
}

impl<S> tower_layer::Layer<S> for ProtectLayer {
    type Service = Protect<S>;

    fn layer(&self, inner: S) -> Protect<S> {
        Protect { inner, layer: Arc::new(self.clone()) }
    }
}

/// The service that [`ProtectLayer`] makes.
#[derive(Clone, Debug)]
pub struct Protect<S> {
    inner: S,
    layer: Arc<ProtectLayer>,
}

trait Inner: Send + 'static {
    fn respond(&mut self, request: Request) -> impl Future<Output = Response> + Send;
}

impl<S> Inner for S
where
    S: Service<Request, Response: IntoResponse, Error = Infallible, Future: Send> + Send + 'static,
{
    fn respond(&mut self, request: Request) -> impl Future<Output = Response> + Send {
        self.call(request).map(IntoResponse::into_response)
    }
}

impl<S> Service<Request> for Protect<S>
where
    S: Service<Request, Response: IntoResponse, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        // The service that was polled ready is the one to call.
        let (fresh, layer) = (self.inner.clone(), Arc::clone(&self.layer));
        let mut inner = std::mem::replace(&mut self.inner, fresh);
        // A store that is layered outside this one stays the store of whatever is inside.
        let idem = match request.extensions().get::<Idempotency>() {
            Some(outer) => ambient::scoped().unwrap_or_else(|| outer.clone()),
            None => {
                request.extensions_mut().insert(layer.idem.clone());
                layer.idem.clone()
            }
        };
        if request.method().is_safe() {
            return Box::pin(ambient::scope(idem, async move { Ok(inner.respond(request).await) }));
        }
        let serve = async move { HandlerResponse::<()>::new(layer.serve(inner, request).await) };
        let detachable = DetachOnDrop::new(None, |_| serve);
        Box::pin(ambient::scope(idem, detachable.map(|answer| Ok(answer.into_response()))))
    }
}

impl fmt::Debug for Callers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callers").finish_non_exhaustive()
    }
}

impl fmt::Debug for ProtectLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectLayer").field("header", &self.header).finish_non_exhaustive()
    }
}
