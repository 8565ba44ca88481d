//! How the protecting layer leaves a request to a handler that protects itself.
//!
//! No layer can see what it wraps, so it has to claim the key before it calls anything. When the
//! request reaches an annotated handler, or another protecting layer, the layer withdraws that claim.
//! The handler does not claim its own until the store has the withdrawal, so nothing that it does,
//! and no crash in it, meets the layer's record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use http::Extensions;
use tokio::sync::SetOnce;

use crate::Error;
use crate::framework::{self, Mount, Template};

#[derive(Clone)]
pub(crate) struct Handover(Arc<Shared>);

struct Shared {
    /// The route that the layer is on, if it is inside a router.
    route: Option<Template>,
    /// The request is with the handler's extractors, whose rejections use no key.
    is_reached: AtomicBool,
    wanted: SetOnce<()>,
    withdrawn: SetOnce<Result<(), Error>>,
}

/// The layer's side.
impl Handover {
    pub(crate) fn offer(request: &mut Extensions) -> Self {
        let handover = Self(Arc::new(Shared {
            route: framework::template(request).cloned(),
            is_reached: AtomicBool::new(false),
            wanted: SetOnce::new(),
            withdrawn: SetOnce::new(),
        }));
        request.insert(handover.clone());
        handover
    }

    pub(crate) fn is_reached(&self) -> bool {
        self.0.is_reached.load(SeqCst)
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
        handover.0.is_reached.store(true, SeqCst);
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

    /// The handler has no key, so the layer's stays in force.
    pub(crate) fn decline(&self) {
        self.0.is_reached.store(false, SeqCst);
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
