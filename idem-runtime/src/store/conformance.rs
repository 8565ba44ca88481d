//! The checks that every [`Store`] must pass.
//!
//! ```
//! use idem_runtime::store::{MemoryStore, conformance};
//!
//! # #[tokio::main] async fn main() {
//! conformance::check(MemoryStore::new()).await;
//! # }
//! ```

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{join_all, poll_immediate};

use super::inspector::Listed;
use super::{Entry, FailureKind, Store, Write};
use crate::Id;

const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_millis(50);

/// Runs every check on `store`, under random ids that expire within ten minutes.
///
/// Use a multi-threaded runtime, so that the races are real.
///
/// # Panics
///
/// At the first rule that `store` breaks, naming it.
pub async fn check(store: impl Store) {
    let store = Probe(Arc::new(store));
    store.a_claim_holds_its_id().await;
    store.a_store_that_answers_at_once_never_waits();
    store.only_the_named_value_is_replaced().await;
    store.bytes_are_kept_whole().await;
    store.each_write_sets_the_lifetime().await;
    store.an_expired_value_is_absent().await;
    store.a_race_has_one_winner().await;
    store.large_values_stay_whole_and_apart().await;
    store.a_dropped_call_happens_entirely_or_not_at_all().await;
    store.a_scan_lists_every_live_id().await;
}

/// Fills `store`, and checks what a full store must do. Give it room for no more than 64 MiB.
///
/// # Panics
///
/// At the first rule that `store` breaks, naming it.
pub async fn check_when_full(store: impl Store) {
    let store = Probe(Arc::new(store));
    let size = store.at_most(16 << 10);
    let mut claimed = Vec::new();
    let (refused, error) = loop {
        let id = fresh();
        match store.0.write(Write::claim(id, pattern(id, size), LONG)).await {
            Ok(found) => assert_eq!(found, None, "a first claim is written"),
            Err(error) => break (id, error),
        }
        claimed.push(id);
        assert!(
            claimed.len() * size <= 64 << 20,
            "a full store refuses claims, rather than evict or grow"
        );
    };
    assert_eq!(error.kind(), FailureKind::Transient, "a full store may have room later");
    assert!(
        error.is_uncertain() || store.value(refused).await.is_none(),
        "a refused claim is not written"
    );
    for id in claimed {
        let held = pattern(id, size);
        let found = store.write(Write::claim(id, "b", LONG)).await;
        assert!(
            found == Some(held.clone()),
            "a full store drops no value, and gives it to a claim"
        );
        let renewed = store.write(Write::replace(id, held.clone(), held, LONG)).await;
        assert_eq!(renewed, None, "a full store takes a write that is not a claim");
    }
    let saved = store.write(Write::replace(fresh(), "lost", "result", LONG)).await;
    assert_eq!(saved, None, "a full store takes a result whose claim it has lost");
}

struct Probe<S>(Arc<S>);

fn fresh() -> Id {
    Id::from_bytes(rand::random())
}

/// `size` bytes that differ for each id.
fn pattern(id: Id, size: usize) -> Bytes {
    let mut bytes = id.as_bytes().repeat(size.div_ceil(16));
    bytes.truncate(size);
    bytes.into()
}

impl<S: Store> Probe<S> {
    async fn write(&self, write: Write) -> Option<Bytes> {
        self.0.write(write).await.expect("a write must succeed")
    }

    fn at_most(&self, size: usize) -> usize {
        size.min(self.0.max_value_size())
    }

    async fn value(&self, id: Id) -> Option<Bytes> {
        self.0.read(id).await.expect("a read must succeed").map(|entry| entry.value)
    }

    async fn lifetime(&self, id: Id) -> Duration {
        let entry = self.0.read(id).await.expect("a read must succeed");
        entry.expect("a live value must be there").expires_in
    }

