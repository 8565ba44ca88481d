//! Tokens, locks, versions in HTTP, and early acceptance.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::post;
use futures_util::future::join_all;
use idem_runtime::http::{ETag, IfMatch};
use idem_runtime::store::{MemoryStore, Store};
use idem_runtime::{Error, Idempotency, idempotent};
use idem_tests::app::App;
use idem_tests::client::persist;
use idem_tests::hooked::Hooked;
use idem_tests::{eventually, until};

use crate::{Counted, counted, pay, settle};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn tokens_in_memory() {
    tokens(MemoryStore::new()).await;
}

pub async fn tokens(store: impl Store + Clone) {
    macro_rules! tokened {
        ($($options:tt)*) => {{
            #[idempotent(key = token(header("Idempotency-Key")), scope = user, on_error = retry, $($options)*)]
            async fn handler(world: Counted, Path(user): Path<u32>, fails: String) -> Result<String, StatusCode> {
                Some(world.effect().await.to_string()).filter(|_| fails.is_empty()).ok_or(StatusCode::BAD_GATEWAY)
            }
            post(handler)
        }};
    }
    let issuer = Idempotency::new(store.clone());
    let router = axum::Router::new()
        .route("/a/{user}", tokened!(fingerprint = none))
        .route("/b/{user}", tokened!(fingerprint = none, ttl = "50ms"));
    let app = App::serve(&Idempotency::new(store), router).await;
    let issue = async |lifetime| issuer.issue_token(&7, lifetime).await.unwrap();

    let token = issue(HOUR).await;
    app.post("/a/7", "made up").await.refused(422, "token_invalid");
    app.post("/a/8", &token).await.refused(422, "token_invalid");
    app.post("/a/7", &token).json("fails").await.ran(502);
    let first = app.post("/a/7", &token).await.ran(200);
    app.post("/a/7", &token).await.replays(&first);
    app.post("/b/7", &token).await.refused(422, "key_reused");

    let token = issue(HOUR).await;
    app.post("/b/7", &token).await.ran(200);
    let late = eventually("the record to expire", async || {
        Some(app.post("/b/7", &token).await).filter(|reply| !reply.is_replay())
    });
    late.await.refused(422, "token_invalid");
    assert_eq!(app.runs(), 3);

    // Failed attempts give it no more time.
    let token = issue(Duration::from_millis(100)).await;
    until("the token to expire", async || {
        app.post("/a/7", &token).json("fails").await.status == 422
    })
    .await;
    assert!(issuer.issue_token(&None::<u8>, HOUR).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn locks_in_memory() {
    locks(MemoryStore::new()).await;
}

pub async fn locks(store: impl Store + Clone) {
    let resource: u64 = rand::random();
    let (hooked, here) = Hooked::over(store.clone());
    let there = Idempotency::new(store);

    let count = AtomicU64::new(0);
    let last_fence = AtomicU64::new(0);
    let add = async |fence| {
        assert!(last_fence.swap(fence, SeqCst) < fence);
        let read = count.load(SeqCst);
        tokio::task::yield_now().await;
        count.store(read + 1, SeqCst);
    };
    join_all(
        [&here, &there]
            .repeat(20)
            .into_iter()
            .map(async |idem| idem.lock(&resource).wait(HOUR).run(add).await.unwrap()),
    )
    .await;
    assert_eq!(count.load(SeqCst), 40);

    // A silent holder loses the lock, and its late release does not free its successor's.
    hooked.cut_after_claim();
    let (lost, loss) = tokio::sync::oneshot::channel();
    let (holds, held) = tokio::sync::oneshot::channel();
    let silent = here.lock(&resource).lease(Duration::from_millis(50));
    let silent = silent.run(async |fence| {
        holds.send(fence).unwrap();
        loss.await.unwrap()
    });
    let successor = async {
        let earlier = held.await.unwrap();
        let body = async |fence| {
            assert!(fence > earlier);
            hooked.heal();
            lost.send(()).unwrap();
            settle(&here).await;
            here.lock(&resource).wait(Duration::ZERO).run(async |_| ()).await
        };
        there.lock(&resource).wait(HOUR).run(body).await
    };
    assert!(matches!(tokio::join!(silent, successor), (Ok(()), Ok(Err(Error::Locked)))));
}

#[tokio::test]
async fn a_lock_guards_bodies_and_not_replays() {
    let idem = Idempotency::memory();
    let router = pay(counted!(lock = ("sku", 1), wait = "20ms"))
        .route("/keyless", counted!(lock = ("sku", 1), optional, wait = "0s"));
    let app = App::serve(&idem, router).await;
    let old = app.post("/pay", "old").await.ran(200);
    let while_held = async |_| {
        app.post("/pay", "new").await.refused(409, "locked");
        app.keyless("/keyless").await.refused(409, "locked");
        app.post("/pay", "old").await.replays(&old);
    };
    idem.lock(&("sku", 1)).run(while_held).await.unwrap();
    app.post("/pay", "new").json("the key was left free").await.ran(200);
    app.keyless("/keyless").await.ran(200);
    assert_eq!(app.runs(), 3);
}

#[tokio::test]
async fn a_lock_is_renewed_while_held_and_freed_by_a_panic() {
    #[idempotent(lock = "stock", lease = "30ms")]
    async fn handler(world: Counted) {
        assert_ne!(world.effect().await, 1, "the first run is meant to panic");
    }
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = App::serve(&idem, pay(post(handler))).await;
    app.world.hold(1);
    let first = app.post("/pay", "k").spawn();
    app.world.started(1).await;
    let lock = store.writes.lock().unwrap()[1].id;
    until("renewals", async || {
        store.writes.lock().unwrap().iter().filter(|write| write.id == lock).count() > 3
    })
    .await;
    app.world.release();
    first.await.unwrap().refused(500, "outcome_unknown");
    assert_eq!(idem.inspect(lock).await.unwrap().unwrap().state, idem_runtime::admin::State::Free);
}

#[tokio::test]
async fn if_match_is_read_as_clients_write_it() {
    #[idempotent]
    async fn handler(IfMatch(version): IfMatch) -> (ETag, ()) {
        (ETag(version + 1), ())
    }
    let app = App::serve(&Idempotency::memory(), pay(post(handler))).await;
    app.post("/pay", "k").await.refused(428, "version_required");
    app.post("/pay", "k").header("if-match", "*").await.refused(428, "version_required");
    for tag in ["\"abc\"", "\"1\", \"2\"", "é"] {
        app.post("/pay", "k").header("if-match", tag).await.refused(412, "version_stale");
    }
    for tag in ["\"7\"", "7", "W/\"7\""] {
        assert_eq!(
            app.post("/pay", tag.trim_start_matches('"')).header("if-match", tag).await.headers["etag"],
            "\"8\""
        );
    }
}

#[tokio::test]
async fn a_slow_body_is_accepted_and_collected_later() {
    let router =
        pay(counted!(accept_after = "20ms")).route("/quick", counted!(accept_after = "1h"));
    let app = App::serve(&Idempotency::memory(), router).await;
    app.world.hold(1);
    for _ in 0..2 {
        assert_eq!(app.post("/pay", "k").await.ran(202).headers["retry-after"], "1");
    }
    app.post("/pay", "k").json("changed").await.refused(422, "key_reused");
    app.world.release();
    assert_eq!(persist(|| app.post("/pay", "k")).await.text(), "1");
    assert_eq!(app.post("/quick", "k").await.ran(200).text(), "2");
}

#[tokio::test]
async fn a_request_with_no_key_has_nothing_to_collect_with_and_so_waits() {
    let router = pay(counted!(optional, lock = "stock", accept_after = "0s"))
        .route("/keyed", counted!(accept_after = "20ms"));
    let app = App::serve(&Idempotency::memory(), router).await;
    app.world.hold(2);
    let keyless = app.keyless("/pay").spawn();
    app.world.started(1).await;
    // By the time that this one is accepted, the first would have been.
    app.post("/keyed", "k").await.ran(202);
    app.world.release();
    assert_eq!(keyless.await.unwrap().ran(200).text(), "1");
}
