//! Keeps a process from using both the built-in store and a shared one. A key that ran in one
//! would run again in the other.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

const UNDECIDED: u8 = 0;
const BUILT_IN: u8 = 1;
const SHARED: u8 = 2;

static USAGE: AtomicU8 = AtomicU8::new(UNDECIDED);

/// Decides on `usage` if nothing is decided yet, and returns whether it is the one in force.
fn decide(usage: u8) -> bool {
    if USAGE.load(SeqCst) == UNDECIDED {
        _ = USAGE.compare_exchange(UNDECIDED, usage, SeqCst, SeqCst);
    }
    USAGE.load(SeqCst) == usage
}

pub(crate) fn may_use_built_in() -> bool {
    decide(BUILT_IN)
}

#[cfg(any(feature = "redis", feature = "sql-client"))]
pub(crate) fn open_shared() -> Result<(), crate::SetupError> {
    if decide(SHARED) { Ok(()) } else { Err(crate::SetupError::BuiltInUsed) }
}

/// For a shared store that is open already, and so cannot be refused. The built-in one gives way.
pub(crate) fn adopt_shared() {
    if USAGE.swap(SHARED, SeqCst) == BUILT_IN {
        tracing::error!(
            "a shared store was opened after calls had used the built-in one, so their keys can \
             run again; open and install it before the first call"
        );
    }
}
