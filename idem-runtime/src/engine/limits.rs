//! The bounds on time and memory.

use std::time::Duration;

/// What one [`Idempotency`](crate::Idempotency) may hold, and for how long.
///
/// As `running`, `waiting` or `buffered` runs out, the callers who hold most of it are refused first.
///
/// ```
/// use idem_runtime::{Idempotency, Limits};
///
/// let idem = Idempotency::memory().limits(Limits::default().running(500));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Limits {
    pub(crate) running: usize,
    pub(crate) waiting: usize,
    pub(crate) buffered: usize,
    pub(crate) run_time: Duration,
    pub(crate) store_timeout: Duration,
    pub(crate) json_depth: usize,
    pub(crate) stored_size: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            running: 50_000,
            waiting: 10_000,
            buffered: 256 << 20,
            run_time: Duration::from_secs(600),
            store_timeout: Duration::from_secs(5),
            json_depth: 128,
            stored_size: 2 << 20,
        }
    }
}

/// Longer than any process lives, and short enough to add to an instant.
pub(crate) const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A `ttl`, lease or lifetime that every store can hold.
pub(crate) fn positive(duration: Duration) -> Duration {
    duration.clamp(Duration::from_millis(1), CENTURY)
}

impl Limits {
    /// Bodies running or not yet saved; 50,000 by default. Past it, new keys get
    /// `store_unavailable` and old ones still replay.
    pub fn running(self, running: usize) -> Self {
        Self { running, ..self }
    }

    /// Duplicates waiting for a running body; 10,000 by default. Past it they get `in_progress`.
    pub fn waiting(self, waiting: usize) -> Self {
        Self { waiting, ..self }
    }

    /// Bytes of requests, and of streams being recorded, that are held in memory; 256 MiB by default.
    /// Past it, a request over 1 KiB gets `store_unavailable`, and a stream is not recorded.
    pub fn buffered(self, buffered: usize) -> Self {
        Self { buffered, ..self }
    }

    /// How long a body may run; 10 minutes by default. Then it is dropped: `outcome_unknown`.
    pub fn run_time(self, limit: Duration) -> Self {
        Self { run_time: limit.min(CENTURY), ..self }
    }

    /// How long one call to the store may take; 5 seconds by default.
    pub fn store_timeout(self, limit: Duration) -> Self {
        Self { store_timeout: limit.min(CENTURY), ..self }
    }

    /// How deeply fingerprinted JSON may nest; 128 by default and 1,024 at most.
    pub fn json_depth(self, levels: usize) -> Self {
        Self { json_depth: levels.min(crate::identity::json::MAX_DEPTH), ..self }
    }

    /// The largest result that is recorded; 2 MiB by default. A larger one reaches the first
    /// caller, and retries get `not_replayable`.
    pub fn stored_size(self, stored_size: usize) -> Self {
        Self { stored_size, ..self }
    }
}
