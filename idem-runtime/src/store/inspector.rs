//! What an operator's commands need of a store. No call of a handler or function does.

use std::time::Duration;

use bytes::Bytes;

use super::{Entry, Reply};
use crate::Id;

/// A store that can list its records, and report on its own safety.
pub trait Inspector: Send + Sync {
    /// Lists some records, starting where the page that gave `after` ended. Of each value it gives at
    /// least the first `head` bytes, or all of a shorter one.
    ///
    /// Together the pages have every record that stays live. They may repeat one.
    fn scan(&self, after: Option<Bytes>, head: usize) -> Reply<'_, Page>;

    /// Says how fit the store is to keep the promise.
    fn check(&self) -> Reply<'_, Vec<Finding>>;
}

/// Part of an [`Inspector::scan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The records found. There may be none, even if more pages follow.
    pub records: Vec<Listed>,
    /// Where the next page starts, if there is one.
    pub next: Option<Bytes>,
}

impl Page {
    /// A page with these fields.
    pub fn new(records: Vec<Listed>, next: Option<Bytes>) -> Self {
        Self { records, next }
    }
}

/// A live record in a [`Page`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listed {
    /// Its id.
    pub id: Id,
    /// The start of its value.
    pub head: Bytes,
    /// The size of its whole value, in bytes.
    pub size: usize,
    /// How long it has left, by the store's clock.
    pub expires_in: Duration,
}

impl Listed {
    /// A record with these fields.
    pub fn new(id: Id, head: Bytes, size: usize, expires_in: Duration) -> Self {
        Self { id, head, size, expires_in }
    }

    /// A record that has been read whole.
    pub fn whole(id: Id, Entry { value, expires_in }: Entry) -> Self {
        Self { id, size: value.len(), head: value, expires_in }
    }
}

/// One result of an [`Inspector::check`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, such as `eviction`.
    pub subject: &'static str,
    /// If false, some single fault can make a body run twice.
    pub is_safe: bool,
    /// What was found and, if it is not safe, the fix.
    pub detail: String,
}

impl Finding {
    /// A finding with these fields.
    pub fn new(subject: &'static str, is_safe: bool, detail: impl Into<String>) -> Self {
        Self { subject, is_safe, detail: detail.into() }
    }
}
