//! What `idem list` and `idem check` need of a store. No call of a handler or function does.

use bytes::Bytes;

use super::Reply;
use crate::Id;

/// A store that can list its records, and report on its own safety.
pub trait Inspector: Send + Sync {
    /// Lists some ids, starting where the page that gave `after` ended.
    ///
    /// Together the pages have every id that stays live. They may repeat ids, and include expired ones.
    fn scan(&self, after: Option<Bytes>) -> Reply<'_, Page>;

    /// Says how fit the store is to keep the promise.
    fn check(&self) -> Reply<'_, Vec<Finding>>;
}

/// Part of an [`Inspector::scan`].
#[derive(Clone, Debug)]
pub struct Page {
    /// The ids found. There may be none, even if more pages follow.
    pub ids: Vec<Id>,
    /// Where the next page starts, if there is one.
    pub next: Option<Bytes>,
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
