//! The store of calls that name none. Nothing falls back to memory unnoticed.

use std::sync::OnceLock;

use tokio::task::futures::TaskLocalFuture;

use super::options::Options;
use crate::store::usage;
use crate::{Error, Idempotency, SetupError};

enum Ambient {
    Installed(Idempotency),
    #[cfg(feature = "moka")]
    BuiltIn(Idempotency),
}

static AMBIENT: OnceLock<Ambient> = OnceLock::new();

tokio::task_local! {
    static SCOPED: Idempotency;
}

pub(crate) fn install(idem: &Idempotency) -> Result<(), SetupError> {
    AMBIENT.set(Ambient::Installed(idem.clone())).map_err(|_| match AMBIENT.get() {
        Some(Ambient::Installed(_)) => SetupError::AlreadyInstalled,
        _ => SetupError::BuiltInUsed,
    })
}

pub(crate) fn scope<F: Future>(idem: Idempotency, future: F) -> TaskLocalFuture<Idempotency, F> {
    SCOPED.scope(idem, future)
}

/// Like `scope`, for the future that `call` makes and for `call` itself.
#[cfg(feature = "http")]
pub(crate) fn scope_call<F: Future>(
    idem: &Idempotency,
    call: impl FnOnce() -> F,
) -> TaskLocalFuture<Idempotency, F> {
    scope(idem.clone(), SCOPED.sync_scope(idem.clone(), call))
}

/// The store of the nearest `scope` or layer around this call.
pub(crate) fn scoped() -> Option<Idempotency> {
    SCOPED.try_with(Idempotency::clone).ok()
}

/// Runs `task` in the background, in the current span and with `scoped` as its store.
#[cfg(feature = "http")]
pub(crate) fn spawn(scoped: Option<Idempotency>, task: impl Future<Output = ()> + Send + 'static) {
    use tracing::Instrument;

    // With no runtime left there is nothing to run it on.
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    let task = task.in_current_span();
    drop(match scoped {
        Some(idem) => runtime.spawn(scope(idem, task)),
        None => runtime.spawn(task),
    });
}

/// What `get` would give, if that takes no decision to use the built-in store.
#[cfg(feature = "http")]
pub(crate) fn existing() -> Option<&'static Idempotency> {
    AMBIENT.get().and_then(|_| get().ok())
}

/// The store of a call: the one that it names, else the one around it, else `get`'s.
pub(crate) fn store<'a>(
    options: &'a Options,
    around: &'a Option<Idempotency>,
) -> Result<&'a Idempotency, Error> {
    options.store.as_ref().or(around.as_ref()).map_or_else(|| get(), Ok)
}

/// The installed store, or else the built-in one.
pub(crate) fn get() -> Result<&'static Idempotency, Error> {
    match AMBIENT.get() {
        Some(Ambient::Installed(idem)) => Ok(idem),
        _ if cfg!(feature = "moka") && !usage::may_use_built_in() => Err(Error::misconfigured(
            "this process has opened a shared store, but this call would not use it; call \
             `idem.install()` first, add the route before `.layer(idem)`, or run the call in \
             `idem.scope(…)`",
        )),
        #[cfg(feature = "moka")]
        _ => match AMBIENT.get_or_init(built_in) {
            Ambient::Installed(idem) | Ambient::BuiltIn(idem) => Ok(idem),
        },
        #[cfg(not(feature = "moka"))]
        _ => Err(Error::misconfigured("no store; install one, or turn on the `moka` feature")),
    }
}

#[cfg(feature = "moka")]
fn built_in() -> Ambient {
    tracing::warn!(
        "using the built-in memory store, which protects one process only and forgets every key \
         when it exits; install a shared store, or `Idempotency::memory()` if this is enough"
    );
    Ambient::BuiltIn(Idempotency::memory())
}