    async fn a_claim_holds_its_id(&self) {
        let id = fresh();
        let a = Some(Bytes::from("a"));
        assert_eq!(self.value(id).await, None, "an unused id holds nothing");
        assert_eq!(self.write(Write::claim(id, "a", LONG)).await, None, "a first claim is written");
        assert_eq!(
            self.write(Write::claim(id, "b", LONG)).await,
            a,
            "a second claim gets the first"
        );
        let again = self.write(Write::claim(id, "a", LONG)).await;
        assert!(again.is_none() || again == a, "a repeated claim succeeds or meets itself");
        assert_eq!(self.value(id).await, a, "the first claim stands");

        let mut neighbour = *id.as_bytes();
        neighbour[15] ^= 0x20;
        assert_eq!(self.value(Id::from_bytes(neighbour)).await, None, "every bit of an id counts");
    }

    fn a_store_that_answers_at_once_never_waits(&self) {
        if self.0.answers_at_once() {
            let id = fresh();
            let written = self.write(Write::claim(id, "a", LONG)).now_or_never();
            let read = self.value(id).now_or_never();
            assert!(written.is_some() && read.is_some(), "`answers_at_once` means no waiting");
        }
    }

    async fn only_the_named_value_is_replaced(&self) {
        let id = fresh();
        let replace =
            |over: &'static str, new: &'static str| self.write(Write::replace(id, over, new, LONG));
        assert_eq!(replace("lost", "aa").await, None, "an absent id takes any write");
        for other in ["a", "AA", "aa ", "aa\0"] {
            assert_eq!(replace(other, "b").await, Some("aa".into()), "`over` must match exactly");
        }
        assert_eq!(replace("aa", "b").await, None, "a matching write replaces");
        assert_eq!(replace("aa", "c").await, Some("b".into()), "a former owner cannot overwrite");
        assert_eq!(self.value(id).await, Some("b".into()), "a refused write changes nothing");
        assert!(self.0.peek(id).is_none_or(|value| value == "b"), "a peek gives the last write");
        assert_eq!(self.0.peek(fresh()), None, "a peek invents nothing");
    }

    async fn bytes_are_kept_whole(&self) {
        assert!(self.0.max_value_size() >= 4096, "a store takes values of 4 KiB");
        for size in [1, 256, self.at_most((2 << 20) + 4096)] {
            let id = fresh();
            let value = (0..=255).cycle().take(size).collect::<Bytes>();
            self.write(Write::claim(id, "a", LONG)).await;
            self.write(Write::replace(id, "a", value.clone(), LONG)).await;
            assert!(self.value(id).await == Some(value.clone()), "{size} bytes read back whole");
            let found = self.write(Write::claim(id, "b", LONG)).await;
            assert!(found == Some(value), "{size} bytes come back whole to a second claim");
        }
    }

    async fn each_write_sets_the_lifetime(&self) {
        let id = fresh();
        self.write(Write::claim(id, "a", LONG / 4)).await;
        for keep in [LONG, LONG / 2] {
            assert_eq!(
                self.write(Write::replace(id, "a", "a", keep)).await,
                None,
                "a renewal is written"
            );
            self.write(Write::claim(id, "b", LONG * 2)).await;
            self.write(Write::replace(id, "c", "b", SHORT)).await;
            let left = self.lifetime(id).await;
            assert!(
                left <= keep && left > keep * 3 / 4,
                "{left:?} is left of a write for {keep:?}"
            );
        }
    }

