//! Limits, shutdown, unreadable records and the local cache.

use std::time::Duration;

use axum::routing::post;
use idem_runtime::admin::RepairError;
use idem_runtime::store::{MemoryStore, Store, StoreError, Write};
use idem_runtime::{Idempotency, Limits, SetupError, idempotent};
use idem_tests::app::App;
use idem_tests::eventually;
use idem_tests::hooked::{Fate, Hooked};

use crate::{Counted, counted, pay, settle};

#[tokio::test]
async fn a_panic_is_unknown_and_runs_again_only_if_asked() {
    macro_rules! panicking {
        ($($options:tt)*) => {{
            #[idempotent($($options)*)]
            async fn handler(world: Counted) {
                assert!(world.effect().await > 2, "the first two runs are meant to panic");
            }
            post(handler)
        }};
    }
    let router = pay(panicking!(on_error = retry)).route("/again", panicking!(on_crash = retry));
    let app = App::serve(&Idempotency::memory(), router).await;
    for path in ["/pay", "/pay", "/again"] {
        app.post(path, "k").await.refused(500, "outcome_unknown");
    }
    app.post("/again", "k").json("changed").await.refused(422, "key_reused");
    app.post("/again", "k").await.ran(200);
    assert_eq!(app.runs(), 3);
}

#[tokio::test]
async fn a_body_past_its_time_limit_is_unknown() {
    let idem = Idempotency::memory().limits(Limits::default().run_time(Duration::from_millis(20)));
    let app = App::serve(&idem, pay(counted!())).await;
    app.world.hold(1);
    for _ in 0..2 {
        app.post("/pay", "k").await.refused(500, "outcome_unknown");
    }
    settle(&idem).await;
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn running_bodies_and_waiting_duplicates_are_limited() {
    let idem = Idempotency::memory().limits(Limits::default().running(1).waiting(1));
    let app = App::serve(&idem, pay(counted!(wait = "1h"))).await;
    let old = app.post("/pay", "old").await;
    app.world.hold(2);
    let running = app.post("/pay", "k").spawn();
    app.world.started(2).await;
    let waiting = app.post("/pay", "k").spawn();
    app.has_requests(2).await;

    app.post("/pay", "k").await.refused(409, "in_progress");
    app.post("/pay", "new").await.refused(503, "store_unavailable");
    app.post("/pay", "old").await.replays(&old);
    app.world.release();
    waiting.await.unwrap().replays(&running.await.unwrap());
    app.post("/pay", "new").await.ran(200);
    assert_eq!(app.runs(), 3);
}

#[tokio::test]
async fn depth_and_size_limits_can_be_set() {
    let idem = Idempotency::memory().limits(Limits::default().json_depth(2).stored_size(0));
    let app = App::serve(&idem, pay(counted!())).await;
    app.post("/pay", "k").json("[[[]]]").await.refused(400, "too_deep");
    app.post("/pay", "k").json("[[]]").await.ran(200);
    app.post("/pay", "k").json("[[]]").await.refused(410, "not_replayable");
}

#[tokio::test]
async fn a_hung_store_runs_nothing_and_holds_a_bounded_number_of_keys() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    let idem = idem.limits(Limits::default().store_timeout(Duration::from_millis(20)).running(3));
    let app = App::serve(&idem, pay(counted!())).await;
    store.on_write(|_| Fate::Hang);
    for key in 0..10 {
        app.post("/pay", &key.to_string()).await.refused(503, "store_unavailable");
    }
    assert_eq!((app.runs(), idem.drain(Duration::ZERO).await), (0, 3));

    store.heal();
    settle(&idem).await;
    app.post("/pay", "0").await.ran(200);
}

#[tokio::test]
async fn a_timeout_layer_cannot_cancel_a_claim_or_a_body_and_drain_waits_for_it() {
    let timeout = axum::middleware::from_fn(async |request, next: axum::middleware::Next| {
        let response = tokio::time::timeout(Duration::from_millis(10), next.run(request)).await;
        response.map_err(|_| axum::http::StatusCode::GATEWAY_TIMEOUT)
    });
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = App::serve(&idem, pay(counted!()).layer(timeout)).await;
    let (claim, claimed) = tokio::sync::oneshot::channel::<()>();
    store.next_write(Fate::After(Box::pin(async { claimed.await.unwrap() })));
    app.world.hold(1);
    assert_eq!(app.post("/pay", "k").await.status, 504);

    claim.send(()).unwrap();
    app.world.started(1).await;
    assert_eq!(idem.drain(Duration::from_millis(10)).await, 1);
    app.world.release();
    settle(&idem).await;
    assert!(app.post("/pay", "k").await.is_replay());
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn an_unreadable_record_is_never_absent() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = App::serve(&idem, pay(counted!(on_crash = retry, on_error = retry))).await;
    app.post("/pay", "k").await.ran(200);
    let Write { id, value: good, keep, .. } = store.last_write();
    let mut held = good.clone();
    for bad in [
        b"garbage".to_vec(),
        [&[3], &good[1..]].concat(),
        [&[2, 2, 0x80], &good[3..]].concat(),
        good[..20].to_vec(),
        good[..40].to_vec(),
    ] {
        assert_eq!(store.write(Write::replace(id, held, bad.clone(), keep)).await.unwrap(), None);
        app.post("/pay", "k").await.refused(500, "record_unreadable");
        held = bad.into();
    }
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn the_local_cache_holds_only_finished_results_and_none_past_expiry() {
    let shared = MemoryStore::new();
    let router = pay(counted!(wait = "0s")).route("/brief", counted!(ttl = "200ms"));
    let owner = App::serve(&Idempotency::new(shared.clone()), router).await;
    let (store, idem) = Hooked::over(shared);
    let cached = owner.twin(&idem.local_cache(Duration::from_secs(3600))).await;

    owner.world.hold(1);
    let first = owner.post("/pay", "k").spawn();
    owner.world.started(1).await;
    cached.post("/pay", "k").await.refused(409, "in_progress");
    owner.world.release();
    let first = first.await.unwrap();
    cached.post("/pay", "k").await.replays(&first);

    let calls = store.calls();
    cached.post("/pay", "k").await.replays(&first);
    cached.post("/pay", "k").json(1).await.refused(422, "key_reused");
    cached.post("/pay", "k").header("cookie", "a=1").await.refused(422, "caller_mismatch");
    assert_eq!(store.calls(), calls);

    owner.post("/brief", "k").await.ran(200);
    eventually("expiry", async || {
        Some(cached.post("/brief", "k").await).filter(|reply| !reply.is_replay())
    })
    .await
    .ran(200);
}

#[tokio::test]
async fn an_error_chain_gives_each_cause_once() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    store.on_write(|_| Fate::Refuse);
    let refusal = idem.operation("ship").once("k", async {}).await.unwrap_err();
    let cause = || StoreError::refused("refused by the test");
    let errors: [anyhow::Error; 3] =
        [refusal.into(), SetupError::Connect(cause()).into(), RepairError::from(cause()).into()];
    for error in errors {
        assert_eq!(format!("{error:#}").matches("refused by the test").count(), 1, "{error:#}");
    }
}
