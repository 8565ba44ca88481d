//! One caller cannot starve the rest. The service has default limits, and 2 GiB of address space.

use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use idem_runtime::{Error, Idempotency, Limits};
use idem_tests::app::App;
use idem_tests::node::{Ledger, Node};
use idem_tests::until;

use crate::{counted, pay};

const LARGE: usize = 2 << 20;

async fn service() -> (Ledger, Node) {
    let ledger = Ledger::default();
    let node = Node::start(env!("CARGO_BIN_EXE_crowded"), "memory://", &ledger).await;
    (ledger, node)
}

async fn started(node: &Node) -> usize {
    node.get("/started").await.text().parse().unwrap()
}

async fn others_are_served(node: &Node) {
    // One caller in 4,096 is counted with the greedy one.
    let mut served = 0;
    for caller in ["a", "b", "c", "d"] {
        let send = || {
            node.post("/pay", caller).header("authorization", caller).body("a/b", vec![0; LARGE])
        };
        if let Some(first) = send().attempt().await.filter(|reply| reply.status == 200) {
            send().await.replays(&first);
            served += 1;
        }
    }
    assert!(served >= 3, "{served} of four were served");
}

#[tokio::test(flavor = "multi_thread")]
async fn recorded_rejections_do_not_fill_the_store_for_others() {
    let (_ledger, node) = service().await;
    let invalid = Bytes::from(format!("\"{}\"", "x".repeat(LARGE - 200)));
    let send = |key: usize| {
        let call = node.post("/layer/typed", &key.to_string()).header("authorization", "greedy");
        call.body("application/json", invalid.clone()).into_future().map(|reply| reply.status)
    };
    let statuses: Vec<_> = stream::iter(0..514).map(send).buffered(4).collect().await;
    assert_eq!((statuses[400], statuses[513]), (422, 503));
    others_are_served(&node).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn large_requests_that_hang_up_hold_a_limited_number_of_bytes() {
    for path in ["/slow", "/layer/slow"] {
        let (_ledger, node) = service().await;
        let large = Bytes::from(vec![0; LARGE]);
        let send = |key: usize| {
            let call = node.post(path, &key.to_string()).header("authorization", "greedy");
            call.body("a/b", large.clone()).spawn()
        };
        let calls: Vec<_> = (0..500).map(send).collect();
        let refused = || calls.iter().filter(|call| call.is_finished()).count();
        until("each to start or be refused", async || started(&node).await + refused() == 500)
            .await;
        for call in calls {
            if call.is_finished() {
                call.await.unwrap().refused(503, "store_unavailable");
            } else {
                call.abort();
            }
        }
        assert!((100..=128).contains(&started(&node).await));
        others_are_served(&node).await;
    }
}

#[tokio::test]
async fn fifty_thousand_slow_bodies_leave_room_for_others() {
    let (_ledger, node) = service().await;
    node.keyless("/flood").json(50_000).await.ran(200);
    assert!((44_000..45_000).contains(&started(&node).await));
    node.post("/pay", "more")
        .header("authorization", "greedy")
        .await
        .refused(503, "store_unavailable");
    others_are_served(&node).await;
}

#[tokio::test]
async fn a_request_of_unknown_size_is_counted_as_it_arrives() {
    let idem = Idempotency::memory().limits(Limits::default().buffered(10_000));
    let app = App::serve(&idem, pay(counted!())).await;
    let chunks =
        |count| Body::from_stream(stream::iter(vec![Ok::<_, Error>(vec![0; 1000]); count]));
    app.world.hold(1);
    let alone = app.post("/pay", "alone").body("a/b", chunks(20)).spawn();
    app.world.started(1).await;
    app.post("/pay", "k").body("a/b", chunks(2)).await.refused(503, "store_unavailable");
    app.post("/pay", "small").body("a/b", chunks(1)).await.ran(200);
    app.world.release();
    alone.await.unwrap().ran(200);
    app.post("/pay", "k").body("a/b", chunks(2)).await.ran(200);
}

#[tokio::test]
async fn a_request_larger_than_the_limit_leaves_room_for_others() {
    let idem = Idempotency::memory().limits(Limits::default().buffered(90_000));
    let app = App::serve(&idem, pay(counted!())).await;
    let send = |caller, size| {
        app.post("/pay", caller).header("authorization", caller).body("a/b", vec![0; size])
    };
    app.world.hold(2);
    let before = send("before", 2000).spawn();
    app.world.started(1).await;
    let large = send("large", 100_000).spawn();
    app.world.started(2).await;
    send("after", 2000).await.ran(200);
    app.world.release();
    for call in [before, large] {
        call.await.unwrap().ran(200);
    }
}

#[tokio::test]
async fn results_that_arrive_together_cannot_pass_a_callers_share_and_expiry_gives_it_back() {
    let idem = Idempotency::connect("memory://?budget=1MB").await.unwrap();
    let import = |caller: u8, ttl| idem.operation("import").scope(&caller).ttl(ttl);
    let large = async |new: Vec<u32>| vec![Ok::<_, Error>("x".repeat(10_000)); new.len()];
    let greedy = import(0, Duration::from_secs(2));
    assert!(greedy.batch(0..500, |item| *item, large).await.iter().all(Result::is_ok));
    let others = (1..5)
        .map(async |caller| import(caller, Duration::from_secs(600)).once("k", async {}).await);
    assert!(join_all(others).await.iter().filter(|outcome| outcome.is_ok()).count() >= 3);

    // Once others have filled most of the store, the first caller no longer counts as greedy.
    let mut filled = 0;
    until("room for the others", async || {
        let filler = import(100 + filled, Duration::from_secs(600));
        filled += u8::from(filler.once("k", async { "x".repeat(10_000) }).await.is_ok());
        filled == 88
    })
    .await;
    until("its share to be free", async || greedy.once("again", async {}).await.is_ok()).await;
}
