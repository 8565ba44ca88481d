//! What every front end shares: an attribute's options, and the way from them to a running body.

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::any::{Any, TypeId};
use std::borrow::Cow;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::{OwnedMappedMutexGuard, OwnedMutexGuard};
use tracing::Span;

use crate::call::observe;
use crate::engine::{Begun, Call, Claim, Format, Format1, Front, LeaseKeeper, Policy, Request};
use crate::identity::Caller;
use crate::identity::json::Equality;
use crate::identity::{ANY, Digest, Hasher, Json, Scope, Value};
use crate::store::StoreError;
use crate::store::transaction::Transaction;
use crate::{Attempt, Error, Id, Idempotency};

/// An expression's value, which may have failed to serialize.
pub type Evaluated = Result<Value<'static>, Error>;

pub(crate) fn evaluate(value: &(impl serde::Serialize + ?Sized)) -> Evaluated {
    Ok(Value::of(value)?)
}

/// An attribute's options, with their expressions evaluated.
#[derive(Debug)]
pub struct Options {
    pub key: Key,
    pub is_token: bool,
    pub scope: Result<Scope, Error>,
    pub fingerprint: Fingerprint,
    pub lock: Option<Evaluated>,
    pub optional: bool,
    pub takes_attempt: bool,
    pub name: Option<&'static str>,
    pub store: Option<Idempotency>,
    pub transaction: Option<TypeId>,
    pub policy: Policy,
}

#[derive(Debug)]
pub enum Key {
    /// The header's name, as the application spells it.
    Header(Cow<'static, str>),
    Value(Evaluated),
}

#[derive(Debug)]
pub enum Fingerprint {
    Request,
    None,
    Value(Result<Json, Error>),
}

impl Fingerprint {
    /// The digest of its value, if it has one.
    pub(crate) fn digest(&self, format: Format, equality: Equality) -> Result<Digest, Error> {
        let Self::Value(value) = self else { return Ok(ANY) };
        let value = value.as_ref().map_err(Error::clone)?;
        Ok(match format {
            Format::One => value.format_1_digest()?,
            Format::Two => value.digest(equality)?,
        })
    }
}

/// What only the front end knows of a call.
pub(crate) trait Source: Sync {
    fn front(&self) -> Front {
        Front::Function
    }

    fn header(&self, _name: &str) -> Result<Option<Value<'_>>, Error> {
        Ok(None)
    }

    /// Whose share of each limit the call takes, if no scope names its caller.
    fn caller(&self, input: &Input<'_, '_>) -> Caller {
        Caller::of([input.operation])
    }

    fn credentials(&self, _input: &Input<'_, '_>, _format: Format, _id: Id) -> Digest {
        ANY
    }

    fn fingerprint(&self, input: &Input<'_, '_>, format: Format) -> Result<Digest, Error> {
        input.options.fingerprint.digest(format, Equality::NumericWithoutNulls)
    }
}

/// A function's call, which has only its options.
impl Source for () {}

pub(crate) enum Admission<'a> {
    Run(Grant<'a>),
    Replay(Id, Bytes),
}

/// Leave to run a body, and whatever the body may be given.
pub struct Grant<'a> {
    pub(crate) idem: &'a Idempotency,
    /// `None` if the call has no key, and needs none.
    pub(crate) claim: Option<Box<Claim<'a>>>,
    pub(crate) key: Value<'a>,
    /// If not, no retry can find this call, even if it has a claim.
    pub(crate) has_key: bool,
    pub(crate) policy: Policy,
    pub(crate) fence: Option<u64>,
    attempt: OnceLock<Attempt>,
}

impl Options {
    pub(crate) fn new(key: Key) -> Self {
        Self {
            key,
            is_token: false,
            scope: Ok(Scope::Global),
            fingerprint: Fingerprint::None,
            lock: None,
            optional: false,
            takes_attempt: false,
            name: None,
            store: None,
            transaction: None,
            policy: Policy::DEFAULT,
        }
    }
}

/// All that is known of a call before the store is asked.
pub(crate) struct Input<'a, 'o> {
    pub(crate) idem: &'a Idempotency,
    pub(crate) operation: &'o str,
    pub(crate) options: &'a Options,
    pub(crate) source: &'a dyn Source,
}

