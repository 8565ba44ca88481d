//! The store that uses an old one and a new one, beside processes that have only one of them.

use std::future::pending;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use idem_runtime::store::{MemoryStore, MovingStore, Store, Write, conformance};
use idem_runtime::{Error, Id, Idempotency, Outcome};
use idem_tests::hooked::{Fate, Hooked};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::settle;

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_the_suite() {
    conformance::check(MovingStore::new(MemoryStore::new(), MemoryStore::new())).await;
}

/// One process's view of `store`, which delays its writes, loses some replies and refuses some.
fn unreliable(store: &MemoryStore, seed: u64) -> impl Store + use<> {
    let (hooked, _) = Hooked::over(store.clone());
    let mut random = StdRng::seed_from_u64(seed);
    hooked.on_write(move |_| match random.random_range(0..20) {
        0 => Fate::LoseReply,
        1 => Fate::Refuse,
        millis => Fate::After(Box::pin(tokio::time::sleep(Duration::from_millis(millis)))),
    });
    hooked
}

#[tokio::test(start_paused = true)]
async fn no_key_succeeds_twice_beside_a_process_on_either_store() {
    for seed in 0..20 {
        let stores = [MemoryStore::new(), MemoryStore::new()];
        let both = |seed| {
            Idempotency::new(MovingStore::new(
                unreliable(&stores[0], seed),
                unreliable(&stores[1], seed + 1),
            ))
        };
        let alone = Idempotency::new(unreliable(&stores[seed as usize % 2], seed));
        let processes = [both(seed * 7), both(seed * 11 + 3), alone];
        let contend = async |key: u64| {
            let runs = AtomicU32::new(0);
            // The first run fails, so the key is freed once.
            let body = async || match runs.fetch_add(1, SeqCst) {
                0 => Err(None::<Error>),
                run => Ok(run),
            };
            let retry = async |(index, idem): (usize, &Idempotency)| {
                tokio::time::sleep(Duration::from_millis(key * index as u64 % 40)).await;
                loop {
                    match idem.operation("pay").try_once(&key, body()).await {
                        Ok(outcome) => return outcome.into_inner(),
                        Err(error) => assert!(
                            error.as_ref().is_none_or(Error::is_transient),
                            "seed {seed}: {error:?}"
                        ),
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            };
            assert_eq!(
                join_all(processes.iter().enumerate().map(retry)).await,
                [1; 3],
                "seed {seed}"
            );
            assert_eq!(runs.load(SeqCst), 2, "seed {seed}");
        };
        join_all((0..50).map(contend)).await;
    }
}

#[tokio::test]
async fn a_copy_keeps_lifetimes_waits_for_running_bodies_and_undoes_nothing() {
    let stores = [MemoryStore::new(), MemoryStore::new()];
    let [old, new] = stores.clone().map(Idempotency::new);
    let pay = async |idem: &Idempotency, key: &str, value: u8| {
        let operation = idem.operation("pay").ttl(Duration::from_secs(900));
        operation
            .try_once(key, async { Some(value).filter(|value| *value > 0).ok_or(None::<Error>) })
            .await
            .ok()
    };
    for (idem, key, value) in [(&old, "a", 1), (&new, "a", 0), (&old, "b", 0), (&new, "b", 2)] {
        pay(idem, key, value).await;
    }
    let foreign = Id::from_bytes([1; 16]);
    stores[0]
        .write(Write::claim(foreign, "from a later release", Duration::from_secs(60)))
        .await
        .unwrap();

    let (finish, finished) = tokio::sync::oneshot::channel();
    let mut finish = Some(finish);
    let operation = old.operation("pay");
    let running = operation.once("running", async { finished.await.unwrap() });
    let copy = old.copy_to(&new, |copied| {
        _ = finish.take_if(|_| copied.waiting == 1).map(|finish| finish.send(3))
    });
    let (_, copied): (Result<Outcome<u8>, _>, _) = tokio::join!(biased; running, copy);
    assert_eq!(copied.map(|copied| (copied.written, copied.skipped)).unwrap(), (3, 1));
    for (key, value) in [("a", 1), ("b", 2), ("running", 3)] {
        assert_eq!(pay(&new, key, 9).await, Some(Outcome::Replayed(value)));
    }
    let left = stores[1].read(foreign).await.unwrap().unwrap().expires_in;
    assert!(left <= Duration::from_secs(60) && left > Duration::from_secs(1));
    assert_eq!(old.copy_to(&new, |_| ()).await.unwrap().written, 0);
    settle(&old).await;
}

#[tokio::test]
async fn a_copy_extends_a_cut_off_step_that_a_retry_has_kept_alive() {
    let stores = [MemoryStore::new(), MemoryStore::new()];
    let (hooked, both) = Hooked::over(MovingStore::new(stores[0].clone(), stores[1].clone()));
    let operation = both.operation("pay");
    assert!(operation.once("k", pending::<u8>()).now_or_never().is_none());
    settle(&both).await;
    let Write { id, value, .. } = hooked.last_write();
    let shorter = Write::replace(id, value.clone(), value, Duration::from_secs(600));
    assert_eq!(stores[1].write(shorter).await.unwrap(), None);

    let [old, new] = stores.clone().map(Idempotency::new);
    assert_eq!(old.copy_to(&new, |_| ()).await.unwrap().written, 1);
    assert!(stores[1].read(id).await.unwrap().unwrap().expires_in > Duration::from_secs(3600));
}

#[tokio::test]
async fn a_late_result_gives_way_to_one_that_either_store_has() {
    for ahead in 0..2 {
        let stores = [MemoryStore::new(), MemoryStore::new()];
        let (hooked, both) = Hooked::over(MovingStore::new(stores[0].clone(), stores[1].clone()));
        let pay = |idem: &Idempotency| idem.operation("pay").retry_crashes();
        let alone = stores.clone().map(Idempotency::new);
        let frozen = async {
            let Write { id, value, .. } = hooked.last_write();
            let lapsed = Write::replace(id, value.clone(), value, Duration::from_secs(600));
            stores[ahead].write(lapsed).await.unwrap();
            assert_eq!(pay(&alone[ahead]).once("k", async { 2 }).await.unwrap(), Outcome::Ran(2));
            1
        };
        assert_eq!(pay(&both).once("k", frozen).await.unwrap(), Outcome::Ran(1));
        for idem in alone.iter().chain([&both]) {
            assert_eq!(pay(idem).once("k", async { 3 }).await.unwrap(), Outcome::Replayed(2));
        }
    }
}
