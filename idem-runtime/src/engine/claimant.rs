//! What the engine knows of a call: which key it wants, for which request, and on what terms.

use std::time::Duration;

use super::limits::{CENTURY, positive};
use super::{Front, Request};
use crate::identity::Caller;
use crate::{Error, Id};

/// How an operation treats its keys.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Policy {
    pub ttl: Duration,
    pub wait: Duration,
    pub lease: Duration,
    pub on_crash: OnCrash,
}

#[doc(hidden)]
impl Policy {
    pub const DEFAULT: Self = Self {
        ttl: Duration::from_secs(86_400),
        wait: Duration::from_secs(10),
        lease: Duration::from_secs(10),
        on_crash: OnCrash::Refuse,
    };

    // A builder takes any duration. These keep it to what a store and a timer can hold.
    pub(crate) fn with_ttl(self, ttl: Duration) -> Self {
        Self { ttl: positive(ttl), ..self }
    }

    pub(crate) fn with_wait(self, wait: Duration) -> Self {
        Self { wait: wait.min(CENTURY), ..self }
    }

    pub(crate) fn with_lease(self, lease: Duration) -> Self {
        Self { lease: positive(lease), ..self }
    }
}

/// What a retry does with a lapsed claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum OnCrash {
    Refuse,
    /// Take it over, to run the body again or to ask the application first.
    TakeOver,
}

/// One call with a key.
#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub(crate) id: Id,
    pub(crate) front: Front,
    /// Whose share of each limit the call takes.
    pub(crate) caller: Caller,
    /// The key runs only if it was issued.
    pub(crate) is_token: bool,
    pub(crate) request: Request,
    pub(crate) format_1: &'a dyn Format1,
    /// The body can derive keys, so every attempt must have the first one's seed.
    pub(crate) derives_keys: bool,
    pub(crate) operation: &'a str,
    pub(crate) policy: Policy,
    /// Applied to the number of attempts on record. A key leaves it as it is, and a lock raises it to the clock.
    pub(crate) adjust_attempts: fn(u64) -> u64,
}

/// Makes a call's digests by the rules of format 1. Few calls need them, so they are made on demand.
pub(crate) trait Format1: Sync {
    fn request(&self, claimant: &Claimant<'_>) -> Result<Request, Error>;
}

impl Claimant<'_> {
    /// Refuses the call unless it repeats `first`, by the rules under which that was recorded.
    pub(super) fn compare(&self, first: Request) -> Result<(), Error> {
        let is_current = first.format == self.request.format;
        let request = if is_current { self.request } else { self.format_1.request(self)? };
        if request.caller != first.caller {
            Err(Error::CallerMismatch(self.id))
        } else if request != first {
            Err(Error::KeyReused(self.id))
        } else {
            Ok(())
        }
    }
}
