//! Many keys at once.
//!
//! Each item is executed as it would be alone, all at the same moment, and the stores send what is
//! queued together. An item's body only waits for its part of the one bulk call. No item waits for
//! another process while this batch holds a claim, so overlapping batches cannot deadlock.

use std::pin::pin;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::future::{Either, join_all, select};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Barrier, mpsc, oneshot};
use tokio::task::unconstrained;
use tracing::Instrument;

use super::{Arguments, Results};
use crate::call::options::{Fingerprint, Key, Options, evaluate};
use crate::call::{Call, Ending, Grant, InProgress, execute, observe};
use crate::{Error, Operation, Outcome};

/// An item's own result, or the refusal of its call.
type Executed<T, E> = Result<Outcome<Result<T, E>>, Error>;

impl Operation {
    /// Runs `bulk` once, on the items whose keys are new, and returns each item's outcome in order.
    ///
    /// `bulk` returns one result per item that it was given, in order, and an `Err` frees that
    /// item's key. An item is its own fingerprint. An item that is running elsewhere, or earlier in
    /// this batch, is waited for: it replays if that run succeeds, and is `InProgress` if not.
    ///
    /// ```
    /// # use idem_runtime::{Error, Idempotency, Outcome::*};
    /// # #[tokio::main] async fn main() {
    /// let import = Idempotency::memory().operation("import");
    /// let double = async |new: Vec<u32>| new.iter().map(|n| Ok::<_, Error>(n * 2)).collect();
    /// let outcomes = import.batch(vec![1, 2, 1], |n| *n, double).await;
    /// assert!(matches!(outcomes[..], [Ok(Ran(2)), Ok(Ran(4)), Ok(Replayed(2))]));
    /// # }
    /// ```
    pub async fn batch<I, K, T, E, Bulk>(
        &self,
        items: impl IntoIterator<Item = I>,
        key: impl Fn(&I) -> K,
        bulk: impl FnOnce(Vec<I>) -> Bulk,
    ) -> Vec<Result<Outcome<T>, E>>
    where
        I: Serialize,
        K: Serialize,
        T: Serialize + DeserializeOwned,
        E: From<Error>,
        Bulk: Future<Output = Vec<Result<T, E>>>,
    {
        let items: Vec<I> = items.into_iter().collect();
        let options = |item| Options {
            fingerprint: Fingerprint::Value(Arguments::default().and(item).json()),
            ..self.options(evaluate(&key(item)))
        };
        let mut options: Vec<_> = items.iter().map(options).collect();
        if let Err(error) = options.iter().try_for_each(refuse_unbatchable) {
            return items.iter().map(|_| Err(error.clone().into())).collect();
        }

        let wait = options.first().map_or(Duration::ZERO, |options| options.policy.wait);
        options.iter_mut().for_each(|options| options.policy.wait = Duration::ZERO);
        let first_tries = self.run_new(items, &options, bulk).await;
        options.iter_mut().for_each(|options| options.policy.wait = wait);

        let second_try = async |(first_try, options)| match first_try {
            None | Some(Err(Error::InProgress(_))) => Box::pin(self.await_result(options)).await,
            Some(executed) => executed,
        };
        let tries = first_tries.into_iter().zip(&options).map(second_try);
        let executed = unconstrained(join_all(tries)).await;
        executed.into_iter().map(|executed| executed?.transpose()).collect()
    }

    /// Executes each item but those whose key an earlier item has, which give `None`.
    async fn run_new<I, T, E, Bulk>(
        &self,
        items: Vec<I>,
        options: &[Options],
        bulk: impl FnOnce(Vec<I>) -> Bulk,
    ) -> Vec<Option<Executed<T, E>>>
    where
        T: Serialize + DeserializeOwned,
        Bulk: Future<Output = Vec<Result<T, E>>>,
    {
        let is_first = first_with_its_key(options);
        let barrier = &Barrier::new(is_first.iter().filter(|is_first| **is_first).count());
        let limit = self.idem.engine().max_result_size();
        let (claimed, new_items) = mpsc::unbounded_channel();
        let mut tries = Vec::with_capacity(items.len());
        for (index, item) in items.into_iter().enumerate() {
            let claimed = claimed.clone();
            let body = move |_| {
                let (responder, result) = oneshot::channel();
                _ = claimed.send(NewItem { index, item, responder });
                async move {
                    let ending = |result| Results::RETRY.ending(result, limit);
                    result.await.map_or(Ending::Interrupted, ending)
                }
            };
            let call = Call {
                in_progress: InProgress::Repeated,
                barrier: Some(barrier),
                ..Call::new(&self.idem, &self.name, &options[index])
            };
            let body = is_first[index].then_some(body);
            tries.push(async move { Some(execute(call, body?, Results::RETRY.replay()).await) });
        }
        drop(claimed);

        let bulk = pin!(run_bulk(new_items, bulk).instrument(observe::span(&self.name)));
        // If the items end first, they have passed their time limit, and the bulk call is dropped.
        match select(pin!(unconstrained(join_all(tries))), bulk).await {
            Either::Left((executed, _)) => executed,
            Either::Right(((), tries)) => tries.await,
        }
    }

    /// Waits for the result of an item that ran elsewhere. If that failed, it is too late to run it here.
    async fn await_result<T: Serialize + DeserializeOwned, E>(
        &self,
        options: &Options,
    ) -> Executed<T, E> {
        let decline = async |grant: Grant| {
            Ending::Refused(grant.id.map_or_else(|| options.key.missing(), Error::InProgress))
        };
        let call = Call::new(&self.idem, &self.name, options);
        execute(call, decline, Results::RETRY.replay()).await
    }
}

fn refuse_unbatchable(options: &Options) -> Result<(), Error> {
    super::refuse_transaction(options)?;
    match options.lock {
        None => Ok(()),
        Some(_) => Err(Error::misconfigured(
            "a batch's items cannot each hold one `lock`; take it around the batch",
        )),
    }
}

fn first_with_its_key(options: &[Options]) -> Vec<bool> {
    let mut keys = HashSet::default();
    let is_first = options.iter().map(|options| match &options.key {
        Key::Value(Ok(key)) => keys.insert(key),
        _ => true,
    });
    is_first.collect()
}

/// An item whose key is claimed, and the way back to its body.
struct NewItem<I, R> {
    index: usize,
    item: I,
    responder: oneshot::Sender<R>,
}

/// Gathers the new items until every item has been sent or has ended, and runs `bulk` on them.
async fn run_bulk<I, R, Bulk: Future<Output = Vec<R>>>(
    mut claimed: mpsc::UnboundedReceiver<NewItem<I, R>>,
    bulk: impl FnOnce(Vec<I>) -> Bulk,
) {
    let mut new = Vec::new();
    while claimed.recv_many(&mut new, usize::MAX).await > 0 {}
    if new.is_empty() {
        return;
    }
    new.sort_unstable_by_key(|new| new.index);
    let (items, responders): (Vec<_>, Vec<_>) =
        new.into_iter().map(|new| (new.item, new.responder)).unzip();
    let results = bulk(items).await;
    // With too few results or too many, there is no telling which is whose.
    if results.len() == responders.len() {
        for (responder, result) in responders.into_iter().zip(results) {
            _ = responder.send(result);
        }
    }
}
