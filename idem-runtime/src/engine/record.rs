//! The bytes that a store keeps for a key. `docs/format.md` has their layout.
//!
//! Locks, and freed keys that are not bound, stay in format 1, so that every release can share them.

use std::borrow::Cow;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::protection::{Cipher, Part, Protection, Tag};
use super::secrets::SecretId;
use crate::Id;
use crate::identity::{ANY, Digest, Hasher};

// The second byte of a record. Format 1 has only the first three.
const CLAIM: u8 = 1;
const RESULT: u8 = 2;
const FREED: u8 = 3;
const COMMITTED_CLAIM: u8 = 4;
const RETRYABLE_CLAIM: u8 = 5;
const KEYLESS_RESULT: u8 = 6;
const WITHHELD_RESULT: u8 = 7;
const ERASED_RESULT: u8 = 8;

// The flags of a header in format 2.
const IS_ENCRYPTED: u8 = 1;
const HAS_SECRET: u8 = 2;
const HAS_SCOPE_TAG: u8 = 4;
const HAS_PARENT: u8 = 8;
const MAY_HAVE_STEPS: u8 = 16;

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

/// How every record starts, but a freed key that is not bound. In format 1 it has only `request`, and
/// for a claim `operation`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header<'a> {
    /// Salted, if the record has any protection.
    pub(crate) request: Request,
    pub(crate) protection: Protection,
    /// When the attempt started, in seconds since 1970 by its process's clock. It is only for operators.
    pub(crate) started: u32,
    pub(crate) key_tag: Tag,
    /// Only a `scope` that is a value has one.
    pub(crate) scope_tag: Option<Tag>,
    /// For a step, the record of its body. The tags and the operation are then that body's.
    pub(crate) parent: Option<Id>,
    pub(crate) may_have_steps: bool,
    pub(crate) operation: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    Claim(ClaimRecord<'a>),
    Result {
        header: Header<'a>,
        kept: Kept,
        /// Empty if the store refused it, or if nothing was to be kept.
        payload: &'a [u8],
    },
    /// The key may be claimed again. Unlike a deletion, this also stops the owner's delayed writes.
    Freed {
        owner: Owner,
        attempts: u64,
        binding: Option<Binding<'a>>,
    },
}

/// A body is running, or was until its owner fell silent.
///
/// Each renewal keeps it for a lease and a `ttl`. So once no more than `ttl` is left, the store's own
/// clock says that the lease has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClaimRecord<'a> {
    pub(crate) header: Header<'a>,
    pub(crate) stage: Stage,
    pub(crate) owner: Owner,
    pub(crate) attempt: u64,
    pub(crate) ttl: Duration,
    pub(crate) front: Front,
    /// The record's secret, under the mask of its key. Zeros if the record has no protection.
    pub(crate) masked_secret: Digest,
    /// The encrypted [`Seed`], or nothing if the body cannot derive keys.
    pub(crate) seed: &'a [u8],
    /// The encrypted [`Details`](super::Details).
    pub(crate) details: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Started,
    /// The body's transaction has committed, and only the rest of its response is to come.
    Committed,
    /// The same request may run again at once, and until it does an operator should see the key as stuck.
    /// Either a transaction's body may have called a provider, or a step's outcome is unknown.
    Retryable,
}

/// What a finished key has of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kept {
    Payload,
    /// A payload that an operator wrote without the client's key.
    KeylessPayload,
    /// Nothing, because of `replay = never`.
    Withheld,
    /// Nothing, not even its digests.
    Erased,
}

/// Keeps a freed key for the request whose body may have sent a derived key to a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Binding<'a> {
    pub(crate) header: Header<'a>,
    /// The encrypted [`Seed`].
    pub(crate) seed: &'a [u8],
}

impl<'a> Record<'a> {
    /// Whether it is a claim whose lease still runs, given how long the store will keep it.
    pub(crate) fn is_running(&self, left: Duration) -> bool {
        matches!(self, Self::Claim(claim) if left > claim.ttl)
    }

    /// A freed key that takes any request.
    pub(crate) fn freed(attempts: u64) -> Self {
        Self::Freed { owner: rand::random(), attempts, binding: None }
    }

