//! Golden vectors. Stored records depend on these bytes: never change one, only add more.
//!
//! The digests were computed apart from the library, from the description in `docs/format.md`.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use idem_runtime::store::{MemoryStore, Store, Write};
use idem_runtime::{Attempt, Idempotency, Secrets, idempotent};
use idem_tests::client::Reply;
use idem_tests::hooked::Hooked;
use tower::ServiceExt;

const ID: &str = "deba1f48ff366c9cc011d76a8d431b48";
const CALLER: &str = "6f670ed03366f5a35f610c0c4e5ce9fc";
const JSON_FINGERPRINT: &str = "1b5cedc2a3b5c694ecfd0ae7717dd989";
const KEY_TAG: &str = "f8aa43fcbf54b7b5";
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
    let header = header(&claim[70..78]);
    let owner = &claim[4 + header.len()..][..32];
    let seed = format!("{FORMAT_1_CALLER}{FORMAT_1_JSON_FINGERPRINT}");
    assert_eq!(id, ID);
    assert_eq!(claim, format!("0201{header}{owner}000000000000000100000000001b77400020{seed}"));
    assert_eq!(record, format!("0202{header}{}", payload()));
}

/// Without protection, and for a body that may have steps.
fn header(started: &str) -> String {
    format!(
        "10{CALLER}{JSON_FINGERPRINT}{started}{KEY_TAG}13{}",
        hex::encode("POST /orders/{}/pay")
    )
}

#[tokio::test]
async fn an_encrypted_result_replays() {
    let secrets: Secrets = "7:0123456789abcdef0123456789abcdef".parse().unwrap();
    for record in [
        "020211fedffeaa3536510560f99da7761661c8c461580bde4c7555ea6b6797c09423a16b49d200f8aa43fcbf54b7b513504f5354202f6f72646572732f7b7d2f70617900010203040506072824a834e602dcc007bae69299006f84413e45dca0dc0148959633996f9ebf737e3736f505e9aacf7ff5f6796a774fbe984a4222b80aeb549adec891087819f7453e80b20a",
        "0202132e9391f28c5de44e5d19c8913018e4ecdfe27d42071df53ac63737088c3c305107a4de5e6b49d200e888d3b4e06b6db313504f5354202f6f72646572732f7b7d2f706179000102030405060796aa6dc1a035c7463e51e86aa7d0803b17d2e6334c4405e8884bfedc2f4f8db9f90432212e25fb442b91faba1306e954055838a667352d5f74e076cdb1c033e56ede483361",
    ] {
        let store = MemoryStore::new();
        let write = Write::claim(
            ID.parse().unwrap(),
            hex::decode(record).unwrap(),
            Duration::from_secs(600),
        );
        store.write(write).await.unwrap();
        let idem = Idempotency::new(store).secrets(secrets.clone());
        let reply = send(idem.clone(), PATH, "application/json", JSON).await;
        assert_eq!(
            (reply.is_replay(), reply.status, reply.json()),
            (true, 201, DERIVED_KEY.into())
        );
        let mut scan = idem.scan().key("k1").unwrap();
        assert_eq!(scan.next_page().await.unwrap().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn a_stored_result_replays_by_the_rules_of_its_format() {
    let respelled = r#"{"b": [1.5, "é\n"], "a": null}"#;
    for (start, takes_respelled) in [
        (format!("0102{FORMAT_1_CALLER}{FORMAT_1_JSON_FINGERPRINT}"), false),
        (format!("0202{}", header("00000001")), true),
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
    assert_eq!(&claim[..70], format!("020104{:032}4f27178b2c998a11986fd1086f137b27", 0));
    assert_eq!(record, format!("0103{}0000000000000001", &claim[124..156]));

    let record = format!("0102{:032}ba5167aa256949f7013fd0aee3dbf639{}", 0, payload());
    assert!(answer(&id, &record, "/refund", "text/plain", "hi").await.is_replay());
}
