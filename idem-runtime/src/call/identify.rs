//! From a call's options to its key, its record's id, and the digests that a retry must match.

use std::convert::identity;
use std::time::Duration;

use super::Call;
use super::options::Key;
use crate::engine::{Claimant, Format, Format1, Front, Request};
use crate::identity::json::Equality;
use crate::identity::{ANY, Caller, Digest, Hasher, Scope, Value};
use crate::{Error, Id};

/// What only the front end knows of a call.
pub(crate) trait Source: Sync {
    fn front(&self) -> Front {
        Front::Function
    }

    /// The operation, as metrics may name it.
    fn label<'c>(&self, call: &Call<'c>) -> &'c str {
        call.operation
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
    pub(crate) fn claimant(&self, key: &Value<'_>) -> Result<Option<Claimant<'_>>, Error> {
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
        let id = match (has_key, is_token) {
            // A transaction is opened by a claim, so the call gets an id that no retry has.
            (false, _) => Id::random(),
            (true, true) => Id::of_token(scope, key),
            (true, false) => Id::new(self.operation, scope, key),
        };
        Ok(Some(Claimant {
            id,
            front: self.source.front(),
            caller: self.caller(),
            is_token,
            request: self.digests(Format::Two, id)?,
            format_1: self,
            derives_keys: options.takes_attempt && has_key,
            operation: self.operation,
            policy,
            adjust_attempts: identity,
        }))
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
