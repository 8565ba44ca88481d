//! The digests that name a record, its caller and its request.
//!
//! Stored records depend on every byte hashed here. Golden vectors pin them.

mod caller;
mod hasher;
mod id;
pub(crate) mod json;
mod shape;
mod sorted;
mod value;

pub(crate) use self::caller::Caller;
pub(crate) use self::hasher::{ANY, Digest, Hasher};
pub(crate) use self::id::RecordSecret;
pub use self::id::{Id, InvalidId, Scope};
pub(crate) use self::shape::Shape;
pub use self::value::{Json, Value, ValueError};