    pub(crate) fn header(&self) -> Option<Header<'a>> {
        match *self {
            Self::Claim(ClaimRecord { header, .. }) | Self::Result { header, .. } => Some(header),
            Self::Freed { binding, .. } => binding.map(|binding| binding.header),
        }
    }

    pub(crate) fn encode(&self) -> Bytes {
        match *self {
            Self::Claim(claim) => claim.encode(),
            Self::Result { header, kept, payload } => {
                let mut out = header.encode(kept.kind(), payload.len());
                out.put_slice(payload);
                out.into()
            }
            Self::Freed { owner, attempts, binding: None } => {
                [&[Format::One as u8, FREED][..], &owner, &attempts.to_be_bytes()].concat().into()
            }
            Self::Freed { owner, attempts, binding: Some(Binding { header, seed }) } => {
                let mut out = header.encode(FREED, 24 + seed.len());
                out.put_slice(&owner);
                out.put_u64(attempts);
                out.put_slice(seed);
                out.into()
            }
        }
    }

    /// `None` for anything that this release does not write, an unknown flag included.
    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        let ([format, kind], mut rest) = bytes.split_first_chunk()?;
        let input = &mut rest;
        let header = match (format, *kind) {
            (1, FREED) if input.len() == 24 => {
                let owner = take(input)?;
                return Some(Self::Freed {
                    owner,
                    attempts: input.try_get_u64().ok()?,
                    binding: None,
                });
            }
            (1, CLAIM | RESULT) => Header::bare(Request::decode(Format::One, input)?),
            (2, _) => Header::decode(input)?,
            _ => return None,
        };
        let result = |kept| Some(Self::Result { header, kept, payload: rest });
        match *kind {
            CLAIM => ClaimRecord::decode(header, Stage::Started, rest).map(Self::Claim),
            COMMITTED_CLAIM => ClaimRecord::decode(header, Stage::Committed, rest).map(Self::Claim),
            RETRYABLE_CLAIM => ClaimRecord::decode(header, Stage::Retryable, rest).map(Self::Claim),
            RESULT => result(Kept::Payload),
            KEYLESS_RESULT => result(Kept::KeylessPayload),
            WITHHELD_RESULT => result(Kept::Withheld),
            ERASED_RESULT => result(Kept::Erased),
            FREED => {
                let mut seed = rest;
                let owner = take(&mut seed)?;
                let attempts = seed.try_get_u64().ok()?;
                Some(Self::Freed { owner, attempts, binding: Some(Binding { header, seed }) })
            }
            _ => None,
        }
    }
}

impl Kept {
    fn kind(self) -> u8 {
        match self {
            Self::Payload => RESULT,
            Self::KeylessPayload => KEYLESS_RESULT,
            Self::Withheld => WITHHELD_RESULT,
            Self::Erased => ERASED_RESULT,
        }
    }
}

impl<'a> ClaimRecord<'a> {
    pub(crate) fn encode(&self) -> Bytes {
        let kind = match self.stage {
            Stage::Started => CLAIM,
            Stage::Committed => COMMITTED_CLAIM,
            Stage::Retryable => RETRYABLE_CLAIM,
        };
        let masked_secret =
            if self.header.protection == Protection::None { &[][..] } else { &self.masked_secret };
        let seed_size = [self.seed.len() as u8];
        let end: &[&[u8]] = match self.header.request.format {
            Format::One => &[self.header.operation.as_bytes()],
            Format::Two => &[masked_secret, &seed_size, self.seed, self.details],
        };
        let mut out =
            self.header.encode(kind, 33 + end.iter().map(|piece| piece.len()).sum::<usize>());
        out.put_slice(&self.owner);
        out.put_u64(self.attempt);
        out.put_u64(self.ttl.as_millis().try_into().unwrap_or(u64::MAX));
        out.put_u8(self.front as u8);
        end.iter().for_each(|piece| out.put_slice(piece));
        out.into()
    }

