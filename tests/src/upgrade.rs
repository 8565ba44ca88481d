//! Has one build of `service` leave each kind of record, and another pick them up.

use std::collections::BTreeMap;

use axum::http::Method;
use idem_runtime::Idempotency;
use idem_runtime::admin::State;
use serde::{Deserialize, Serialize};

use crate::client::Call;
use crate::node::{Ledger, Node};
use crate::until;

/// What the first build's clients were told.
#[derive(Deserialize, Serialize)]
pub struct Answers {
    by_path: BTreeMap<String, (u16, String)>,
    used_token: String,
    unused_token: String,
    fence: u64,
}

/// The contents of `tests/fixtures/format1.json`.
#[derive(Deserialize, Serialize)]
pub struct Fixture {
    pub answers: Answers,
    /// Each id, with its value and the milliseconds that it had left. Bytes are in hexadecimal.
    pub records: BTreeMap<String, (String, u64)>,
}

/// A request with all that format 1 hashes, and some that only format 2 does.
fn request(node: &Node, path: &str, key: &str) -> Call {
    let method = if path == "/head" { Method::HEAD } else { Method::POST };
    (node.post(path, key).method(method))
        .header("host", "shop.example")
        .header("authorization", "Bearer t")
        .header("cookie", "session=s; _ga=1")
        .json(r#"{"total": 19.90, "coupon": null}"#)
}

/// Leaves results, tokens, a finished step, and the claims and lock of a killed process.
pub async fn leave_records(mut node: Node, ledger: &Ledger, store: &str) -> Answers {
    let issue = async || node.keyless("/issue").await.text().to_owned();
    let used_token = issue().await;
    let unused_token = issue().await;
    let mut by_path = BTreeMap::new();
    for path in ["/pay/7?a=1", "/head", "/layer", "/function", "/submit"] {
        let reply = request(&node, path, if path == "/submit" { &used_token } else { "k" }).await;
        assert!(reply.status < 300, "{reply:?}");
        by_path.insert(path.to_owned(), (reply.status, reply.text().to_owned()));
    }
    request(&node, "/huge", "k").await.ran(200);
    let fence = node.post("/locked", "freed").await.text().parse().unwrap();

    tokio::spawn(request(&node, "/locked", "crashed").attempt());
    tokio::spawn(request(&node, "/steps", "k").attempt());
    tokio::join!(ledger.started("crashed"), ledger.started("between the steps"));
    node.process.kill();
    let idem = Idempotency::connect(store).await.unwrap();
    until("the leases to run out", async || {
        let mut scan = idem.scan();
        while let Some(page) = scan.next_page().await.unwrap() {
            if page.iter().any(|record| matches!(record.state, State::Running { .. })) {
                return false;
            }
        }
        true
    })
    .await;
    Answers { by_path, used_token, unused_token, fence }
}

/// Checks that `node`, whose `ledger` is empty, honours every record that `leave_records` left.
pub async fn pick_up_records(node: &Node, ledger: &Ledger, answers: &Answers) {
    ledger.release();
    for (path, (status, text)) in &answers.by_path {
        let key = if path == "/submit" { &answers.used_token } else { "k" };
        let reply = request(node, path, key).await;
        assert_eq!((reply.status, reply.text()), (*status, &**text), "{path}");
    }
    let pay = || request(node, "/pay/7?a=1", "k");
    assert_eq!(pay().await.headers["x-receipt"], "1");
    pay().header("x-api-key", "other").await.refused(422, "caller_mismatch");
    request(node, "/pay/8", "k").await.refused(422, "key_reused");
    request(node, "/huge", "k").await.refused(410, "not_replayable");
    request(node, "/locked", "crashed").await.refused(500, "outcome_unknown");
    assert_eq!(ledger.keys(), [""; 0]);

    assert_eq!(request(node, "/steps", "k").await.text(), "attempt 2, same key: true");
    let fence: u64 = node.post("/locked", "new").await.text().parse().unwrap();
    assert!(fence > answers.fence);
    request(node, "/submit", &answers.unused_token).await.ran(200);
    assert_eq!(ledger.keys(), ["between the steps", "mail", "new", "token"]);
}
