//! The default fingerprint of a function.

#![expect(missing_docs, reason = "it is public only for generated code")]

use serde::Serialize;

use crate::Error;
use crate::identity::Json;

/// A function's arguments, as one JSON array.
#[derive(Debug)]
pub struct Arguments(Result<Json, Error>);

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be serialized, so this argument cannot be fingerprinted",
    label = "does not implement `serde::Serialize`",
    note = "name the arguments that a retry must repeat, as in `fingerprint = order`, or write `fingerprint = none`"
)]
pub trait Argument {
    fn write(&self, out: &mut Json) -> Result<(), Error>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Argument for T {
    fn write(&self, out: &mut Json) -> Result<(), Error> {
        Ok(out.write(self)?)
    }
}

impl Default for Arguments {
    fn default() -> Self {
        Self(Ok(Json::with_capacity(256)))
    }
}

impl Arguments {
    pub fn and<T: Argument + ?Sized>(self, argument: &T) -> Self {
        Self(self.0.and_then(|mut out| {
            out.text.push(if out.text.is_empty() { b'[' } else { b',' });
            argument.write(&mut out).map(|()| out)
        }))
    }

    pub fn json(self) -> Result<Json, Error> {
        let mut json = self.0?;
        json.text.extend_from_slice(if json.text.is_empty() { b"[]" } else { b"]" });
        Ok(json)
    }
}