    fn decode(header: Header<'a>, stage: Stage, mut rest: &'a [u8]) -> Option<Self> {
        let fronts = [Front::Handler, Front::Function, Front::Lock, Front::Other];
        let mut claim = Self {
            header,
            stage,
            owner: take(&mut rest)?,
            attempt: rest.try_get_u64().ok()?,
            ttl: Duration::from_millis(rest.try_get_u64().ok()?),
            front: *fronts.get(usize::from(rest.try_get_u8().ok()?))?,
            masked_secret: if header.protection == Protection::None {
                ANY
            } else {
                take(&mut rest)?
            },
            seed: &[],
            details: &[],
        };
        if header.request.format == Format::One {
            claim.header.operation = str::from_utf8(rest).ok()?;
        } else {
            claim.seed = take_sized(&mut rest)?;
            claim.details = rest;
        }
        Some(claim)
    }
}

impl<'a> Header<'a> {
    /// A header with nothing for an operator, and no protection.
    pub(crate) fn bare(request: Request) -> Self {
        Self {
            request,
            protection: Protection::None,
            started: 0,
            key_tag: Tag::default(),
            scope_tag: None,
            parent: None,
            may_have_steps: false,
            operation: "",
        }
    }

    /// Encodes a result whose payload is `pieces` joined, copying each once.
    pub(crate) fn result(&self, kept: Kept, cipher: &Cipher, pieces: &[&[u8]]) -> Bytes {
        let size: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut out = self.encode(kept.kind(), size + cipher.overhead());
        cipher.encrypt_into(Part::Payload, pieces, &mut out);
        out.into()
    }

    /// Encodes a result that has no payload.
    pub(crate) fn empty_result(self, kept: Kept) -> Bytes {
        Record::Result { header: self, kept, payload: &[] }.encode()
    }

    /// The start of a record, with room for exactly `more` bytes.
    fn encode(&self, kind: u8, more: usize) -> Vec<u8> {
        let Request { format, caller, fingerprint } = &self.request;
        let secret = if let Protection::KeyAndSecret(SecretId(id)) = &self.protection {
            &id[..]
        } else {
            &[]
        };
        let flags = IS_ENCRYPTED * u8::from(self.protection != Protection::None)
            + HAS_SECRET * u8::from(!secret.is_empty())
            + HAS_SCOPE_TAG * u8::from(self.scope_tag.is_some())
            + HAS_PARENT * u8::from(self.parent.is_some())
            + MAY_HAVE_STEPS * u8::from(self.may_have_steps);
        let operation = shortened(self.operation);
        let pieces: &[&[u8]] = match format {
            Format::One => &[&[1, kind], caller, fingerprint],
            Format::Two => &[
                &[2, kind, flags],
                caller,
                fingerprint,
                secret,
                &self.started.to_be_bytes(),
                &self.key_tag,
                self.scope_tag.as_ref().map_or(&[], |tag| tag),
                self.parent.as_ref().map_or(&[], |parent| parent.as_bytes()),
                &[operation.len() as u8],
                operation.as_bytes(),
            ],
        };
        let mut out =
            Vec::with_capacity(pieces.iter().map(|piece| piece.len()).sum::<usize>() + more);
        pieces.iter().for_each(|piece| out.extend_from_slice(piece));
        out
    }

    fn decode(input: &mut &'a [u8]) -> Option<Self> {
        let flags = input.try_get_u8().ok().filter(|flags| *flags < 2 * MAY_HAVE_STEPS)?;
        let has = |flag| flags & flag != 0;
        Some(Self {
            request: Request::decode(Format::Two, input)?,
            protection: match (has(IS_ENCRYPTED), has(HAS_SECRET)) {
                (false, false) => Protection::None,
                (true, false) => Protection::Key,
                (true, true) => Protection::KeyAndSecret(SecretId(take(input)?)),
                (false, true) => return None,
            },
            started: input.try_get_u32().ok()?,
            key_tag: take(input)?,
            scope_tag: if has(HAS_SCOPE_TAG) { Some(take(input)?) } else { None },
            parent: if has(HAS_PARENT) { Some(Id::from_bytes(take(input)?)) } else { None },
            may_have_steps: has(MAY_HAVE_STEPS),
            operation: take_text(input)?,
        })
    }
}

impl Request {
    /// A lock's request, which every other matches.
    pub(crate) const ANY: Self = Self { format: Format::One, caller: ANY, fingerprint: ANY };

