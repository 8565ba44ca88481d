//! Parsing a store's URL.
//!
//! No error repeats any part of the URL but a setting's name: a password with a stray `?` or `/`
//! can end up in any.

#![cfg_attr(not(all(feature = "redis", feature = "sql")), allow(dead_code))]

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::SetupError;

pub(crate) fn invalid(reason: impl Into<String>) -> SetupError {
    SetupError::Url(reason.into())
}

pub(super) fn unknown_scheme() -> SetupError {
    invalid(
        "start it with memory://, redis://, rediss://, redis+cluster://, redis+sentinel://, postgres://, mysql:// or sqlite://",
    )
}

/// Whether a SQL store creates its file and its table if they are missing, and purges expired rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Upkeep {
    Done,
    LeftToOthers,
}

/// A store's URL, which unlike other URLs may list several hosts.
pub(crate) struct StoreUrl<'a> {
    pub(crate) scheme: String,
    /// What stands between `://` and the query.
    pub(crate) address: &'a str,
    query: &'a str,
    /// The query's `name=value` pairs that no one has taken yet, still encoded.
    pub(crate) pairs: Vec<&'a str>,
    known: Vec<&'static str>,
    pub(crate) upkeep: Upkeep,
}

impl<'a> StoreUrl<'a> {
    pub(crate) fn parse(url: &'a str) -> Result<Self, SetupError> {
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(unknown_scheme)?;
        if rest.contains("->") && rest.contains("://") {
            return Err(invalid(
                "to move between stores, write `OLD -> NEW`, with a space on each side",
            ));
        }
        if rest.contains('#') {
            return Err(invalid("write `#` as %23"));
        }
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let pairs = query.split('&').filter(|pair| !pair.is_empty()).collect();
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            address,
            query,
            pairs,
            known: Vec::new(),
            upkeep: Upkeep::Done,
        })
    }

    /// Takes the setting `name`, whose value must be what `expected` describes.
    pub(crate) fn setting<T: FromStr>(
        &mut self,
        name: &'static str,
        expected: &str,
    ) -> Result<Option<T>, SetupError> {
        self.known.push(name);
        let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix('=');
        let values: Vec<_> = self.pairs.iter().copied().filter_map(value).collect();
        self.pairs.retain(|pair| value(pair).is_none());
        match values[..] {
            [] => Ok(None),
            [value] => {
                let parsed =
                    percent_decode_str(value).decode_utf8().ok().and_then(|v| v.parse().ok());
                parsed.map(Some).ok_or_else(|| invalid(format!("`{name}` must be {expected}")))
            }
            _ => Err(invalid(format!("give `{name}` once"))),
        }
    }

    /// Refuses the settings that were not taken.
    pub(crate) fn no_other_settings(&self) -> Result<(), SetupError> {
        if self.pairs.is_empty() {
            return Ok(());
        }
        // A password with a stray `?` has an `@` after it.
        let is_plain = |name: &&str| {
            !self.query.contains('@')
                && name.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_-".contains(&byte))
        };
        let name = self.pairs.first().and_then(|pair| pair.split_once('=')).map(|(name, _)| name);
        let name = name.filter(is_plain).map(|name| format!(" `{name}`")).unwrap_or_default();
        let known = self.known.join(", ");
        Err(invalid(format!(
            "unknown setting{name}; this store has {known} (in a password, write `?` as %3F)"
        )))
    }
}