impl<'a> Input<'a, '_> {
    /// Claims the call's key and takes its lock, or finds its result.
    pub(crate) async fn admit(&self, span: &Span) -> Result<Admission<'a>, Error> {
        let Self { idem, options, .. } = *self;
        let lock = options.lock.as_ref().map(|resource| resource.as_ref().map(Id::of_lock));
        let lock = lock.transpose().map_err(Error::clone)?;
        let (key, call) = self.identify()?;
        let has_key = !key.is_blank();
        let mut grant = Grant {
            idem,
            claim: None,
            key,
            has_key,
            policy: options.policy,
            fence: None,
            attempt: OnceLock::new(),
        };
        let Some(call) = call else { return Ok(Admission::Run(grant)) };

        observe::identify(span, call.id);
        let claim = match idem.0.engine.begin(&call).await? {
            Begun::Replay(payload) => return Ok(Admission::Replay(call.id, payload)),
            Begun::Run(claim) => grant.claim.insert(claim),
        };
        if let Some(lock) = lock {
            grant.fence = Some(Box::pin(claim.lock(lock)).await?);
        }
        Ok(Admission::Run(grant))
    }

    /// The call's key and identity. It has none if it has no key and needs no claim.
    pub(crate) fn identify(&self) -> Result<(Value<'a>, Option<Call<'_>>), Error> {
        let options = self.options;
        let key = self.key()?;
        let has_key = !key.is_blank();
        let mut policy = options.policy;
        if !has_key {
            if !options.optional {
                return Err(options.key.missing());
            }
            if options.lock.is_none() && options.transaction.is_none() {
                return Ok((key, None));
            }
            policy.ttl = Duration::from_millis(1);
        }

        let is_token = options.is_token && has_key;
        let scope = options.scope.as_ref().map_err(Error::clone)?;
        let id = match (has_key, is_token) {
            // A lock or a transaction hangs on a claim, so the call gets an id that no retry has.
            (false, _) => Id::from_bytes(rand::random()),
            (true, true) => Id::of_token(scope, &key),
            (true, false) => Id::new(self.operation, scope, &key),
        };
        let call = Call {
            id,
            front: self.source.front(),
            caller: match scope {
                Scope::Value(value) if !value.is_blank() => value.caller(),
                _ => self.source.caller(self),
            },
            is_token,
            request: self.digests(Format::Two, id)?,
            format_1: self,
            derives_keys: options.takes_attempt && has_key,
            operation: self.operation,
            policy,
            transaction: options.transaction,
        };
        Ok((key, Some(call)))
    }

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

impl Format1 for Input<'_, '_> {
    fn request(&self, call: &Call<'_>) -> Result<Request, Error> {
        self.digests(Format::One, call.id)
    }
}

impl Key {
    pub const fn header(name: &'static str) -> Self {
        Self::Header(Cow::Borrowed(name))
    }

    pub(crate) fn missing(&self) -> Error {
        let place = match self {
            Self::Header(name) => format!("the {name} header"),
            Self::Value(_) => "the field that this operation takes it from".to_owned(),
        };
        Error::KeyMissing { place }
    }
}

impl Grant<'_> {
    pub fn attempt(&self) -> Attempt {
        self.attempt.get_or_init(|| Attempt::new(self)).clone()
    }

    /// Whether the attempt before this one ended without a result.
    pub fn follows_crash(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.follows_crash())
    }

    /// The transaction's connection. The engine has checked its type, and nothing else holds it.
    pub fn connection<C: Any>(&self) -> Option<OwnedMappedMutexGuard<Box<dyn Transaction>, C>> {
        let transaction = self.claim.as_ref()?.transaction()?.clone().try_lock_owned().ok()?;
        OwnedMutexGuard::try_map(transaction, |transaction| {
            transaction.connection()?.downcast_mut()
        })
        .ok()
    }

    /// Marks the body as started. It has a time limit if it has a claim.
    pub(crate) fn keep_lease(&mut self) -> LeaseKeeper<'_> {
        LeaseKeeper::new(self.claim.as_mut_slice())
    }

    /// Ends the claim as the body's ending demands.
    pub(crate) async fn conclude<T>(
        &mut self,
        ending: Ending<T, impl Payload>,
    ) -> Result<T, Error> {
        let Some(claim) = &mut self.claim else {
            return match ending {
                Ending::Keep(answer, _) | Ending::Free(answer) | Ending::NoEffect(answer) => {
                    Ok(answer)
                }
                _ => Err(Error::OutcomeUnknown(Id::from_bytes(ANY))),
            };
        };
        if matches!(ending, Ending::Free(_))
            && self.attempt.get().is_some_and(Attempt::has_derived_key)
        {
            claim.bind();
        }
        ending.conclude(claim).await
    }

    /// Leaves the key as it was found, and fails unless the store has that.
    pub(crate) async fn withdraw(self) -> Result<(), Error> {
        let Some(mut claim) = self.claim else { return Ok(()) };
        claim.withdraw().await;
        match claim.is_settled() {
            true => Ok(()),
            false => Err(StoreError::refused("the layer's claim could not be withdrawn").into()),
        }
    }

    /// The name of the outcome of a call that ran.
    pub(crate) fn outcome(&self) -> &'static str {
        if self.claim.is_some() { "ran" } else { "unprotected" }
    }
}

/// How a body ended.
pub(crate) enum Ending<T, P> {
    /// With an answer to record.
    Keep(T, P),
    /// With a failure that frees the key.
    Free(T),
    /// With an answer that says that nothing happened, which frees the key for any request.
    NoEffect(T),
    /// `recover` could not tell what happened.
    StillUnknown,
    /// It panicked, or passed its time limit.
    Interrupted,
}

impl<T, P: Payload> Ending<T, P> {
    /// The claim's futures are boxed, so that they weigh on neither the size nor the build time of
    /// each function's own.
    pub(crate) async fn conclude(self, claim: &mut Claim<'_>) -> Result<T, Error> {
        match self {
            Self::Keep(answer, payload) => {
                let result = claim.request().result(&payload.parts());
                claim.finish(result).boxed().await.map(|()| answer)
            }
            Self::Free(answer) | Self::NoEffect(answer) => {
                claim.free().boxed().await;
                Ok(answer)
            }
            Self::StillUnknown => Err(claim.still_unknown().boxed().await),
            Self::Interrupted => Err(claim.crash().boxed().await),
        }
    }
}

/// What a front end records of an answer.
pub(crate) trait Payload {
    fn parts(&self) -> [&[u8]; 2];
}

impl std::fmt::Debug for Grant<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grant").finish_non_exhaustive()
    }
}
