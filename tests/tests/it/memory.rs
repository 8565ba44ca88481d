//! The memory store.

use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use idem_runtime::store::{MemoryStore, Store, Write, conformance};
use idem_runtime::{Id, Idempotency};
use idem_tests::app::{App, World};
use idem_tests::until;
use tower::Service;

use crate::{counted, pay};

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms() {
    conformance::check(MemoryStore::new()).await;
    conformance::check_when_full(MemoryStore::with_budget(1 << 20)).await;
}

#[tokio::test]
async fn a_full_store_replays_and_completes_and_refuses_new_keys() {
    let idem = Idempotency::connect("memory://?budget=4KiB").await.unwrap();
    let app = App::serve(&idem, pay(counted!())).await;
    app.world.hold(1);
    let running = app.post("/pay", "running").spawn();
    app.world.started(1).await;

    let mut kept = Vec::new();
    while let reply @ idem_tests::client::Reply { status: 200, .. } =
        app.post("/pay", &kept.len().to_string()).await
    {
        kept.push(reply);
        assert!(kept.len() < 100, "the budget is not kept");
    }
    app.post("/pay", "new").await.refused(503, "store_unavailable");
    app.world.release();
    let running = running.await.unwrap().ran(200);
    app.post("/pay", "running").await.replays(&running);
    for (key, first) in kept.iter().enumerate() {
        app.post("/pay", &key.to_string()).await.replays(first);
    }
    assert_eq!(app.runs(), kept.len() + 1);
}

#[tokio::test]
async fn a_million_keys_leave_nothing_behind() {
    let store = MemoryStore::new();
    let world = World::default();
    let idem = Idempotency::new(store.clone());
    let mut router = pay(counted!(ttl = "100ms")).layer(idem.clone()).with_state(world.clone());
    for key in 0..1_000_000 {
        let request = Request::post("/pay").header("idempotency-key", key).body(Body::empty());
        router.call(request.unwrap()).await.unwrap();
    }
    assert_eq!((world.runs(), idem.drain(Duration::ZERO).await), (1_000_000, 0));
    until("an idle store to empty", async || store.used() == 0).await;
}

#[tokio::test]
async fn a_live_record_stays_in_the_budget() {
    let store = MemoryStore::new();
    let write =
        |id, keep| store.write(Write::replace(Id::from_bytes([id; 16]), "", vec![0; 10_000], keep));
    write(0, Duration::from_secs(3600)).await.unwrap();
    let one = store.used();
    write(1, Duration::from_millis(1)).await.unwrap();
    until("the brief record to leave", async || store.used() <= one).await;
    assert!(one > 10_000 && store.used() == one);
}

/// The sweeper evicts the expired values while the new ones go in.
#[tokio::test]
async fn a_value_written_over_an_expired_one_is_not_evicted_with_it() {
    let store = MemoryStore::new();
    let id = |number: u128| Id::from_bytes(number.to_le_bytes());
    let count = 150_000;
    let lag = 40_000;
    for number in 0..count + lag {
        if number < count {
            store
                .write(Write::replace(id(number), "", "old", Duration::from_millis(1)))
                .await
                .unwrap();
        }
        if let Some(earlier) = number.checked_sub(lag) {
            store
                .write(Write::replace(id(earlier), "old", "new", Duration::from_secs(3600)))
                .await
                .unwrap();
        }
    }
    for number in 0..count {
        assert_eq!(store.read(id(number)).await.unwrap().unwrap().value, "new");
    }
}

#[tokio::test]
async fn tokens_count_against_the_budget() {
    let idem = Idempotency::new(MemoryStore::with_budget(1000));
    let issue = || idem.issue_token(&1, Duration::from_secs(3600));
    issue().await.unwrap();
    let mut refusals = Vec::new();
    for _ in 0..5 {
        refusals.extend(issue().await.err().map(|error| error.code()));
    }
    assert_eq!(refusals, ["store_unavailable"; 3]);
}

/// Each round lasts until the sweeper has moved the values, so the next finds them in the cache.
#[tokio::test]
async fn a_rewritten_value_is_listed_once_and_never_reads_as_an_earlier_one() {
    let store = MemoryStore::new();
    let keep = Duration::from_secs(3600);
    let id = Id::from_bytes([1; 16]);
    let marker = Id::from_bytes([0; 16]);
    let mut version = 0;
    for _ in 0..20 {
        let used = store.used();
        store.write(Write::replace(marker, "", vec![0; 10_000], Duration::ZERO)).await.unwrap();
        loop {
            let old = version.to_string();
            let new = (version + 1).to_string();
            version += 1;
            assert_eq!(
                store.write(Write::replace(id, old, new.clone(), keep)).await.unwrap(),
                None
            );
            assert_eq!(store.peek(id).unwrap(), new);
            assert_eq!(store.read(id).await.unwrap().unwrap().value, new);
            if store.used() <= used + 5000 {
                break;
            }
        }
        let ids = store.inspector().unwrap().scan(None, 0).await.unwrap().records;
        assert_eq!(ids.iter().filter(|listed| listed.id == id).count(), 1);
    }
}
