//! The tower layer that protects whole routers.

use std::convert::Infallible;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::RequestExt;
use axum::extract::{MatchedPath, NestedPath, Request};
use axum::http::{Extensions, HeaderName, request::Parts};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use tower_service::Service;
use tracing::Instrument;

use super::extract;
use super::handler::Answer;
use super::unit::Unit;
use super::visit::Visit;
use crate::engine::Policy;
use crate::front::{Ending, Fingerprint, Key, Options, Source};
use crate::identity::{Scope, Value};
use crate::{Error, Idempotency, ambient};

type ScopeOf = Arc<dyn Fn(&Parts) -> Result<Scope, Error> + Send + Sync>;
type Predicate = Arc<dyn Fn(&Response) -> bool + Send + Sync>;

/// Whose keys a request's key is among. A layer replays before any extractor runs, so it must be told.
#[derive(Clone)]
pub struct Callers(ScopeOf);

impl Callers {
    /// Each value that `scope` gives has its own keys. A `None` is bound to its credentials.
    pub fn by<T: Serialize>(scope: impl Fn(&Parts) -> T + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |parts| Value::of(&scope(parts)).map(Scope::Value)))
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
        let (mut parts, body) = request.into_parts();
        let mut head = extract::head(&mut parts, self.header.as_str().len());
        // The layer's operations are apart from the attribute's.
        head.operation.insert_str(0, "layer ");
        let options = Options {
            scope: (self.callers.0)(&parts),
            fingerprint: Fingerprint::Request,
            store: Some(self.idem.clone()),
            policy: self.policy,
            ..Options::new(Key::Header(self.header.as_str().to_owned().into()))
        };
        let handover = Handover::new(&parts.extensions);
        parts.extensions.insert(handover.clone());
        let mut request = Request::from_parts(parts, body);
        if head.header(self.header.as_str()).is_ok_and(|key| key.is_none()) {
            if self.optional {
                return inner.respond(request).await;
            }
        } else {
            request = request.with_limited_body();
            if let Err(unread) = extract::buffer_in_place(&mut request, &mut head).await {
                return unread.into();
            }
        }

        let visit = Visit::new(&head, &options, None);
        let mut grant = match visit.admit().await {
            Ok(grant) => grant,
            Err(response) => return response,
        };
        let mut response = pin!(async { inner.respond(request).await });
        let mut handed_over = None;
        let mut poll_inner = |cx: &mut Context<'_>| {
            let poll = response.as_mut().poll(cx);
            if handover.is_taken() {
                handed_over = Some(poll);
                // Any ending stops the watch, and this one is not used.
                return Poll::Ready(Ending::Interrupted);
            }
            poll.map(|response| match (self.unknown_if)(&response) {
                true => Ending::Interrupted,
                false => visit.judge(response, false, &mut &*self.retry_if),
            })
        };
        let mut watch = visit.watch(&mut grant);
        let ending = poll_fn(move |cx| watch.poll(cx, &mut poll_inner)).await;
        let Some(poll) = handed_over else { return visit.conclude(grant, ending).await };
        grant.claim.take().into_iter().for_each(|claim| claim.abandon());
        match poll {
            Poll::Ready(response) => response,
            Poll::Pending => response.instrument(visit.span.clone()).await,
        }
    }
}

/// How an `#[idempotent]` handler tells the layer that it protects itself.
///
/// No layer can know that before it calls the handler. So the layer claims under an id of its own,
/// and withdraws when it hears this.
#[derive(Clone)]
pub(super) struct Handover {
    is_taken: Arc<AtomicBool>,
    /// The route that the layer is on, if it is inside a router.
    route: Option<MatchedPath>,
}

impl Handover {
    fn new(request: &Extensions) -> Self {
        Self { is_taken: Arc::default(), route: request.get().cloned() }
    }

    pub(super) fn take_from(request: &Extensions) {
        let Some(Self { is_taken, route }) = request.get() else { return };
        // A request that was routed again may have come through a handler that the layer protects.
        // Each router adds to the matched path, and `nest_service` is known to have no handler.
        let (matched, nest) =
            (request.get().map(MatchedPath::as_str), request.get().map(NestedPath::as_str));
        let is_direct = |route: &str| {
            matched == Some(route)
                || nest
                    .is_some_and(|nest| nest.trim_end_matches('/') == route.trim_end_matches('/'))
        };
        if route.as_ref().map(MatchedPath::as_str).is_none_or(is_direct) {
            is_taken.store(true, Relaxed);
        }
    }

    fn is_taken(&self) -> bool {
        self.is_taken.load(Relaxed)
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
        let serve = async move { Answer::<()>::new(layer.serve(inner, request).await) };
        let unit = Unit::new(None, |_| serve);
        Box::pin(ambient::scope(idem, unit.map(|answer| Ok(answer.into_response()))))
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
