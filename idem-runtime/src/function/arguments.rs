//! The default fingerprint of a function.

use serde::Serialize;

use crate::identity::Json;
use crate::{Error, shape};

/// A function's arguments, as one JSON array.
#[derive(Debug)]
pub struct Arguments(Result<Vec<u8>, serde_json::Error>);

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be serialized, so this argument cannot be fingerprinted",
    label = "does not implement `serde::Serialize`",
    note = "name the arguments that a retry must repeat, as in `fingerprint = order`, or write `fingerprint = none`"
)]
pub trait Argument {
    fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Argument for T {
    fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        shape::write_identity(out, self)
    }
}

impl Default for Arguments {
    fn default() -> Self {
        Self(Ok(Vec::with_capacity(256)))
    }
}

impl Arguments {
    pub fn and<T: Argument + ?Sized>(self, argument: &T) -> Self {
        Self(self.0.and_then(|mut out| {
            out.push(if out.is_empty() { b'[' } else { b',' });
            argument.write(&mut out).map(|()| out)
        }))
    }

    pub fn json(self) -> Result<Json, Error> {
        let mut json = self.0.map_err(Error::misconfigured)?;
        json.extend_from_slice(if json.is_empty() { b"[]" } else { b"]" });
        Ok(Json(json))
    }
}
