//! Reading and repairing one record.

use serde::Serialize;

use super::{Inspected, RepairError, Resolution, Whose};
use crate::engine::limits::positive;
use crate::engine::{Format, Front, Header, Kept, Protector, Record, Seed};
use crate::identity::{RecordSecret, Scope, Value};
use crate::payload::Payload;
use crate::store::inspector::Listed;
use crate::store::{Entry, StoreError, Write};
use crate::{Error, Id, Idempotency};

const CHANGED: RepairError = RepairError::Refused("the record has just changed; look at it again");

/// One record, and what is known of the call that made it. Its result and its derived keys can be read
/// only with the client's key.
#[derive(Clone, Debug)]
#[must_use]
pub struct RecordRef<'a> {
    pub(super) idem: &'a Idempotency,
    pub(super) id: Id,
    /// Known if the record was named by its operation, scope and key.
    secret: Option<RecordSecret>,
    keys: Vec<Value<'static>>,
    scope: Option<Scope>,
}

impl Idempotency {
    /// The record with this id.
    pub fn record(&self, id: Id) -> RecordRef<'_> {
        RecordRef { idem: self, id, secret: None, keys: Vec::new(), scope: None }
    }

    /// The record for `key`. A handler's `operation` is like `POST /orders/{}/pay`.
    ///
    /// # Errors
    ///
    /// `key` cannot be serialized.
    pub fn record_of(
        &self,
        operation: &str,
        scope: Whose<'_>,
        key: &(impl Serialize + ?Sized),
    ) -> Result<RecordRef<'_>, Error> {
        let (id, secret) = Id::with_secret(operation, &scope.scope()?, &Value::of(key)?);
        Ok(RecordRef { secret: Some(secret), ..self.record(id) })
    }

    /// The record with this id, if there is one. See [`RecordRef::inspect`].
    ///
    /// # Errors
    ///
    /// The store failed.
    pub async fn inspect(&self, id: Id) -> Result<Option<Inspected>, StoreError> {
        let listed = self.engine().read(id).await?.map(|entry| Listed::whole(id, entry));
        Ok(listed.map(|listed| Inspected::new(&listed, &self.engine().secrets, None)))
    }

    /// [`RecordRef::resolve`], for the record with this id.
    ///
    /// # Errors
    ///
    /// As for that.
    pub async fn resolve(&self, id: Id, result: Resolution) -> Result<(), RepairError> {
        self.record(id).resolve(result).await
    }

    /// [`RecordRef::forget`], for the record with this id.
    ///
    /// # Errors
    ///
    /// As for that.
    pub async fn forget(&self, id: Id) -> Result<(), RepairError> {
        self.record(id).forget().await
    }
}

