//! Saving a result that is produced after its body has returned, such as a streamed response.

use tracing::Span;

use crate::engine::{Claim, LeaseKeeper};
use crate::payload::Payload;

/// The key of a body that has returned, and whose result is still to come. Dropping it saves the fallback.
#[expect(missing_debug_implementations)]
pub struct PendingResult {
    pub(crate) claim: Claim,
    pub(crate) span: Span,
}

impl PendingResult {
    /// Keeps the lease while `result` is produced, and then saves it, or else the fallback.
    pub(crate) async fn save(mut self, result: impl Future<Output = Option<Payload>>) {
        if let Some(payload) = LeaseKeeper::of_key(&self.claim).over(result).await.flatten() {
            self.claim.pending = self.claim.result(Some(&payload.parts()));
        }
        self.claim.flush().await;
    }
}
