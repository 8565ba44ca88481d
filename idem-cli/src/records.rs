//! The commands that look at records and repair them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::http::{HeaderName, HeaderValue, StatusCode, header::CONTENT_TYPE};
use axum::response::Response;
use clap::{ArgGroup, Args, ValueEnum};
use idem_runtime::admin::{self, Inspected, RepairError, Resolution, State, Whose};
use idem_runtime::{Id, Idempotency};
use serde_json::{Value, json};

use crate::{Failure, output};

const COLUMNS: [&str; 6] = ["id", "state", "operation", "attempt", "outcome", "seconds_left"];

fn row(record: &Inspected) -> Value {
    let mut row = match &record.state {
        State::Running { operation, attempt, .. } => {
            json!({ "state": "running", "operation": operation, "attempt": attempt })
        }
        State::Unknown { operation, attempt, .. } => {
            json!({ "state": "unknown", "operation": operation, "attempt": attempt })
        }
        State::Done { outcome, body, .. } => {
            json!({ "state": "done", "outcome": outcome, "replayable": body.is_some() })
        }
        State::Free => json!({ "state": "free" }),
        _ => json!({ "state": "unreadable" }),
    };
    row["id"] = record.id.to_string().into();
    row["seconds_left"] = record.expires_in.as_secs().into();
    row
}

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
        let mut scan = idem.scan();
        let mut rows = BTreeMap::new();
        let mut scanned = 0;
        let mut told = Instant::now();
        while let Some(page) = scan.next_page().await? {
            scanned += page.len();
            let found = page.iter().map(|record| (record.id, row(record)));
            rows.extend(
                found
                    .filter(|(_, row)| wanted.iter().any(|state| row["state"] == state.get_name())),
            );
            if told.elapsed() > Duration::from_secs(1) {
                eprintln!("idem: {scanned} records scanned, {} found so far", rows.len());
                told = Instant::now();
            }
        }
        output::print(&rows.into_values().collect::<Vec<_>>(), &COLUMNS, json);
        Ok(())
    }
}

/// One record: by its id, or by operation, scope and key.
#[derive(Args)]
#[command(group(ArgGroup::new("any_key").args(["key", "key_json"]).requires("operation")))]
pub struct Which {
    /// The record's id, as its refusal or `idem list` gives it
    #[arg(required_unless_present = "operation", conflicts_with = "operation")]
    id: Option<Id>,
    /// A `name`, a function's path, or a method and route such as 'POST /orders/{}/pay'
    #[arg(long, requires_all = ["scope", "any_key"])]
    operation: Option<String>,
    /// `credentials`, `global`, or the scope's value as JSON, such as 7 or '"alice"'
    #[arg(long, requires = "operation")]
    scope: Option<String>,
    /// The key, if it is text
    #[arg(long)]
    key: Option<String>,
    /// The key, if it is a number, tuple or struct, as JSON
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    key_json: Option<Value>,
}

fn parse_json(text: &str) -> serde_json::Result<Value> {
    text.parse()
}

impl Which {
    fn id(&self) -> Result<Id, Failure> {
        if let Some(id) = self.id {
            return Ok(id);
        }
        let value;
        let scope = match self.scope.as_deref().unwrap_or_default() {
            "credentials" => Whose::Credentials,
            "global" => Whose::Global,
            other => {
                value = parse_json(other).map_err(|_| {
                    Failure::usage(
                        "--scope is `credentials`, `global` or JSON; put text in double quotes",
                    )
                })?;
                Whose::Value(&value)
            }
        };
        let key = self.key_json.clone().unwrap_or_else(|| self.key.clone().into());
        admin::id(self.operation.as_deref().unwrap_or_default(), scope, &key)
            .map_err(Failure::usage)
    }

    pub async fn forget(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        idem.forget(self.id()?).await?;
        Show { which: self, body: false }.run(idem, json).await
    }
}

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    which: Which,
    /// Also print the stored body, which may hold personal data
    #[arg(long)]
    body: bool,
}

impl Show {
    pub async fn run(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let record = idem.inspect(self.which.id()?).await?.ok_or(RepairError::Missing)?;
        let mut row = row(&record);
        if let (true, State::Done { body: Some(body), .. }) = (self.body, &record.state) {
            row["body"] = String::from_utf8_lossy(body).into();
        }
        output::print(std::slice::from_ref(&row), &COLUMNS, json);
        if let Some(body) = row["body"].as_str().filter(|_| !json) {
            std::iter::once("")
                .chain(body.lines())
                .for_each(|line| output::line(&output::printable(line)));
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("result").args(["status", "value"]).required(true)))]
pub struct Resolve {
    #[command(flatten)]
    which: Which,
    /// For a handler: the status that retries will get
    #[arg(long)]
    status: Option<StatusCode>,
    /// The response's body
    #[arg(long, conflicts_with = "value")]
    body: Option<String>,
    /// A response header, as 'Name: value'. With a body, Content-Type defaults to application/json
    #[arg(long, conflicts_with = "value", value_parser = parse_header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// For a function: its `Ok` value, as JSON
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    value: Option<Value>,
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let header = text
        .split_once(':')
        .and_then(|(name, value)| Some((name.parse().ok()?, value.trim().parse().ok()?)));
    header.ok_or("write 'Name: value'")
}

impl Resolve {
    pub async fn run(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let mut response = Response::new(self.body.clone().unwrap_or_default().into());
        *response.status_mut() = self.status.unwrap_or_default();
        self.header
            .into_iter()
            .for_each(|(name, value)| _ = response.headers_mut().append(name, value));
        if self.body.is_some() {
            response
                .headers_mut()
                .entry(CONTENT_TYPE)
                .or_insert(HeaderValue::from_static("application/json"));
        }
        idem.resolve(
            self.which.id()?,
            self.value.map_or(Resolution::Response(response), Resolution::Value),
        )
        .await?;
        Show { which: self.which, body: false }.run(idem, json).await
    }
}
