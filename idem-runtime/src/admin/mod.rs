//! Looking into a store and repairing it: what the `idem` command does, as a library.
//!
//! [`Idempotency::scan`] passes over every record, and [`Idempotency::record`] acts on one.

mod copy;
mod erase;
mod inspected;
mod record;
mod scan;
mod stats;

use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;

pub use self::copy::Copied;
pub use self::erase::Erased;
pub use self::inspected::{Inspected, State};
pub use self::record::RecordRef;
pub use self::scan::{Progress, Scan};
pub use self::stats::Stats;
pub use crate::engine::MissingSecret;
use crate::identity::{Scope, Value};
use crate::store::inspector::Finding;
use crate::store::{Store, StoreError};
use crate::{Error, Id, Idempotency};

/// The `scope` of the call that a record is looked up for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Whose<'a> {
    /// `scope = global`, the default of functions.
    Global,
    /// `scope = credentials`, the default of handlers.
    Credentials,
    /// `scope = EXPR`, with its value.
    Value(&'a serde_json::Value),
}

impl Whose<'_> {
    fn scope(self) -> Result<Scope, Error> {
        Ok(match self {
            Self::Global => Scope::Global,
            Self::Credentials => Scope::Credentials,
            Self::Value(value) => Scope::Value(Value::of(value)?),
        })
    }
}

/// The id of the record for `key`. A handler's `operation` is like `POST /orders/{}/pay`.
///
/// # Errors
///
/// `key` cannot be serialized.
pub fn id(operation: &str, scope: Whose<'_>, key: &(impl Serialize + ?Sized)) -> Result<Id, Error> {
    Ok(Id::new(operation, &scope.scope()?, &Value::of(key)?))
}

/// The true result of an interrupted body.
#[derive(Debug)]
#[non_exhaustive]
pub enum Resolution {
    /// A handler's response.
    #[cfg(feature = "http")]
    Response(crate::framework::Response),
    /// A function's `Ok` value.
    Value(serde_json::Value),
    /// The result of a body that [`Operation::execute`](crate::Operation::execute) ran.
    Bytes(Bytes),
}

/// Why a record was not read or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RepairError {
    /// The id holds nothing.
    #[error("there is no such record; it may have expired")]
    Missing,
    /// The record's body, or one of its steps, is still running.
    #[error("its body is still running; wait for it to end")]
    Running,
    /// The record is not in a state that allows the change.
    #[error("{0}")]
    Refused(&'static str),
    /// The record is protected by a secret that this `Idempotency` does not have.
    #[error(transparent)]
    Secret(#[from] MissingSecret),
    /// The store failed.
    #[error("the store failed: {0}")]
    Store(StoreError),
}

impl From<StoreError> for RepairError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl Idempotency {
    /// Writes and reads a record, and reports on the store's eviction, persistence and replicas.
    ///
    /// # Errors
    ///
    /// The store cannot be asked.
    pub async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        let engine = self.engine();
        let id = Id::from_bytes(rand::random());
        let probe = async {
            engine
                .issue(id, Default::default(), Duration::from_secs(30))
                .await
                .and(engine.read(id).await)
        };
        let connection = match probe.await {
            Ok(Some(_)) => Finding::new("connection", true, "a record was written and read back"),
            Ok(None) => {
                Finding::new("connection", false, "a record was written, and then was not there")
            }
            Err(error) => Finding::new("connection", false, error.to_string()),
        };
        let mut findings = vec![connection];
        if let Some(inspector) = engine.store.inspector() {
            findings.extend(engine.limited("check", inspector.check()).await?);
        }
        Ok(findings)
    }
}
