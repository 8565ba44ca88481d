//! The bytes that a store keeps for a key. `docs/format.md` has their layout.
//!
//! Format 2 differs from format 1 in how a request's digests are made, and in a byte of flags that
//! says which optional fields follow. Locks, and freed keys that are not bound, have neither digests
//! nor flags. They stay in format 1, so that every release can share them.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::identity::{ANY, Digest};

const CLAIM: u8 = 1;
const RESULT: u8 = 2;
const FREED: u8 = 3;

/// The flag of a record that has a [`Seed`].
const HAS_SEED: u8 = 1;
const IS_COMMITTED: u8 = 2;

/// The rules by which a request's digests were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    One = 1,
    Two = 2,
}

/// What a retry must match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) format: Format,
    pub(crate) caller: Digest,
    pub(crate) fingerprint: Digest,
}

/// What keys are derived from: the first attempt's request, in format 1. It is stored because a
/// retry that format 2 accepts, such as `19.9` for `19.90`, can differ in format 1.
pub(crate) type Seed = Request;

/// Keeps a freed key for the request whose body may have sent a derived key to a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Binding {
    pub(crate) request: Request,
    pub(crate) seed: Seed,
}

/// What kind of body a claim is for, and so what its result must look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Front {
    Handler,
    Function,
    Lock,
    /// A front end outside this crate, whose results are bytes.
    Other,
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
        seed: Option<Seed>,
        /// The body's transaction has committed, and only the rest of its response is to come.
        is_committed: bool,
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
        binding: Option<Binding>,
    },
}

impl<'a> Record<'a> {
    /// Whether it is a claim whose lease still runs, given how long the store will keep it.
    pub(crate) fn is_running(&self, left: Duration) -> bool {
        matches!(self, Self::Claim { ttl, .. } if left > *ttl)
    }

    /// A freed key that takes any request.
    pub(crate) fn freed(attempts: u64) -> Self {
        Self::Freed { owner: rand::random(), attempts, binding: None }
    }

    /// `claim`, marked as committed.
    pub(crate) fn committed(claim: &'a Bytes) -> Bytes {
        let mut record = Self::decode(claim);
        if let Some(Self::Claim { is_committed, .. }) = &mut record {
            *is_committed = true;
        }
        record.map_or_else(|| claim.clone(), |record| record.encode())
    }

    /// The request that the key is held for, if any.
    pub(crate) fn request(&self) -> Option<Request> {
        match self {
            Self::Claim { request, .. } | Self::Result { request, .. } => Some(*request),
            Self::Freed { binding, .. } => binding.map(|binding| binding.request),
        }
    }

    pub(crate) fn encode(&self) -> Bytes {
        match *self {
            Self::Claim { request, owner, attempt, ttl, front, seed, is_committed, operation } => {
                let flags =
                    HAS_SEED * u8::from(seed.is_some()) + IS_COMMITTED * u8::from(is_committed);
                let seed_size = if seed.is_some() { 32 } else { 0 };
                let mut out = request.header(CLAIM, flags, 33 + seed_size + operation.len());
                out.put_slice(&owner);
                out.put_u64(attempt);
                out.put_u64(ttl.as_millis().try_into().unwrap_or(u64::MAX));
                out.put_u8(front as u8);
                if let Some(seed) = seed {
                    seed.put(&mut out);
                }
                out.put_slice(operation.as_bytes());
                out.into()
            }
            Self::Result { request, payload } => request.result(&[payload]),
            Self::Freed { owner, attempts, binding: None } => {
                [&[Format::One as u8, FREED][..], &owner, &attempts.to_be_bytes()].concat().into()
            }
            Self::Freed { owner, attempts, binding: Some(Binding { request, seed }) } => {
                let mut out = request.header(FREED, HAS_SEED, 56);
                out.put_slice(&owner);
                out.put_u64(attempts);
                seed.put(&mut out);
                out.into()
            }
        }
    }

