//! A store's long-lived tasks, which must outlast the runtime that started them.
//!
//! An installed store lives as long as its process, and each `#[tokio::test]` has a runtime of its own.

use std::sync::LazyLock;

use futures_util::future::BoxFuture;
use tokio::runtime::{Builder, Runtime};

/// Started only once a runtime has ended under a task.
static FALLBACK: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("idem-store").enable_all().build()
});

type Work<S> = fn(&mut S) -> BoxFuture<'_, ()>;

/// Runs `work` on the current runtime. If that ends first, it starts `work` again on idem's own.
pub(super) fn spawn<S: Send + 'static>(state: S, work: Work<S>) {
    tokio::spawn(Task { unfinished: Some(state), work }.run());
}

struct Task<S: Send + 'static> {
    unfinished: Option<S>,
    work: Work<S>,
}

impl<S: Send + 'static> Task<S> {
    async fn run(mut self) {
        if let Some(state) = &mut self.unfinished {
            (self.work)(state).await;
        }
        self.unfinished = None;
    }
}

impl<S: Send + 'static> Drop for Task<S> {
    fn drop(&mut self) {
        let Some(state) = self.unfinished.take() else { return };
        match &*FALLBACK {
            Ok(runtime) => {
                drop(runtime.spawn(Self { unfinished: Some(state), work: self.work }.run()))
            }
            Err(cause) => tracing::error!(%cause, "cannot keep a store open after its runtime"),
        }
    }
}
