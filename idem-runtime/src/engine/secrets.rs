//! The application's own secrets, which protect records whose keys could be guessed.

use std::fmt;
use std::str::FromStr;

use crate::identity::{Digest, Hasher};

/// A list of secrets. The first encrypts new records, and all of them decrypt.
///
/// It is written as `ID:SECRET,ID:SECRET`. An id is a number up to 255, and a secret is at least 32
/// characters, such as `openssl rand -hex 32` prints. The first entry may be `none`, so that processes can
/// learn their first secret before any of them uses it.
///
/// ```
/// use idem_runtime::{Idempotency, Secrets};
///
/// fn with_secrets(idem: Idempotency) -> Result<Idempotency, Box<dyn std::error::Error>> {
///     let secrets: Secrets = std::env::var("IDEM_SECRETS")?.parse()?;
///     Ok(idem.secrets(secrets))
/// }
/// ```
#[derive(Clone, Default)]
pub struct Secrets {
    encrypts: Option<(SecretId, Digest)>,
    all: Vec<(SecretId, Digest)>,
}

/// How a record names its secret: by its number, and by a check that tells a wrong secret from the right one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SecretId(pub(super) [u8; 4]);

/// Why a text is not a list of [`Secrets`]. It never repeats the text.
#[derive(Clone, Debug, thiserror::Error)]
#[error("invalid secrets; {0}")]
pub struct InvalidSecrets(&'static str);

/// A record is protected by a secret that this process does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{}", self.text())]
#[non_exhaustive]
pub struct MissingSecret {
    /// The secret's id.
    pub id: u8,
    /// This process has another secret with that id.
    pub is_wrong: bool,
}

impl MissingSecret {
    fn text(self) -> String {
        let problem = if self.is_wrong {
            "the one given with that id is another"
        } else {
            "it was not given"
        };
        format!(
            "secret {} is needed, and {problem}; pass it to `Idempotency::secrets`, or in IDEM_SECRETS",
            self.id
        )
    }
}

impl Secrets {
    /// The secret for new records.
    pub(super) fn current(&self) -> Option<(SecretId, Digest)> {
        self.encrypts
    }

    pub(super) fn get(&self, wanted: SecretId) -> Result<Digest, MissingSecret> {
        let [id, ..] = wanted.0;
        match self.all.iter().find(|(known, _)| known.0[0] == id) {
            Some((known, secret)) if *known == wanted => Ok(*secret),
            found => Err(MissingSecret { id, is_wrong: found.is_some() }),
        }
    }
}

impl FromStr for Secrets {
    type Err = InvalidSecrets;

    fn from_str(text: &str) -> Result<Self, InvalidSecrets> {
        const FORM: InvalidSecrets =
            InvalidSecrets("write `ID:SECRET,ID:SECRET`, with ids from 0 to 255");
        let mut entries = text.split(',').map(str::trim).peekable();
        let encrypts = entries.next_if_eq(&"none").is_none();
        let mut all: Vec<(SecretId, Digest)> = Vec::new();
        for entry in entries {
            let (id, secret) = entry.split_once(':').ok_or(FORM)?;
            let id = id.trim().parse().map_err(|_| FORM)?;
            let secret = secret.trim();
            if secret.len() < 32 {
                return Err(InvalidSecrets(
                    "a secret has at least 32 characters; `openssl rand -hex 32` makes one",
                ));
            }
            if all.iter().any(|(known, _)| known.0[0] == id) {
                return Err(InvalidSecrets("give each secret an id of its own"));
            }
            let (secret, [a, b, c, ..]) =
                Hasher::default().field("secret").field(secret).finish_in_halves();
            all.push((SecretId([id, a, b, c]), secret));
        }
        Ok(Self { encrypts: all.first().filter(|_| encrypts).copied(), all })
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Secrets")
            .field(&Vec::from_iter(self.all.iter().map(|(id, _)| id.0[0])))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_list_is_refused_without_being_repeated() {
        let long = "hunter2".repeat(5);
        for text in [
            "",
            "1:hunter2",
            &long,
            &format!("256:{long}"),
            &format!("1:{long},1:x{long}"),
            &format!("1:{long},none"),
        ] {
            assert!(!text.parse::<Secrets>().unwrap_err().to_string().contains("hunter2"));
        }
        let secrets: Secrets = format!(" none , 7: {long}\n").parse().unwrap();
        assert_eq!((secrets.current(), format!("{secrets:?}")), (None, "Secrets([7])".to_owned()));
    }
}
