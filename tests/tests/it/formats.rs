//! Golden vectors. Stored records depend on these bytes: never change one, only add more.
//!
//! The digests were computed apart from the library, from the description in `docs/format.md`.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use idem_runtime::store::{MemoryStore, Store, Write};
use idem_runtime::{Attempt, Idempotency, idempotent};
use idem_tests::client::Reply;
use idem_tests::hooked::Hooked;
use tower::ServiceExt;

const ID: &str = "deba1f48ff366c9cc011d76a8d431b48";
const CALLER: &str = "e340e88f4dc267775898fa5a003a9d91";
const JSON_FINGERPRINT: &str = "fbf8b74c806bf0ccc90d8c269435c450";
/// Recorded; status 201; two headers, `content-type: application/json` and `x: 1`; then the body.
const RESPONSE: &str = "0100c9000200000001780000000131";
const DERIVED_KEY: &str = "a4e69df1-bfa0-42e6-be33-bcfc2d8ec4b3";

#[idempotent(ttl = "30m")]
async fn pay(attempt: Attempt) -> impl axum::response::IntoResponse {
    (StatusCode::CREATED, [("x", "1")], Json(attempt.derive_key("charge")))
}

#[idempotent(key = (7, &note), scope = "é".repeat(2), fingerprint = note, name = "refund", on_error = retry)]
async fn refund(note: String) -> StatusCode {
    StatusCode::BAD_GATEWAY
}

async fn send(idem: Idempotency, path: &str, media: &str, body: &'static str) -> Reply {
    let router = Router::new().route("/orders/{id}/pay", post(pay)).route("/refund", post(refund));
    let request = Request::post(path).header("idempotency-key", "k1").header("content-type", media);
    let request = request
        .header("authorization", "Bearer t")
        .header("cookie", "b=2; a=1")
        .body(Body::from(body));
    Reply::read(router.layer(idem).oneshot(request.unwrap()).await.unwrap()).await.unwrap()
}

/// The id, the claim and the last record of one request.
async fn written(path: &str, media: &str, body: &'static str) -> [String; 3] {
    let (store, idem) = Hooked::over(MemoryStore::new());
    send(idem, path, media, body).await;
    let Write { id, over, value, .. } = store.last_write();
    [id.to_string(), hex::encode(over.unwrap()), hex::encode(value)]
}

fn result() -> String {
    format!("0102{CALLER}{JSON_FINGERPRINT}{RESPONSE}{}", hex::encode(format!("\"{DERIVED_KEY}\"")))
}

const PATH: &str = "/orders/7/pay?b=2&a=1";
const JSON: &str = r#"{"b": [1.50, "\u00e9\n"], "a": null}"#;

#[tokio::test]
async fn a_claim_and_a_result() {
    let [id, claim, record] = written(PATH, "application/json", JSON).await;
    let (owner, operation) = (&claim[68..100], hex::encode("POST /orders/{}/pay"));
    assert_eq!(id, ID);
    assert_eq!(
        claim,
        format!(
            "0101{CALLER}{JSON_FINGERPRINT}{owner}000000000000000100000000001b774000{operation}"
        )
    );
    assert_eq!(record, result());
}

#[tokio::test]
async fn a_stored_result_replays() {
    let store = MemoryStore::new();
    let write =
        Write::claim(ID.parse().unwrap(), hex::decode(result()).unwrap(), Duration::from_secs(600));
    store.write(write).await.unwrap();
    let reply = send(Idempotency::new(store), PATH, "application/json", JSON).await;
    assert_eq!((reply.is_replay(), reply.status, reply.json()), (true, 201, DERIVED_KEY.into()));
}

#[tokio::test]
async fn other_bodies() {
    let part = "--x\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\nContent-Type: text/plain\r\n\r\nhi\r\n--x--";
    for (media, body, fingerprint) in [
        ("application/x-www-form-urlencoded", "z=a+b&y", "5eba1dee12018ffac32320921629e804"),
        ("text/plain; charset=Latin1", "hi", "f76e5fda6c79a10c5e5e6c8180dce929"),
        ("image/png", "x".repeat(1025).leak(), "8cfcf23fd07117a5fd9cb57e91e4954d"),
        ("multipart/form-data; boundary=x", part, "6831c9594bfe0aa3492a51cdff331fb7"),
    ] {
        assert_eq!(&written(PATH, media, body).await[1][36..68], fingerprint, "{media}");
    }
}

#[tokio::test]
async fn expressions_and_a_freed_key() {
    let [id, claim, record] = written("/refund", "text/plain", "hi").await;
    assert_eq!(id, "ed60aec532174c749464ef894a79a7f8");
    assert_eq!(&claim[4..68], format!("{:032}ba5167aa256949f7013fd0aee3dbf639", 0));
    assert_eq!(record, format!("0103{}0000000000000001", &claim[68..100]));
}
