//! Looking into a store and repairing it: what the `idem` command does, as a library.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::Serialize;

use crate::engine::{Front, Record};
use crate::identity::{Scope, Value};
use crate::payload::{self, Payload};
use crate::store::inspector::Finding;
use crate::store::{Entry, Store, StoreError, Write};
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

/// The id of the record for `key`. A handler's `operation` is like `POST /orders/{}/pay`.
///
/// # Errors
///
/// `key` cannot be serialized.
pub fn id(operation: &str, scope: Whose<'_>, key: &(impl Serialize + ?Sized)) -> Result<Id, Error> {
    let scope = match scope {
        Whose::Global => Scope::Global,
        Whose::Credentials => Scope::Credentials,
        Whose::Value(value) => Scope::Value(Value::of(value)?),
    };
    Ok(Id::new(operation, &scope, &Value::of(key)?))
}

/// A record, as an operator sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspected {
    /// The record's id.
    pub id: Id,
    /// What it holds.
    pub state: State,
    /// How long the store will keep it.
    pub expires_in: Duration,
}

/// What a record holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// A body is running.
    #[non_exhaustive]
    Running {
        /// The operation's name.
        operation: String,
        /// The attempt's number.
        attempt: u64,
    },
    /// A body was interrupted.
    #[non_exhaustive]
    Unknown {
        /// The operation's name.
        operation: String,
        /// The attempt's number.
        attempt: u64,
    },
    /// A body finished.
    #[non_exhaustive]
    Done {
        /// How: a status such as `201`, or `ok` or `err` for a function.
        outcome: String,
        /// The response's body or the function's JSON, if it was kept.
        body: Option<Bytes>,
    },
    /// The key may run: it was freed, or is an unused token or a free lock.
    Free,
    /// This program cannot decode it.
    Unreadable,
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

/// Why a record was not changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RepairError {
    /// The id holds nothing.
    #[error("there is no such record; it may have expired")]
    Missing,
    /// The record is not in a state that allows the change.
    #[error("{0}")]
    Refused(&'static str),
    /// The store failed.
    #[error("the store failed: {0}")]
    Store(StoreError),
}

impl From<StoreError> for RepairError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

/// A pass over every record. See [`Idempotency::scan`].
#[derive(Debug)]
pub struct Scan<'a> {
    idem: &'a Idempotency,
    ids: Vec<Id>,
    /// `None` after the last page.
    next: Option<Option<Bytes>>,
}

impl Scan<'_> {
    /// Some more records, or `None` at the end. One that changes meanwhile may come twice or not at all.
    ///
    /// # Errors
    ///
    /// The store failed, or cannot list its records.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Inspected>>, StoreError> {
        if self.ids.is_empty() {
            let (engine, Some(after)) = (self.idem.engine(), self.next.clone()) else {
                return Ok(None);
            };
            let inspector = engine.store.inspector();
            let inspector = inspector
                .ok_or_else(|| StoreError::permanent("this store cannot list its records"))?;
            let page = engine.limited("scan", inspector.scan(after)).await?;
            (self.ids, self.next) = (page.ids, page.next.map(Some));
        }
        // Few at a time, because each is read whole.
        let ids = self.ids.split_off(self.ids.len().saturating_sub(100));
        let records = try_join_all(ids.into_iter().map(|id| self.idem.inspect(id))).await?;
        Ok(Some(records.into_iter().flatten().collect()))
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

    /// Starts a pass over every record, in small pages that do not block the store.
    pub fn scan(&self) -> Scan<'_> {
        Scan { idem: self, ids: Vec::new(), next: Some(None) }
    }

    /// The record with this id, if there is one.
    ///
    /// # Errors
    ///
    /// The store failed.
    pub async fn inspect(&self, id: Id) -> Result<Option<Inspected>, StoreError> {
        let entry = self.engine().read(id).await?;
        Ok(entry.map(|entry| Inspected { id, state: state(&entry), expires_in: entry.expires_in }))
    }

    /// Records the true result of a key whose outcome is unknown. Retries then replay it.
    ///
    /// # Errors
    ///
    /// The record is missing, its outcome is not unknown, or the store failed.
    pub async fn resolve(&self, id: Id, result: Resolution) -> Result<(), RepairError> {
        let entry = self.engine().read(id).await?.ok_or(RepairError::Missing)?;
        let claim =
            Record::decode(&entry.value).filter(|claim| !claim.is_running(entry.expires_in));
        let Some(Record::Claim { request, ttl, front, .. }) = claim else {
            return Err(RepairError::Refused(
                "only a key whose outcome is unknown can be resolved",
            ));
        };
        let limit = self.engine().max_result_size();
        let payload = match (result, front) {
            (Resolution::Value(value), Front::Function) => {
                Payload::of_json(true, Some(value.to_string().into()), limit)
            }
            (Resolution::Bytes(bytes), Front::Other) => Payload::of_bytes(bytes, limit),
            #[cfg(feature = "http")]
            (Resolution::Response(response), Front::Handler) => {
                payload::response::record(response, limit).await.1
            }
            _ => {
                return Err(RepairError::Refused(
                    "a handler's key takes a response, and a function's key takes a value",
                ));
            }
        };
        self.repair(Write::replace(id, entry.value, request.result(&payload.parts()), ttl)).await
    }

    /// Frees a key, so that its next call runs the body again.
    ///
    /// # Errors
    ///
    /// The record is missing, its body is running, or the store failed.
    pub async fn forget(&self, id: Id) -> Result<(), RepairError> {
        let entry = self.engine().read(id).await?.ok_or(RepairError::Missing)?;
        let attempts = match Record::decode(&entry.value) {
            Some(claim) if claim.is_running(entry.expires_in) => {
                return Err(RepairError::Refused("its body is still running; wait for it to end"));
            }
            Some(Record::Claim { attempt: attempts, .. } | Record::Freed { attempts, .. }) => {
                attempts
            }
            _ => 1,
        };
        let freed = Record::freed(attempts).encode();
        self.repair(Write::replace(
            id,
            entry.value,
            freed,
            crate::engine::limits::positive(entry.expires_in),
        ))
        .await
    }

    async fn repair(&self, write: Write) -> Result<(), RepairError> {
        match self.engine().write(write).await? {
            None => Ok(()),
            Some(_) => Err(RepairError::Refused("the record has just changed; look at it again")),
        }
    }
}

fn state(entry: &Entry) -> State {
    match Record::decode(&entry.value) {
        Some(claim @ Record::Claim { operation, attempt, .. })
            if claim.is_running(entry.expires_in) =>
        {
            State::Running { operation: operation.to_owned(), attempt }
        }
        Some(Record::Claim { is_committed: true, .. }) => {
            State::Done { outcome: "ok".to_owned(), body: None }
        }
        Some(Record::Claim { front: Front::Lock, .. }) => State::Free,
        Some(Record::Claim { operation, attempt, .. }) => {
            State::Unknown { operation: operation.to_owned(), attempt }
        }
        Some(Record::Result { payload: [], .. }) => {
            State::Done { outcome: "not kept".to_owned(), body: None }
        }
        Some(Record::Result { payload, .. }) => {
            let described = payload::describe(entry.value.slice_ref(payload));
            described.map_or(State::Unreadable, |(outcome, body)| State::Done { outcome, body })
        }
        Some(Record::Freed { .. }) => State::Free,
        None => State::Unreadable,
    }
}
