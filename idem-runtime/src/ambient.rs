//! The store of calls that name none. Nothing falls back to memory unnoticed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Error, Idempotency, SetupError};

enum Ambient {
    Installed(Idempotency),
    #[cfg(feature = "moka")]
    BuiltIn(Idempotency),
}

static AMBIENT: OnceLock<Ambient> = OnceLock::new();
static SHARED_STORE_LAYERED: AtomicBool = AtomicBool::new(false);

pub(crate) fn install(idem: &Idempotency) -> Result<(), SetupError> {
    AMBIENT.set(Ambient::Installed(idem.clone())).map_err(|_| match AMBIENT.get() {
        Some(Ambient::Installed(_)) => SetupError::AlreadyInstalled,
        _ => SetupError::BuiltInUsed,
    })
}

/// Notes that a router has `idem` as its layer.
#[cfg(feature = "axum")]
pub(crate) fn layered(idem: &Idempotency) {
    if !SHARED_STORE_LAYERED.load(Relaxed) && idem.0.engine.store.is_shared() {
        SHARED_STORE_LAYERED.store(true, Relaxed);
    }
}

pub(crate) fn get() -> Result<&'static Idempotency, Error> {
    match AMBIENT.get() {
        Some(Ambient::Installed(idem)) => Ok(idem),
        _ if SHARED_STORE_LAYERED.load(Relaxed) => Err(Error::misconfigured(
            "a shared store is layered on a router, but does not cover this call; add the route \
             before `.layer(idem)`, or call `idem.install()`",
        )),
        #[cfg(feature = "moka")]
        _ => match AMBIENT.get_or_init(|| Ambient::BuiltIn(Idempotency::memory())) {
            Ambient::Installed(idem) | Ambient::BuiltIn(idem) => Ok(idem),
        },
        #[cfg(not(feature = "moka"))]
        _ => Err(Error::misconfigured("no store; install one, or turn on the `moka` feature")),
    }
}
