//! What keeps a record from someone who has only the store. `docs/format.md` has each derivation.

use std::borrow::Cow;

use aes_gcm::Aes128Gcm;
use aes_gcm::aead::{AeadInOut, KeyInit};

use super::secrets::{MissingSecret, SecretId};
use super::{Request, Secrets};
use crate::Id;
use crate::identity::{ANY, Digest, Hasher, RecordSecret, Value};

/// Each key encrypts one record's few versions, so 64 random bits are plenty.
const NONCE_SIZE: usize = 8;
const MAC_SIZE: usize = 16;

/// What a record's digests are salted with, and its result encrypted under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protection {
    /// Nothing: it is in memory, or in format 1.
    #[default]
    None,
    /// Its [`RecordSecret`].
    Key,
    /// That, and one of the application's secrets.
    KeyAndSecret(SecretId),
}

/// Lets a record be found by its key or scope. It differs in each record, so it links none to another.
pub(crate) type Tag = [u8; 8];

/// The protection of one record, with the application's secret if it has one.
#[derive(Clone, Copy)]
pub(crate) struct Protector {
    id: Id,
    pub(super) protection: Protection,
    secret: Option<Digest>,
}

impl Protector {
    pub(crate) fn new(
        id: Id,
        protection: Protection,
        secrets: &Secrets,
    ) -> Result<Self, MissingSecret> {
        let secret = match protection {
            Protection::KeyAndSecret(wanted) => Some(secrets.get(wanted)?),
            Protection::None | Protection::Key => None,
        };
        Ok(Self { id, protection, secret })
    }

    pub(super) fn of_new(id: Id, is_encrypted: bool, secrets: &Secrets) -> Self {
        let (protection, secret) = match secrets.current() {
            _ if !is_encrypted => (Protection::None, None),
            None => (Protection::Key, None),
            Some((id, secret)) => (Protection::KeyAndSecret(id), Some(secret)),
        };
        Self { id, protection, secret }
    }

    fn hasher(&self, purpose: &str) -> Hasher {
        let mut hasher = Hasher::default();
        hasher.field(purpose).field(self.secret.as_ref().map_or(&[][..], |secret| secret));
        hasher
    }

    /// For what only someone with the client's key may read.
    pub(crate) fn cipher(&self, RecordSecret(record_secret): RecordSecret) -> Cipher {
        let key = match self.protection {
            Protection::None => None,
            Protection::Key => Some(record_secret),
            Protection::KeyAndSecret(_) => Some(self.hasher("both").field(record_secret).finish()),
        };
        Cipher { id: self.id, key }
    }

    /// Like `cipher`, for an operator who may not have the record's secret.
    pub(crate) fn cipher_if_known(&self, secret: Option<RecordSecret>) -> Option<Cipher> {
        let unneeded = (self.protection == Protection::None).then_some(RecordSecret(ANY));
        secret.or(unneeded).map(|secret| self.cipher(secret))
    }

    /// For what is written or read without the client's key. With no secret it leaves that as it is.
    pub(crate) fn keyless_cipher(&self) -> Cipher {
        let key = self.secret.map(|_| self.hasher("keyless").field(self.id.as_bytes()).finish());
        Cipher { id: self.id, key }
    }

    /// The tag of the client's key, and the mask under which a claim keeps its [`RecordSecret`]. So the
    /// key alone opens a claim, for an operator who does not know its scope.
    pub(crate) fn key_tag(&self, key: &Value<'_>) -> (Tag, Mask) {
        let (tag, mask) = key.add_to(self.hasher("k").field(self.id.as_bytes())).finish_in_halves();
        (shorten(tag), Mask(mask))
    }

    pub(crate) fn scope_tag(&self, scope: &Value<'_>) -> Tag {
        shorten(scope.add_to(self.hasher("s").field(self.id.as_bytes())).finish())
    }
}

fn shorten(digest: Digest) -> Tag {
    std::array::from_fn(|index| digest[index])
}

pub(crate) struct Mask(Digest);

impl Mask {
    /// Hides a secret, or reveals a hidden one.
    pub(crate) fn apply(&self, secret: Digest) -> Digest {
        std::array::from_fn(|index| secret[index] ^ self.0[index])
    }
}

/// The parts of a record that are encrypted. None decrypts in another's place.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Payload,
    Seed,
    Details,
}

/// AES-128-GCM under one record's key. With no key, it changes nothing.
#[derive(Clone, Copy)]
pub(crate) struct Cipher {
    id: Id,
    key: Option<Digest>,
}

impl Cipher {
    /// `request` as it is stored, so that no guess at it can be tested without the key.
    pub(super) fn salt(&self, request: Request) -> Request {
        let salt = |digest| match self.key {
            Some(key) if digest != ANY => Hasher::default().field(key).field(digest).finish(),
            _ => digest,
        };
        Request { caller: salt(request.caller), fingerprint: salt(request.fingerprint), ..request }
    }

    /// How many bytes encryption adds.
    pub(super) fn overhead(&self) -> usize {
        if self.key.is_some() { NONCE_SIZE + MAC_SIZE } else { 0 }
    }

    /// Appends `pieces` to `out`, joined and encrypted.
    pub(super) fn encrypt_into(&self, part: Part, pieces: &[&[u8]], out: &mut Vec<u8>) {
        let Some(key) = self.key else {
            return pieces.iter().for_each(|piece| out.extend_from_slice(piece));
        };
        let nonce = rand::random::<u64>().to_be_bytes();
        let start = out.len();
        out.extend_from_slice(&nonce);
        pieces.iter().for_each(|piece| out.extend_from_slice(piece));
        let text = (&mut out[start + NONCE_SIZE..]).into();
        match Aes128Gcm::new(&key.into()).encrypt_inout_detached(
            &padded(nonce).into(),
            &self.context(part),
            text,
        ) {
            Ok(mac) => out.extend_from_slice(&mac),
            // It is over 64 GiB. An empty part says that nothing was kept.
            Err(_) => out.truncate(start),
        }
    }

    pub(super) fn encrypt(&self, part: Part, pieces: &[&[u8]]) -> Vec<u8> {
        let size: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut out = Vec::with_capacity(size + self.overhead());
        self.encrypt_into(part, pieces, &mut out);
        out
    }

    /// `None` if `stored` was changed, or was encrypted for another record or under another key.
    pub(crate) fn decrypt<'s>(&self, part: Part, stored: &'s [u8]) -> Option<Cow<'s, [u8]>> {
        let Some(key) = self.key else { return Some(stored.into()) };
        let (nonce, rest) = stored.split_first_chunk::<NONCE_SIZE>()?;
        let (text, mac) = rest.split_last_chunk::<MAC_SIZE>()?;
        let mut text = text.to_vec();
        Aes128Gcm::new(&key.into())
            .decrypt_inout_detached(
                &padded(*nonce).into(),
                &self.context(part),
                (&mut text[..]).into(),
                mac.into(),
            )
            .ok()?;
        Some(text.into())
    }

    /// The associated data: the record's id, and which part this is.
    fn context(&self, part: Part) -> [u8; 17] {
        std::array::from_fn(|index| self.id.as_bytes().get(index).copied().unwrap_or(part as u8))
    }
}

fn padded(nonce: [u8; NONCE_SIZE]) -> [u8; 12] {
    std::array::from_fn(|index| nonce.get(index).copied().unwrap_or(0))
}
