//! What every front end shares: the handle, a call's options, and the way from them to a running body.

pub(crate) mod ambient;
pub(crate) mod attempt;
pub(crate) mod handle;
pub(crate) mod observe;
pub(crate) mod options;
