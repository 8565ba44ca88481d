//! What holds from one attempt to the next: steps and derived keys.

use std::sync::{Arc, Mutex};

use axum::Extension;
use axum::http::StatusCode;
use axum::routing::post;
use idem_runtime::http::Problem;
use idem_runtime::store::MemoryStore;
use idem_runtime::{Attempt, Error, Idempotency, idempotent, idempotent_fn};
use idem_tests::app::{App, World};
use idem_tests::hooked::{Fate, Hooked};

use crate::{Counted, pay};

#[tokio::test]
async fn a_step_in_a_loop_needs_a_name_for_each_turn() {
    #[idempotent_fn(key = is_named, on_error = retry, store = idem, fingerprint = none)]
    async fn pay_out(
        idem: &Idempotency,
        world: &World,
        is_named: bool,
        attempt: Attempt,
    ) -> Result<Vec<usize>, Error> {
        let mut receipts = Vec::new();
        for seller in 0..3 {
            let name = if is_named { format!("payout {seller}") } else { "payout".into() };
            let payout = async { Ok::<_, Error>(world.effect().await) };
            receipts.push(attempt.clone().step(&name, payout).await?);
        }
        Ok(receipts)
    }
    let idem = Idempotency::memory();
    let world = World::default();
    for _ in 0..2 {
        let error = pay_out(&idem, &world, false).await.unwrap_err();
        assert!(error.to_string().contains("its own name"), "{error}");
        assert_eq!((error.code(), world.runs()), ("misconfigured", 1));
    }
    assert_eq!(pay_out(&idem, &world, true).await.unwrap(), [2, 3, 4]);
}

#[tokio::test]
async fn a_failed_step_can_be_tried_again_but_not_while_it_runs() {
    #[idempotent_fn(key = id, on_error = retry, store = idem, fingerprint = none)]
    async fn run(idem: &Idempotency, id: u8, attempt: Attempt) -> Result<Vec<String>, Error> {
        let step = |result: Result<u8, Error>| {
            attempt.step("charge", async {
                tokio::task::yield_now().await;
                result
            })
        };
        let failed = step(Err(Error::Locked)).await;
        let (tried, rival) = tokio::join!(biased; step(Ok(1)), step(Ok(2)));
        let results = [failed, tried, rival].map(|result| result.map_err(|error| error.code()));
        Ok(results.map(|result| result.map_or_else(String::from, |n| n.to_string())).into())
    }
    assert_eq!(run(&Idempotency::memory(), 1).await.unwrap(), ["locked", "1", "misconfigured"]);
}

#[tokio::test]
async fn a_store_that_fails_at_the_second_step_does_not_deny_the_first() {
    #[idempotent(on_error = retry)]
    async fn handler(world: Counted, attempt: Attempt) -> Result<String, Problem> {
        let effect = async || Ok::<_, Error>(world.effect().await);
        let first = attempt.step("first", effect()).await?;
        Ok(format!("{first} {}", attempt.step("second", effect()).await?))
    }
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = App::serve(&idem, pay(post(handler))).await;
    let mut claims = 0;
    store.on_write(move |write| {
        claims += u8::from(write.claim);
        if write.claim && claims == 3 { Fate::Refuse } else { Fate::Pass }
    });
    let refusal = app.post("/pay", "k").await.refused(503, "store_unavailable");
    assert!(app.runs() == 1 && !refusal.text().contains("no effect"), "{refusal:?}");

    // The finished step is the first caller's alone.
    app.post("/pay", "k").header("api-key", "other").await.refused(422, "key_reused");
    assert_eq!(app.post("/pay", "k").await.ran(200).text(), "1 2");
}

type Derived = Arc<Mutex<Vec<String>>>;

#[tokio::test]
async fn every_attempt_derives_the_first_ones_key() {
    #[idempotent(on_error = retry, on_crash = retry, scope = credentials)]
    async fn handler(Extension(derived): Extension<Derived>, attempt: Attempt) -> StatusCode {
        // The third attempt fails before it gets as far as the provider.
        if attempt.number() != 3 {
            derived.lock().unwrap().push(attempt.derive_key("charge"));
        }
        assert_ne!(attempt.number(), 1, "the first run is meant to panic");
        StatusCode::BAD_GATEWAY
    }
    let derived = Derived::default();
    let router = pay(post(handler)).layer(Extension(derived.clone()));
    let app = App::serve(&Idempotency::memory(), router).await;
    for (total, status) in [("1.0", 500), ("1", 502), ("1.00", 502), ("1e0", 502)] {
        let cookie = format!("session=s; _ga={total}");
        let send = |total| app.post("/pay", "k").header("cookie", &cookie).json(total);
        assert_eq!(send(total).await.status, status);
        send("2").await.refused(422, "key_reused");
        send(total).header("authorization", "new").await.refused(422, "caller_mismatch");
    }
    let derived = derived.lock().unwrap();
    assert_eq!(*derived, vec![derived[0].clone(); 3]);
}

#[tokio::test]
async fn a_failure_before_any_key_is_derived_takes_a_corrected_request() {
    #[idempotent(on_error = retry)]
    async fn handler(attempt: Attempt, card: String) -> Result<String, StatusCode> {
        if card.is_empty() { Err(StatusCode::BAD_REQUEST) } else { Ok(attempt.derive_key("")) }
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    app.post("/pay", "k").await.ran(400);
    app.post("/pay", "k").json(1).await.ran(200);
}
