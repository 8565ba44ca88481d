//! The bytes that a store keeps for a key.
//!
//! ```text
//! claim   version  1  caller:16  fingerprint:16  owner:16  attempt:8  ttl in ms:8  front  operation
//! result  version  2  caller:16  fingerprint:16  payload
//! freed   version  3  owner:16  attempts so far:8
//! ```
//!
//! Numbers are big-endian. The payload belongs to the front end that wrote it.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::identity::{ANY, Digest};

const VERSION: u8 = 1;
const CLAIM: u8 = 1;
const RESULT: u8 = 2;
const FREED: u8 = 3;

/// What a retry must match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) caller: Digest,
    pub(crate) fingerprint: Digest,
}

/// What kind of body a claim is for, and so what its result must look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Front {
    Handler,
    Function,
    Lock,
}

/// A random token, which makes each owner's claim differ from every other.
pub(crate) type Owner = [u8; 16];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// A body is running, or was until its owner fell silent.
    ///
    /// Each renewal keeps it for a lease and a `ttl`. So once no more than `ttl` is left, the
    /// store's own clock says that the lease has run out.
    Claim {
        request: Request,
        owner: Owner,
        attempt: u64,
        ttl: Duration,
        front: Front,
        operation: &'a str,
    },
    Result {
        request: Request,
        payload: &'a [u8],
    },
    /// The key may be claimed again. Unlike a deletion, this also stops the owner's delayed writes.
    Freed {
        owner: Owner,
        attempts: u64,
    },
}

impl<'a> Record<'a> {
    /// Whether it is a claim whose lease still runs, given how long the store will keep it.
    pub(crate) fn is_running(&self, left: Duration) -> bool {
        matches!(self, Self::Claim { ttl, .. } if left > *ttl)
    }

    pub(crate) fn encode(&self) -> Bytes {
        match *self {
            Self::Claim { request, owner, attempt, ttl, front, operation } => {
                let mut out = request.header(CLAIM, 33 + operation.len());
                out.put_slice(&owner);
                out.put_u64(attempt);
                out.put_u64(ttl.as_millis().try_into().unwrap_or(u64::MAX));
                out.put_u8(front as u8);
                out.put_slice(operation.as_bytes());
                out.into()
            }
            Self::Result { request, payload } => request.result(&[payload]),
            Self::Freed { owner, attempts } => {
                [&[VERSION, FREED][..], &owner, &attempts.to_be_bytes()].concat().into()
            }
        }
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let [VERSION, kind, rest @ ..] = bytes else { return None };
        let mut rest = rest;
        let input = &mut rest;
        Some(match *kind {
            CLAIM => Self::Claim {
                request: Request::decode(input)?,
                owner: sixteen(input)?,
                attempt: input.try_get_u64().ok()?,
                ttl: Duration::from_millis(input.try_get_u64().ok()?),
                front: *[Front::Handler, Front::Function, Front::Lock]
                    .get(usize::from(input.try_get_u8().ok()?))?,
                operation: str::from_utf8(input).ok()?,
            },
            RESULT => Self::Result { request: Request::decode(input)?, payload: input },
            FREED if input.len() == 24 => {
                Self::Freed { owner: sixteen(input)?, attempts: input.try_get_u64().ok()? }
            }
            _ => return None,
        })
    }
}

impl Request {
    pub(crate) const ANY: Self = Self { caller: ANY, fingerprint: ANY };

    /// Encodes a result whose payload is `parts` joined, copying each once.
    pub(crate) fn result(self, parts: &[&[u8]]) -> Bytes {
        let mut out = self.header(RESULT, parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| out.put_slice(part));
        out.into()
    }

    fn header(self, kind: u8, more: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(34 + more);
        out.put_slice(&[VERSION, kind]);
        out.put_slice(&self.caller);
        out.put_slice(&self.fingerprint);
        out
    }

    fn decode(input: &mut &[u8]) -> Option<Self> {
        Some(Self { caller: sixteen(input)?, fingerprint: sixteen(input)? })
    }
}

fn sixteen(input: &mut &[u8]) -> Option<[u8; 16]> {
    input.try_get_u128().ok().map(u128::to_be_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn records_read_back(caller: Digest, fingerprint: Digest, owner: Owner, n: u64, ms: u64, text: String) {
            let (request, ttl) = (Request { caller, fingerprint }, Duration::from_millis(ms));
            for record in [
                Record::Claim { request, owner, attempt: n, ttl, front: Front::Function, operation: &text },
                Record::Result { request, payload: text.as_bytes() },
                Record::Freed { owner, attempts: n },
            ] {
                let bytes = record.encode();
                prop_assert_eq!(Record::decode(&bytes), Some(record));
            }
        }

        #[test]
        fn whatever_decodes_is_exactly_a_record(version in 0..3u8, kind in 0..5u8, rest: Vec<u8>) {
            let bytes = [vec![version, kind], rest].concat();
            if let Some(record) = Record::decode(&bytes) {
                prop_assert_eq!(record.encode(), bytes);
            }
        }
    }
}
