//! What the attributes expand to. Not public API.

pub use std::option::Option::{None, Some};
pub use std::result::Result::Ok;
pub use std::{future::Future, time::Duration};

#[cfg(feature = "axum")]
pub use idem_macros::idempotent_last;

pub use crate::attempt::interrupted;
pub use crate::engine::{OnCrash, Policy};
#[cfg(feature = "axum")]
pub use crate::http::{extract::*, handler::*, unit::Unit};
pub use crate::identity::{Scope, Value};
use crate::{Error, Idempotency};

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be serialized, so it cannot identify a call",
    label = "does not implement `serde::Serialize`",
    note = "derive `Serialize` for it, or name the fields that matter, as in `(order.id, order.total)`"
)]
pub trait Identifies {
    fn value(&self) -> Result<Value<'static>, Error>;
}

#[diagnostic::do_not_recommend]
impl<T: serde::Serialize + ?Sized> Identifies for T {
    fn value(&self) -> Result<Value<'static>, Error> {
        Value::of(self)
    }
}

pub fn value<T: Identifies + ?Sized>(value: &T) -> Result<Value<'static>, Error> {
    value.value()
}

pub fn store(idem: &Idempotency) -> Option<Idempotency> {
    Some(idem.clone())
}
