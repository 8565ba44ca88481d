//! Sends requests with retries to three processes on a Redis cluster, while processes and
//! primaries are killed one at a time. `IDEM_REQUESTS` sets how many; a million by default.
//!
//! `cargo build --release -p idem-tests && target/release/soak`

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use idem_tests::client::{Client, persist};
use idem_tests::node::{Ledger, Node};
use idem_tests::process::memory;
use idem_tests::redis::Cluster;
use idem_tests::until;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let requests = idem_tests::size("IDEM_REQUESTS", 1_000_000);
    let mut cluster = Cluster::start().await;
    let ledger = Ledger::default();
    let binary = std::env::current_exe().unwrap().with_file_name("node");
    let url = cluster.url();
    let mut nodes =
        join_all([(); 3].map(|()| Node::start(binary.to_str().unwrap(), &url, &ledger))).await;
    let clients: Vec<Client> = nodes.iter().map(|node| (**node).clone()).collect();
    let sent = Cell::new(0);
    let outcomes = RefCell::new(BTreeMap::new());
    let start = Instant::now();

    // Each key is sent twice at once, and each copy is retried on random processes.
    let client = async |_| {
        while sent.get() < requests {
            let key = sent.replace(sent.get() + 2).to_string();
            let send = || persist(|| clients[rand::random_range(0..3)].post("/brief", &key));
            let (a, b) = tokio::join!(send(), send());
            assert!(
                a.status != 200 || b.status != 200 || a.body == b.body,
                "{key} got two answers"
            );
            for reply in [a, b] {
                *outcomes
                    .borrow_mut()
                    .entry(reply.code().unwrap_or("answered".into()))
                    .or_insert(0) += 1;
            }
        }
    };
    // The first process is never killed, so that its memory shows the whole run.
    let chaos = async {
        let mut kills = [0; 2];
        while sent.get() < requests {
            tokio::time::sleep(Duration::from_secs(8)).await;
            println!(
                "{:>4}s {:>8} sent, process at {} KiB",
                start.elapsed().as_secs(),
                sent.get(),
                memory(nodes[0].process.id())
            );
            if kills[0] == kills[1] {
                nodes[rand::random_range(1..3)].restart().await;
                kills[0] += 1;
                continue;
            }
            let mut victim = rand::random_range(0..6);
            while !cluster.0[victim].is_primary().await {
                victim = (victim + 1) % 6;
            }
            cluster.0[victim].process.kill();
            until("a promotion", async || {
                let primaries = join_all(cluster.0.iter().map(|node| node.is_primary())).await;
                primaries.into_iter().filter(|is_primary| *is_primary).count() == 3
            })
            .await;
            cluster.0[victim].restart().await;
            cluster.is_whole().await;
            kills[1] += 1;
        }
        kills
    };
    let (_, [processes, primaries]) = tokio::join!(join_all((0..64).map(client)), chaos);

    for node in &cluster.0 {
        until("records to expire", async || node.query("DBSIZE").await == Ok(0)).await;
    }
    let ran = ledger.keys();
    let twice = ran.len() - ran.iter().collect::<HashSet<_>>().len();
    println!("killed {processes} processes and {primaries} primaries: {:?}", outcomes.borrow());
    println!(
        "{} bodies ran, {twice} of them twice; Redis is empty; process at {} KiB",
        ran.len(),
        memory(nodes[0].process.id())
    );
    assert_eq!(twice, 0);
}
