//! What a body is given when it may run.

use std::any::Any;
use std::fmt;
use std::ops::DerefMut;

use tokio::sync::OwnedMutexGuard;

use crate::engine::SharedTransaction;
use crate::{Attempt, Id};

/// Permission to run a body, with what its options asked for. Drop it by the time that the body ends.
pub struct Grant {
    /// The id of the claimed record.
    pub(crate) id: Option<Id>,
    /// If not, no retry can find this call, even if it has a claim.
    pub(crate) has_key: bool,
    pub(super) follows_crash: bool,
    pub(crate) fence: Option<u64>,
    pub(super) attempt: Option<Attempt>,
    pub(super) transaction: Option<SharedTransaction>,
}

impl Grant {
    /// This run of the body, if the operation asked for it [`with_attempt`](crate::Operation::with_attempt).
    pub fn attempt(&self) -> Option<Attempt> {
        self.attempt.clone()
    }

    /// Whether the attempt before this one ended without a result.
    pub fn follows_crash(&self) -> bool {
        self.follows_crash
    }

    /// The connection of the operation's [`transaction`](crate::Operation::transaction), if it is a `C`
    /// and is not in use already. The transaction cannot end until this is dropped.
    pub fn connection<C: Any>(&self) -> Option<impl DerefMut<Target = C> + use<C>> {
        let transaction = self.transaction.clone()?.try_lock_owned().ok()?;
        let connection =
            OwnedMutexGuard::try_map(transaction, |open| open.connection()?.downcast_mut());
        connection.ok()
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").field("id", &self.id).finish_non_exhaustive()
    }
}
