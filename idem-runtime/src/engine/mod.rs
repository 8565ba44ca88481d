//! Keys, locks and their records. The engine knows neither HTTP nor any backend.
//!
//! Start with `key.rs`, which has the life of a key. `lock.rs` and `transaction.rs` build on it.

mod cache;
mod claimant;
mod details;
mod duplicates;
mod error;
mod key;
mod lease_keeper;
pub(crate) mod limits;
mod lock;
mod lock_queue;
mod moving;
mod protection;
mod record;
mod secrets;
mod single_flight;
mod store_calls;
mod transaction;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

pub(crate) use self::cache::Cache;
pub(crate) use self::claimant::{Claimant, Format1, Subject};
pub use self::claimant::{OnCrash, Policy};
pub(crate) use self::details::Details;
pub use self::error::Error;
pub(crate) use self::key::{Begun, Claim, PendingWrite};
pub(crate) use self::lease_keeper::LeaseKeeper;
pub use self::limits::Limits;
pub(crate) use self::lock::Lock;
use self::lock_queue::LockQueues;
pub use self::moving::MovingStore;
pub(crate) use self::moving::Standing;
pub(crate) use self::protection::{Cipher, Protection, Protector};
pub(crate) use self::record::{
    ClaimRecord, Format, Front, Header, Kept, Record, Request, Seed, Stage, decrypt_payload,
};
pub use self::secrets::{InvalidSecrets, MissingSecret, Secrets};
use self::single_flight::SingleFlight;
pub(crate) use self::transaction::{SharedTransaction, TransactionClaim};
#[cfg(feature = "http")]
pub(crate) use self::usage::Buffer;
use self::usage::Usage;
use crate::Id;
use crate::identity::Caller;
use crate::store::{BoxedStore, Entry, Store, StoreError, Write};

#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) store: BoxedStore,
    local: Arc<Local>,
    pub(crate) cache: Cache,
    pub(crate) limits: Limits,
    pub(crate) secrets: Secrets,
}

/// What the calls of one engine share in this process.
struct Local {
    single_flight: SingleFlight,
    lock_queues: LockQueues,
    running: Arc<Usage>,
    waiting: Arc<Usage>,
    unsaved: Arc<Usage>,
    buffered: Arc<Usage>,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        let local = Arc::new(Local {
            single_flight: SingleFlight::new(),
            lock_queues: LockQueues::default(),
            running: Usage::new("idem_running"),
            waiting: Usage::new("idem_waiting"),
            unsaved: Usage::new("idem_unsaved"),
            buffered: Usage::new("idem_buffered_bytes"),
        });
        Self {
            store: BoxedStore::new(store),
            local,
            cache: Cache::default(),
            limits: Limits::default(),
            secrets: Secrets::default(),
        }
    }

    /// The protection of a new record.
    fn protector(&self, id: Id, format: Format) -> Protector {
        Protector::of_new(id, format == Format::Two && self.store.needs_encryption(), &self.secrets)
    }

    /// Makes `id` a token that one call may claim within `lifetime`.
    pub(crate) async fn issue(
        &self,
        id: Id,
        caller: Caller,
        lifetime: Duration,
    ) -> Result<(), StoreError> {
        let issued = Record::freed(0).encode();
        self.write(Write { caller, ..Write::claim(id, issued, lifetime) }).await.map(drop)
    }

    /// Gives a result or a lapsed claim another `ttl` to live.
    pub(crate) async fn prolong(
        &self,
        id: Id,
        caller: Caller,
        ttl: Duration,
    ) -> Result<(), StoreError> {
        let Some(Entry { value, expires_in }) = self.read(id).await? else { return Ok(()) };
        if expires_in < ttl {
            self.write(Write { caller, ..Write::replace(id, value.clone(), value, ttl) }).await?;
        }
        Ok(())
    }

    /// The largest result that is recorded, in bytes.
    pub(crate) fn max_result_size(&self) -> usize {
        // A record also has its digests, and a response its headers.
        self.limits.stored_size.min(self.store.max_value_size().saturating_sub(2048))
    }

    pub(crate) async fn drain(&self, limit: Duration) -> usize {
        let emptied = async {
            while self.local.single_flight.len() > 0 {
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(limit, emptied).await.map_or_else(|_| self.local.single_flight.len(), |()| 0)
    }
}
