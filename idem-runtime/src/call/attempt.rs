//! What a body may know about its own run, and what it may say about an interrupted one.

use std::collections::HashSet;
use std::future::{Ready, ready};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::engine::{Claim, Details, Policy, Request, Seed, Subject};
use crate::identity::Caller;
use crate::identity::{RecordSecret, Value};
use crate::{Id, Idempotency};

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
pub struct Attempt(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) idem: Idempotency,
    pub(crate) policy: Policy,
    pub(super) secret: RecordSecret,
    // What the records of its steps say of it.
    operation: String,
    key: Value<'static>,
    scope: Option<Value<'static>>,
    request_id: String,
    note: String,
    pub(crate) id: Id,
    pub(crate) caller: Caller,
    pub(crate) request: Request,
    pub(crate) seed: Seed,
    pub(crate) number: u64,
    pub(crate) fence: Option<u64>,
    pub(crate) is_in_transaction: bool,
    pub(crate) has_derived_key: AtomicBool,
    /// The steps that are running or have succeeded.
    pub(crate) step_names: Mutex<HashSet<String>>,
    /// The first step that was refused because its outcome is unknown.
    pub(crate) stuck_step: OnceLock<String>,
}

/// What an attempt has besides its claim.
pub(super) struct AttemptFacts<'a> {
    pub(super) idem: &'a Idempotency,
    pub(super) policy: Policy,
    pub(super) subject: Subject<'a>,
    pub(super) fence: Option<u64>,
    pub(super) is_in_transaction: bool,
}

impl Attempt {
    pub(super) fn new(facts: AttemptFacts<'_>, claim: Option<&Claim>) -> Self {
        let AttemptFacts { idem, policy, subject, fence, is_in_transaction } = facts;
        let request = claim.map_or(Request::ANY, |claim| claim.request);
        Self(Arc::new(Shared {
            idem: idem.clone(),
            policy,
            secret: claim.map_or_else(RecordSecret::random, |claim| claim.secret),
            operation: subject.operation.to_owned(),
            key: subject.key.map_or_else(Value::random, |key| key.clone().into_owned()),
            scope: subject.scope.map(|scope| scope.clone().into_owned()),
            request_id: subject.details.request_id.to_owned(),
            note: subject.details.note.to_owned(),
            id: claim.map_or_else(Id::random, Claim::id),
            caller: claim.map(|claim| claim.caller).unwrap_or_default(),
            request,
            seed: claim.and_then(|claim| claim.seed).unwrap_or(request),
            number: claim.map_or(1, Claim::attempt),
            fence,
            is_in_transaction,
            has_derived_key: AtomicBool::new(false),
            step_names: Mutex::default(),
            stuck_step: OnceLock::new(),
        }))
    }

    pub(super) fn subject_of_step<'a>(&'a self, step: &'a str) -> Subject<'a> {
        let Shared { operation, key, scope, request_id, note, id, .. } = &*self.0;
        let details = Details { request_id, note, step };
        Subject { operation, key: Some(key), scope: scope.as_ref(), parent: Some(*id), details }
    }

    pub(crate) fn has_derived_key(&self) -> bool {
        self.0.has_derived_key.load(SeqCst)
    }

    /// The idempotency key. One that is not a string is given as JSON. Under `optional`, a call
    /// without a key gets a random one.
    pub fn key(&self) -> &str {
        self.0.key.text()
    }

    /// The id of the key's record, as logs and refusals give it.
    pub fn id(&self) -> Id {
        self.0.id
    }

    /// 1 on the first run, and one more on each run that `on_error` or `on_crash` allows.
    pub fn number(&self) -> u64 {
        self.0.number
    }

    /// An idempotency key for a downstream call, in the form of a UUID.
    ///
    /// It is the same on every attempt of this request, in every process and release. It differs
    /// for another `label`, operation, scope, key, path or HTTP body, but not for another host.
    ///
    /// From here on the key belongs to this caller and request, even if a failure frees it: a
    /// changed request would derive another key, and so charge again.
    pub fn derive_key(&self, label: &str) -> String {
        self.0.has_derived_key.store(true, SeqCst);
        self.derive(label)
    }

    pub(crate) fn derive(&self, label: &str) -> String {
        self.0.seed.derive(self.0.id, label)
    }

    /// The fencing number of the body's `lock`, if it has one. Each holder's is greater than the last.
    ///
    /// Store it with each write, and refuse a write whose number is lower: a holder that was frozen
    /// past its lease does not know that it lost the lock.
    pub fn fence(&self) -> Option<u64> {
        self.0.fence
    }
}

/// What became of an interrupted attempt: the answer of `on_crash = recover(EXPR)`.
///
/// EXPR gives this, or a future of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
