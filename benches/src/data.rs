//! What encryption costs, and how long an operator waits for a million records.

use std::time::Instant;

use idem_runtime::admin::Scan;
use idem_runtime::store::{self, BoxedStore, Bytes, Entry, Store, StoreError, Write};
use idem_runtime::{Error, Id, Idempotency};
use idem_tests::redis::Redis;
use idem_tests::sql::Database;

use crate::apps::{self, PAYMENT, Who};
use crate::load::{BASE, Load};
use crate::report::{Report, Unit};
use crate::throughput::pass;

struct Switched {
    store: BoxedStore,
    encrypts: bool,
}

impl Store for Switched {
    fn write(&self, write: Write) -> impl Future<Output = Result<Option<Bytes>, StoreError>> {
        self.store.write(write)
    }

    fn read(&self, id: Id) -> impl Future<Output = Result<Option<Entry>, StoreError>> {
        self.store.read(id)
    }

    fn needs_encryption(&self) -> bool {
        self.encrypts
    }
}

/// Here "unprotected" is idem with its encryption off.
pub async fn encryption(report: &mut Report) {
    let server = Redis::start("").await;
    for (name, secrets) in
        [("encrypted", "none"), ("with a secret", "1:0123456789abcdef0123456789abcdef")]
    {
        for who in Who::rounds(&[Who::Plain, Who::Idem], 25) {
            server.run("FLUSHALL").await;
            let store = Switched {
                store: store::connect(&server.url()).await.unwrap(),
                encrypts: who == Who::Idem,
            };
            let router = apps::protected(Idempotency::new(store).secrets(secrets.parse().unwrap()));
            let load = Load::payments(64, BASE / 8).with_new_keys();
            for (call, is_first) in [("first request", true), ("replay", false)] {
                let rate = pass(&load, &router, Who::Idem, is_first).await.rate;
                report.add(format!("Redis, {name}, {call}"), Unit::PerSecond, who, rate);
            }
        }
    }
}

pub async fn command(report: &mut Report) {
    const RECORDS: u32 = 1_000_000;
    let redis = Redis::start("").await;
    let databases = [Database::postgres().await, Database::mysql().await, Database::sqlite().await];
    let urls = [&redis.url(), &databases[0].url, &databases[1].url, &databases[2].url];
    let first = Idempotency::connect(urls[0]).await.unwrap();
    for start in (0..RECORDS).step_by(10_000) {
        let pay = first.operation("POST /payments").scope(&start);
        let receipts =
            async |new: Vec<u32>| new.iter().map(|_| Ok::<_, Error>(PAYMENT.to_owned())).collect();
        assert!(
            pay.batch(start..start + 10_000, |key| *key, receipts).await.iter().all(Result::is_ok)
        );
    }
    for (name, url) in ["Redis", "Postgres", "MariaDB", "SQLite"].into_iter().zip(urls) {
        let idem = Idempotency::connect(url).await.unwrap();
        let mut time = |command: &str, start: Instant| {
            report.add(
                format!("{name}, {command}"),
                Unit::Seconds,
                Who::Idem,
                start.elapsed().as_secs_f64(),
            );
        };
        if name != "Redis" {
            let start = Instant::now();
            assert_eq!(first.copy_to(&idem, |_| ()).await.unwrap().written, u64::from(RECORDS));
            time("copy from Redis", start);
        }
        for (command, scan, expected) in
            [("list", idem.scan(), RECORDS), ("find", idem.scan().key(&7).unwrap(), 1)]
        {
            let start = Instant::now();
            assert_eq!(count(scan).await, expected as usize);
            time(command, start);
        }
    }
}

async fn count(mut scan: Scan<'_>) -> usize {
    let mut count = 0;
    while let Some(page) = scan.next_page().await.unwrap() {
        count += page.len();
    }
    count
}
