//! How a store fails.

use std::fmt;
use std::sync::Arc;

/// A store's failure: its kind, and whether the call may have taken effect all the same.
#[derive(Clone, Debug)]
pub struct StoreError {
    cause: Arc<dyn std::error::Error + Send + Sync>,
    kind: FailureKind,
    uncertain: bool,
}

/// Whether trying again can help, and whose fault it is if not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// The store is down, slow, full or failing over. idem repeats its saves, and clients may retry.
    Transient,
    /// The store will refuse this call every time, as for a missing right or too large a value.
    Permanent,
    /// The body's own statements made its transaction fail.
    Application,
}

impl FailureKind {
    /// Its name in metrics: `transient`, `permanent` or `application`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Permanent => "permanent",
            Self::Application => "application",
        }
    }
}

impl StoreError {
    /// The call may or may not have taken effect. When in doubt, use this.
    pub fn uncertain(cause: impl Into<BoxError>) -> Self {
        Self::new(cause, FailureKind::Transient, true)
    }

    /// The call changed nothing, and may succeed later: it was not sent, or the store is full.
    pub fn refused(cause: impl Into<BoxError>) -> Self {
        Self::new(cause, FailureKind::Transient, false)
    }

    /// The call changed nothing, and would fail again. A result that gets this is kept as
    /// `not_replayable`.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self::new(cause, FailureKind::Permanent, false)
    }

    pub(crate) fn cannot_list() -> Self {
        Self::permanent("this store cannot list its records")
    }

    pub(crate) fn new(cause: impl Into<BoxError>, kind: FailureKind, uncertain: bool) -> Self {
        Self { cause: cause.into().into(), kind, uncertain }
    }

    /// The same failure, of a call that an earlier try may have carried out.
    pub(crate) fn into_uncertain(self) -> Self {
        Self { uncertain: true, ..self }
    }

    /// The error of the store's client, to downcast.
    pub fn cause(&self) -> &(dyn std::error::Error + Send + Sync + 'static) {
        &*self.cause
    }

    /// Whether the call may have taken effect.
    pub fn is_uncertain(&self) -> bool {
        self.uncertain
    }

    /// Whether trying again can help.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}

/// Its text is its cause's, so its source is the cause's source.
impl std::error::Error for StoreError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.source()
    }
}

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a store could not be opened or installed. It never holds the store's URL.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The URL is malformed.
    #[error("invalid store URL: {0}")]
    Url(String),
    /// The URL needs a Cargo feature that is off.
    #[error("this store URL needs the `{0}` feature of idem-runtime; turn it on in Cargo.toml")]
    Feature(&'static str),
    /// The server could not be reached, or refused the connection.
    #[error("cannot open the store ({0}); check its address and credentials")]
    Connect(StoreError),
    /// The server cannot keep the promise as it is configured.
    #[error("{0}")]
    Unsuitable(String),
    /// [`install`](crate::Idempotency::install) was called twice.
    #[error("a store is already installed; call `install` once, or layer stores on routers")]
    AlreadyInstalled,
    /// [`install`](crate::Idempotency::install) or the opening of a shared store came after a call
    /// had used the built-in store.
    #[error(
        "a call has already used the built-in memory store, and its key would run again in another; \
         open and install the store before the first call, or in tests use `idem.scope(…)`"
    )]
    BuiltInUsed,
}