    /// `None` for anything that this release does not write, an unknown flag included.
    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (format, kind, flags, mut rest) = match bytes {
            [1, kind, rest @ ..] => (Format::One, *kind, 0, rest),
            [2, kind, flags, rest @ ..] => (Format::Two, *kind, *flags, rest),
            _ => return None,
        };
        let input = &mut rest;
        Some(match (kind, flags) {
            (CLAIM, _) if flags & !(HAS_SEED | IS_COMMITTED) == 0 => Self::Claim {
                request: Request::decode(format, input)?,
                owner: sixteen(input)?,
                attempt: input.try_get_u64().ok()?,
                ttl: Duration::from_millis(input.try_get_u64().ok()?),
                front: *[Front::Handler, Front::Function, Front::Lock, Front::Other]
                    .get(usize::from(input.try_get_u8().ok()?))?,
                seed: match flags & HAS_SEED {
                    0 => None,
                    _ => Some(Seed::decode(Format::One, input)?),
                },
                is_committed: flags & IS_COMMITTED != 0,
                operation: str::from_utf8(input).ok()?,
            },
            (RESULT, 0) => {
                Self::Result { request: Request::decode(format, input)?, payload: input }
            }
            (FREED, 0) if format == Format::One && input.len() == 24 => Self::Freed {
                owner: sixteen(input)?,
                attempts: input.try_get_u64().ok()?,
                binding: None,
            },
            (FREED, HAS_SEED) if input.len() == 88 => {
                let request = Request::decode(format, input)?;
                Self::Freed {
                    owner: sixteen(input)?,
                    attempts: input.try_get_u64().ok()?,
                    binding: Some(Binding { request, seed: Seed::decode(Format::One, input)? }),
                }
            }
            _ => return None,
        })
    }
}

impl Request {
    /// A lock's request, which every other matches.
    pub(crate) const ANY: Self = Self { format: Format::One, caller: ANY, fingerprint: ANY };

    /// Encodes a result whose payload is `parts` joined, copying each once.
    pub(crate) fn result(self, parts: &[&[u8]]) -> Bytes {
        let mut out = self.header(RESULT, 0, parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| out.put_slice(part));
        out.into()
    }

    /// The start of a record, with room for exactly `more` bytes.
    fn header(self, kind: u8, flags: u8, more: usize) -> Vec<u8> {
        let start: &[u8] = match self.format {
            Format::One => &[Format::One as u8, kind],
            Format::Two => &[Format::Two as u8, kind, flags],
        };
        let mut out = Vec::with_capacity(start.len() + 32 + more);
        out.put_slice(start);
        self.put(&mut out);
        out
    }

    fn put(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.caller);
        out.put_slice(&self.fingerprint);
    }

    fn decode(format: Format, input: &mut &[u8]) -> Option<Self> {
        Some(Self { format, caller: sixteen(input)?, fingerprint: sixteen(input)? })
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
            let request = Request { format: Format::Two, caller, fingerprint };
            let seed = Seed { format: Format::One, caller: fingerprint, fingerprint: caller };
            let claim = |request, seed: Option<Seed>| {
                let ttl = Duration::from_millis(ms);
                Record::Claim { request, owner, attempt: n, ttl, front: Front::Function, seed, is_committed: seed.is_some(), operation: &text }
            };
            for record in [
                claim(request, Some(seed)),
                claim(request, None),
                claim(seed, None),
                Record::Result { request, payload: text.as_bytes() },
                Record::Result { request: seed, payload: text.as_bytes() },
                Record::Freed { owner, attempts: n, binding: None },
                Record::Freed { owner, attempts: n, binding: Some(Binding { request, seed }) },
            ] {
                let bytes = record.encode();
                prop_assert_eq!(Record::decode(&bytes), Some(record));
            }
        }

        #[test]
        fn whatever_decodes_is_exactly_a_record(version in 0..4u8, kind in 0..5u8, flags in 0..5u8, rest: Vec<u8>) {
            let bytes = [vec![version, kind, flags], rest].concat();
            if let Some(record) = Record::decode(&bytes) {
                prop_assert_eq!(record.encode(), bytes);
            }
        }
    }
}
