//! Protection without a macro.

use std::borrow::Cow;
use std::time::Duration;

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Arguments, Results};
use crate::call::options::{Evaluated, Fingerprint, Key, Options};
use crate::engine::{OnCrash, Policy};
use crate::identity::{Json, Scope};
use crate::{Error, Idempotency};

/// A result, and whether this call is the one that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome<T> {
    /// The body ran for this call.
    Ran(T),
    /// An earlier call ran the body.
    Replayed(T),
}

impl<T> Outcome<T> {
    /// The result, whichever call made it.
    pub fn into_inner(self) -> T {
        let (Self::Ran(result) | Self::Replayed(result)) = self;
        result
    }
}

impl<T, E> Outcome<Result<T, E>> {
    pub(super) fn transpose(self) -> Result<Outcome<T>, E> {
        match self {
            Self::Ran(result) => result.map(Outcome::Ran),
            Self::Replayed(result) => result.map(Outcome::Replayed),
        }
    }
}

/// A named operation, whose keys each run once. It has the defaults of `#[idempotent_fn]`.
///
/// ```
/// # use idem_runtime::{Idempotency, Outcome};
/// # #[tokio::main] async fn main() -> Result<(), idem_runtime::Error> {
/// let ship = Idempotency::memory().operation("ship");
/// assert_eq!(ship.once("order-1", async { 7 }).await?, Outcome::Ran(7));
/// assert_eq!(ship.once("order-1", async { 8 }).await?, Outcome::Replayed(7));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Operation {
    pub(super) idem: Idempotency,
    pub(super) name: Cow<'static, str>,
    scope: Option<Evaluated>,
    fingerprint: Option<Result<Json, Error>>,
    policy: Policy,
}

impl Idempotency {
    /// The operation called `name`, as in the `name` option of an attribute.
    pub fn operation(&self, name: impl Into<Cow<'static, str>>) -> Operation {
        Operation {
            idem: self.clone(),
            name: name.into(),
            scope: None,
            fingerprint: None,
            policy: Policy::DEFAULT,
        }
    }
}

impl Operation {
    /// Gives each value of `scope` its own keys.
    pub fn scope(self, scope: &(impl Serialize + ?Sized)) -> Self {
        Self { scope: Some(crate::call::options::evaluate(scope)), ..self }
    }

    /// Refuses a retry whose `argument` differs, as for a function of that one argument.
    pub fn fingerprint(self, argument: &(impl Serialize + ?Sized)) -> Self {
        Self { fingerprint: Some(Arguments::default().and(argument).json()), ..self }
    }

    /// How long a result is kept; 24 hours by default.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { policy: self.policy.with_ttl(ttl), ..self }
    }

    /// How long a duplicate waits for the running original; 10 seconds by default.
    pub fn wait(self, wait: Duration) -> Self {
        Self { policy: self.policy.with_wait(wait), ..self }
    }

    /// How long a silent owner counts as alive; 10 seconds by default.
    pub fn lease(self, lease: Duration) -> Self {
        Self { policy: self.policy.with_lease(lease), ..self }
    }

    /// Runs an interrupted body again, as `on_crash = retry` does. It may then run twice.
    pub fn retry_crashes(self) -> Self {
        Self { policy: Policy { on_crash: OnCrash::TakeOver, ..self.policy }, ..self }
    }

    /// Runs `body` unless `key` has a result. Whatever it returns is final, an `Err` included.
    ///
    /// # Errors
    ///
    /// The call was refused. [`Error::is_transient`] says whether to try it again.
    pub async fn once<T>(
        &self,
        key: &(impl Serialize + ?Sized),
        body: impl Future<Output = T>,
    ) -> Result<Outcome<T>, Error>
    where
        T: Serialize + DeserializeOwned,
    {
        self.try_once(key, body.map(Ok)).await
    }

    /// Like [`once`](Self::once), but an `Err` frees the key, as `on_error = retry` does.
    ///
    /// # Errors
    ///
    /// `body` failed, or the call was refused.
    pub async fn try_once<T, E>(
        &self,
        key: &(impl Serialize + ?Sized),
        body: impl Future<Output = Result<T, E>>,
    ) -> Result<Outcome<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let options = self.options(crate::call::options::evaluate(key), self.fingerprint.clone());
        super::run(&self.idem, &self.name, &options, &(), Results::RETRY, |_| body.map(Some))
            .await?
            .transpose()
    }

    pub(super) fn options(
        &self,
        key: Evaluated,
        fingerprint: Option<Result<Json, Error>>,
    ) -> Options {
        Options {
            scope: self.scope.clone().map_or(Ok(Scope::Global), |scope| scope.map(Scope::Value)),
            fingerprint: fingerprint.map_or(Fingerprint::None, Fingerprint::Value),
            policy: self.policy,
            ..Options::new(Key::Value(key))
        }
    }
}
