//! A pass over every record.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::Serialize;

use super::{Inspected, State};
use crate::engine::{Engine, Format, MissingSecret, Protector, Record};
use crate::identity::Value;
use crate::store::inspector::Listed;
use crate::store::{Store, StoreError};
use crate::{Error, Id, Idempotency};

/// Enough for any header, and for the status after it.
const HEAD: usize = 384;

/// A pass over every record, or those that match. It fetches only the start of each result.
#[derive(Debug)]
#[must_use]
pub struct Scan<'a> {
    pub(super) idem: &'a Idempotency,
    keys: Vec<Value<'static>>,
    scopes: Vec<Value<'static>>,
    parent: Option<Id>,
    /// `None` after the last page.
    next: Option<Option<Bytes>>,
    progress: Progress,
}

/// How far a [`Scan`] has come, and what it could not search.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// How many records it has passed.
    pub scanned: u64,
    /// Those in format 1, which cannot be found by key or scope.
    pub untagged: u64,
    /// Those that could not be compared with the key or scope, by the secret that they need.
    pub missing_secrets: BTreeMap<MissingSecret, u64>,
}

impl Idempotency {
    /// Starts a pass over every record, in small pages that do not block the store.
    pub fn scan(&self) -> Scan<'_> {
        Scan {
            idem: self,
            keys: Vec::new(),
            scopes: Vec::new(),
            parent: None,
            next: Some(None),
            progress: Progress::default(),
        }
    }
}

impl Scan<'_> {
    /// Finds only the records for `key`, and their steps, under any operation. If it is called again,
    /// either key matches.
    ///
    /// # Errors
    ///
    /// `key` cannot be serialized.
    pub fn key(mut self, key: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        self.keys.push(Value::of(key)?);
        Ok(self)
    }

    /// Like [`key`](Self::key), for the value of a `scope`.
    ///
    /// # Errors
    ///
    /// `scope` cannot be serialized.
    pub fn scope(mut self, scope: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        self.scopes.push(Value::of(scope)?);
        Ok(self)
    }

    pub(super) fn steps_of(self, body: Id) -> Self {
        Self { parent: Some(body), ..self }
    }

    pub(super) fn is_filtered(&self) -> bool {
        !self.keys.is_empty() || !self.scopes.is_empty()
    }

    /// How far it has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Some more records, or `None` at the end. One that changes meanwhile may come twice or not at all.
    ///
    /// # Errors
    ///
    /// The store failed, or cannot list its records.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Inspected>>, StoreError> {
        let Some(after) = self.next.clone() else { return Ok(None) };
        let engine = self.idem.engine();
        let inspector = engine.store.inspector().ok_or_else(StoreError::cannot_list)?;
        let page = engine.limited("scan", inspector.scan(after, HEAD)).await?;
        self.next = page.next.map(Some);
        self.progress.scanned += page.records.len() as u64;

        let (claims, mut records): (Vec<_>, Vec<_>) = page.records.into_iter().partition(is_claim);
        let claims = try_join_all(claims.iter().map(|claim| read(engine, claim.id))).await?;
        records.extend(claims.into_iter().flatten());
        records.retain(|listed| self.matches(listed));
        Ok(Some(
            records
                .iter()
                .map(|listed| without_body(Inspected::new(listed, &engine.secrets, None)))
                .collect(),
        ))
    }

    fn matches(&mut self, listed: &Listed) -> bool {
        let header = Record::decode(&listed.head).and_then(|record| record.header());
        if !self.is_filtered() {
            return self.parent.is_none() || self.parent == header.and_then(|header| header.parent);
        }
        let Some(header) = header else { return false };
        if header.request.format == Format::One {
            self.progress.untagged += u64::from(header.operation != "lock");
            return false;
        }
        let protector =
            match Protector::new(listed.id, header.protection, &self.idem.engine().secrets) {
                Ok(protector) => protector,
                Err(missing) => {
                    *self.progress.missing_secrets.entry(missing).or_default() += 1;
                    return false;
                }
            };
        let is_key = |key| protector.key_tag(key).0 == header.key_tag;
        let is_scope =
            |scope| header.scope_tag.is_some_and(|tag| tag == protector.scope_tag(scope));
        (self.keys.is_empty() || self.keys.iter().any(is_key))
            && (self.scopes.is_empty() || self.scopes.iter().any(is_scope))
    }
}

/// A claim is read again, whole and in one step with its time left, which tells whether it has lapsed.
fn is_claim(listed: &Listed) -> bool {
    matches!(Record::decode(&listed.head), None | Some(Record::Claim(_)))
}

async fn read(engine: &Engine, id: Id) -> Result<Option<Listed>, StoreError> {
    Ok(engine.read(id).await?.map(|entry| Listed::whole(id, entry)))
}

fn without_body(mut record: Inspected) -> Inspected {
    if let State::Done { body, .. } = &mut record.state {
        *body = None;
    }
    record
}
