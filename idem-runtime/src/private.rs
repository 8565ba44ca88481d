//! What the attributes expand to. Not public API.

pub use std::option::Option::{None, Some};
pub use std::result::Result::{Err, Ok};
pub use std::{
    any::type_name_of_val, boxed::Box, cmp::min, concat, future::Future, module_path, pin::pin,
    time::Duration,
};

pub use idem_macros::{idempotent_fn_last, idempotent_last};

pub use crate::call::execute::execute_here;
pub use crate::call::execution::{Admission, Execution};
pub use crate::call::options::{Fingerprint, Key, Options};
pub use crate::engine::{OnCrash, Policy};
pub use crate::function::{Arguments, Fallback, Fallible, Function, Site, retry, scope_of_named};
pub use crate::identity::{Json, Scope, Value};
use crate::store::transaction::Connection;
use crate::{Error, Idempotency};
#[cfg(feature = "axum")]
pub use crate::{axum::extract::*, axum::future::*, axum::handler::*};

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be serialized, so it cannot identify a call",
    label = "does not implement `serde::Serialize`",
    note = "derive `Serialize` for it, or name the fields that matter, as in `(order.id, order.total)`"
)]
pub trait Identifies {
    fn value(&self) -> Result<Value<'static>, Error>;
    fn json(&self) -> Result<Json, Error>;
}

#[diagnostic::do_not_recommend]
impl<T: serde::Serialize + ?Sized> Identifies for T {
    fn value(&self) -> Result<Value<'static>, Error> {
        Ok(Value::of(self)?)
    }

    fn json(&self) -> Result<Json, Error> {
        Ok(Json::of(self)?)
    }
}

pub fn value<T: Identifies + ?Sized>(value: &T) -> Result<Value<'static>, Error> {
    value.value()
}

pub fn json<T: Identifies + ?Sized>(value: &T) -> Result<Json, Error> {
    value.json()
}

pub fn transaction<C: Connection<Via>, Via>() -> Option<std::any::TypeId> {
    Some(std::any::TypeId::of::<C>())
}

/// Calls `make`. The operation of a function that is declared inside another's body names each closure
/// around it, so the attribute must always put the same number there.
pub fn in_closure<T>(make: impl FnOnce() -> T) -> T {
    make()
}

/// What a function's body gives when it has no result.
pub fn unknown<R>() -> Option<R> {
    None
}

pub fn failed<R: Fallible>(returned: &R) -> bool {
    returned.failed()
}

pub fn store(idem: &Idempotency) -> Option<Idempotency> {
    Some(idem.clone())
}
