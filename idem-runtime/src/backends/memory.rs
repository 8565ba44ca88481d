//! Records in this process, in moka.
//!
//! moka's own capacity would evict live records, so the cache is unbounded and the budget is kept
//! here. Its conditional inserts are not atomic, and its upkeep is cheapest in bulk. So a write goes
//! to a locked shard of recent values, which hide the cache's, and one thread moves them on.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, MutexGuard};

use crate::backends::url::{StoreUrl, invalid};
use crate::identity::Caller;
use crate::store::fairness::{ByCaller, may_take};
use crate::store::inspector::{Finding, Inspector, Listed, Page};
use crate::store::{Entry, Reply, Store, StoreError, Write};
use crate::{Id, SetupError};

const SHARDS: usize = 64;
/// From this size on, a value is shared rather than copied, and a greedy caller's may be refused.
const LARGE: usize = 1024;
/// What a record costs besides its bytes.
const OVERHEAD: u32 = 350;
/// The pause after a sweep that moved values, and after one that did not.
const BUSY_PAUSE: Duration = Duration::from_millis(10);
const IDLE_PAUSE: Duration = Duration::from_millis(100);
/// Most claims are replaced by then, and never reach the cache.
const CLAIM_STAYS: Duration = Duration::from_secs(2);

/// Keeps records in this process, until it exits. Clones share the records.
///
/// It never evicts a live record. Once its budget is spent it refuses new keys; old keys replay,
/// and running bodies complete. Before that, it refuses the callers who hold most of it.
#[derive(Clone)]
pub struct MemoryStore(Arc<Records>);

struct Records {
    recent: [Shard; SHARDS],
    /// Only the sweeper writes to it, and only to ids that `recent` hides meanwhile.
    cache: moka::sync::Cache<Id, Held, RandomState>,
    budget: u64,
    /// The weight of both.
    used: AtomicU64,
    /// The same by caller, but for values that have left the cache since the last recount.
    by_caller: ByCaller,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<HashMap<Id, Recent>>);

/// A value that is not in the cache yet. Times are in the microseconds of [`clock`].
#[derive(Clone)]
struct Recent {
    value: Bytes,
    expires: u64,
    caller: Caller,
    /// When it is to be moved, or `None` once that has begun.
    moves: Option<u64>,
}

/// A cached value and its deadline, in as few bytes as they go: there are millions of these.
#[derive(Clone)]
struct Held {
    value: Packed,
    expires: u64,
    caller: Caller,
}

/// A small value is copied, which spares it a reference count. A large one is shared.
#[derive(Clone)]
enum Packed {
    Small(Box<[u8]>),
    Large(Arc<Bytes>),
}

