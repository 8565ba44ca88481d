//! Keys, callers and fingerprints, as clients really send them.

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, FromRequestParts};
use axum::http::{HeaderMap, Method, StatusCode, request::Parts};
use axum::routing::post;
use axum::{Json, Router};
use idem_runtime::{Idempotency, idempotent};
use idem_tests::app::{App, World};
use serde::Deserialize;

use crate::{Counted, counted, pay};

async fn serve(router: Router<World>) -> App {
    App::serve(&Idempotency::memory(), router).await
}

#[derive(Deserialize)]
struct Order {
    coupon: Option<String>,
    #[serde(default)]
    total: u64,
}

/// Signed in by `Authorization: <name>/<anything>`.
struct User(String);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let token = parts
            .headers
            .get("authorization")
            .and_then(|token| token.to_str().ok()?.split_once('/'));
        token.map(|(name, _)| Self(name.to_owned())).ok_or(StatusCode::UNAUTHORIZED)
    }
}

#[idempotent(scope = user.0)]
async fn by_user(world: Counted, user: User) -> String {
    format!("{} {}", user.0, world.effect().await)
}

#[tokio::test]
async fn a_missing_key_is_refused_unless_optional() {
    #[idempotent(key = (order.total, &order.coupon))]
    async fn required(world: Counted, Json(order): Json<Order>) -> String {
        world.effect().await.to_string()
    }
    #[idempotent(key = order.coupon, optional)]
    async fn optional(world: Counted, Json(order): Json<Order>) -> String {
        world.effect().await.to_string()
    }
    let router = pay(counted!(key = header("X-Idempotency-Key"), ttl = "30m"));
    let app = serve(
        router
            .route("/required", post(required))
            .route("/optional", post(optional))
            .route("/header", counted!(optional)),
    )
    .await;

    for body in ["{}", "{}", r#"{"coupon":""}"#] {
        let refusal = app.post("/pay", "another header").await.refused(400, "key_missing");
        assert!(refusal.json()["detail"].as_str().unwrap().contains("X-Idempotency-Key"));
        app.keyless("/required").json(body).await.refused(400, "key_missing");
        app.keyless("/optional").json(body).await.ran(200);
        app.keyless("/header").await.ran(200);
    }
    let first = app.keyless("/optional").json(r#"{"coupon":"é 😀\n"}"#).await.ran(200);
    app.keyless("/optional").json(r#"{"coupon":"é 😀\n"}"#).await.replays(&first);
    app.post("/header", "é").await.refused(400, "key_invalid");
    assert_eq!(app.runs(), 7);
}

#[tokio::test]
async fn a_key_is_read_as_clients_write_it() {
    let app = serve(pay(counted!())).await;
    let uuid = "8e03978e-40d5-43e8-bc93-6894a57f9324";
    let first = app.post("/pay", uuid).header("idempotent-replayed", "true").await.ran(200);
    app.post("/pay", &format!("\"{uuid}\"")).await.replays(&first);
    app.post("/pay", uuid).header("idempotency-key", format!("\"{uuid}\"")).await.replays(&first);
    app.post("/pay", &"k".repeat(255)).await.ran(200);

    for key in ["", "\"\""] {
        app.post("/pay", key).await.refused(400, "key_missing");
    }
    for key in [&*"k".repeat(256), "é", "a\tb", "\"open", "\"a\"b", "\"\\n\""] {
        app.post("/pay", key).await.refused(400, "key_invalid");
    }
    app.post("/pay", "a").header("idempotency-key", "b").await.refused(400, "key_invalid");
    assert_eq!(app.runs(), 2);
    app.post("/pay", "a").await.ran(200);
}

#[tokio::test]
async fn each_scope_has_its_own_keys() {
    let app = serve(pay(post(by_user))).await;
    let send = |token, key| app.post("/pay", key).header("authorization", token);
    let first = send("a:b/old", "c").await.ran(200);
    send("a/old", "b:c").await.ran(200);
    send("a/old", "c").await.ran(200);
    send("a:b/refreshed", "c").await.replays(&first);
    assert_eq!(send("signed out", "c").await.status, 401);
    assert_eq!(app.runs(), 3);
}

#[tokio::test]
async fn other_credentials_get_neither_the_answer_nor_a_run() {
    #[idempotent(scope = headers.get("x-user").map(|user| user.as_bytes()))]
    async fn guests(world: Counted, headers: HeaderMap) -> String {
        world.effect().await.to_string()
    }
    let app = serve(
        pay(counted!()).route("/guests", post(guests)).route("/hook", counted!(scope = global)),
    )
    .await;
    for path in ["/pay", "/guests"] {
        for header in ["authorization", "cookie", "x-api-key"] {
            let first = app.post(path, header).header(header, "a=1").await.ran(200);
            app.post(path, header).header(header, "a=2").await.refused(422, "caller_mismatch");
            app.post(path, header).await.refused(422, "caller_mismatch");
            app.post(path, header).header(header, "a=1").await.replays(&first);
        }
    }
    let first = app.post("/pay", "1").header("cookie", "a=1; b=2").await.ran(200);
    app.post("/pay", "1").header("cookie", "b=2").header("cookie", "a=1").await.replays(&first);
    let first = app.post("/hook", "1").header("authorization", "a").await.ran(200);
    app.post("/hook", "1").header("authorization", "b").await.replays(&first);
    assert_eq!(app.runs(), 8);
}

#[tokio::test]
async fn an_operation_is_its_method_and_route() {
    let tickets = |route| Router::new().nest("/{team}", Router::new().route(route, counted!()));
    let idem = Idempotency::memory();
    let named =
        tickets("/tickets/{id}/close").route("/a", counted!(name = "n", fingerprint = none));
    let app = App::serve(
        &idem,
        named.route("/b", counted!(name = "n", fingerprint = none)).fallback(counted!()),
    )
    .await;

    let first = app.post("/x/tickets/1/close?a=1&b=2&b=3", "k").await.ran(200);
    for path in [
        "/x/tickets/2/close?a=1&b=2&b=3",
        "/y/tickets/1/close?a=1&b=2&b=3",
        "/x/tickets/1/close?a=1&b=3&b=2",
    ] {
        app.post(path, "k").await.refused(422, "key_reused");
    }
    let renamed = app.redeploy(&idem, tickets("/tickets/{number}/close")).await;
    renamed.post("/x/tickets/%31/close?b=2&a=%31&b=3", "k").await.replays(&first);
    app.post("/x/tickets/1/close", "k").method(Method::PUT).await.ran(200);

    let first = app.post("/a", "k").json(1).await.ran(200);
    app.post("/b", "k").json(2).await.replays(&first);
    app.post("/no/route", "k").await.ran(200);
    app.post("/nor/here", "k").await.refused(422, "key_reused");
    assert_eq!(app.runs(), 4);
}

#[tokio::test]
async fn a_body_counts_by_meaning() {
    const JSON: &str = "application/json";
    const FORM: &str = "application/x-www-form-urlencoded";
    const PARTS: &str = "multipart/form-data; boundary=a";
    let file = |boundary, name| {
        format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"f\"; filename=\"{name}\"\r\n\r\nx\r\n--{boundary}--\r\n"
        )
    };
    let cases = [
        (JSON, r#"{"a":1,"b":{"c":2,"d":3}}"#, JSON, r#"{"b":{"d":3,"c":2},"a":1}"#, true),
        (JSON, r#"["é/"]"#, "Application/JSON; charset=utf-8", " [ \"\\u00E9\\/\" ]\r\n", true),
        (
            "application/vnd.api+json",
            "{}",
            "application/vnd.api+json;charset=\"UTF-8\"",
            "{ }",
            true,
        ),
        (JSON, "[1,2]", JSON, "[2,1]", false),
        (JSON, "9007199254740992", JSON, "9007199254740993", false),
        (JSON, "0.1", JSON, "0.10000000000000001", false),
        (JSON, r#"{"a":1,"a":2}"#, JSON, r#"{"a":2,"a":1}"#, false),
        (JSON, "[1 2]", JSON, "[12]", false),
        (JSON, "1", "text/plain", "1", false),
        (FORM, "a=1&b=x+y", FORM, "b=x%20y&a=1", true),
        (FORM, "a=1&a=2", FORM, "a=2&a=1", false),
        (FORM, "a=%FE", FORM, "a=%FF", false),
        (
            PARTS,
            &file("a", "one"),
            "Multipart/Form-Data; boundary=\"B b\"",
            &file("B b", "one"),
            true,
        ),
        (PARTS, &file("a", "one"), PARTS, &file("a", "two"), false),
        (PARTS, "--a\r\ncut", PARTS, "--a\r\nshort", false),
        ("text/plain", "a b", "text/plain", "a  b", false),
    ];
    let app = serve(pay(counted!())).await;
    for (key, (media, body, retry_media, retry_body, same)) in cases.into_iter().enumerate() {
        let first = app.post("/pay", &key.to_string()).body(media, body.to_owned()).await.ran(200);
        let retry =
            app.post("/pay", &key.to_string()).body(retry_media, retry_body.to_owned()).await;
        assert_eq!(retry.is_replay(), same, "{body} against {retry_body}");
        if same {
            retry.replays(&first)
        } else {
            retry.refused(422, "key_reused")
        };
    }
    assert_eq!(app.runs(), cases.len());
}

#[tokio::test]
async fn a_fingerprint_expression_replaces_the_request() {
    #[idempotent(fingerprint = order.total)]
    async fn handler(world: Counted, Json(order): Json<Order>) -> String {
        world.effect().await.to_string()
    }
    #[idempotent(fingerprint = none)]
    async fn upload(body: Body) -> String {
        axum::body::to_bytes(body, usize::MAX).await.unwrap().len().to_string()
    }
    let app = serve(pay(post(handler)).route("/upload", post(upload))).await;
    let first = app.post("/pay", "k").json(r#"{"total":1,"sent":1}"#).await.ran(200);
    app.post("/pay", "k").json(r#"{"total":1,"sent":2}"#).await.replays(&first);
    app.post("/pay", "k").json(r#"{"total":2,"sent":1}"#).await.refused(422, "key_reused");
    assert_eq!(app.runs(), 1);
    assert_eq!(app.post("/upload", "k").body("a/b", vec![0; 3_000_000]).await.text(), "3000000");
}

#[tokio::test]
async fn a_rejected_request_uses_up_no_key() {
    #[idempotent]
    async fn typed(world: Counted, _: Json<Order>) -> String {
        world.effect().await.to_string()
    }
    #[idempotent]
    async fn raw(world: Counted, body: Bytes) -> String {
        format!("{} {}", world.effect().await, body.len())
    }
    let small = pay(post(typed)).route("/user", post(by_user)).layer(DefaultBodyLimit::max(400));
    let app = serve(small.route("/large", post(raw).layer(DefaultBodyLimit::max(4 << 20)))).await;

    assert_eq!(app.post("/pay", "k").json("{").await.status, 400);
    assert_eq!(app.post("/pay", "k").body("text/plain", "{}").await.status, 415);
    assert_eq!(app.post("/pay", "k").json(" ".repeat(401)).await.status, 413);
    assert_eq!(app.post("/user", "k").json(" ".repeat(401)).await.status, 401);
    assert_eq!(
        app.post("/user", "k").header("authorization", "a/b").json(" ".repeat(401)).await.status,
        413
    );
    app.post("/large", "k").json("[".repeat(1 << 20)).await.refused(400, "too_deep");
    assert_eq!(app.runs(), 0);

    app.post("/pay", "k").json("{}").await.ran(200);
    app.post("/user", "k").header("authorization", "a/b").await.ran(200);
    assert_eq!(app.post("/large", "k").body("a/b", vec![0; 3_000_000]).await.text(), "3 3000000");
}
