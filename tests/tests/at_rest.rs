//! What each front end leaves in each server's files and logs, and in the service's log.

#![cfg(feature = "servers")]

use std::path::Path;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use idem_runtime::call::Ending;
use idem_runtime::http::{Callers, Problem};
use idem_runtime::store::SqlStore;
use idem_runtime::{Attempt, Error, Idempotency, idempotent, idempotent_fn};
use idem_tests::app::App;
use idem_tests::log::Log;
use idem_tests::redis::Redis;
use idem_tests::sql::Database;

/// Every key, scope, credential, request and result has this in it.
const PRIVATE: &str = "hunter2";
/// An operation's name is stored as it is, which shows that the search can find things.
const PUBLIC: &str = "plainly-named";

#[idempotent(name = "plainly-named", scope = format!("{PRIVATE} scope"), lock = body)]
async fn handler(
    attempt: Attempt,
    body: String,
) -> Result<([(&'static str, &'static str); 1], String), Problem> {
    let result = attempt.step("charge", async { Ok::<_, Error>(format!("{body} step")) }).await?;
    assert!(!body.contains("crash"), "this run is meant to panic");
    Ok(([("x-receipt", PRIVATE)], result))
}

#[idempotent]
async fn streamed() -> Body {
    Body::from_stream(futures_util::stream::iter([Ok::<_, Error>(PRIVATE)]))
}

#[idempotent(key = token(header("Idempotency-Key")), scope = PRIVATE)]
async fn submit() -> &'static str {
    PRIVATE
}

#[idempotent(transaction = tx)]
async fn committed(tx: &mut sqlx::AnyConnection, _attempt: Attempt) -> Result<&'static str, ()> {
    let _ = tx;
    Ok(PRIVATE)
}

#[idempotent_fn(key = key, scope = key, on_error = replay)]
async fn function(key: &str) -> Result<String, Failure> {
    Err(Failure(key.to_owned()))
}

#[derive(Debug, serde::Deserialize, serde::Serialize)]
struct Failure(String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        panic!("{error}")
    }
}

async fn write_through_each_front_end(idem: &Idempotency, has_transactions: bool) {
    let router = Router::new()
        .route("/layer", post(async |body: String| body))
        .route_layer(idem.protect(Callers::credentials()))
        .route("/handler", post(handler))
        .route("/streamed", post(streamed))
        .route("/submit", post(submit))
        .route("/committed", post(committed));
    let app = App::serve(idem, router).await;
    let send = |path, key, body: &str| {
        let call = app.post(path, key).header("authorization", PRIVATE).header("x-request-id", key);
        call.header("cookie", format!("session={PRIVATE}")).json(format!("{PRIVATE} {body}"))
    };
    let token = idem.issue_token(PRIVATE, Duration::from_secs(600)).await.unwrap();
    let mut calls = vec![
        ("/layer", PRIVATE),
        ("/handler", PRIVATE),
        ("/streamed", PRIVATE),
        ("/submit", &token),
    ];
    calls.extend(has_transactions.then_some(("/committed", PRIVATE)));
    for (path, key) in calls {
        let first = send(path, key, "").await.ran(200);
        assert!(send(path, key, "").await.replays(&first).text().contains(PRIVATE));
    }
    let crashed = format!("{PRIVATE} crash");
    send("/handler", &crashed, "crash").await.refused(500, "outcome_unknown");

    let operation = idem.operation("operation").scope(PRIVATE).fingerprint(PRIVATE);
    for _ in 0..2 {
        assert_eq!(idem.scope(function(PRIVATE)).await.unwrap_err().0, PRIVATE);
        let echo = async |new: Vec<&str>| {
            new.iter().map(|item| Ok::<_, Error>(item.to_string())).collect()
        };
        operation.batch([PRIVATE], |item| (*item, 1), echo).await[0].as_ref().unwrap();
        operation.once(&(PRIVATE, 2), async { PRIVATE.to_owned() }).await.unwrap();
        operation
            .execute(&(PRIVATE, 3), async |_| Ending::Done((), PRIVATE.into()), |_| Some(()))
            .await
            .unwrap();
    }
}

/// The files under `folder` that hold `text`, as it is or in hexadecimal.
fn files_with(text: &str, folder: &Path) -> String {
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rlaiF", "-D", "skip", "-e", text, "-e", &hex::encode(text)])
        .arg(folder)
        .env("LC_ALL", "C");
    String::from_utf8(grep.output().unwrap().stdout).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_result_key_scope_or_credential_is_left_readable() {
    let log = Log::install();
    let redis = Redis::start("appendfsync always").await;
    write_through_each_front_end(&Idempotency::connect(&redis.url()).await.unwrap(), false).await;
    redis.run("SAVE").await;
    let mut folders = vec![(redis.dir.path(), "appendonly")];

    let mut postgres = Database::postgres().await;
    for setting in ["logging_collector = on", "log_statement = 'all'"] {
        postgres.run(&format!("ALTER SYSTEM SET {setting}")).await;
    }
    postgres.restart().await;
    let mysql = Database::mysql().await;
    mysql.run("SET GLOBAL general_log_file = 'statements.log', GLOBAL general_log = 1").await;
    let sqlite = Database::sqlite().await;
    for (database, log_file) in
        [(&postgres, "/log/"), (&mysql, "statements.log"), (&sqlite, "test.db")]
    {
        let idem = Idempotency::new(SqlStore::open(database.pool.clone()).await.unwrap());
        write_through_each_front_end(&idem, true).await;
        folders.push((database.dir.path(), log_file));
    }
    postgres.run("CHECKPOINT").await;

    for (folder, log_file) in folders {
        assert!(files_with(PUBLIC, folder).contains(log_file), "{}", files_with(PUBLIC, folder));
        assert_eq!(files_with(PRIVATE, folder), "");
    }
    assert!(log.text().contains(PUBLIC) && !log.text().contains(PRIVATE));
}
