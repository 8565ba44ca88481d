//! Finding a stuck key, resolving it, and erasing a caller's results, through the library.

use std::future::pending;
use std::time::Duration;

use axum::extract::Path;
use axum::routing::post;
use futures_util::FutureExt;
use idem_runtime::admin::{Inspected, RepairError, Resolution, Scan, State, Whose};
use idem_runtime::http::Problem;
use idem_runtime::{Attempt, Error, Idempotency, idempotent, idempotent_fn};
use idem_tests::app::{App, World};
use idem_tests::sql::Database;
use idem_tests::{eventually, until};
use serde_json::json;

use crate::encryption::{Encrypted, with_secrets};
use crate::{Counted, settle};

async fn all(mut scan: Scan<'_>) -> Vec<Inspected> {
    let mut records = Vec::new();
    while let Some(page) = scan.next_page().await.unwrap() {
        records.extend(page);
    }
    records.sort_by_key(|record| record.parent);
    records
}

/// Drops `call` in its next effect.
async fn cut_off(idem: &Idempotency, world: &World, call: impl Future) {
    let run = world.runs() + 1;
    world.hold_only(run);
    tokio::select! { _ = idem.scope(call) => panic!("the body was not held"), () = world.started(run) => {} }
    world.release();
    settle(idem).await;
}

#[idempotent(scope = user, note = format!("order of {user}"))]
async fn charge(
    world: Counted,
    Path(user): Path<u32>,
    attempt: Attempt,
    crashes: String,
) -> Result<String, Problem> {
    let receipt = attempt.step("charge", async { Ok::<_, Error>(world.effect().await) }).await?;
    assert!(crashes.is_empty(), "this run is meant to panic");
    Ok(format!("{receipt} {}", attempt.derive_key("charge")))
}

async fn shop(idem: &Idempotency) -> App {
    App::serve(idem, axum::Router::new().route("/{user}", post(charge))).await
}

#[tokio::test]
async fn a_stuck_key_says_whose_it_is() {
    let store = Encrypted::default();
    let idem = with_secrets(&store, "1");
    let app = shop(&idem).await;
    let trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    app.post("/7", "stuck")
        .header("traceparent", trace)
        .json("crash")
        .await
        .refused(500, "outcome_unknown");
    app.post("/8", "same")
        .header("x-request-id", "req-same")
        .json("crash")
        .await
        .refused(500, "outcome_unknown");
    let done = app.post("/8", "done").await.ran(200);

    let [stuck, step] = all(idem.scan().key("stuck").unwrap()).await.try_into().unwrap();
    assert_eq!(
        (stuck.state.name(), step.state.name(), step.parent),
        ("unknown", "done", Some(stuck.id))
    );
    assert_eq!(
        (stuck.note.as_deref(), stuck.request_id.as_deref()),
        (Some("order of 7"), Some(&trace[3..35]))
    );
    assert!(stuck.started.unwrap().elapsed().unwrap() < Duration::from_secs(600));
    assert!(
        [&stuck, &step].iter().all(|record| record.operation.as_ref().unwrap().ends_with("/{}"))
    );
    assert_eq!(
        all(idem.scan().key("same").unwrap()).await[0].request_id,
        None,
        "it would give the key away"
    );
    assert_eq!(all(idem.scan().scope(&8).unwrap()).await.len(), 4);
    assert_eq!(all(idem.scan().scope(&8).unwrap().key("stuck").unwrap()).await.len(), 0);

    let without_secret = with_secrets(&store, "none");
    assert_eq!(without_secret.inspect(stuck.id).await.unwrap().unwrap().note, None);
    let mut blind = without_secret.scan().key("stuck").unwrap();
    assert!(blind.next_page().await.unwrap().unwrap().is_empty());
    assert_eq!(blind.progress().missing_secrets.values().sum::<u64>(), 6);

    let finished = all(idem.scan().key("done").unwrap()).await[0].id;
    let body = async |record: idem_runtime::admin::RecordRef<'_>| match record
        .inspect()
        .await
        .unwrap()
        .state
    {
        State::Done { body, .. } => body,
        other => panic!("{other:?}"),
    };
    let with_key = idem.record(finished).with_key("done").unwrap();
    assert_eq!(body(with_key.clone()).await, None);
    let opened = with_key.with_scope(Whose::Value(&json!(8))).unwrap();
    assert_eq!(body(opened.clone()).await, Some(done.body));
    assert_eq!(body(opened.step("charge")).await.unwrap(), "3");
    assert!(idem.record(finished).with_key("other").unwrap().forget().await.is_err());
}