    async fn an_expired_value_is_absent(&self) {
        let claimed = fresh();
        let replaced = fresh();
        let lasting = fresh();
        self.write(Write::claim(lasting, "a", SHORT)).await;
        self.write(Write::replace(lasting, "a", "b", LONG)).await;
        self.write(Write::claim(claimed, "a", SHORT)).await;
        self.write(Write::claim(replaced, "a", LONG)).await;
        self.write(Write::replace(replaced, "a", "b", SHORT)).await;
        for id in [claimed, replaced] {
            let expiry = async {
                while self.value(id).await.is_some() {
                    tokio::time::sleep(SHORT / 5).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(30), expiry)
                .await
                .expect("a value must expire");
            assert_eq!(self.0.peek(id), None, "a peek gives no expired value");
            assert_eq!(
                self.write(Write::claim(id, "c", LONG)).await,
                None,
                "an expired id is free"
            );
            assert_eq!(self.value(id).await, Some("c".into()), "the new claim stands");
        }
        assert_eq!(self.value(lasting).await, Some("b".into()), "an old deadline is forgotten");
    }

    async fn a_race_has_one_winner(&self) {
        for _ in 0..20 {
            let id = fresh();
            let mut over = None;
            for round in ["claim", "takeover"] {
                let value = |racer| Bytes::from(format!("{round} {racer}"));
                let racers = (0..16).map(|racer| {
                    let write =
                        Write { over: over.clone(), ..Write::claim(id, value(racer), LONG) };
                    let store = Self(Arc::clone(&self.0));
                    tokio::spawn(async move { store.write(write).await })
                });
                let found = join_all(racers).await;
                over = self.value(id).await;
                for (racer, found) in found.into_iter().enumerate() {
                    let met = found.expect("a write must not panic").or(Some(value(racer)));
                    assert_eq!(met, over, "one {round} wins, and the others get its value");
                }
            }
        }
    }

    /// A store that batches its calls must treat each as it would alone.
    async fn large_values_stay_whole_and_apart(&self) {
        for (count, size) in [(32, self.at_most(70_000)), (6, self.at_most(2 << 20))] {
            let ids: Vec<_> = (0..count).map(|_| fresh()).collect();
            join_all(ids.iter().map(|id| self.write(Write::claim(*id, "a", LONG)))).await;
            let saves =
                ids.iter().map(|id| self.write(Write::replace(*id, "a", pattern(*id, size), LONG)));
            assert!(join_all(saves).await.iter().all(Option::is_none), "concurrent writes replace");
            let claims = ids.iter().map(|id| self.write(Write::claim(*id, "b", LONG)));
            for (id, found) in ids.iter().zip(join_all(claims).await) {
                assert!(
                    found == Some(pattern(*id, size)),
                    "{count} values of {size} bytes, written at once, come back whole"
                );
            }
            let frees = ids
                .iter()
                .map(|id| self.write(Write::replace(*id, pattern(*id, size), "c", SHORT)));
            assert!(join_all(frees).await.iter().all(Option::is_none), "a large `over` matches");
        }
    }

    async fn a_dropped_call_happens_entirely_or_not_at_all(&self) {
        for polls in 1..40 {
            let id = fresh();
            let next = fresh();
            let new = pattern(id, self.at_most(100_000));
            self.write(Write::claim(id, "a", LONG / 4)).await;
            {
                let mut call = pin!(self.0.write(Write::replace(id, "a", new.clone(), LONG)));
                for _ in 0..polls {
                    if poll_immediate(&mut call).await.is_some() {
                        break;
                    }
                    tokio::task::yield_now().await;
                }
            }
            let found = self.write(Write::claim(next, "b", LONG)).await;
            assert_eq!(found, None, "the call after a dropped one gets its own reply");
            assert_eq!(
                self.value(next).await,
                Some("b".into()),
                "the call after a dropped one takes effect"
            );

            let entry = self.0.read(id).await.expect("a read must succeed");
            let Entry { value, expires_in } = entry.expect("a dropped write removes nothing");
            let expected = if expires_in > LONG / 2 { new } else { "a".into() };
            assert!(value == expected, "a dropped write sets both value and lifetime, or neither");
        }
    }

    async fn a_scan_lists_every_live_id(&self) {
        let Some(inspector) = self.0.inspector() else { return };
        let mut unlisted: HashSet<_> = (0..1500).map(|_| fresh()).collect();
        join_all(unlisted.iter().map(|id| self.write(Write::claim(*id, pattern(*id, 100), LONG))))
            .await;
        let mut after = None;
        loop {
            let page = inspector.scan(after.clone(), 40).await.expect("a scan must succeed");
            for Listed { id, head, size, expires_in } in &page.records {
                if unlisted.remove(id) {
                    let is_start = head.len() >= 40 && pattern(*id, 100).starts_with(head);
                    assert!(is_start && *size == 100, "a scan gives each value's start and size");
                    assert!((LONG / 2..=LONG).contains(expires_in), "a scan gives the time left");
                }
            }
            assert!(page.next.is_none() || page.next != after, "a scan moves on");
            let Some(next) = page.next else { break };
            after = Some(next);
        }
        assert_eq!(unlisted.len(), 0, "a scan lists every live id");
    }
}
