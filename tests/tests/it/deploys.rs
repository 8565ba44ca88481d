//! Sequences of deploys under load, in which each process is killed and old ones overlap with new ones.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures_util::future::join_all;
use idem_runtime::Idempotency;
use idem_tests::client::{Client, Reply};
use idem_tests::node::{Ledger, Node};
use idem_tests::redis::Redis;
use idem_tests::sql::Database;
use idem_tests::{eventually, size, until};

use crate::encryption::secrets;

#[derive(Default)]
struct Service {
    ledger: Ledger,
    nodes: Mutex<HashMap<u8, Node>>,
    next_key: AtomicU64,
    /// The first success that any client had for each key.
    answers: Mutex<HashMap<u64, Reply>>,
    checked: AtomicU64,
}

impl Service {
    async fn start(&self, store: &str, list: &str) -> Node {
        Node::with_secrets(env!("CARGO_BIN_EXE_node"), store, &secrets(list), &self.ledger).await
    }

    /// Kills each process in turn, and starts one with these settings in its place.
    async fn deploy(&self, store: &str, list: &str) {
        for index in 0..3 {
            let node = self.start(store, list).await;
            self.nodes.lock().unwrap().insert(index, node);
            self.serve_a_while().await;
        }
    }

    async fn serve_a_while(&self) {
        let goal = self.checked.load(SeqCst) + size("IDEM_REQUESTS_PER_STAGE", 150);
        until("requests to be answered", async || self.checked.load(SeqCst) >= goal).await;
    }

    /// Asks any processes until one has a final answer, which must be the key's only one.
    async fn check(&self, key: u64) {
        let earlier = self.answers.lock().unwrap().get(&key).cloned();
        let reply = eventually("a final answer", async || {
            let client = {
                let nodes = self.nodes.lock().unwrap();
                Client::clone(nodes.get(&rand::random_range(0..3))?)
            };
            let reply = client.post("/slow", &key.to_string()).attempt().await?;
            (!reply.headers.contains_key("retry-after")).then_some(reply)
        });
        let reply = reply.await;
        match earlier {
            Some(first) => drop(reply.replays(&first)),
            None if reply.status == 200 => {
                let mut answers = self.answers.lock().unwrap();
                assert_eq!(answers.entry(key).or_insert_with(|| reply.clone()).body, reply.body);
            }
            // Its process was killed in the body.
            None => drop(reply.refused(500, "outcome_unknown")),
        }
        self.checked.fetch_add(1, SeqCst);
    }

    async fn under_load(&self, deploys: impl Future<Output = ()>) {
        let client = async |_| {
            loop {
                let key = self.next_key.fetch_add(1, SeqCst);
                tokio::join!(
                    self.check(key),
                    self.check(key),
                    self.check(rand::random_range(0..=key))
                );
            }
        };
        tokio::select! { () = deploys => {}, _ = join_all((0..12).map(client)) => {} }

        let keys = Vec::from_iter(self.answers.lock().unwrap().keys().copied());
        for keys in keys.chunks(100) {
            join_all(keys.iter().map(|key| self.check(*key))).await;
        }
        let mut ran = self.ledger.keys();
        ran.sort();
        assert!(ran.windows(2).all(|pair| pair[0] != pair[1]), "a key ran twice");
        println!(
            "{} answers checked; {} keys ran, of which {} were answered",
            self.checked.load(SeqCst),
            ran.len(),
            keys.len()
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn secrets_rotate() {
    let redis = Redis::start("").await;
    let service = Service::default();
    let deploys = async {
        for list in ["none", "none,1", "1", "1,2", "2,1"] {
            service.deploy(&redis.url(), list).await;
        }
    };
    service.under_load(deploys).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_moves_to_postgres() {
    let redis = Redis::start("").await;
    let postgres = Database::postgres().await;
    let service = Service::default();
    let deploys = async {
        service.deploy(&redis.url(), "1").await;
        let both = format!("{} -> {}", redis.url(), postgres.url);
        service.deploy(&both, "1").await;

        let from = Idempotency::connect_existing(&redis.url()).await.unwrap();
        let to = Idempotency::connect(&postgres.url).await.unwrap();
        let rows = postgres.count("idem_records").await;
        let has_begun =
            until("the copy to begin", async || postgres.count("idem_records").await > rows);
        tokio::select! { _ = from.copy_to(&to, |_| ()) => {}, () = has_begun => {} }
        let (copied, ()) = tokio::join!(from.copy_to(&to, |_| ()), service.deploy(&both, "1"));
        copied.unwrap();

        service.deploy(&postgres.url, "1").await;
        redis.run("FLUSHALL").await;
        service.serve_a_while().await;
    };
    service.under_load(deploys).await;
}
