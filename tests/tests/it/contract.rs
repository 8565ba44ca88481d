//! The HTTP contract, which every store must keep.

use axum::http::StatusCode;
use axum::routing::post;
use futures_util::future::join_all;
use idem_runtime::store::{MemoryStore, Store};
use idem_runtime::{Attempt, Idempotency, Recovery, idempotent};
use idem_tests::app::App;
use idem_tests::eventually;
use idem_tests::hooked::{Fate, Hooked};

use crate::{Counted, counted, pay, settle};

/// Makes each case a test on the memory store, and `check` to run them all on another.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        $(
            #[tokio::test(flavor = "multi_thread")]
            async fn $case() {
                cases::$case(MemoryStore::new()).await;
            }
        )*

        pub async fn check(store: impl Store + Clone) {
            idem_runtime::store::conformance::check(store.clone()).await;
            Box::pin(crate::guards::locks(store.clone())).await;
            Box::pin(crate::guards::tokens(store.clone())).await;
            Box::pin(crate::functions::batches(store.clone())).await;
            $(Box::pin(cases::$case(store.clone())).await;)*
        }
    };
}

cases!(
    a_thousand_duplicates_run_once,
    a_client_that_hangs_up_gets_the_answer_on_its_retry,
    another_process_replays_and_compares,
    a_refused_duplicate_leaves_the_original_alone,
    each_handler_keeps_its_own_ttl,
    a_renewed_lease_outlasts_its_length,
    a_silent_owner_is_unknown_until_it_returns,
    an_overtaken_owner_neither_overwrites_nor_frees,
    a_takeover_loses_to_a_completion,
    a_lost_claim_reply_costs_no_key,
    a_failed_save_is_answered_and_repeated,
    one_retry_asks_what_happened,
);

mod cases {
    use super::*;

    /// Two apps that share a store as two processes would. The first one's calls can be failed.
    async fn two<S: Store + Clone>(
        store: S,
        router: axum::Router<idem_tests::app::World>,
    ) -> (std::sync::Arc<Hooked<S>>, Idempotency, App, App) {
        let (hooked, idem) = Hooked::over(store.clone());
        let a = App::serve(&idem, router).await;
        let b = a.twin(&Idempotency::new(store)).await;
        (hooked, idem, a, b)
    }

    pub async fn a_thousand_duplicates_run_once(store: impl Store) {
        let app = App::serve(&Idempotency::new(store), pay(counted!(wait = "1m"))).await;
        app.world.hold(1);
        let calls: Vec<_> = (0..1000).map(|_| app.post("/pay", "k").json(1).spawn()).collect();
        app.has_requests(1000).await;
        app.world.release();

        let replies: Vec<_> = join_all(calls).await.into_iter().map(Result::unwrap).collect();
        assert!(replies.iter().all(|reply| reply.status == 200 && reply.body == "1"));
        assert_eq!(replies.iter().filter(|reply| reply.is_replay()).count(), 999);
        assert_eq!(app.runs(), 1);
    }

    pub async fn a_client_that_hangs_up_gets_the_answer_on_its_retry(store: impl Store) {
        let app = App::serve(&Idempotency::new(store), pay(counted!())).await;
        app.hang_up_on_first_run("/pay", "k").await;

        let retry = app.post("/pay", "k").await;
        assert_eq!((retry.text(), retry.is_replay(), app.runs()), ("1", true, 1));
    }

    pub async fn another_process_replays_and_compares(store: impl Store + Clone) {
        let (.., a, b) = two(store, pay(counted!())).await;
        a.world.hold(1);
        let first = a.post("/pay", "k").json(1).spawn();
        a.world.started(1).await;
        let waiter = b.post("/pay", "k").json(1).spawn();
        b.has_requests(1).await;
        a.world.release();

        waiter.await.unwrap().replays(&first.await.unwrap().ran(200));
        b.post("/pay", "k").json(2).await.refused(422, "key_reused");
        b.post("/pay", "k")
            .json(1)
            .header("authorization", "x")
            .await
            .refused(422, "caller_mismatch");
        assert_eq!(a.runs(), 1);
    }

