//! Many keys at once.
//!
//! Each item makes the calls that it would make alone, all at the same moment, and the stores send
//! what is queued together. No item waits for another process while this batch holds a claim, so
//! overlapping batches cannot deadlock.

use std::pin::pin;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::unconstrained;
use tracing::Instrument;

use super::{Arguments, Operation, Outcome, Results, ending, replay};
use crate::Error;
use crate::call::observe;
use crate::call::options::{Ending, Input};
use crate::engine::{Begun, Call, Claim, LeaseKeeper, Policy};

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
        let (engine, span) = (&self.idem.0.engine, observe::span(&self.name));
        let items: Vec<I> = items.into_iter().collect();
        let options = |item| {
            self.options(
                crate::call::options::evaluate(&key(item)),
                Some(Arguments::default().and(item).json()),
            )
        };
        let options: Vec<_> = items.iter().map(options).collect();
        let input =
            |options| Input { idem: &self.idem, operation: &self.name, options, source: &() };
        let inputs: Vec<_> = options.iter().map(input).collect();
        let calls = calls(&inputs);
        let hurried = calls.iter().map(async |call| match call {
            Ok((call, false)) => {
                engine
                    .begin(&Call {
                        policy: Policy { wait: Duration::ZERO, ..call.policy },
                        ..*call
                    })
                    .await
            }
            Ok((call, true)) => Err(Error::InProgress(call.id)),
            Err(error) => Err(error.clone()),
        });

        let (mut new, mut claims, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for (item, begun) in items.into_iter().zip(unconstrained(join_all(hurried)).await) {
            places.push(match begun {
                Ok(Begun::Run(claim)) => {
                    new.push(item);
                    claims.push(claim);
                    None
                }
                Ok(Begun::Replay(payload)) => Some(Ok(payload)),
                Err(error) => Some(Err(error)),
            });
        }
        let mut ran = self
            .run_bulk(claims, async { bulk(new).await }.instrument(span.clone()))
            .await
            .into_iter();

        let found = calls.iter().zip(places).map(async |(call, place)| match (call, place?) {
            (Ok((call, _)), Err(Error::InProgress(id))) => Some(match engine.begin(call).await {
                Ok(Begun::Replay(payload)) => Ok(payload),
                Ok(Begun::Run(mut claim)) => {
                    claim.withdraw().await;
                    Err(Error::InProgress(id))
                }
                Err(error) => Err(error),
            }),
            (_, place) => Some(place),
        });
        let outcomes = calls.iter().zip(unconstrained(join_all(found)).await).filter_map(
            |(call, found)| match (call, found) {
                (Ok((call, _)), Some(Ok(payload))) => {
                    Some(replay(call.id, &payload, &Results::RETRY).map(Outcome::Replayed))
                }
                (Err(error), _) => Some(Err(error.clone())),
                (_, Some(Err(error))) => Some(Err(error)),
                (_, None) => ran.next().map(|ran| ran.map(Outcome::Ran)),
            },
        );
        // The items share one span, so no one outcome is recorded in it.
        let no_span = tracing::Span::none();
        let observed = outcomes.inspect(|outcome| match outcome {
            Ok(Outcome::Ran(_)) => observe::outcome(&no_span, &self.name, "ran"),
            Ok(Outcome::Replayed(_)) => observe::outcome(&no_span, &self.name, "replayed"),
            Err(error) => observe::refusal(&no_span, &self.name, error),
        });
        observed.map(|outcome| outcome?.transpose()).collect()
    }

    /// Runs `bulk` under all of `claims`, and settles each with its result.
    async fn run_bulk<T: Serialize + DeserializeOwned, E>(
        &self,
        mut claims: Vec<Box<Claim<'_>>>,
        bulk: impl Future<Output = Vec<Result<T, E>>>,
    ) -> Vec<Result<Result<T, E>, Error>> {
        if claims.is_empty() {
            return Vec::new();
        }
        let results = LeaseKeeper::new(&mut claims).over(pin!(bulk)).await;
        // With too few results or too many, there is no telling which is whose.
        let mut results =
            results.filter(|results| results.len() == claims.len()).into_iter().flatten();
        let endings = claims.iter_mut().map(|claim| {
            let ending = results.next().map(|result| ending(result, &Results::RETRY, &self.idem));
            ending.unwrap_or(Ending::Interrupted).conclude(claim)
        });
        unconstrained(join_all(endings)).await
    }
}

/// Each item's call, and whether an earlier item has its key.
fn calls<'i>(inputs: &'i [Input<'_, '_>]) -> Vec<Result<(Call<'i>, bool), Error>> {
    let mut ids = HashSet::default();
    let call = |input: &'i Input<'_, '_>| {
        let call = input.identify()?.1.ok_or_else(|| input.options.key.missing())?;
        Ok((call, !ids.insert(call.id)))
    };
    inputs.iter().map(call).collect()
}
