//! Guards against different requests that spoil one thing: tokens, locks, versions and states.

#[cfg(feature = "sql")]
pub mod sql;

use std::time::Duration;

use serde::Serialize;

use crate::call::options::{Evaluated, Key, Options, evaluate};
use crate::call::{Call, Ending, Grant, Source, execute, observe};
use crate::engine::Policy;
use crate::engine::limits::positive;
use crate::identity::{Caller, Scope, Value};
use crate::{Error, Id, Idempotency, Outcome};

impl Idempotency {
    /// Issues a token that `caller` can use once within `lifetime`, as `key = token(…)`.
    ///
    /// `caller` is the value that the handler's `scope` will give.
    ///
    /// # Errors
    ///
    /// The store is unavailable, or `caller` is null or empty.
    pub async fn issue_token(
        &self,
        caller: &(impl Serialize + ?Sized),
        lifetime: Duration,
    ) -> Result<String, Error> {
        self.issue(evaluate(caller), lifetime)
            .await
            .inspect_err(|error| observe::early_refusal("idem token", error))
    }

    async fn issue(&self, caller: Evaluated, lifetime: Duration) -> Result<String, Error> {
        let caller = caller?;
        if caller.is_blank() {
            return Err(Error::misconfigured(
                "a token is for one caller, and this one is null or empty",
            ));
        }
        let token = Value::random();
        let holder = caller.caller();
        let id = Id::new(Id::TOKEN, &Scope::Value(caller), &token);
        self.engine().issue(id, holder, positive(lifetime)).await?;
        Ok(token.into_text())
    }

    /// The lock that `lock = resource` takes, for use without an attribute.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), idem_runtime::Error> {
    /// # let idem = idem_runtime::Idempotency::memory();
    /// let fence = idem.lock(&("sku", "tea")).run(async |fence| fence).await?;
    /// # Ok(()) }
    /// ```
    pub fn lock(&self, resource: &(impl Serialize + ?Sized)) -> Lock {
        Lock { idem: self.clone(), resource: evaluate(resource), policy: Policy::DEFAULT }
    }
}

/// A resource that one body at a time may hold, across processes. It is not re-entrant.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lock {
    idem: Idempotency,
    resource: Evaluated,
    policy: Policy,
}

impl Lock {
    /// How long to wait for the lock; 10 seconds by default.
    pub fn wait(self, wait: Duration) -> Self {
        Self { policy: self.policy.with_wait(wait), ..self }
    }

    /// How long a silent holder keeps the lock; 10 seconds by default.
    pub fn lease(self, lease: Duration) -> Self {
        Self { policy: self.policy.with_lease(lease), ..self }
    }

    /// Runs `body` with the lock held, and gives it the fencing number.
    ///
    /// # Errors
    ///
    /// [`Error::Locked`] if the wait ran out, or the store is unavailable; `body` has not run.
    /// [`Error::OutcomeUnknown`] if it passed [its time limit](crate::Limits::run_time).
    pub async fn run<F: Future>(&self, body: impl FnOnce(u64) -> F) -> Result<F::Output, Error> {
        let options = Options {
            optional: true,
            lock: Some(self.resource.clone()),
            policy: self.policy,
            ..Options::new(Key::Value(Ok(Value::string(""))))
        };
        let call = Call { source: self, ..Call::new(&self.idem, "idem lock", &options) };
        let body =
            async |grant: Grant| Ending::NoEffect(body(grant.fence.unwrap_or_default()).await);
        // A call without a key has no result to replay.
        let replay = |id, _| Err(Error::RecordUnreadable(id));
        execute(call, body, replay).await.map(Outcome::into_inner)
    }
}

impl Source for Lock {
    fn caller(&self, _: &Call<'_>) -> Caller {
        self.resource.as_ref().map(Value::caller).unwrap_or_default()
    }
}

/// What came of an update that names the version it expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Versioned {
    /// The row was updated, and now has this version.
    Applied(i64),
    /// The row has another version.
    Stale,
    /// There is no such row.
    Missing,
}

/// A status whose legal moves are declared.
pub trait StateMachine: Copy + PartialEq + 'static {
    /// Each legal move, from and to.
    const MOVES: &[(Self, Self)];
}

/// What came of moving a row to a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Moved {
    /// This call moved it.
    Applied,
    /// It was in that state already.
    Already,
    /// No move leads there from its state.
    Illegal,
    /// There is no such row.
    Missing,
}