    pub async fn a_refused_duplicate_leaves_the_original_alone(store: impl Store + Clone) {
        let router = pay(counted!(wait = "0s")).route("/patient", counted!(wait = "30ms"));
        let (.., a, b) = two(store, router).await;
        for (run, path) in [(1, "/pay"), (2, "/patient")] {
            a.world.hold(run);
            let first = a.post(path, "k").json(1).spawn();
            a.world.started(run).await;
            for app in [&a, &b, &a, &b] {
                app.post(path, "k").json(1).await.refused(409, "in_progress");
                app.post(path, "k").json(2).await.refused(422, "key_reused");
            }
            a.world.release();
            let first = first.await.unwrap().ran(200);
            idem_tests::client::persist(|| b.post(path, "k").json(1)).await.replays(&first);
        }
        assert_eq!(a.runs(), 2);
    }

    pub async fn each_handler_keeps_its_own_ttl(store: impl Store) {
        let router = pay(counted!(ttl = "1h")).route("/brief", counted!(ttl = "50ms"));
        let app = App::serve(&Idempotency::new(store), router).await;
        let lasting = app.post("/pay", "k").await.ran(200);
        app.post("/brief", "k").await.ran(200);
        eventually("expiry", async || {
            Some(app.post("/brief", "k").await).filter(|reply| !reply.is_replay())
        })
        .await
        .ran(200);
        app.post("/pay", "k").await.replays(&lasting);
        assert_eq!(app.runs(), 3);
    }

    pub async fn a_renewed_lease_outlasts_its_length(store: impl Store + Clone) {
        let (hooked, _, a, b) =
            two(store, pay(counted!(lease = "1500ms", ttl = "1ms", wait = "0s"))).await;
        a.world.hold(1);
        let first = a.post("/pay", "k").spawn();
        idem_tests::until("four renewals", async || hooked.calls() > 4).await;
        b.post("/pay", "k").await.refused(409, "in_progress");
        a.world.release();
        first.await.unwrap().ran(200);
        assert_eq!(a.runs(), 1);
    }

    pub async fn a_silent_owner_is_unknown_until_it_returns(store: impl Store + Clone) {
        let (hooked, _, a, b) = two(store, pay(counted!(lease = "50ms"))).await;
        hooked.cut_after_claim();
        a.world.hold(1);
        let first = a.post("/pay", "k").spawn();
        a.world.started(1).await;
        let refusal = b.post("/pay", "k").await.refused(500, "outcome_unknown");
        assert_eq!(refusal.json()["id"], hooked.last_write().id.to_string());

        hooked.heal();
        a.world.release();
        let first = first.await.unwrap().ran(200);
        b.post("/pay", "k").await.replays(&first);
        assert_eq!(a.runs(), 1);
    }

    pub async fn an_overtaken_owner_neither_overwrites_nor_frees(store: impl Store + Clone) {
        #[idempotent(lease = "50ms", on_crash = retry, on_error = retry)]
        async fn handler(world: Counted, attempt: Attempt, late: String) -> (StatusCode, String) {
            world.effect().await;
            let status = if attempt.number() == 1 { late.parse().unwrap() } else { StatusCode::OK };
            (status, attempt.number().to_string())
        }

        for late in [201, 500] {
            let (hooked, idem, a, b) = two(store.clone(), pay(post(handler))).await;
            hooked.cut_after_claim();
            a.world.hold(1);
            let first = a.post("/pay", "k").json(late).spawn();
            a.world.started(1).await;
            let successor = b.post("/pay", "k").json(late).await.ran(200);
            assert_eq!(successor.text(), "2");

            hooked.heal();
            a.world.release();
            first.await.unwrap().ran(late);
            settle(&idem).await;
            a.post("/pay", "k").json(late).await.replays(&successor);
            assert_eq!(a.runs(), 2);
        }
    }