impl Packed {
    fn new(value: Bytes) -> Self {
        if value.len() < LARGE { Self::Small(value[..].into()) } else { Self::Large(value.into()) }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Small(value) => value,
            Self::Large(value) => value,
        }
    }

    fn unpack(self) -> Bytes {
        match self {
            Self::Small(value) => value.into(),
            Self::Large(value) => Bytes::clone(&value),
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

fn weight(value: &[u8]) -> u32 {
    u32::try_from(value.len()).unwrap_or(u32::MAX).saturating_add(OVERHEAD)
}

struct AtExpiry;

impl moka::Expiry<Id, Held> for AtExpiry {
    fn expire_after_create(&self, _: &Id, held: &Held, now: Instant) -> Option<Duration> {
        Some(Duration::from_micros(held.expires.saturating_sub(clock(now))))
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
            recent: std::array::from_fn(|_| Shard::default()),
            cache: moka::sync::Cache::builder()
                .weigher(|_, held: &Held| weight(held.value.bytes()))
                .expire_after(AtExpiry)
                .build_with_hasher(RandomState::default()),
            budget: bytes,
            used: AtomicU64::new(0),
            by_caller: ByCaller::default(),
        });
        // A thread, because the built-in store outlives any one runtime.
        let weak = Arc::downgrade(&records);
        std::thread::spawn(move || {
            let mut cached = 0;
            while let Some(is_busy) = weak.upgrade().map(|records| records.sweep(&mut cached)) {
                std::thread::sleep(if is_busy { BUSY_PAUSE } else { IDLE_PAUSE });
            }
        });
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
}

impl Records {
    fn shard(&self, id: Id) -> MutexGuard<'_, HashMap<Id, Recent>> {
        self.recent[usize::from(id.as_bytes()[0]) % SHARDS].0.lock()
    }

    /// The live value and its deadline. `recent` is what the id's shard holds.
    fn find(&self, id: Id, recent: Option<Recent>) -> Option<(Bytes, u64)> {
        if let Some(Recent { value, expires, .. }) = recent {
            return (expires > clock(Instant::now())).then_some((value, expires));
        }
        // Unlike `get`, `contains_key` logs no miss in the queue that all threads share.
        let held = self.cache.contains_key(&id).then(|| self.cache.get(&id))??;
        Some((held.value.unpack(), held.expires))
    }

    /// Moves recent values to the cache, and frees expired ones, which an idle cache never does.
    /// `cached` is the cache's weight after the last sweep. Returns whether any value moved.
    fn sweep(&self, cached: &mut u64) -> bool {
        let now = clock(Instant::now());
        let mut moved = 0;
        let mut due = Vec::new();
        for Shard(shard) in &self.recent {
            for (id, recent) in &mut *shard.lock() {
                if recent.moves.take_if(|moves| *moves <= now).is_some() {
                    due.push((*id, recent.clone()));
                }
            }
            if due.is_empty() {
                shard.lock().shrink_to(64);
            }
            // The shard is unlocked for this, the slow part.
            for (id, Recent { value, expires, caller, .. }) in due.drain(..) {
                // An update in place keeps the old deadline for a moment, and moka may evict the new
                // value by it. So every entry is a new one.
                self.cache.invalidate(&id);
                if expires > now {
                    self.cache.insert(id, Held { value: Packed::new(value), expires, caller });
                }
            }
            let mut shard = shard.lock();
            let left = shard.extract_if(|_, recent| recent.moves.is_none());
            moved += left.map(|(_, recent)| u64::from(weight(&recent.value))).sum::<u64>();
        }
        self.cache.run_pending_tasks();
        let before = std::mem::replace(cached, self.cache.weighted_size());
        self.used.fetch_add(cached.wrapping_sub(before + moved), SeqCst);
        #[cfg(feature = "metrics")]
        metrics::gauge!("idem_memory_bytes").set(self.used.load(SeqCst) as f64);
        self.recount();
        moved > 0
    }

    /// Corrects `by_caller`, if it is about to matter and is far enough out. moka could report each
    /// value that leaves, but that would slow every store for the sake of a nearly full one.
    fn recount(&self) {
        let used = self.used.load(SeqCst);
        if used < self.budget / 4 * 3 {
            return;
        }
        let before: Vec<_> = self.by_caller.all().map(|count| count.load(SeqCst)).collect();
        if before.iter().fold(0, |sum, count| count.wrapping_add(sum)).abs_diff(used)
            <= self.budget / 32
        {
            return;
        }
        let counted = ByCaller::default();
        let count =
            |caller, value: &[u8]| counted.of(caller).fetch_add(weight(value).into(), SeqCst);
        for Shard(shard) in &self.recent {
            shard.lock().values().for_each(|recent| _ = count(recent.caller, &recent.value));
        }
        self.cache.iter().for_each(|(_, held)| _ = count(held.caller, held.value.bytes()));
        for ((count, before), counted) in self.by_caller.all().zip(before).zip(counted.all()) {
            count.fetch_add(counted.load(SeqCst).wrapping_sub(before), SeqCst);
        }
    }

    /// Refuses a new key, or a large result, that would leave other callers no room.
    fn check_room(&self, write: &Write, is_new_key: bool) -> Result<(), StoreError> {
        if !is_new_key && write.value.len() < LARGE {
            return Ok(());
        }
        let used = self.used.load(SeqCst);
        let free = self.budget.saturating_sub(used);
        let held = self.by_caller.of(write.caller).load(SeqCst).min(used);
        if is_new_key && !may_take(held, free) {
            return Err(StoreError::refused(
                "the memory store is full, or this caller's share is; raise its `budget`, or shorten `ttl`",
            ));
        }
        // The results of bodies that started together could otherwise pass the budget many times over.
        if !write.claim
            && write.over.as_ref() != Some(&write.value)
            && held > self.budget / 8
            && !may_take(held / 2, free)
        {
            return Err(StoreError::permanent("this caller's results fill the memory store"));
        }
        Ok(())
    }
}

impl Store for MemoryStore {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        let mut shard = self.0.shard(write.id);
        match self.0.find(write.id, shard.get(&write.id).cloned()) {
            Some((held, _)) if write.over.as_ref() != Some(&held) => return Ok(Some(held)),
            found => self.0.check_room(&write, write.claim && found.is_none())?,
        }

        let Write { id, value, keep, claim, caller, .. } = write;
        let now = clock(Instant::now());
        let added = weight(&value);
        let expires = now.saturating_add(micros(keep));
        let moves = Some(if claim { expires.min(now + micros(CLAIM_STAYS)) } else { now });
        let old = shard.insert(id, Recent { value, expires, caller, moves });
        self.0.by_caller.of(caller).fetch_add(added.into(), SeqCst);
        if let Some(old) = &old {
            self.0.by_caller.of(old.caller).fetch_sub(weight(&old.value).into(), SeqCst);
        }
        let removed = old.map_or(0, |old| weight(&old.value));
        self.0.used.fetch_add(u64::from(added).wrapping_sub(removed.into()), SeqCst);
        Ok(None)
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        let shard = self.0.shard(id);
        let Some((value, expires)) = self.0.find(id, shard.get(&id).cloned()) else {
            return Ok(None);
        };
        let expires_in = Duration::from_micros(expires.saturating_sub(clock(Instant::now())));
        Ok((!expires_in.is_zero()).then_some(Entry { value, expires_in }))
    }

    fn peek(&self, id: Id) -> Option<Bytes> {
        let recent = self.0.shard(id).get(&id).cloned();
        self.0.find(id, recent).map(|(value, _)| value)
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn needs_encryption(&self) -> bool {
        false
    }

    fn answers_at_once(&self) -> bool {
        true
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        Some(self)
    }
}

impl Inspector for MemoryStore {
    fn scan(&self, _: Option<Bytes>, _: usize) -> Reply<'_, Page> {
        let mut ids = HashSet::<Id>::default();
        self.0.recent.iter().for_each(|Shard(shard)| ids.extend(shard.lock().keys()));
        ids.extend(self.0.cache.iter().map(|(id, _)| *id));
        Box::pin(async {
            let mut records = Vec::with_capacity(ids.len());
            for id in ids {
                records.extend(self.read(id).await?.map(|entry| Listed::whole(id, entry)));
            }
            Ok(Page::new(records, None))
        })
    }

    fn check(&self) -> Reply<'_, Vec<Finding>> {
        let detail = "records live in one process, and end with it";
        Box::pin(async move { Ok(vec![Finding::new("persistence", false, detail)]) })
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
