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
const CALLER: &str = "6f670ed03366f5a35f610c0c4e5ce9fc";
const JSON_FINGERPRINT: &str = "1b5cedc2a3b5c694ecfd0ae7717dd989";
const FORMAT_1_CALLER: &str = "e340e88f4dc267775898fa5a003a9d91";
const FORMAT_1_JSON_FINGERPRINT: &str = "fbf8b74c806bf0ccc90d8c269435c450";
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

#[idempotent(name = "capture")]
async fn capture() {}

async fn send(idem: Idempotency, path: &str, media: &str, body: &'static str) -> Reply {
    let router = Router::new()
        .route("/orders/{id}/pay", post(pay))
        .route("/refund", post(refund))
        .route("/capture/{id}", post(capture));
    let request = Request::post(path).header("idempotency-key", "k1").header("content-type", media);
    let request = request
        .header("authorization", "Bearer t")
        .header("host", "Shop.example:443")
        .header("if-match", "\"3\"")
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

fn payload() -> String {
    format!("{RESPONSE}{}", hex::encode(format!("\"{DERIVED_KEY}\"")))
}

/// What a request gets while `id` holds `record`, and has had it for longer than any lease.
async fn answer(id: &str, record: &str, path: &str, media: &str, body: &'static str) -> Reply {
    let store = MemoryStore::new();
    let record = hex::decode(record).unwrap();
    store.write(Write::claim(id.parse().unwrap(), record, Duration::from_secs(600))).await.unwrap();
    send(Idempotency::new(store), path, media, body).await
}

const PATH: &str = "/orders/7/pay?b=2&a=1";
const JSON: &str = r#"{"b": [1.50, "\u00e9\n"], "a": null}"#;

#[tokio::test]
async fn a_claim_and_a_result() {
    let [id, claim, record] = written(PATH, "application/json", JSON).await;
    let owner = &claim[70..102];
    let operation = hex::encode("POST /orders/{}/pay");
    let seed = format!("{FORMAT_1_CALLER}{FORMAT_1_JSON_FINGERPRINT}");
    assert_eq!(id, ID);
    assert_eq!(
        claim,
        format!(
            "020101{CALLER}{JSON_FINGERPRINT}{owner}000000000000000100000000001b774000{seed}{operation}"
        )
    );
    assert_eq!(record, format!("020200{CALLER}{JSON_FINGERPRINT}{}", payload()));
}

#[tokio::test]
async fn a_stored_result_replays_by_the_rules_of_its_format() {
    let respelled = r#"{"b": [1.5, "é\n"], "a": null}"#;
    for (start, takes_respelled) in [
        (format!("0102{FORMAT_1_CALLER}{FORMAT_1_JSON_FINGERPRINT}"), false),
        (format!("020200{CALLER}{JSON_FINGERPRINT}"), true),
    ] {
        let record = start + &payload();
        let reply = answer(ID, &record, PATH, "application/json", JSON).await;
        assert_eq!(
            (reply.is_replay(), reply.status, reply.json()),
            (true, 201, DERIVED_KEY.into())
        );
        let reply = answer(ID, &record, PATH, "application/json", respelled).await;
        assert_eq!(reply.status, if takes_respelled { 201 } else { 422 });
    }
}

#[tokio::test]
async fn other_bodies() {
    let part = "--x\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\nContent-Type: text/plain\r\n\r\nhi\r\n--x--";
    for (media, body, format_1, format_2) in [
        (
            "application/x-www-form-urlencoded",
            "z=a+b&y",
            "5eba1dee12018ffac32320921629e804",
            "44bd48d6701eff7d69341383d832bcb7",
        ),
        (
            "text/plain; charset=Latin1",
            "hi",
            "f76e5fda6c79a10c5e5e6c8180dce929",
            "5a2db4d4673216e5db12260f15c24600",
        ),
        (
            "image/png",
            "x".repeat(1025).leak(),
            "8cfcf23fd07117a5fd9cb57e91e4954d",
            "9e93425c0c38f345d16ccfef8d31ebe9",
        ),
        (
            "multipart/form-data; boundary=x",
            part,
            "6831c9594bfe0aa3492a51cdff331fb7",
            "4d136a5233837dc42c428e3558e5d504",
        ),
    ] {
        assert_eq!(&written(PATH, media, body).await[1][38..70], format_2, "{media}");
        let record = format!("0102{FORMAT_1_CALLER}{format_1}{}", payload());
        assert!(answer(ID, &record, PATH, media, body).await.is_replay(), "{media}");
    }
}

#[tokio::test]
async fn a_named_operation() {
    let [_, claim, _] = written("/capture/7", "text/plain", "hi").await;
    assert_eq!(&claim[38..70], "08d9b962313e89e222f1e3b8386937b2");
}

#[tokio::test]
async fn expressions_and_a_freed_key() {
    let [id, claim, record] = written("/refund", "text/plain", "hi").await;
    assert_eq!(id, "ed60aec532174c749464ef894a79a7f8");
    assert_eq!(&claim[..70], format!("020100{:032}4f27178b2c998a11986fd1086f137b27", 0));
    assert_eq!(record, format!("0103{}0000000000000001", &claim[70..102]));

    let record = format!("0102{:032}ba5167aa256949f7013fd0aee3dbf639{}", 0, payload());
    assert!(answer(&id, &record, "/refund", "text/plain", "hi").await.is_replay());
}
