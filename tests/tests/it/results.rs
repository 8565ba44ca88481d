//! A function's or a step's replay is its first result, or else `not_replayable`.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;

use idem_runtime::{Attempt, Error, Idempotency, Outcome, idempotent_fn};
use idem_tests::app::World;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[idempotent_fn(key = id, on_error = retry, store = idem, fingerprint = none, scope = global)]
async fn step<T: Serialize + DeserializeOwned>(
    idem: &Idempotency,
    id: u8,
    value: T,
    seen: &mut Vec<Result<T, &'static str>>,
    attempt: Attempt,
) -> Result<(), Error> {
    let result = attempt.step("only", async { Ok::<_, Error>(value) }).await;
    seen.push(result.map_err(|error| error.code()));
    Err(Error::Locked)
}

/// Checks what a second call gets after `value`, as a call of its own, a batch's item and a step.
async fn second_call<T>(value: T, is_replayed: bool)
where
    T: Clone + Debug + PartialEq + Serialize + DeserializeOwned,
{
    let idem = Idempotency::memory();
    let operation = idem.operation("results");
    let mut seen = Vec::new();
    for _ in 0..2 {
        let once = operation.once("k", async { value.clone() }).await;
        let bulk = async |_| vec![Ok::<_, Error>(value.clone())];
        let item = operation.batch([1], |item| *item, bulk).await.remove(0);
        let results = [once, item].map(|result| result.map(Outcome::into_inner));
        seen.extend(results.map(|result| result.map_err(|error| error.code())));
        step(&idem, 1, value.clone(), &mut seen).await.unwrap_err();
    }
    let second = if is_replayed { Ok(value.clone()) } else { Err("not_replayable") };
    assert_eq!(seen, [vec![Ok(value); 3], vec![second; 3]].concat());
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
enum Payment {
    Approved { id: u8 },
    Declined { id: u8, reason: String },
    Pending { id: u8 },
}

#[tokio::test]
async fn a_variant_that_reads_back_as_another() {
    let declined = Payment::Declined { id: 1, reason: "no funds".into() };
    second_call(declined.clone(), false).await;
    second_call(vec![Some(declined)], false).await;
    second_call(Payment::Pending { id: 1 }, false).await;
    second_call(Payment::Approved { id: 1 }, true).await;
}

#[tokio::test]
async fn a_value_that_does_not_read_back_at_all() {
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    struct Skipping {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        lines: Vec<u8>,
    }
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Wide { amount: u128 },
    }
    second_call(Skipping { lines: Vec::new() }, false).await;
    second_call(Skipping { lines: vec![1] }, true).await;
    second_call(Tagged::Wide { amount: u128::MAX }, false).await;
}

#[tokio::test]
async fn unordered_collections_replay() {
    let set: HashSet<u32> = (0..50).collect();
    let map: HashMap<_, _> = (0..50).map(|number| (number, set.clone())).collect();
    second_call((map, serde_json::json!({ "a": [1.0, -1, null] }), 0.1_f32), true).await;
}

#[tokio::test]
async fn the_attribute_also_asks_the_types_own_equality() {
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    struct Receipt {
        #[serde(skip)]
        is_declined: bool,
    }
    #[idempotent_fn(key = is_declined, on_error = retry, store = idem, fingerprint = none)]
    async fn pay(idem: &Idempotency, is_declined: bool) -> Result<Receipt, Error> {
        Ok(Receipt { is_declined })
    }
    let idem = Idempotency::memory();
    for is_declined in [true, false, false] {
        assert_eq!(pay(&idem, is_declined).await.unwrap(), Receipt { is_declined });
    }
    assert_eq!(pay(&idem, true).await.unwrap_err().code(), "not_replayable");
}

#[tokio::test]
async fn retry_if_takes_an_error_that_cannot_be_stored() {
    #[idempotent_fn(key = is_passing, on_error = retry_if(|error| error.is::<std::io::Error>()), store = idem, fingerprint = none)]
    async fn pay(idem: &Idempotency, world: &World, is_passing: bool) -> anyhow::Result<()> {
        world.effect().await;
        anyhow::ensure!(is_passing, "declined");
        Err(std::io::Error::other("timed out").into())
    }
    let idem = Idempotency::memory();
    let world = World::default();
    for _ in 0..2 {
        assert_eq!(pay(&idem, &world, true).await.unwrap_err().to_string(), "timed out");
    }
    assert_eq!(pay(&idem, &world, false).await.unwrap_err().to_string(), "declined");
    let refusal: Error = pay(&idem, &world, false).await.unwrap_err().downcast().unwrap();
    assert_eq!((refusal.code(), world.runs()), ("not_replayable", 3));
}
