//! What a claim says about its call, so that an operator can tell whose it is.

use super::protection::{Part, Protector};
use super::record::{put_text, take_text};

/// Each is empty if the call has none. They are encrypted only under the application's secrets.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Details<'a> {
    pub(crate) request_id: &'a str,
    pub(crate) note: &'a str,
    /// The step that the claim is for, or that it is stuck on.
    pub(crate) step: &'a str,
}

impl Details<'_> {
    pub(super) fn encrypt(self, protector: &Protector) -> Vec<u8> {
        if self == Self::default() {
            return Vec::new();
        }
        let mut texts = Vec::with_capacity(128);
        for text in [self.request_id, self.note, self.step] {
            put_text(&mut texts, text);
        }
        protector.keyless_cipher().encrypt(Part::Details, &[&texts])
    }

    /// Gives `read` what `stored` holds, or nothing if it cannot be decrypted.
    pub(crate) fn decrypt<T>(
        stored: &[u8],
        protector: &Protector,
        read: impl FnOnce(Details<'_>) -> T,
    ) -> T {
        let texts = protector.keyless_cipher().decrypt(Part::Details, stored).unwrap_or_default();
        let mut rest = &texts[..];
        let [request_id, note, step] = [(); 3].map(|()| take_text(&mut rest).unwrap_or_default());
        read(Details { request_id, note, step })
    }
}
