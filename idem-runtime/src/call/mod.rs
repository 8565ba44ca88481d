//! For writing a front end: what protects the calls of some framework that idem has no attribute for.
//!
//! A front end finds each call's key, and turns answers into bytes and back. It leaves the rest to
//! [`Operation::execute`](crate::Operation::execute), as idem's own front ends do.

pub(crate) mod ambient;
pub(crate) mod attempt;
pub(crate) mod execute;
pub(crate) mod execution;
mod grant;
pub(crate) mod handle;
mod identify;
pub(crate) mod observe;
pub(crate) mod operation;
pub(crate) mod options;
mod pending_result;
mod supervisor;

pub(crate) use self::execute::{Call, InProgress, Recorded, execute};
pub use self::execute::{Ending, Outcome};
pub use self::grant::Grant;
pub(crate) use self::identify::Source;
pub(crate) use self::pending_result::PendingResult;