#[tokio::test]
async fn the_key_alone_gives_a_stuck_bodys_derived_key_and_a_resolution_replays() {
    #[idempotent_fn(key = order, scope = "shop".to_owned(), on_error = retry, fingerprint = none)]
    async fn pay(
        world: &World,
        order: u8,
        sent: &std::sync::OnceLock<String>,
        attempt: Attempt,
    ) -> Result<u8, Error> {
        sent.get_or_init(|| attempt.derive_key("charge"));
        Ok(world.effect().await as u8)
    }
    for (list, gives_key) in [("none", true), ("none", false), ("1", true), ("1", false)] {
        let idem = with_secrets(&Encrypted::default(), list);
        let world = World::default();
        let sent = std::sync::OnceLock::new();
        cut_off(&idem, &world, pay(&world, 5, &sent)).await;
        let by_id = idem.record(all(idem.scan().key(&5).unwrap()).await[0].id);
        let with_key = by_id.clone().with_key(&5).unwrap();
        assert!(by_id.derive_key("charge").await.is_err());
        assert_eq!(with_key.derive_key("charge").await.ok().as_ref(), sent.get());

        if gives_key { with_key } else { by_id }
            .resolve(Resolution::Value(json!(42)))
            .await
            .unwrap();
        assert_eq!((idem.scope(pay(&world, 5, &sent)).await.unwrap(), world.runs()), (42, 1));
    }
}

#[tokio::test]
async fn a_key_that_is_stuck_on_a_step_names_it_and_resumes_once_it_is_resolved() {
    #[idempotent_fn(key = order, on_error = replay, on_crash = retry, fingerprint = none)]
    async fn crashed(world: &World, order: u8, attempt: Attempt) -> Result<usize, Refused> {
        attempt.step("charge", async { Ok(world.effect().await) }).await
    }
    /// Its step is cut off by a timeout of its own, so it never crashes.
    #[idempotent_fn(key = order, on_error = retry, fingerprint = none)]
    async fn timed_out(world: &World, order: u8, attempt: Attempt) -> Result<usize, Refused> {
        let step = attempt.step("charge", async { Ok(world.effect().await) });
        tokio::select! { biased; result = step => result, () = world.started(2) => Err(Refused("timeout".into())) }
    }
    #[derive(Debug, PartialEq, serde::Deserialize, serde::Serialize)]
    struct Refused(String);
    impl From<Error> for Refused {
        fn from(error: Error) -> Self {
            Self(error.code().to_owned())
        }
    }
    let idem = with_secrets(&Encrypted::default(), "1");
    let world = World::default();
    cut_off(&idem, &world, crashed(&world, 1)).await;
    world.hold(2);
    assert_eq!(idem.scope(timed_out(&world, 2)).await, Err(Refused("timeout".into())));
    world.release();

    for order in [1, 2] {
        let call = async || match order {
            1 => idem.scope(crashed(&world, order)).await,
            _ => idem.scope(timed_out(&world, order)).await,
        };
        for _ in 0..2 {
            settle(&idem).await;
            assert_eq!(call().await, Err(Refused("outcome_unknown".into())));
        }
        let records = all(idem.scan().key(&order).unwrap()).await;
        let shown: Vec<_> =
            records.iter().map(|record| (record.state.name(), record.step.as_deref())).collect();
        assert_eq!(shown, [("unknown", Some("charge")); 2]);
        idem.record(records[0].id)
            .step("charge")
            .resolve(Resolution::Value(json!(9)))
            .await
            .unwrap();
        assert_eq!(call().await, Ok(9));
    }
    assert_eq!(world.runs(), 2);
}

#[tokio::test]
async fn a_transaction_that_died_after_taking_an_attempt_is_stuck_and_one_that_failed_is_not() {
    #[idempotent_fn(key = order, transaction = tx, note = "order", fingerprint = none, lease = "50ms")]
    async fn pay(
        tx: &mut sqlx::SqliteConnection,
        world: &World,
        order: u8,
        attempt: Attempt,
    ) -> Result<u8, Option<Error>> {
        let _ = (tx, attempt);
        if world.effect().await == 1 { Err(None) } else { Ok(order) }
    }
    let database = Database::sqlite().await;
    let idem = Idempotency::connect(&database.url).await.unwrap();
    let world = World::default();
    idem.scope(pay(&world, 1)).await.unwrap_err();
    assert_eq!(all(idem.scan().key(&1).unwrap()).await[0].state, State::Free);

    for order in [1, 2] {
        cut_off(&idem, &world, pay(&world, order)).await;
    }
    let is_stuck = |record: &Inspected| record.state.name() == "unknown";
    let stuck = eventually("the lease to end", async || {
        all(idem.scan().key(&2).unwrap()).await.pop().filter(is_stuck)
    })
    .await;
    assert_eq!(stuck.note.as_deref(), Some("order"));
    let record = idem.record(stuck.id).with_key(&2).unwrap();
    record.derive_key("charge").await.unwrap();
    record.resolve(Resolution::Value(json!(9))).await.unwrap();
    assert_eq!((idem.scope(pay(&world, 2)).await.unwrap(), world.runs()), (9, 3));
    assert_eq!((idem.scope(pay(&world, 1)).await.unwrap(), world.runs()), (1, 4));
}

