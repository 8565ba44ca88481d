//! Steps: parts of a body that each have a record, so that a later attempt resumes after them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Arguments;
use crate::call::options::{Key, Options};
use crate::call::{Call, Source, observe};
use crate::engine::{Format, OnCrash, Policy, Request};
use crate::identity::{Caller, Digest, Hasher};
use crate::{Attempt, Error, Id};

impl Attempt {
    /// Runs `step` unless an earlier attempt finished it, in which case it returns that result.
    ///
    /// An `Err` is not recorded, so the step runs again on the next attempt. Each step of a body
    /// needs its own `name`, each turn of a loop included. A body under `transaction` cannot have steps.
    ///
    /// # Errors
    ///
    /// The step failed; or an earlier attempt was cut off in it ([`Error::OutcomeUnknown`]); or
    /// a different request finished it ([`Error::KeyReused`]); or this attempt has already used
    /// its name ([`Error::StepNameReused`]); or the store is unavailable.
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
        body: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let mut step = self.start_step(name).await.inspect_err(|error| {
            observe::early_refusal(Id::STEP, error);
        })?;
        let policy = Policy { on_crash, ..self.0.policy };
        let options = Options { policy, ..Options::new(Key::Value(Ok(self.0.id.step_key(name)))) };
        let call = Call { source: &step, ..Call::new(&self.0.idem, Id::STEP, &options) };
        let outcome = super::run(call, body).await;
        if let Err(Error::OutcomeUnknown(_)) = outcome {
            _ = self.0.stuck_step.set(name.to_owned());
        }
        let value = outcome?.into_inner()?;
        step.has_succeeded = true;
        Ok(value)
    }

    async fn start_step<'a>(&'a self, name: &'a str) -> Result<Step<'a>, Error> {
        if self.0.is_in_transaction {
            let fix = "a step's record would outlive a rollback of its writes; use `step` or `transaction`, not both";
            return Err(Error::misconfigured(fix));
        }
        if !self.0.step_names.lock().insert(name.to_owned()) {
            return Err(Error::StepNameReused);
        }
        let step = Step { attempt: self, name, has_succeeded: false };
        // So that the step is remembered for as long as the key is retried.
        if self.0.number > 1 {
            let id = self.0.id.of_step(name);
            self.0.idem.engine().prolong(id, self.0.caller, self.0.policy.ttl).await?;
        }
        Ok(step)
    }
}

/// A step that has taken its name. Unless it succeeds, it gives the name back for another try.
struct Step<'a> {
    attempt: &'a Attempt,
    name: &'a str,
    has_succeeded: bool,
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.attempt.0.step_names.lock().remove(self.name);
        }
    }
}

/// A freed key may take another request, but its finished steps belong to the one that ran them.
impl Source for Step<'_> {
    fn caller(&self, _: &Call<'_>) -> Caller {
        self.attempt.0.caller
    }

    fn step(&self) -> Option<(&Attempt, &str)> {
        Some((self.attempt, self.name))
    }

    fn fingerprint(&self, _: &Call<'_>, format: Format) -> Result<Digest, Error> {
        match format {
            Format::One => {
                let derived = self.attempt.derive(self.name);
                Ok(Arguments::default().and(&derived).json()?.format_1_digest()?)
            }
            Format::Two => {
                let Request { caller, fingerprint, .. } = self.attempt.0.request;
                Ok(Hasher::default().field(caller).field(fingerprint).finish())
            }
        }
    }
}
