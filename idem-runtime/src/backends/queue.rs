//! Gathers the calls that are waiting for a server into batches. It never waits to fill one.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

/// A batch ends with the value that takes it past this size.
const MAX_BYTES: usize = 4 << 20;

pub(super) type Responder<R> = oneshot::Sender<R>;

pub(super) struct Queue<C, R>(mpsc::UnboundedSender<(C, Responder<R>)>);

pub(super) struct Batch<C, R> {
    pub(super) calls: Vec<C>,
    pub(super) responders: Vec<Responder<R>>,
    /// Dropping it lets another batch go.
    pub(super) lane: OwnedSemaphorePermit,
}

pub(super) struct Batches<C, R> {
    queued: mpsc::UnboundedReceiver<(C, Responder<R>)>,
    lanes: Arc<Semaphore>,
    max_calls: usize,
    size: fn(&C) -> usize,
    was_busy: bool,
}

/// Up to `lanes` batches are on their way at once.
///
/// The queue needs no bound of its own: the engine limits the calls, and how long each may wait.
pub(super) fn new<C, R>(
    lanes: usize,
    max_calls: usize,
    size: fn(&C) -> usize,
) -> (Queue<C, R>, Batches<C, R>) {
    let (queue, queued) = mpsc::unbounded_channel();
    let lanes = Arc::new(Semaphore::new(lanes));
    (Queue(queue), Batches { queued, lanes, max_calls, size, was_busy: false })
}

impl<C, R> Queue<C, R> {
    /// Queues `call` at once. Gives `None` if the task that serves the queue is gone.
    pub(super) fn send(&self, call: C) -> impl Future<Output = Option<R>> + use<C, R> {
        let (responder, reply) = oneshot::channel();
        // A call that is not taken drops its responder.
        _ = self.0.send((call, responder));
        reply.map(Result::ok)
    }
}

impl<C, R> Batches<C, R> {
    /// Returns `None` once the queue is dropped.
    pub(super) async fn next(&mut self) -> Option<Batch<C, R>> {
        let lane = Arc::clone(&self.lanes).acquire_owned().await.ok()?;
        loop {
            let first = self.queued.recv().await?;
            // The first caller wakes this task ahead of the others that are ready to call.
            if self.was_busy && self.queued.len() < 8 {
                tokio::task::yield_now().await;
            }
            let room = self.max_calls.min(self.queued.len() + 1);
            let mut calls = Vec::with_capacity(room);
            let mut responders = Vec::with_capacity(room);
            let mut next = Some(first);
            let mut bytes = 0;
            while let Some((call, responder)) = next.take() {
                // A call that has been given up is not sent.
                if !responder.is_closed() {
                    bytes += (self.size)(&call);
                    calls.push(call);
                    responders.push(responder);
                }
                if calls.len() < self.max_calls && bytes < MAX_BYTES {
                    next = self.queued.try_recv().ok();
                }
            }
            self.was_busy = calls.len() > 1;
            if !calls.is_empty() {
                return Some(Batch { calls, responders, lane });
            }
        }
    }
}
