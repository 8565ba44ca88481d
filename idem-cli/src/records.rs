//! The commands that look at one record, or repair it.

use axum::http::{HeaderName, HeaderValue, StatusCode, header::CONTENT_TYPE};
use axum::response::Response;
use clap::{ArgGroup, Args};
use idem_runtime::admin::{RecordRef, Resolution, State, Whose};
use idem_runtime::{Error, Id, Idempotency};
use serde_json::{Value, json};

use crate::store::{Ticker, report_unsearched};
use crate::values::{self, parse_json};
use crate::{Failure, output, rows};

/// One record: by its id, or by operation, scope and key.
#[derive(Args)]
pub struct Which {
    /// The record's id, as its refusal, `idem list` or `idem find` gives it
    #[arg(conflicts_with = "operation")]
    id: Option<Id>,
    /// A `name`, a function's path, or a method and route such as 'POST /orders/{}/pay'
    #[arg(long)]
    operation: Option<String>,
    /// `credentials`, `global`, or the scope's value: JSON, such as 7 or '"7"', or else text
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    scope: Option<String>,
    /// The client's key, if it is text. With an id it opens what is encrypted
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// The client's key, if it is a number, tuple or struct, as JSON
    #[arg(long, value_name = "JSON", value_parser = parse_json, conflicts_with = "key")]
    key_json: Option<Value>,
    /// This step of the record's body, in place of the record
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
}

impl Which {
    fn record<'a>(&self, idem: &'a Idempotency) -> Result<RecordRef<'a>, Failure> {
        let value = self.scope.as_deref().map(values::json_or_text);
        let scope = match self.scope.as_deref() {
            Some("credentials") => Some(Whose::Credentials),
            Some("global") => Some(Whose::Global),
            _ => value.as_ref().map(Whose::Value),
        };
        let key = self.key_json.clone().or_else(|| self.key.clone().map(Value::from));
        let record = match (self.id, &self.operation, scope, key) {
            (Some(id), _, scope, _) => self.opened(idem.record(id), scope),
            (None, Some(operation), Some(scope), Some(key)) => {
                idem.record_of(operation, scope, &key)
            }
            _ => {
                return Err(Failure::usage(
                    "name a record by its id, or by --operation, --scope and --key",
                ));
            }
        };
        let record = record.map_err(Failure::usage)?;
        Ok(self.step.iter().fold(record, |record, step| record.step(step)))
    }

    fn opened<'a>(
        &self,
        record: RecordRef<'a>,
        scope: Option<Whose<'_>>,
    ) -> Result<RecordRef<'a>, Error> {
        let mut keys =
            self.key.iter().flat_map(|key| values::readings(key)).chain(self.key_json.clone());
        let record = keys.try_fold(record, |record, key| record.with_key(&key))?;
        scope.into_iter().try_fold(record, RecordRef::with_scope)
    }

    pub async fn forget(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let record = self.record(idem)?;
        record.forget().await?;
        print(&record, json).await
    }

    /// Erases one record, or with a scope and no key, all of that scope's.
    pub async fn erase(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let mut unsearched = Ok(());
        let erased = match (&self.scope, self.id, &self.key, &self.key_json, &self.step) {
            (Some(scope), None, None, None, None)
                if scope == "credentials" || scope == "global" =>
            {
                return Err(Failure::usage(
                    "only a scope that is a value names one caller's records",
                ));
            }
            (Some(scope), None, None, None, None) => {
                let mut scan =
                    idem.scan().scope(&values::json_or_text(scope)).map_err(Failure::usage)?;
                let mut ticker = Ticker::default();
                let erased = scan
                    .erase(self.operation.as_deref(), |progress| ticker.scanned(progress))
                    .await?;
                unsearched = report_unsearched(scan.progress());
                erased
            }
            _ => self.record(idem)?.erase().await?,
        };
        output::print(
            &[json!({ "erased": erased.records, "running": erased.running })],
            &["erased", "running"],
            json,
        );
        match erased.running {
            0 => unsearched,
            _ => Err(Failure(
                1,
                "some bodies are still running; erase again once they have ended".into(),
            )),
        }
    }
}

async fn print(record: &RecordRef<'_>, json: bool) -> Result<(), Failure> {
    rows::print(&[rows::row(&record.inspect().await?)], json);
    Ok(())
}

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    which: Which,
    /// Also print the stored body, which may hold personal data
    #[arg(long)]
    body: bool,
    /// Also print the key that the body derives for this label, to look up at its provider
    #[arg(long, value_name = "LABEL")]
    derive: Option<String>,
}

impl Show {
    pub async fn run(self, idem: &Idempotency, json: bool) -> Result<(), Failure> {
        let record = self.which.record(idem)?;
        let inspected = record.inspect().await?;
        let mut row = rows::row(&inspected);
        if let Some(label) = &self.derive {
            row["derived_key"] = record.derive_key(label).await?.into();
        }
        if let State::Done { outcome, body, .. } = &inspected.state {
            match body {
                Some(body) if self.body => row["body"] = String::from_utf8_lossy(body).into(),
                None if self.body && outcome == "encrypted" => {
                    let fix = "the body is encrypted; give --key, and --scope if that is a value";
                    return Err(Failure(1, fix.into()));
                }
                _ => {}
            }
            row["replayable"] = (body.is_some() || outcome == "encrypted").into();
        }
        rows::print(std::slice::from_ref(&row), json);
        if let Some(key) = row["derived_key"].as_str().filter(|_| !json) {
            output::line(&format!("\nderived key: {key}"));
        }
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
    /// For a function or a step: its `Ok` value, as JSON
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
        let record = self.which.record(idem)?;
        record
            .resolve(self.value.map_or(Resolution::Response(response), Resolution::Value))
            .await?;
        print(&record, json).await
    }
}
