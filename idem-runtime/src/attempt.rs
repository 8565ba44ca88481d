//! What a body may know about its own run, and what it may say about an interrupted one.

use std::future::{Ready, ready};

use crate::Id;
use crate::engine::{Claim, Request};
use crate::identity::{ANY, Hasher, Value};

/// This run of a body. Declare an argument of this type, and the attribute supplies it.
///
/// ```
/// use idem_runtime::{Attempt, idempotent};
///
/// #[idempotent(on_crash = retry)]
/// async fn pay(attempt: Attempt) -> String {
///     format!("ask the provider, under the key {}", attempt.derive_key("charge"))
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Attempt {
    key: String,
    id: Id,
    request: Request,
    number: u64,
    interrupted: bool,
}

impl Attempt {
    pub(crate) fn new(key: Value<'_>, claim: &Claim<'_>) -> Self {
        Self {
            key: key.into_text(),
            id: claim.id(),
            request: claim.request(),
            number: claim.attempt(),
            interrupted: claim.follows_crash(),
        }
    }

    /// The only attempt of a call that has no key.
    pub(crate) fn unprotected() -> Self {
        let id = Id::from_bytes(rand::random());
        let request = Request { caller: ANY, fingerprint: ANY };
        Self { key: id.to_string(), id, request, number: 1, interrupted: false }
    }

    /// The idempotency key. One that is not a string is given as JSON. Under `optional`, a call
    /// without a key gets a random one.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The id of the key's record, as logs and refusals give it.
    pub fn id(&self) -> Id {
        self.id
    }

    /// 1 on the first run, and one more on each run that `on_error` or `on_crash` allows.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// An idempotency key for a downstream call, in the form of a UUID.
    ///
    /// It is the same on every attempt of this request, in every process and release. It differs
    /// for another `label`, operation, caller, key or request.
    pub fn derive_key(&self, label: &str) -> String {
        let Request { caller, fingerprint } = self.request;
        let mut hasher = Hasher::default();
        hasher.field(self.id.as_bytes()).field(caller).field(fingerprint).field(label);
        let mut bytes = hasher.finish();
        // Some providers check the version and variant, and accept only version 4.
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-")
    }
}

/// Whether the attempt before this one ended without a result.
pub fn interrupted(attempt: &Attempt) -> bool {
    attempt.interrupted
}

/// What became of an interrupted attempt: the answer of `on_crash = recover(EXPR)`.
///
/// EXPR gives this, or a future of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recovery<T> {
    /// It took effect. Record this result, and answer with it.
    Done(T),
    /// It had no effect. Run the body.
    Run,
    /// There is no telling yet. Answer `outcome_unknown`, and ask again on the next retry.
    Unknown,
}

impl<T> IntoFuture for Recovery<T> {
    type Output = Self;
    type IntoFuture = Ready<Self>;

    fn into_future(self) -> Ready<Self> {
        ready(self)
    }
}