#[tokio::test]
async fn erasing_leaves_each_key_done_and_forgetting_takes_its_steps() {
    let idem = with_secrets(&Encrypted::default(), "1");
    let app = shop(&idem).await;
    let other = app.post("/8", "a").await.ran(200);
    for key in ["a", "b"] {
        app.post("/7", key).await.ran(200);
    }
    app.post("/7", "stuck").json("crash").await.refused(500, "outcome_unknown");
    app.world.hold_only(5);
    let running = app.post("/7", "running").spawn();
    app.world.started(5).await;

    let erase = async || idem.scan().scope(&7).unwrap().erase(None, |_| ()).await.unwrap();
    let erased = erase().await;
    assert_eq!((erased.records, erased.running), (6, 2));
    app.world.release();
    running.await.unwrap().ran(200);
    assert_eq!((erase().await.records, erase().await.records), (2, 0));
    for key in ["a", "b", "running"] {
        app.post("/7", key).await.refused(410, "not_replayable");
    }
    app.post("/7", "stuck").json("crash").await.refused(500, "outcome_unknown");
    app.post("/8", "a").await.replays(&other);
    let records = all(idem.scan()).await;
    let count = |wanted: &str| {
        records
            .iter()
            .filter(
                |record| matches!(&record.state, State::Done { outcome, .. } if outcome == wanted),
            )
            .count()
    };
    assert_eq!((count("erased"), count("encrypted")), (7, 2));
    assert!(records.iter().all(|record| record.note.is_none()));
    assert!(matches!(idem.scan().erase(None, |_| ()).await, Err(RepairError::Refused(_))));

    let kept = idem.record(all(idem.scan().scope(&8).unwrap()).await[0].id);
    assert_eq!(kept.erase().await.unwrap().records, 2);
    kept.forget().await.unwrap();
    assert!(app.post("/8", "a").await.ran(200).text().starts_with("6 "), "its step runs again");

    let stats = idem.scan().stats(|_| ()).await.unwrap();
    assert_eq!(
        Vec::from_iter(stats.iter().map(|group| (group.state, group.count))),
        [("done", 9), ("unknown", 1)]
    );
}

#[tokio::test]
async fn erasing_reaches_a_failed_key_and_a_later_resolution() {
    #[idempotent_fn(key = order, scope = user, on_error = retry, fingerprint = none)]
    async fn pay(
        world: &World,
        user: u8,
        order: u8,
        attempt: Attempt,
    ) -> Result<u8, Option<Error>> {
        attempt.derive_key("charge");
        world.effect().await;
        Err(None)
    }
    let idem = with_secrets(&Encrypted::default(), "1");
    let world = World::default();
    idem.scope(pay(&world, 7, 1)).await.unwrap_err();
    cut_off(&idem, &world, pay(&world, 7, 2)).await;

    let found = || idem.scan().scope(&7).unwrap();
    assert_eq!(found().erase(None, |_| ()).await.unwrap().records, 2);
    let [stuck] = all(found()).await.try_into().unwrap();
    idem.resolve(stuck.id, Resolution::Value(json!(9))).await.unwrap();
    assert_eq!(found().erase(None, |_| ()).await.unwrap().records, 1);
    assert!(all(found()).await.is_empty());
}

#[tokio::test]
async fn a_refused_forget_frees_no_step() {
    #[idempotent_fn(key = order, on_error = retry, fingerprint = none)]
    async fn pay(world: &World, order: u8, attempt: Attempt) -> Result<u8, Option<Error>> {
        for turn in 0..20 {
            let effect = async { Ok::<_, Error>(world.effect().await) };
            attempt.step(&turn.to_string(), effect).await?;
        }
        tokio::spawn(async move { attempt.step("late", pending::<Result<u8, Error>>()).await });
        Err(None)
    }
    let idem = with_secrets(&Encrypted::default(), "1");
    let world = World::default();
    idem.scope(pay(&world, 1)).await.unwrap_err();
    until("the last step", async || all(idem.scan().key(&1).unwrap()).await.len() == 21).await;
    let body = all(idem.scan().key(&1).unwrap()).await[0].parent.unwrap();
    assert!(matches!(idem.forget(body).await, Err(RepairError::Running)));
    idem.scope(pay(&world, 1)).await.unwrap_err();
    assert_eq!(world.runs(), 20);
}

#[tokio::test]
async fn a_retry_that_never_starts_leaves_a_key_stuck_on_its_step() {
    #[idempotent_fn(key = order, on_error = retry, lock = "till", wait = "1ms")]
    async fn pay(order: u8, attempt: Attempt) -> Result<u8, Option<Error>> {
        attempt.step("charge", pending()).now_or_never().unwrap_or(Err(None))
    }
    let idem = with_secrets(&Encrypted::default(), "1");
    for _ in 0..2 {
        idem.scope(pay(1)).await.unwrap_err();
        settle(&idem).await;
    }
    let retry = async { idem.scope(pay(1)).await.unwrap_err().unwrap().code().to_owned() };
    let refusal = idem.operation("count").lock("till").once("k", retry).await.unwrap();
    assert_eq!(refusal.into_inner(), "locked");
    let body = &all(idem.scan().key(&1).unwrap()).await[0];
    assert_eq!((body.parent, body.state.name()), (None, "unknown"));
}
