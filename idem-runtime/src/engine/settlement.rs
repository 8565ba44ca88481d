//! The last write of a claim, repeated until the store has it.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::single_flight::Observed;
use super::{Engine, Record};
use crate::store::{FailureKind, StoreError, Write};

pub(super) struct Settlement {
    pub(super) write: Write,
    /// What the claim was to replace. The key may hold it still, or again after a failover.
    pub(super) earlier: Option<Bytes>,
}

impl Settlement {
    /// Returns whether it was written. If not, the key has passed to another owner.
    pub(super) async fn send(&mut self, engine: &Engine) -> Result<bool, StoreError> {
        let error = match self.send_as_it_is(engine).await {
            Ok(is_written) => return Ok(is_written),
            Err(error) => error,
        };
        // If the store refuses this too, the result was not the cause, and is kept for the next try.
        let write = without_result(self.write.clone(), error)?;
        let shorter = Self { write, earlier: self.earlier.clone() };
        let is_written = Box::pin(shorter.send_as_it_is(engine)).await?;
        *self = shorter;
        Ok(is_written)
    }

    async fn send_as_it_is(&self, engine: &Engine) -> Result<bool, StoreError> {
        let mut found = engine.write(self.write.clone()).await?;
        // The claim itself may still be on its way, and land between these tries.
        for over in [&self.earlier, &self.write.over] {
            if found.is_some() && found == *over {
                found = engine.write(Write { over: found, ..self.write.clone() }).await?;
            }
        }
        Ok(found.is_none())
    }

    /// Keeps trying for as long as the record would have lived. Even a permanent failure ends when
    /// someone mends its cause.
    pub(super) async fn persist(mut self, engine: &Engine) {
        let _unsaved = engine.local.unsaved.admit(self.write.caller, usize::MAX);
        let (id, start) = (self.write.id, Instant::now());
        let mut pause = Duration::from_millis(10);
        while let Err(cause) = self.send(engine).await {
            if start.elapsed() >= self.write.keep {
                return tracing::error!(%id, %cause, "a key's outcome expired unsaved");
            }
            tracing::debug!(%id, %cause, "a key's outcome is not saved yet");
            sleep(pause).await;
            let longest = if cause.kind() == FailureKind::Transient { 500 } else { 5000 };
            pause = (pause * 2).min(Duration::from_millis(longest));
        }
    }

    pub(super) fn observed(&self) -> Observed {
        Observed::Record(self.write.value.clone(), self.write.keep)
    }
}

/// If `error` refuses a result for good, gives a write that says only that there was one.
pub(super) fn without_result(write: Write, error: StoreError) -> Result<Write, StoreError> {
    match Record::decode(&write.value) {
        Some(Record::Result { request, payload: [_, ..] })
            if error.kind() == FailureKind::Permanent =>
        {
            tracing::warn!(id = %write.id, cause = %error, "the store refuses a result, so idem tries to record only that there was one");
            Ok(Write { value: request.result(&[]), ..write })
        }
        _ => Err(error),
    }
}
