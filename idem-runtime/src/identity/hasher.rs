//! Hashing a sequence of fields into a digest.

use sha2::{Digest as _, Sha256};
use twox_hash::XxHash3_128;

/// The first 128 bits of a SHA-256 hash.
pub(crate) type Digest = [u8; 16];

/// Stands for a caller or a request that is not compared.
pub(crate) const ANY: Digest = [0; 16];

/// Hashes a sequence of fields, each behind its length, so that no two sequences hash alike.
#[derive(Default)]
pub(crate) struct Hasher(Sha256);

impl Hasher {
    pub(crate) fn field(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.count(bytes.len()).0.update(bytes);
        self
    }

    /// Like `field`, for the bulk of a request: over 1 KiB, its XXH3 hash stands in for the bytes.
    ///
    /// That is many times as fast, and not proof against a client who crafts two bodies that collide.
    /// Such a client would get its own first answer in place of `key_reused`, and nothing more.
    pub(crate) fn content(&mut self, bytes: &[u8]) -> &mut Self {
        if bytes.len() <= 1024 {
            return self.field(bytes);
        }
        self.count(bytes.len()).0.update(XxHash3_128::oneshot(bytes).to_be_bytes());
        self
    }

    /// Hashes a number in LEB128, which keeps short inputs within few blocks.
    pub(crate) fn count(&mut self, mut count: usize) -> &mut Self {
        while count >= 0x80 {
            self.0.update([count as u8 | 0x80]);
            count >>= 7;
        }
        self.0.update([count as u8]);
        self
    }

    pub(crate) fn finish(&mut self) -> Digest {
        self.finish_in_halves().0
    }

    /// Both halves of the hash. Neither can be worked out from the other.
    pub(crate) fn finish_in_halves(&mut self) -> (Digest, Digest) {
        let hash = self.0.finalize_reset();
        (std::array::from_fn(|index| hash[index]), std::array::from_fn(|index| hash[16 + index]))
    }
}
