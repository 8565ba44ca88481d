//! From a call's options to its key, its record's id, and the digests that a retry must match.

use std::convert::identity;
use std::time::Duration;

use super::Call;
use super::options::Key;
use crate::engine::{Claimant, Details, Format, Format1, Front, Request, Subject};
use crate::identity::json::Equality;
use crate::identity::{ANY, Caller, Digest, Hasher, RecordSecret, Scope, Value};
use crate::{Attempt, Error, Id};

/// What only the front end knows of a call.
pub(crate) trait Source: Sync {
    fn front(&self) -> Front {
        Front::Function
    }

    /// The operation, as metrics may name it.
    fn label<'c>(&self, call: &Call<'c>) -> &'c str {
        call.operation
    }

    /// What the call is known by in logs and traces.
    fn request_id(&self) -> Option<&str> {
        None
    }

    /// For a step: the attempt that it is part of, and its name.
    fn step(&self) -> Option<(&Attempt, &str)> {
        None
    }

    fn header(&self, _name: &str) -> Result<Option<Value<'_>>, Error> {
        Ok(None)
    }

    /// Whose share of each limit the call takes, if no scope names its caller.
    fn caller(&self, call: &Call<'_>) -> Caller {
        Caller::of([call.operation])
    }

    fn credentials(&self, _call: &Call<'_>, _format: Format, _id: Id) -> Digest {
        ANY
    }

    fn fingerprint(&self, call: &Call<'_>, format: Format) -> Result<Digest, Error> {
        call.options.fingerprint.digest(format, Equality::NumericWithoutNulls)
    }
}

/// A function's call, which has only its options.
impl Source for () {}

impl<'a> Call<'a> {
    /// The call's key, which is blank if it has none.
    pub(crate) fn key(&self) -> Result<Value<'a>, Error> {
        match &self.options.key {
            Key::Header(name) => match self.source.header(name)? {
                // A client that sends the header expects protection, even where it is optional.
                Some(key) if key.is_blank() => Err(self.options.key.missing()),
                key => Ok(key.unwrap_or(Value::string(""))),
            },
            Key::Value(value) => Ok(value.as_ref().map_err(Error::clone)?.borrowed()),
        }
    }

    /// Whose share of each limit the call takes.
    pub(super) fn caller(&self) -> Caller {
        match &self.options.scope {
            Ok(Scope::Value(value)) if !value.is_blank() => value.caller(),
            _ => self.source.caller(self),
        }
    }

    /// The call as the engine sees it, or `None` if it has no key and needs no claim.
    pub(crate) fn claimant<'c>(
        &'c self,
        key: &'c Value<'c>,
    ) -> Result<Option<Claimant<'c>>, Error> {
        let options = self.options;
        let has_key = !key.is_blank();
        let mut policy = options.policy;
        if !has_key {
            if !options.optional {
                return Err(options.key.missing());
            }
            if options.transaction.is_none() {
                return Ok(None);
            }
            policy.ttl = Duration::from_millis(1);
        }

        let is_token = options.is_token && has_key;
        let scope = options.scope.as_ref().map_err(Error::clone)?;
        let (id, secret) = match (has_key, is_token) {
            // A transaction is opened by a claim, so the call gets an id that no retry has.
            (false, _) => (Id::random(), RecordSecret::random()),
            (true, true) => Id::with_secret(Id::TOKEN, scope, key),
            (true, false) => Id::with_secret(self.operation, scope, key),
        };
        Ok(Some(Claimant {
            id,
            secret: self.source.step().map_or(secret, |(attempt, _)| attempt.0.secret.of_step(id)),
            secrets: &self.idem.engine().secrets,
            front: self.source.front(),
            caller: self.caller(),
            is_token,
            request: self.digests(Format::Two, id)?,
            format_1: self,
            derives_keys: options.takes_attempt && has_key,
            subject: self.subject(key),
            policy,
            adjust_attempts: identity,
        }))
    }

    /// What the call's record says of it.
    pub(super) fn subject<'c>(&'c self, key: &'c Value<'c>) -> Subject<'c> {
        if let Some((attempt, name)) = self.source.step() {
            return attempt.subject_of_step(name);
        }
        // Some clients send one value as both, and the key must not be stored.
        let is_apart = |id: &&str| !id.contains(key.text()) && !key.text().contains(id);
        let note = self.options.note.as_ref().and_then(|note| note.as_ref().ok());
        Subject {
            operation: self.operation,
            key: Some(key).filter(|key| !key.is_blank()),
            scope: if let Ok(Scope::Value(scope)) = &self.options.scope {
                Some(scope)
            } else {
                None
            },
            parent: None,
            details: Details {
                request_id: self.source.request_id().filter(is_apart).unwrap_or_default(),
                note: note.map_or("", Value::text),
                step: "",
            },
        }
    }

    fn digests(&self, format: Format, id: Id) -> Result<Request, Error> {
        let caller = match self.options.scope.as_ref().map_err(Error::clone)? {
            Scope::Global => ANY,
            Scope::Value(value) if !value.is_blank() => ANY,
            // A blank value, such as a guest's `None`, names no one caller.
            Scope::Value(_) | Scope::Credentials => self.source.credentials(self, format, id),
        };
        let mut fingerprint = self.source.fingerprint(self, format)?;
        // A token is issued for any operation, and then belongs to the first that uses it.
        if self.options.is_token {
            fingerprint = Hasher::default().field(self.operation).field(fingerprint).finish();
        }
        Ok(Request { format, caller, fingerprint })
    }
}

impl Format1 for Call<'_> {
    fn request(&self, claimant: &Claimant<'_>) -> Result<Request, Error> {
        self.digests(Format::One, claimant.id)
    }
}
