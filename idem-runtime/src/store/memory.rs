//! Records in this process, in moka.
//!
//! moka's own capacity would evict live records, so the cache is unbounded and the budget is kept
//! here. Its conditional inserts are not atomic, so each id is guarded by a shard's lock.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::{Entry, Finding, Page, Store, StoreError, Write};
use crate::connect::{StoreUrl, invalid};
use crate::{Id, SetupError, observe};

const SHARDS: usize = 64;
/// What a record costs besides its bytes.
const OVERHEAD: u32 = 350;
const SWEEP_EVERY: Duration = Duration::from_millis(500);

/// Keeps records in this process, until it exits. Clones share the records.
///
/// It never evicts a live record. Once its budget is spent it refuses new keys; old keys replay,
/// and running bodies complete.
#[derive(Clone)]
pub struct MemoryStore(Arc<Records>);

struct Records {
    /// Claims since the last sweep. Most are replaced before moka's upkeep would pay off.
    claims: [Mutex<HashMap<Id, Held>>; SHARDS],
    /// Everything else. An id is in at most one of the two.
    cache: moka::sync::Cache<Id, Held, RandomState>,
    budget: u64,
    /// The cache's weight at the last sweep, and all that was added since.
    used: AtomicU64,
}

/// A value and its deadline, in as few bytes as they go: there are millions of these.
#[derive(Clone)]
struct Held {
    value: Packed,
    /// In the microseconds of [`clock`].
    expires: u64,
}

/// A small value is copied next to its reference count. A large one is not worth copying.
#[derive(Clone)]
enum Packed {
    Small(Arc<[u8]>),
    Large(Arc<Bytes>),
}

impl AsRef<[u8]> for Packed {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Small(value) => value,
            Self::Large(value) => value,
        }
    }
}

fn clock(now: Instant) -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    micros(now.saturating_duration_since(*EPOCH))
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Held {
    fn left(&self, now: Instant) -> Duration {
        Duration::from_micros(self.expires.saturating_sub(clock(now)))
    }

    fn weight(&self) -> u32 {
        u32::try_from(self.value.as_ref().len()).unwrap_or(u32::MAX).saturating_add(OVERHEAD)
    }
}

struct AtExpiry;

impl moka::Expiry<Id, Held> for AtExpiry {
    fn expire_after_create(&self, _: &Id, held: &Held, now: Instant) -> Option<Duration> {
        Some(held.left(now))
    }
}

impl MemoryStore {
    /// A store with a budget of 1 GiB.
    pub fn new() -> Self {
        Self::with_budget(1 << 30)
    }

    /// A store that refuses new keys while its records take `bytes` or more.
    pub fn with_budget(bytes: u64) -> Self {
        let records = Arc::new(Records {
            claims: std::array::from_fn(|_| Mutex::default()),
            cache: moka::sync::Cache::builder()
                .weigher(|_, held: &Held| held.weight())
                .expire_after(AtExpiry)
                .build_with_hasher(RandomState::default()),
            budget: bytes,
            used: AtomicU64::new(0),
        });
        // A thread, because the built-in store outlives any one runtime.
        let weak = Arc::downgrade(&records);
        std::thread::spawn(move || sweep(&weak));
        Self(records)
    }

    pub(crate) fn from_url(mut url: StoreUrl<'_>) -> Result<Self, SetupError> {
        if !url.address.trim_matches('/').is_empty() {
            return Err(invalid("a memory store has no address; write memory://"));
        }
        let budget: Option<ByteSize> = url.setting("budget", "a size, such as 512MiB")?;
        url.no_other_settings()?;
        Ok(budget.map_or_else(Self::new, |budget| Self::with_budget(budget.as_u64())))
    }

    /// How much of the budget is spent, in bytes. Expired records leave it within seconds.
    pub fn used(&self) -> u64 {
        self.0.used.load(SeqCst)
    }

    fn cached(&self, id: Id) -> Option<Held> {
        // Unlike `get`, `contains_key` logs no miss in the queue that all threads share.
        self.0.cache.contains_key(&id).then(|| self.0.cache.get(&id))?
    }

    fn claims(&self, id: Id) -> &Mutex<HashMap<Id, Held>> {
        &self.0.claims[usize::from(id.as_bytes()[0]) % SHARDS]
    }
}

/// Frees expired records until the store is dropped. An idle moka cache frees nothing by itself.
fn sweep(records: &Weak<Records>) {
    while let Some(records) = records.upgrade() {
        for claims in &records.claims {
            claims.lock().drain().for_each(|(id, held)| records.cache.insert(id, held));
        }
        let counted = records.used.load(SeqCst);
        records.cache.run_pending_tasks();
        records.used.fetch_add(records.cache.weighted_size().wrapping_sub(counted), SeqCst);
        observe::memory(records.used.load(SeqCst));
        drop(records);
        std::thread::sleep(SWEEP_EVERY);
    }
}

impl Store for MemoryStore {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        let Write { id, value, keep, over, claim, .. } = write;
        let Records { cache, budget, used, .. } = &*self.0;
        let mut claims = self.claims(id).lock();
        let now = clock(Instant::now());

        let held = claims.get(&id).cloned();
        let claimed = held.is_some();
        let held = held.or_else(|| self.cached(id));
        match held.filter(|held| held.expires > now) {
            Some(held) if over.as_deref() != Some(held.value.as_ref()) => {
                return Ok(Some(Bytes::from_owner(held.value)));
            }
            None if claim && self.used() >= *budget => {
                return Err(StoreError::refused(
                    "the memory store is full; raise its `budget`, or shorten `ttl`",
                ));
            }
            _ => {}
        }

        // An update in place keeps the old deadline for a moment, and moka may evict the new value
        // by it. So every entry is a new one.
        if !claimed {
            cache.invalidate(&id);
        }
        let value = if value.len() < 4096 {
            Packed::Small(value[..].into())
        } else {
            Packed::Large(value.into())
        };
        let held = Held { value, expires: now.saturating_add(micros(keep)) };
        if claim {
            claims.insert(id, held);
        } else {
            let weight = held.weight();
            claims.remove(&id);
            cache.insert(id, held);
            used.fetch_add(weight.into(), SeqCst);
        }
        Ok(None)
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        let claims = self.claims(id).lock();
        let held = claims.get(&id).cloned().or_else(|| self.cached(id));
        let entry = held.map(|held| Entry {
            expires_in: held.left(Instant::now()),
            value: Bytes::from_owner(held.value),
        });
        Ok(entry.filter(|entry| !entry.expires_in.is_zero()))
    }

    async fn scan(&self, _: Option<Bytes>) -> Result<Page, StoreError> {
        let mut ids: Vec<Id> = self
            .0
            .claims
            .iter()
            .flat_map(|claims| Vec::from_iter(claims.lock().keys().copied()))
            .collect();
        ids.extend(self.0.cache.iter().map(|(id, _)| *id));
        Ok(Page { ids, next: None })
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        Ok(vec![Finding::new("persistence", false, "records live in one process, and end with it")])
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        self.cached(id).map(|held| Bytes::from_owner(held.value))
    }

    fn is_shared(&self) -> bool {
        false
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("budget", &self.0.budget)
            .field("used", &self.used())
            .finish()
    }
}
