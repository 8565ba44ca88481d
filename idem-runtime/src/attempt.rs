//! What a body may know about its own run, and what it may say about an interrupted one.

use std::future::{Ready, ready};

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::{Format, OnCrash, Policy, Request, Seed};
use crate::front::{Grant, Input, Key, Options, Source};
use crate::function::{self, Arguments, Results};
use crate::identity::{Digest, Hasher, Scope, Value};
use crate::{Error, Id, Idempotency};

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
    idem: Idempotency,
    policy: Policy,
    key: String,
    id: Id,
    request: Request,
    seed: Seed,
    number: u64,
    fence: Option<u64>,
    is_in_transaction: bool,
}

impl Attempt {
    pub(crate) fn new(grant: &Grant<'_>) -> Self {
        let (key, id, request, number) = match &grant.claim {
            Some(claim) => (grant.key.clone(), claim.id(), claim.request(), claim.attempt()),
            None => (Value::random(), Id::from_bytes(rand::random()), Request::ANY, 1),
        };
        let (idem, policy, fence) = (grant.idem.clone(), grant.policy, grant.fence);
        let is_in_transaction =
            grant.claim.as_ref().is_some_and(|claim| claim.transaction().is_some());
        let seed = grant.claim.as_ref().and_then(|claim| claim.seed()).unwrap_or(request);
        Self {
            idem,
            policy,
            key: key.into_text(),
            id,
            request,
            seed,
            number,
            fence,
            is_in_transaction,
        }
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
        let Seed { caller, fingerprint, .. } = self.seed;
        let mut hasher = Hasher::default();
        hasher.field(self.id.as_bytes()).field(caller).field(fingerprint).field(label);
        let mut bytes = hasher.finish();
        // Some providers check the version and variant, and accept only version 4.
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-")
    }

    /// The fencing number of the body's `lock`, if it has one. Each holder's is greater than the last.
    ///
    /// Store it with each write, and refuse a write whose number is lower: a holder that was frozen
    /// past its lease does not know that it lost the lock.
    pub fn fence(&self) -> Option<u64> {
        self.fence
    }

    /// Runs `step` unless an earlier attempt finished it, in which case it returns that result.
    ///
    /// An `Err` is not recorded, so the step runs again on the next attempt. Each step of a body
    /// needs its own `name`. A body under `transaction` cannot have steps.
    ///
    /// # Errors
    ///
    /// The step failed; or an earlier attempt was cut off in it ([`Error::OutcomeUnknown`]); or
    /// a different request finished it ([`Error::KeyReused`]); or the store is unavailable.
    pub async fn step<T, E>(
        &self,
        name: &str,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        self.run_step(name, OnCrash::Refuse, step).await
    }

    /// Like [`step`](Self::step), for one that is safe to run again after being cut off.
    ///
    /// # Errors
    ///
    /// The step failed, or the store is unavailable.
    pub async fn repeatable_step<T, E>(
        &self,
        name: &str,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        self.run_step(name, OnCrash::TakeOver, step).await
    }

    async fn run_step<T, E>(
        &self,
        name: &str,
        on_crash: OnCrash,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        if self.is_in_transaction {
            let fix = "a step's record would outlive a rollback of its writes; use `step` or `transaction`, not both";
            return Err(Error::misconfigured(fix).into());
        }
        let key = Value::string(format!("{} {name}", self.id));
        // So that the step is remembered for as long as the key is retried.
        if self.number > 1 {
            let id = Id::new(STEP, &Scope::Global, &key);
            self.idem.0.engine.prolong(id, self.policy.ttl).await.map_err(Error::from)?;
        }
        let policy = Policy { on_crash, ..self.policy };
        let options = Options { policy, ..Options::new(Key::Value(Ok(key))) };
        let source = Step { attempt: self, name };
        let body = |_: &Grant<'_>| step.map(Some);
        function::run(&self.idem, STEP, &options, &source, Results::RETRY, body).await?.into_inner()
    }
}

const STEP: &str = "idem step";

struct Step<'a> {
    attempt: &'a Attempt,
    name: &'a str,
}

/// A freed key may take another request, but its finished steps belong to the one that ran them.
impl Source for Step<'_> {
    fn fingerprint(&self, _: &Input<'_, '_>, format: Format) -> Result<Digest, Error> {
        match format {
            Format::One => {
                let derived = self.attempt.derive_key(self.name);
                Arguments::default().and(&derived).json()?.format_1_digest()
            }
            Format::Two => {
                let Request { caller, fingerprint, .. } = self.attempt.request;
                Ok(Hasher::default().field(caller).field(fingerprint).finish())
            }
        }
    }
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