impl RecordRef<'_> {
    /// The record's id.
    pub fn id(&self) -> Id {
        self.id
    }

    /// Adds the client's key. Call it again with another reading of the key, if its type is not known.
    ///
    /// # Errors
    ///
    /// `key` cannot be serialized.
    pub fn with_key(mut self, key: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        self.keys.push(Value::of(key)?);
        Ok(self)
    }

    /// Adds the call's scope. A finished record needs it as well as the key, if it is a value.
    ///
    /// # Errors
    ///
    /// The scope's value is nested too deeply.
    pub fn with_scope(self, scope: Whose<'_>) -> Result<Self, Error> {
        Ok(Self { scope: Some(scope.scope()?), ..self })
    }

    /// The record of this body's step `name`.
    pub fn step(self, name: &str) -> Self {
        let id = self.id.of_step(name);
        Self { id, secret: self.secret.map(|secret| secret.of_step(id)), ..self }
    }

    /// What the record holds.
    ///
    /// # Errors
    ///
    /// The record is missing or has another key, a secret is missing, or the store failed.
    pub async fn inspect(&self) -> Result<Inspected, RepairError> {
        let (entry, protector) = self.read().await?;
        let secret = self.secret(&entry, &protector)?;
        Ok(Inspected::new(&Listed::whole(self.id, entry), &self.idem.engine().secrets, secret))
    }

    /// What [`Attempt::derive_key`](crate::Attempt::derive_key) gives the body of an unfinished key.
    ///
    /// # Errors
    ///
    /// As for `inspect`, or the key has finished, or the client's key was not given.
    pub async fn derive_key(&self, label: &str) -> Result<String, RepairError> {
        let (entry, protector) = self.read().await?;
        let stored = match Record::decode(&entry.value) {
            Some(Record::Claim(claim)) if claim.header.request.format == Format::One => {
                return Ok(claim.header.request.derive(self.id, label));
            }
            Some(Record::Claim(claim)) => claim.seed,
            Some(Record::Freed { binding: Some(binding), .. }) => binding.seed,
            _ => &[],
        };
        if stored.is_empty() {
            return Err(RepairError::Refused(
                "only an unfinished key whose body takes an `Attempt` has derived keys",
            ));
        }
        let cipher = protector.cipher_if_known(self.secret(&entry, &protector)?);
        let seed = cipher.and_then(|cipher| Seed::decrypt(stored, &cipher));
        Ok(seed
            .ok_or(RepairError::Refused("its derived keys need the client's key"))?
            .derive(self.id, label))
    }

    /// Records the true result of a key whose outcome is unknown. Retries then replay it.
    ///
    /// Without the client's key, the result is encrypted only under the record's secret, if it has one.
    ///
    /// # Errors
    ///
    /// As for `inspect`, or the record's outcome is not unknown.
    pub async fn resolve(&self, result: Resolution) -> Result<(), RepairError> {
        let (entry, protector) = self.read().await?;
        let record =
            Record::decode(&entry.value).filter(|record| !record.is_running(entry.expires_in));
        let Some(Record::Claim(claim)) = record else {
            return Err(RepairError::Refused(
                "only a key whose outcome is unknown can be resolved",
            ));
        };
        let limit = self.idem.engine().max_result_size();
        let payload = match (result, claim.front) {
            (Resolution::Value(value), Front::Function) => {
                Payload::of_json(true, Some(value.to_string().into()), limit)
            }
            (Resolution::Bytes(bytes), Front::Other) => Payload::of_bytes(bytes, limit),
            #[cfg(feature = "http")]
            (Resolution::Response(response), Front::Handler) => {
                crate::payload::response::record(response, limit).await.1
            }
            _ => {
                return Err(RepairError::Refused(
                    "a handler's key takes a response, and a function's key or a step takes a value",
                ));
            }
        };
        let (kept, cipher) = match protector.cipher_if_known(self.secret(&entry, &protector)?) {
            Some(cipher) => (Kept::Payload, cipher),
            None => (Kept::KeylessPayload, protector.keyless_cipher()),
        };
        let result = claim.header.result(kept, &cipher, &payload.parts());
        self.replace(Write::replace(self.id, entry.value.clone(), result, claim.ttl)).await
    }

    /// Frees the key and its steps, so that its next call runs the whole body again. Finding the steps of
    /// a body that takes an `Attempt` is a pass over every record.
    ///
    /// # Errors
    ///
    /// As for `inspect`, or the body or one of its steps is running.
    pub async fn forget(&self) -> Result<(), RepairError> {
        let (entry, _) = self.read_finished().await?;
        let mut steps = Vec::new();
        for step in self.steps(&entry).await? {
            match step.read_finished().await {
                Err(RepairError::Missing) => {}
                read => steps.push((read?.0, step)),
            }
        }
        // Finding them takes long, and what a retry has done meanwhile must not be undone.
        if self.read_finished().await?.0.value != entry.value {
            return Err(CHANGED);
        }
        for (entry, step) in steps {
            step.free(entry).await?;
        }
        self.free(entry).await
    }

    async fn free(&self, entry: Entry) -> Result<(), RepairError> {
        let attempts = match Record::decode(&entry.value) {
            Some(Record::Claim(claim)) => claim.attempt,
            Some(Record::Freed { attempts, .. }) => attempts,
            _ => 1,
        };
        let freed = Record::freed(attempts).encode();
        self.replace(Write::replace(self.id, entry.value, freed, positive(entry.expires_in))).await
    }

    /// The records of the steps of the body that `entry` is the record of.
    pub(super) async fn steps(&self, entry: &Entry) -> Result<Vec<Self>, RepairError> {
        // A key that is freed and not bound does not say what its body takes.
        let header = Record::decode(&entry.value).and_then(|record| record.header());
        if header.is_some_and(|header| !header.may_have_steps) {
            return Ok(Vec::new());
        }
        let mut scan = self.idem.scan().steps_of(self.id);
        let mut steps = Vec::new();
        while let Some(page) = scan.next_page().await? {
            steps.extend(page.iter().map(|step| self.idem.record(step.id)));
        }
        Ok(steps)
    }

    /// Reads the record. Nothing may be done to one whose secret is missing.
    async fn read(&self) -> Result<(Entry, Protector), RepairError> {
        let engine = self.idem.engine();
        let entry = engine.read(self.id).await?.ok_or(RepairError::Missing)?;
        let header = Record::decode(&entry.value).and_then(|record| record.header());
        let protection = header.map(|header| header.protection).unwrap_or_default();
        Ok((entry, Protector::new(self.id, protection, &engine.secrets)?))
    }

    pub(super) async fn read_finished(&self) -> Result<(Entry, Protector), RepairError> {
        let (entry, protector) = self.read().await?;
        self.secret(&entry, &protector)?;
        match Record::decode(&entry.value).is_some_and(|record| record.is_running(entry.expires_in))
        {
            true => Err(RepairError::Running),
            false => Ok((entry, protector)),
        }
    }

    pub(super) async fn replace(&self, write: Write) -> Result<(), RepairError> {
        match self.idem.engine().write(write).await? {
            None => Ok(()),
            Some(_) => Err(CHANGED),
        }
    }

    /// The record's secret, if what was given is enough to work it out.
    fn secret(
        &self,
        entry: &Entry,
        protector: &Protector,
    ) -> Result<Option<RecordSecret>, RepairError> {
        let record = Record::decode(&entry.value);
        let header = record.and_then(|record| record.header());
        let Some(header) =
            header.filter(|header| header.key_tag != [0; 8] && !self.keys.is_empty())
        else {
            return Ok(self.secret);
        };
        let mut tagged = self.keys.iter().map(|key| (key, protector.key_tag(key)));
        let found = tagged.find(|(_, (tag, _))| *tag == header.key_tag);
        let (key, (_, mask)) = found.ok_or(RepairError::Refused("this record has another key"))?;
        Ok(match record {
            Some(Record::Claim(claim)) => Some(RecordSecret(mask.apply(claim.masked_secret))),
            _ => self.secret.or_else(|| self.secret_of_finished(&header, key)),
        })
    }

    /// Tries each scope that the call may have had, until one gives the id.
    fn secret_of_finished(&self, header: &Header<'_>, key: &Value<'_>) -> Option<RecordSecret> {
        let scopes = self.scope.iter().chain([&Scope::Global, &Scope::Credentials]);
        let mut guesses = scopes.flat_map(|scope| {
            [header.operation, Id::TOKEN].map(|operation| Id::with_secret(operation, scope, key))
        });
        let (_, secret) = guesses.find(|(id, _)| *id == header.parent.unwrap_or(self.id))?;
        Some(if header.parent.is_some() { secret.of_step(self.id) } else { secret })
    }
}