    pub async fn a_takeover_loses_to_a_completion(store: impl Store + Clone) {
        let (hooked, _, a, _) =
            two(store.clone(), pay(counted!(lease = "50ms", on_crash = retry))).await;
        hooked.cut_after_claim();
        a.world.hold(1);
        let first = a.post("/pay", "k").spawn();
        a.world.started(1).await;

        // B has seen the lapsed claim. A completes just before B's takeover arrives.
        let (answer, answered) = tokio::sync::oneshot::channel();
        let world = a.world.clone();
        let mut completion = Some(async move {
            hooked.heal();
            world.release();
            answer.send(first.await.unwrap()).unwrap();
        });
        let (slow, idem) = Hooked::over(store);
        slow.on_write(move |write| match completion.take_if(|_| write.over.is_some()) {
            Some(completion) => Fate::After(Box::pin(completion)),
            None => Fate::Pass,
        });
        let retry = a.twin(&idem).await.post("/pay", "k").await;
        retry.replays(&answered.await.unwrap().ran(200));
        assert_eq!(a.runs(), 1);
    }

    pub async fn a_lost_claim_reply_costs_no_key(store: impl Store + Clone) {
        let (hooked, idem, a, b) = two(store, pay(counted!())).await;
        for (key, retried_at) in [("here", &a), ("there", &b)] {
            hooked.next_write(Fate::LoseReply);
            a.post("/pay", key).await.refused(503, "store_unavailable");
            retried_at.post("/pay", key).await.ran(200);
        }

        // A claim that arrives after it was withdrawn must not take the key.
        hooked.next_write(Fate::Delay);
        a.post("/pay", "late").await.refused(503, "store_unavailable");
        settle(&idem).await;
        let late = hooked.delayed.lock().unwrap().remove(0);
        hooked.inner.write(late).await.unwrap();
        b.post("/pay", "late").await.ran(200);
        assert_eq!(a.runs(), 3);
    }

    pub async fn a_failed_save_is_answered_and_repeated(store: impl Store + Clone) {
        let (hooked, idem, a, b) = two(store, pay(counted!())).await;
        hooked.cut_after_claim();
        let first = a.post("/pay", "k").await.ran(200);
        a.post("/pay", "k").await.replays(&first);
        assert_eq!(idem.drain(std::time::Duration::ZERO).await, 1);

        hooked.heal();
        settle(&idem).await;
        b.post("/pay", "k").await.replays(&first);
        assert_eq!(a.runs(), 1);
    }

    pub async fn one_retry_asks_what_happened(store: impl Store + Clone) {
        /// The first run panics. The second effect is a question with no answer, and the third
        /// one is answered as the request says.
        async fn ask(world: &Counted, answer: &str) -> Recovery<&'static str> {
            match (world.effect().await, answer) {
                (2, _) => Recovery::Unknown,
                (_, "done") => Recovery::Done("found"),
                _ => Recovery::Run,
            }
        }

        #[idempotent(on_crash = recover(ask(&world, &answer)), wait = "1m")]
        async fn handler(world: Counted, attempt: Attempt, answer: String) -> String {
            assert_ne!(world.effect().await, 1, "the first run is meant to panic");
            format!("{answer} {}", attempt.number())
        }

        for (answer, text, effects) in [("done", "found", 3), ("run", "run 2", 4)] {
            let (.., a, b) = two(store.clone(), pay(post(handler))).await;
            for app in [&a, &b] {
                app.post("/pay", "k").json(answer).await.refused(500, "outcome_unknown");
            }
            a.world.hold(3);
            let retries: Vec<_> = [&a, &b]
                .repeat(5)
                .iter()
                .map(|app| app.post("/pay", "k").json(answer).spawn())
                .collect();
            tokio::join!(a.has_requests(5), b.has_requests(5));
            a.world.release();
            for retry in retries {
                assert_eq!(retry.await.unwrap().text(), text);
            }
            assert_eq!(a.runs(), effects);
        }
    }
}