    fn decode(format: Format, input: &mut &[u8]) -> Option<Self> {
        Some(Self { format, caller: take(input)?, fingerprint: take(input)? })
    }
}

impl Seed {
    pub(super) fn encrypt(&self, cipher: &Cipher) -> Vec<u8> {
        cipher.encrypt(Part::Seed, &[&self.caller, &self.fingerprint])
    }

    pub(crate) fn decrypt(stored: &[u8], cipher: &Cipher) -> Option<Self> {
        Self::decode(Format::One, &mut &cipher.decrypt(Part::Seed, stored)?[..])
    }

    /// The key that the record `id` derives for `label`, in the form of a UUID.
    pub(crate) fn derive(&self, id: Id, label: &str) -> String {
        let mut hasher = Hasher::default();
        hasher.field(id.as_bytes()).field(self.caller).field(self.fingerprint).field(label);
        let mut bytes = hasher.finish();
        // Some providers check the version and variant, and accept only version 4.
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-")
    }
}

/// The decrypted `payload` of `record`, which is not copied if it was not encrypted.
pub(crate) fn decrypt_payload(record: &Bytes, payload: &[u8], cipher: &Cipher) -> Option<Bytes> {
    Some(match cipher.decrypt(Part::Payload, payload)? {
        Cow::Borrowed(payload) => record.slice_ref(payload),
        Cow::Owned(payload) => payload.into(),
    })
}

/// As much of `text` as one byte can give the length of.
fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(255)]
}

pub(super) fn put_text(out: &mut Vec<u8>, text: &str) {
    let text = shortened(text);
    out.put_u8(text.len() as u8);
    out.put_slice(text.as_bytes());
}

pub(super) fn take_text<'a>(input: &mut &'a [u8]) -> Option<&'a str> {
    str::from_utf8(take_sized(input)?).ok()
}

fn take_sized<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = input.try_get_u8().ok()?;
    input.split_off(..size.into())
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn records_read_back(digest: Digest, tag: Tag, n: u64, scope_tag: Option<Tag>, parent: Option<Digest>, text in ".{0,50}") {
            let request = Request { format: Format::Two, caller: digest, fingerprint: ANY };
            let old = Header::bare(Request { format: Format::One, ..request });
            let header = Header {
                protection: [Protection::Key, Protection::KeyAndSecret(SecretId([1, 2, 3, 4]))][n as usize % 2],
                started: n as u32,
                key_tag: tag,
                scope_tag,
                parent: parent.map(Id::from_bytes),
                may_have_steps: n % 3 == 0,
                operation: &text,
                request,
            };
            let claim = ClaimRecord {
                header,
                stage: [Stage::Started, Stage::Committed, Stage::Retryable][n as usize % 3],
                owner: digest,
                attempt: n,
                ttl: Duration::from_millis(n),
                front: Front::Function,
                masked_secret: digest,
                seed: &tag,
                details: text.as_bytes(),
            };
            let old_claim = ClaimRecord {
                header: Header { operation: &text, ..old }, stage: Stage::Started, masked_secret: ANY, seed: &[], details: &[], ..claim
            };
            for record in [
                Record::Claim(claim),
                Record::Claim(old_claim),
                Record::Result { header, kept: Kept::KeylessPayload, payload: text.as_bytes() },
                Record::Result { header: old, kept: Kept::Payload, payload: text.as_bytes() },
                Record::Freed { owner: digest, attempts: n, binding: None },
                Record::Freed { owner: digest, attempts: n, binding: Some(Binding { header, seed: &tag }) },
            ] {
                let bytes = record.encode();
                prop_assert_eq!(Record::decode(&bytes), Some(record));
            }
        }

        #[test]
        fn whatever_decodes_is_exactly_a_record(
            version in 0..4u8, kind in 0..10u8, flags in 0..34u8, rest in prop::collection::vec(0..4u8, 0..200),
        ) {
            let bytes = [vec![version, kind, flags], rest].concat();
            if let Some(record) = Record::decode(&bytes) {
                prop_assert_eq!(record.encode(), bytes);
            }
        }
    }
}
