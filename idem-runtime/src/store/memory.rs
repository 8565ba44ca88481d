//! Records in this process, in moka.
//!
//! moka's own capacity would evict live records, so the cache is unbounded and the budget is kept
//! here. Its conditional inserts are not atomic, so each id is guarded by a shard's lock.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::{Entry, Store, StoreError, Write};
use crate::connect::{StoreUrl, invalid};
use crate::{Id, SetupError};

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
    /// Fresh claims, which are nearly always replaced before moka's upkeep would pay off.
    claims: [Mutex<HashMap<Id, Held>>; SHARDS],
    /// Everything else. An id is in at most one of the two.
    cache: moka::sync::Cache<Id, Held, RandomState>,
    budget: u64,
    /// The cache's weight at the last sweep, and all that was added since.
    used: AtomicU64,
}

#[derive(Clone)]
struct Held {
    value: Bytes,
    expires: Instant,
}

impl Held {
    fn weight(&self) -> u32 {
        u32::try_from(self.value.len()).unwrap_or(u32::MAX).saturating_add(OVERHEAD)
    }
}

struct AtExpiry;

impl moka::Expiry<Id, Held> for AtExpiry {
    fn expire_after_create(&self, _: &Id, held: &Held, now: Instant) -> Option<Duration> {
        Some(held.expires.saturating_duration_since(now))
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

    fn claims(&self, id: Id) -> &Mutex<HashMap<Id, Held>> {
        &self.0.claims[usize::from(id.as_bytes()[0]) % SHARDS]
    }
}

/// Frees expired records until the store is dropped. An idle moka cache frees nothing by itself.
fn sweep(records: &Weak<Records>) {
    while let Some(records) = records.upgrade() {
        let now = Instant::now();
        for claims in &records.claims {
            claims.lock().retain(|_, held| held.expires > now);
        }
        let counted = records.used.load(SeqCst);
        records.cache.run_pending_tasks();
        records.used.fetch_add(records.cache.weighted_size().wrapping_sub(counted), SeqCst);
        drop(records);
        std::thread::sleep(SWEEP_EVERY);
    }
}

impl Store for MemoryStore {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        let Write { id, value, keep, over, claim } = write;
        let Records { cache, budget, used, .. } = &*self.0;
        let mut claims = self.claims(id).lock();
        let now = Instant::now();

        let claimed = claims.contains_key(&id);
        let held = if claimed { claims.get(&id).cloned() } else { cache.get(&id) };
        match held.filter(|held| held.expires > now) {
            Some(held) if over.as_ref() != Some(&held.value) => return Ok(Some(held.value)),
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
        let held = Held { value, expires: now + keep };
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
        let held = claims.get(&id).cloned().or_else(|| self.0.cache.get(&id));
        Ok(held.and_then(|Held { value, expires }| {
            Some(Entry { value, expires_in: expires.checked_duration_since(Instant::now())? })
        }))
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
