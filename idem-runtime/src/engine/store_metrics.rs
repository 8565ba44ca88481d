//! Times each call to the store, under the `metrics` feature.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use crate::store::FailureKind;

pub(super) struct StoreCall {
    #[cfg(feature = "metrics")]
    start: std::time::Instant,
}

impl StoreCall {
    pub(super) fn start() -> Self {
        Self {
            #[cfg(feature = "metrics")]
            start: std::time::Instant::now(),
        }
    }

    pub(super) fn end(self, call: &'static str, failure: Option<FailureKind>) {
        #[cfg(feature = "metrics")]
        {
            metrics::histogram!("idem_store_seconds", "call" => call).record(self.start.elapsed());
            if let Some(kind) = failure {
                metrics::counter!("idem_store_errors_total", "call" => call, "kind" => kind.name())
                    .increment(1);
            }
        }
    }
}
