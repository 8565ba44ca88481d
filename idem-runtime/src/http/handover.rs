//! How the protecting layer leaves a request to a handler that protects itself.
//!
//! No layer can see what it wraps, so it has to claim the key before it calls anything. When the
//! request reaches an annotated handler, or another protecting layer, the layer withdraws that claim.
//! The handler does not claim its own until the store has the withdrawal, so nothing that it does,
//! and no crash in it, meets the layer's record.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use http::Extensions;
use tokio::sync::SetOnce;

use crate::Error;
use crate::framework::{self, Mount, Template};
use crate::store::StoreError;

/// Whatever runs now runs under the layer's key.
const LAYER_PROTECTS: u8 = 0;
/// The request is with an annotated handler whose body has not started, so an answer now uses no key.
const REACHED: u8 = 1;
/// The layer has freed its key for that reason, so nothing may run under it any more.
const FREED: u8 = 2;

#[derive(Clone)]
pub(crate) struct Handover(Arc<Shared>);

struct Shared {
    /// The route that the layer is on, if it is inside a router.
    route: Option<Template>,
    state: AtomicU8,
    wanted: SetOnce<()>,
    withdrawn: SetOnce<Result<(), Error>>,
}

/// The layer's side.
impl Handover {
    pub(crate) fn offer(request: &mut Extensions) -> Self {
        let handover = Self(Arc::new(Shared {
            route: framework::template(request).cloned(),
            state: AtomicU8::new(LAYER_PROTECTS),
            wanted: SetOnce::new(),
            withdrawn: SetOnce::new(),
        }));
        request.insert(handover.clone());
        handover
    }

    /// Returns whether the layer may free its key, because no body has started under it. None then will.
    pub(crate) fn try_free(&self) -> bool {
        self.0.state.compare_exchange(REACHED, FREED, SeqCst, SeqCst).is_ok()
    }

    pub(crate) async fn wanted(&self) {
        self.0.wanted.wait().await;
    }

    /// Lets the handler go on, or gives it the reason why it cannot.
    pub(crate) fn finish(&self, withdrawn: Result<(), Error>) {
        _ = self.0.withdrawn.set(withdrawn);
    }
}

/// The handler's side.
impl Handover {
    /// Tells the layer around the request, if there is one, that it has reached a handler. An
    /// optional handler does not know yet whether it has a key.
    pub(crate) fn reach(request: &Extensions, is_optional: bool) -> Option<&Self> {
        let handover = request.get::<Self>().filter(|offer| !offer.was_forwarded(request))?;
        _ = handover.0.state.compare_exchange(LAYER_PROTECTS, REACHED, SeqCst, SeqCst);
        if !is_optional {
            _ = handover.0.wanted.set(());
        }
        Some(handover)
    }

    /// Waits until the layer has withdrawn its claim.
    pub(crate) async fn accept(&self) -> Result<(), Error> {
        _ = self.0.wanted.set(());
        self.0.withdrawn.wait().await.clone()
    }

    /// The handler has no key, and runs its body under the layer's. That fails if middleware has
    /// answered in its place meanwhile, as a timeout does.
    pub(crate) fn decline(&self) -> Result<(), Error> {
        match self.0.state.compare_exchange(REACHED, LAYER_PROTECTS, SeqCst, SeqCst) {
            Err(FREED) => Err(StoreError::refused("the layer has already freed this key").into()),
            _ => Ok(()),
        }
    }

    /// Whether the layer's route passed the request to another router. That may be the work of a
    /// plain handler, which only the layer protects. `nest_service` is known to have no handler.
    fn was_forwarded(&self, request: &Extensions) -> bool {
        let Some(route) = &self.0.route else { return false };
        let route = route.as_str();
        let is_nested_here =
            |nest: &Mount| nest.as_str().trim_end_matches('/') == route.trim_end_matches('/');
        framework::template(request).map(Template::as_str) != Some(route)
            && !framework::mount(request).is_some_and(is_nested_here)
    }
}
