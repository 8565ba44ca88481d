//! Protection without a macro.

use std::any::TypeId;
use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use serde::Serialize;

use super::options::{Evaluated, Fingerprint, Key, Options, evaluate};
use super::{Call, Ending, Grant, Outcome, Recorded, Source, execute};
use crate::engine::{Front, OnCrash, Policy};
use crate::identity::{Json, Scope};
use crate::payload::{self, Payload};
use crate::store::transaction::Connection;
use crate::{Error, Idempotency};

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
    pub(crate) idem: Idempotency,
    pub(crate) name: Cow<'static, str>,
    scope: Option<Evaluated>,
    fingerprint: Option<Result<Json, Error>>,
    policy: Policy,
    lock: Option<Evaluated>,
    transaction: Option<TypeId>,
    takes_attempt: bool,
    note: Option<Evaluated>,
    replays: bool,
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
            lock: None,
            transaction: None,
            takes_attempt: false,
            note: None,
            replays: true,
        }
    }
}

impl Operation {
    /// Gives each value of `scope` its own keys.
    pub fn scope(self, scope: &(impl Serialize + ?Sized)) -> Self {
        Self { scope: Some(evaluate(scope)), ..self }
    }

    /// Refuses a retry whose `argument` differs, as for a function of that one argument.
    pub fn fingerprint(self, argument: &(impl Serialize + ?Sized)) -> Self {
        Self { fingerprint: Some(Json::of(&(argument,)).map_err(Error::from)), ..self }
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

    /// Shows `note` to an operator while a key is running or stuck, as the `note` option does.
    pub fn note(self, note: &(impl Serialize + ?Sized)) -> Self {
        Self { note: Some(evaluate(note)), ..self }
    }

    /// Stores nothing of a result, as `replay = never` does. Later calls get [`Error::NotReplayable`].
    pub fn never_replay(self) -> Self {
        Self { replays: false, ..self }
    }

    /// Has each body hold `resource`, as the `lock` option does.
    pub fn lock(self, resource: &(impl Serialize + ?Sized)) -> Self {
        Self { lock: Some(evaluate(resource)), ..self }
    }

    /// Commits each result of [`execute`](Self::execute) in a transaction on a `C`, which the body gets
    /// from [`Grant::connection`].
    pub fn transaction<C: Connection<Via>, Via>(self) -> Self {
        Self { transaction: Some(TypeId::of::<C>()), ..self }
    }

    /// Gives each body of [`execute`](Self::execute) an [`Attempt`](crate::Attempt), through its [`Grant`].
    pub fn with_attempt(self) -> Self {
        Self { takes_attempt: true, ..self }
    }

    /// Runs `body` unless `key` has a result, in which case `replay` decodes the bytes that were recorded.
    /// This is all that [a front end](crate::call) needs.
    ///
    /// Dropping the future while `body` runs counts as a crash, so a server should spawn it.
    ///
    /// ```
    /// use idem_runtime::call::Ending;
    /// use idem_runtime::{Idempotency, Outcome};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), idem_runtime::Error> {
    /// let greet = Idempotency::memory().operation("greet").scope("alice");
    /// let body = async |_| Ending::Done("hello".to_owned(), "hello".into());
    /// let replay = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).ok();
    /// assert_eq!(greet.execute("k", body, replay).await?, Outcome::Ran("hello".into()));
    /// assert_eq!(greet.execute("k", body, replay).await?, Outcome::Replayed("hello".into()));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The call was refused. If `replay` gives `None`, that is [`Error::RecordUnreadable`].
    pub async fn execute<T, Body: Future<Output = Ending<T>>>(
        &self,
        key: &(impl Serialize + ?Sized),
        body: impl FnOnce(Grant) -> Body,
        replay: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<Outcome<T>, Error> {
        let options = self.options(evaluate(key));
        let call = Call { source: &OtherFrontEnd, ..Call::new(&self.idem, &self.name, &options) };
        let limit = self.idem.engine().max_result_size();
        let record = move |bytes: Bytes| Recorded::Now(Payload::of_bytes(bytes, limit));
        execute(
            call,
            |grant| body(grant).map(move |ending| ending.map_result(record)),
            |id, stored| replay(payload::bytes(id, &stored)?).ok_or(Error::RecordUnreadable(id)),
        )
        .await
    }

    pub(crate) fn options(&self, key: Evaluated) -> Options {
        Options {
            scope: self.scope.clone().map_or(Ok(Scope::Global), |scope| scope.map(Scope::Value)),
            fingerprint: self.fingerprint.clone().map_or(Fingerprint::None, Fingerprint::Value),
            policy: self.policy,
            lock: self.lock.clone(),
            transaction: self.transaction,
            takes_attempt: self.takes_attempt,
            note: self.note.clone(),
            replays: self.replays,
            ..Options::new(Key::Value(key))
        }
    }
}

struct OtherFrontEnd;

impl Source for OtherFrontEnd {
    fn front(&self) -> Front {
        Front::Other
    }
}
