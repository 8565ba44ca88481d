//! The last write of a claim, repeated until the store has it.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::Engine;
use super::gate::Sighting;
use crate::store::{StoreError, Write};

pub(super) struct Settlement {
    pub(super) write: Write,
    /// What the claim was to replace. The key may hold it still, or again after a failover.
    pub(super) earlier: Option<Bytes>,
}

impl Settlement {
    /// Returns whether it was written. If not, the key has passed to another owner.
    pub(super) async fn send(&self, engine: &Engine) -> Result<bool, StoreError> {
        let mut found = engine.write(self.write.clone()).await?;
        // The claim itself may still be on its way, and land between these tries.
        for over in [&self.earlier, &self.write.over] {
            if found.is_some() && found == *over {
                found = engine.write(Write { over: found, ..self.write.clone() }).await?;
            }
        }
        Ok(found.is_none())
    }

    /// Keeps trying for as long as the record would have lived.
    pub(super) async fn persist(self, engine: &Engine) {
        let _unsaved = engine.gate.unsaved.admit(usize::MAX);
        let (id, start) = (self.write.id, Instant::now());
        let mut pause = Duration::from_millis(10);
        while let Err(cause) = self.send(engine).await {
            if start.elapsed() >= self.write.keep {
                return tracing::error!(%id, %cause, "a key's outcome expired unsaved");
            }
            tracing::debug!(%id, %cause, "a key's outcome is not saved yet");
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }

    pub(super) fn sighting(&self) -> Sighting {
        Sighting::Record(self.write.value.clone(), self.write.keep)
    }
}
