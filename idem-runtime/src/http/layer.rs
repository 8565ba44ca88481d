//! The tower layer that protects whole services, and its options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, request::Parts};
use serde::Serialize;

use super::Protect;
use crate::call::options::evaluate;
use crate::engine::Policy;
use crate::framework::Response;
use crate::identity::Scope;
use crate::{Error, Idempotency};

type ScopeOf = Arc<dyn Fn(&Parts) -> Result<Scope, Error> + Send + Sync>;
type Predicate = Arc<dyn Fn(&Response) -> bool + Send + Sync>;

/// Whose keys a request's key is among. A layer replays before any extractor runs, so it must be told.
#[derive(Clone)]
pub struct Callers(pub(super) ScopeOf);

impl Callers {
    /// Each value that `scope` gives has its own keys. A `None` is bound to its credentials.
    pub fn by<T: Serialize>(scope: impl Fn(&Parts) -> T + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |parts| evaluate(&scope(parts)).map(Scope::Value)))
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
    pub(super) idem: Idempotency,
    pub(super) callers: Callers,
    pub(super) header: HeaderName,
    pub(super) optional: bool,
    pub(super) replays: bool,
    pub(super) max_body: Option<usize>,
    pub(super) policy: Policy,
    pub(super) retry_if: Predicate,
    pub(super) unknown_if: Predicate,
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
            replays: true,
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

    /// Stores nothing of a response, as `replay = never` does. Retries get 410.
    pub fn never_replay(self) -> Self {
        Self { replays: false, ..self }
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
}

impl<S> tower_layer::Layer<S> for ProtectLayer {
    type Service = Protect<S>;

    fn layer(&self, inner: S) -> Protect<S> {
        Protect { inner, layer: Arc::new(self.clone()) }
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
