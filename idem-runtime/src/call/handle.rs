//! The handle that applications configure.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backends::{connect, connect_existing};
use crate::call::ambient;
use crate::engine::Engine;
use crate::store::{BoxedStore, MovingStore, Store, usage};
use crate::{Error, Limits, Secrets, SetupError};

/// A store, and the settings for the calls that use it. Clones share both.
///
/// A call uses its `store` option, else that of the nearest layer or [`scope`](Self::scope), else
/// the installed one. With none of these it uses a built-in memory store, unless the process has
/// opened a shared one.
///
/// ```no_run
/// # use idem_runtime::Idempotency;
/// # async fn setup(app: axum::Router) -> Result<(), idem_runtime::SetupError> {
/// // For the whole process:
/// Idempotency::connect("redis://127.0.0.1").await?.install()?;
/// // For one router, as in a test:
/// let app = app.layer(Idempotency::memory());
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "install it, layer it on a router, or name it in a `store` option"]
pub struct Idempotency(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    engine: Arc<Engine>,
    /// The front ends' own settings, at most one of each type.
    extensions: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Idempotency {
    /// Keeps records in `store`.
    pub fn new(store: impl Store) -> Self {
        if store.is_shared() {
            usage::adopt_shared();
        }
        Self(Arc::new(Settings { engine: Arc::new(Engine::new(store)), extensions: Vec::new() }))
    }

    /// Keeps records in a new [`MemoryStore`](crate::store::MemoryStore).
    #[cfg(feature = "moka")]
    pub fn memory() -> Self {
        Self::new(crate::store::MemoryStore::new())
    }

    /// Opens the store at `url`, and checks that it can keep the promise.
    ///
    /// The guide lists [the URLs and their settings](crate::guide::stores#urls). Two of them, as in
    /// `OLD -> NEW`, make a [`MovingStore`].
    ///
    /// # Errors
    ///
    /// The URL is malformed, or the server is unreachable or unsuitable, or a call has already
    /// used the built-in store.
    pub async fn connect(url: &str) -> Result<Self, SetupError> {
        Self::open(url, connect).await
    }

    /// Like [`connect`](Self::connect), for looking into a store that a service keeps. It creates no file
    /// and no table, and purges nothing.
    ///
    /// # Errors
    ///
    /// As for `connect`, or the table is missing.
    pub async fn connect_existing(url: &str) -> Result<Self, SetupError> {
        Self::open(url, connect_existing).await
    }

    async fn open<'u, F: Future<Output = Result<BoxedStore, SetupError>>>(
        url: &'u str,
        open: impl Fn(&'u str) -> F,
    ) -> Result<Self, SetupError> {
        Ok(match url.split_once(" -> ") {
            Some((old, new)) => Self::new(MovingStore::new(open(old).await?, open(new).await?)),
            None => Self::new(open(url).await?),
        })
    }

    /// Makes this the store of every call in the process that has no other.
    ///
    /// # Errors
    ///
    /// A store is already installed, or a call has already used the built-in one.
    pub fn install(&self) -> Result<(), SetupError> {
        ambient::install(self)
    }

    /// The store of a call made here that names none: that of the nearest layer or
    /// [`scope`](Self::scope), else the installed one, else the built-in one.
    ///
    /// # Errors
    ///
    /// The process has opened a shared store, and has not installed it.
    pub fn current() -> Result<Self, Error> {
        ambient::scoped().map_or_else(|| ambient::get().cloned(), Ok)
    }

    /// Makes this the store of the calls that `future` makes, unless they name another. A task
    /// that it spawns needs a `scope` of its own.
    ///
    /// ```
    /// # use idem_runtime::{Error, Idempotency, idempotent_fn};
    /// #[idempotent_fn(key = order, on_error = retry)]
    /// async fn ship(order: u64) -> Result<u64, Error> {
    ///     Ok(order)
    /// }
    ///
    /// # #[tokio::main] async fn main() {
    /// // In a test, so that it shares no keys with the others:
    /// Idempotency::memory().scope(async { ship(1).await.unwrap() }).await;
    /// # }
    /// ```
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        ambient::scope(self.clone(), future)
    }

    /// Replaces the default limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.engine_mut().limits = limits;
        self
    }

    /// Also encrypts records under `secrets`, so that a guessed key does not open one. The guide says
    /// [how to rotate them](crate::guide::data#secrets).
    pub fn secrets(mut self, secrets: Secrets) -> Self {
        self.engine_mut().secrets = secrets;
        self
    }

    /// Keeps replayed results in this process for up to `time`, so that a hot key does not reach
    /// the store on every retry.
    ///
    /// The cache holds up to 64 MiB, of finished results only, and none past its expiry.
    #[cfg(feature = "moka")]
    pub fn local_cache(mut self, time: Duration) -> Self {
        self.engine_mut().cache = crate::engine::Cache::new(time);
        self
    }

    /// Waits for running bodies and unsaved results, and returns how many keys were still
    /// unfinished after `limit`.
    ///
    /// Call it once the server has stopped: a body whose client hung up runs on by itself, and
    /// exiting under it leaves its outcome unknown.
    pub async fn drain(&self, limit: Duration) -> usize {
        self.0.engine.drain(limit).await
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    fn engine_mut(&mut self) -> &mut Engine {
        Arc::make_mut(&mut Arc::make_mut(&mut self.0).engine)
    }

    /// A front end's settings, if any was changed.
    pub(crate) fn extension<T: Any>(&self) -> Option<&T> {
        self.0.extensions.iter().find_map(|extension| extension.downcast_ref())
    }

    pub(crate) fn with_extension<T: Any + Clone + Default + Send + Sync>(
        mut self,
        change: impl FnOnce(&mut T),
    ) -> Self {
        let mut changed = self.extension::<T>().cloned().unwrap_or_default();
        change(&mut changed);
        let extensions = &mut Arc::make_mut(&mut self.0).extensions;
        extensions.retain(|extension| !extension.is::<T>());
        extensions.push(Arc::new(changed));
        self
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").field("limits", &self.0.engine.limits).finish_non_exhaustive()
    }
}
