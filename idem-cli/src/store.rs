//! The commands that pass over a whole store.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clap::{ArgGroup, Args, ValueEnum};
use idem_runtime::Idempotency;
use idem_runtime::admin::{Inspected, Progress, Scan};
use serde_json::json;

use crate::{Failure, output, rows, values};

pub async fn check(idem: &Idempotency, json: bool) -> Result<(), Failure> {
    let findings = idem.check().await?;
    let rows = findings.iter().map(
        |found| json!({ "check": found.subject, "safe": found.is_safe, "detail": found.detail }),
    );
    output::print(&rows.collect::<Vec<_>>(), &["check", "safe", "detail"], json);
    match findings.iter().all(|found| found.is_safe) {
        true => Ok(()),
        false => {
            Err(Failure(1, "one fault could make a body run twice; see the fixes above".into()))
        }
    }
}

#[derive(Args)]
pub struct List {
    /// The states to list
    #[arg(long, value_delimiter = ',', default_value = "running,unknown,unreadable")]
    state: Vec<Wanted>,
}

#[derive(Clone, ValueEnum)]
enum Wanted {
    Running,
    Unknown,
    Unreadable,
    Done,
    Free,
}

impl List {
    pub async fn run(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let wanted: Vec<_> = self.state.iter().filter_map(Wanted::to_possible_value).collect();
        let is_wanted =
            |record: &Inspected| wanted.iter().any(|state| state.get_name() == record.state.name());
        print_found(&mut idem.scan(), is_wanted, json).await.map(drop)
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("wanted").args(["key", "scope"]).required(true).multiple(true)))]
pub struct Find {
    /// The client's key: text, or JSON for a number, tuple or struct
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// The value of the `scope`, written in the same way
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    scope: Option<String>,
}

impl Find {
    pub async fn run(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let mut scan = idem.scan();
        for key in self.key.iter().flat_map(|key| values::readings(key)) {
            scan = scan.key(&key).map_err(Failure::usage)?;
        }
        for scope in self.scope.iter().flat_map(|scope| values::readings(scope)) {
            scan = scan.scope(&scope).map_err(Failure::usage)?;
        }
        let count = print_found(&mut scan, |_| true, json).await?;
        report_unsearched(scan.progress())?;
        if count == 0 {
            Err(Failure(3, "no record has that; it may have expired, or been freed".into()))
        } else {
            Ok(())
        }
    }
}

/// Returns how many records it printed.
async fn print_found(
    scan: &mut Scan<'_>,
    is_wanted: impl Fn(&Inspected) -> bool,
    json: bool,
) -> Result<usize, Failure> {
    let mut found = BTreeMap::new();
    let mut missing_secret = None;
    let mut ticker = Ticker::default();
    while let Some(page) = scan.next_page().await? {
        for record in page.iter().filter(|record| is_wanted(record)) {
            missing_secret = missing_secret.or(record.missing_secret);
            found.insert(record.id, rows::row(record));
        }
        ticker.tell(|| {
            format!("{} records scanned, {} found so far", scan.progress().scanned, found.len())
        });
    }
    let found = Vec::from_iter(found.into_values());
    rows::print(&found, json);
    match missing_secret {
        Some(missing) => {
            Err(Failure(1, format!("some records are shown without their notes: {missing}")))
        }
        None => Ok(found.len()),
    }
}

/// Says which records a search by key or scope could not compare. It fails if a secret would have helped.
pub fn report_unsearched(progress: &Progress) -> Result<(), Failure> {
    if progress.untagged > 0 {
        eprintln!(
            "idem: {} records from 0.1.0 cannot be searched; name one with --operation, --scope and --key",
            progress.untagged
        );
    }
    match progress.missing_secrets.first_key_value() {
        Some((missing, count)) => {
            Err(Failure(1, format!("{count} records were not searched: {missing}")))
        }
        None => Ok(()),
    }
}

pub async fn stats(idem: &Idempotency, json: bool) -> Result<(), Failure> {
    let mut ticker = Ticker::default();
    let groups = idem.scan().stats(|progress| ticker.scanned(progress)).await?;
    let rows = groups.iter().map(|group| {
        json!({
            "operation": group.operation,
            "state": group.state,
            "count": group.count,
            "bytes": group.bytes,
            "oldest_seconds": rows::age(group.oldest),
            "newest_seconds": rows::age(group.newest),
        })
    });
    let columns = ["operation", "state", "count", "bytes", "oldest_seconds", "newest_seconds"];
    output::print(&Vec::from_iter(rows), &columns, json);
    Ok(())
}

#[derive(Args)]
pub struct Copy {
    /// The store to copy to. Its table is created if it is missing
    #[arg(long, value_name = "URL", env = "IDEM_COPY_TO", hide_env_values = true)]
    to: String,
}

impl Copy {
    pub async fn run(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let target = Idempotency::connect(&self.to).await?;
        let mut ticker = Ticker::default();
        let copied = idem.copy_to(&target, |copied| {
            ticker.tell(|| {
                format!(
                    "{} written, {} skipped, {} waiting for a body",
                    copied.written, copied.skipped, copied.waiting
                )
            });
        });
        let copied = copied.await?;
        let row = json!({ "written": copied.written, "skipped": copied.skipped });
        output::print(&[row], &["written", "skipped"], json);
        Ok(())
    }
}

/// Reports progress once a second.
pub struct Ticker(Instant);

impl Default for Ticker {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Ticker {
    fn tell(&mut self, progress: impl FnOnce() -> String) {
        if self.0.elapsed() > Duration::from_secs(1) {
            eprintln!("idem: {}", progress());
            self.0 = Instant::now();
        }
    }

    pub fn scanned(&mut self, progress: &Progress) {
        self.tell(|| format!("{} records scanned", progress.scanned));
    }
}
