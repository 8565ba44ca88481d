//! A store whose calls a test can fail, hang or count.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use idem_runtime::store::{Bytes, Entry, MemoryStore, Store, StoreError, Write};
use idem_runtime::{Id, Idempotency};

/// What becomes of a write.
pub enum Fate {
    Pass,
    Refuse,
    Hang,
    /// It is applied, and then reported as failed.
    LoseReply,
    /// It is reported as failed, and kept for the test to deliver later.
    Delay,
    /// It is applied once the future is done.
    After(futures_util::future::BoxFuture<'static, ()>),
}

type Hook = Box<dyn FnMut(&Write) -> Fate + Send>;

/// One process's view of a store.
pub struct Hooked<S = MemoryStore> {
    pub inner: S,
    hook: Mutex<Hook>,
    calls: AtomicUsize,
    pub delayed: Mutex<Vec<Write>>,
    /// Every write that was asked for.
    pub writes: Mutex<Vec<Write>>,
}

impl<S: Store> Hooked<S> {
    pub fn over(inner: S) -> (Arc<Self>, Idempotency) {
        let hook: Hook = Box::new(|_| Fate::Pass);
        let store = Arc::new(Self {
            inner,
            hook: hook.into(),
            calls: 0.into(),
            delayed: Mutex::default(),
            writes: Mutex::default(),
        });
        (Arc::clone(&store), Idempotency::new(store))
    }

    pub fn on_write(&self, hook: impl FnMut(&Write) -> Fate + Send + 'static) {
        *self.hook.lock().unwrap() = Box::new(hook);
    }

    /// Gives the next write this fate.
    pub fn next_write(&self, fate: Fate) {
        let mut fate = Some(fate);
        self.on_write(move |_| fate.take().unwrap_or(Fate::Pass));
    }

    /// Lets claims through, and refuses renewals and saves.
    pub fn cut_after_claim(&self) {
        self.on_write(|write| if write.claim { Fate::Pass } else { Fate::Refuse });
    }

    pub fn heal(&self) {
        self.on_write(|_| Fate::Pass);
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    pub fn last_write(&self) -> Write {
        self.writes.lock().unwrap().last().unwrap().clone()
    }
}

impl<S: Store> Store for Hooked<S> {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        self.calls.fetch_add(1, SeqCst);
        self.writes.lock().unwrap().push(write.clone());
        let fate = self.hook.lock().unwrap()(&write);
        match fate {
            Fate::Pass => return self.inner.write(write).await,
            Fate::After(pause) => {
                pause.await;
                return self.inner.write(write).await;
            }
            Fate::Refuse => return Err(StoreError::refused("refused by the test")),
            Fate::Hang => std::future::pending().await,
            Fate::LoseReply => drop(self.inner.write(write).await),
            Fate::Delay => self.delayed.lock().unwrap().push(write),
        }
        Err(StoreError::uncertain("lost by the test"))
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.calls.fetch_add(1, SeqCst);
        self.inner.read(id).await
    }

    fn needs_encryption(&self) -> bool {
        self.inner.needs_encryption()
    }
}
