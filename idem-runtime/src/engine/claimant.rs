//! What the engine knows of a call: which key it wants, for which request, and on what terms.

use std::time::{Duration, SystemTime};

use super::limits::{CENTURY, positive};
use super::protection::{Cipher, Protector};
use super::{Details, Front, Header, Request, Secrets};
use crate::identity::{ANY, Caller, Digest, RecordSecret, Value};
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
    pub(crate) secret: RecordSecret,
    pub(crate) secrets: &'a Secrets,
    pub(crate) front: Front,
    /// Whose share of each limit the call takes.
    pub(crate) caller: Caller,
    /// The key runs only if it was issued.
    pub(crate) is_token: bool,
    pub(crate) request: Request,
    pub(crate) format_1: &'a dyn Format1,
    /// The body can derive keys, so every attempt must have the first one's seed.
    pub(crate) derives_keys: bool,
    pub(crate) subject: Subject<'a>,
    pub(crate) policy: Policy,
    /// Applied to the number of attempts on record. A key leaves it as it is, and a lock raises it to the clock.
    pub(crate) adjust_attempts: fn(u64) -> u64,
}

/// What a record says of its call, for operators.
#[derive(Clone, Copy, Default)]
pub(crate) struct Subject<'a> {
    pub(crate) operation: &'a str,
    /// The key and the scope's value, which are stored only as tags.
    pub(crate) key: Option<&'a Value<'a>>,
    pub(crate) scope: Option<&'a Value<'a>>,
    /// For a step, the record of its body.
    pub(crate) parent: Option<Id>,
    pub(crate) details: Details<'a>,
}

/// Makes a call's digests by the rules of format 1. Few calls need them, so they are made on demand.
pub(crate) trait Format1: Sync {
    fn request(&self, claimant: &Claimant<'_>) -> Result<Request, Error>;
}

impl<'a> Claimant<'a> {
    /// The header of this call's records, and the masked secret for its claim.
    pub(super) fn header(&self, protector: &Protector, cipher: &Cipher) -> (Header<'a>, Digest) {
        let Subject { operation, key, scope, parent, .. } = self.subject;
        let tagged = key.map(|key| protector.key_tag(key));
        let header = Header {
            request: cipher.salt(self.request),
            protection: protector.protection,
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32,
            key_tag: tagged.as_ref().map(|(tag, _)| *tag).unwrap_or_default(),
            scope_tag: scope.map(|scope| protector.scope_tag(scope)),
            parent,
            may_have_steps: self.derives_keys,
            operation,
        };
        (header, tagged.map_or(ANY, |(_, mask)| mask.apply(self.secret.0)))
    }

    /// Refuses the call unless it repeats the request in `first`, by the rules under which that was
    /// recorded. Returns the means to read the rest of that record.
    pub(super) fn recognize(&self, first: &Header<'_>) -> Result<(Protector, Cipher), Error> {
        let id = self.id;
        let protector = Protector::new(id, first.protection, self.secrets).map_err(|cause| {
            tracing::error!(%id, %cause, "a record cannot be decrypted");
            Error::RecordUnreadable(id)
        })?;
        let cipher = protector.cipher(self.secret);
        let is_current = first.request.format == self.request.format;
        let request =
            cipher.salt(if is_current { self.request } else { self.format_1.request(self)? });
        if request.caller != first.request.caller {
            Err(Error::CallerMismatch(id))
        } else if request != first.request {
            Err(Error::KeyReused(id))
        } else {
            Ok((protector, cipher))
        }
    }
}
