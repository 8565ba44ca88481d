//! Who is calling: no caller gets another's answer, and an ordinary retry replays.

use axum::Router;
use axum::routing::{any, post};
use idem_runtime::http::Callers;
use idem_runtime::{Idempotency, idempotent};
use idem_tests::app::App;
use idem_tests::client::Call;

use crate::{Counted, counted, pay, plain};

/// The paths at which `serve` binds keys to credentials, each in another way.
const PATHS: [&str; 3] = ["/pay", "/guest", "/layer"];

async fn serve(idem: &Idempotency) -> App {
    #[idempotent(scope = None::<u8>)]
    async fn guest(world: Counted) -> String {
        world.effect().await.to_string()
    }
    let layered = Router::new().route("/layer", any(plain));
    let layered = layered.route_layer(idem.protect(Callers::credentials()));
    App::serve(idem, pay(counted!()).route("/guest", post(guest)).merge(layered)).await
}

fn with(call: Call, headers: &[(&'static str, &str)]) -> Call {
    headers.iter().fold(call, |call, (name, value)| call.header(name, value))
}

#[tokio::test]
async fn any_header_that_is_not_known_to_be_harmless_tells_callers_apart() {
    let app = serve(&Idempotency::memory()).await;
    let cases = [
        ("api-key", "a", "b"),
        ("x-org", "a", "b"),
        ("x-auth-token", "a", "b"),
        ("x-forwarded-user", "a", "b"),
        ("x-forwarded-client-cert", "a", "b"),
        ("stripe-account", "a", "b"),
        ("cookie", "mp_session=a", "mp_session=b"),
        ("host", "a.example", "b.example"),
        ("x-forwarded-host", "a.example", "b.example"),
        ("forwarded", "for=192.0.2.1;Host=\"a.example\"", "for=192.0.2.1;Host=\"b.example\""),
        ("signature-input", "sig=();created=1;keyid=\"a\"", "sig=();created=1;keyid=\"b\""),
        ("signature", "keyId=\"a\",signature=\"x\"", "keyId=\"b\",signature=\"x\""),
    ];
    for path in PATHS {
        for (name, mine, theirs) in cases {
            let first = app.post(path, name).header(name, mine).await.ran(200);
            app.post(path, name).header(name, theirs).await.refused(422, "caller_mismatch");
            app.post(path, name).await.refused(422, "caller_mismatch");
            app.post(path, name).header(name, mine).await.replays(&first);
        }
    }
    assert_eq!(app.runs(), PATHS.len() * cases.len());
}

#[tokio::test]
async fn what_changes_between_attempts_does_not() {
    let app = serve(&Idempotency::memory()).await;
    let first_attempt = [
        ("host", "Shop.Example:8443"),
        ("cookie", "_ga=1; session=s; _ga_X1=1; AWSALB=1; mp_1_mixpanel=1"),
        ("x-org", "o"),
        ("authorization", "Bearer t"),
        ("forwarded", "for=192.0.2.1;host=shop.example"),
        ("signature-input", "sig=();created=1;keyid=\"a\""),
        ("traceparent", "00-1-1-01"),
        ("x-stainless-retry-count", "0"),
        ("amz-sdk-request", "attempt=1"),
    ];
    let retry = [
        ("host", "shop.example."),
        ("authorization", "Bearer t"),
        ("x-org", "o"),
        ("cookie", "_ga=2; csrftoken=2"),
        ("cookie", "session=s"),
        ("x-forwarded-for", "192.0.2.2"),
        ("x-forwarded-host", "shop.example:443"),
        ("signature-input", "sig=();created=2;keyid=\"a\""),
        ("user-agent", "curl/8"),
        ("accept-language", "de"),
        ("x-request-id", "2"),
        ("x-b3-traceid", "2"),
        ("x-envoy-attempt-count", "2"),
        ("x-stainless-retry-count", "1"),
        ("x-stripe-client-telemetry", "{}"),
    ];
    for path in PATHS {
        let first = with(app.post(path, "k"), &first_attempt).await.ran(200);
        with(app.post(path, "\"k\""), &retry).await.replays(&first);

        let first = app.post(path, "local").await.ran(200);
        for host in ["localhost:1", "LOCALHOST", "127.0.0.2", "[::1]:80"] {
            app.post(path, "local").header("host", host).await.replays(&first);
        }
    }
    assert_eq!(app.runs(), 2 * PATHS.len());
}

#[tokio::test]
async fn a_mismatch_names_what_was_bound_and_no_value() {
    let app = serve(&Idempotency::memory()).await;
    app.post("/pay", "k").header("api-key", "hunter1").await.ran(200);
    let headers = [("api-key", "hunter2"), ("cookie", "sid=hunter2; _ga=1; hunter2")];
    let refusal = with(app.post("/pay", "k"), &headers).await.refused(422, "caller_mismatch");
    let detail = refusal.json()["detail"].to_string();
    for expected in ["api-key", "cookie sid", "may have succeeded"] {
        assert!(detail.contains(expected), "{detail}");
    }
    assert!(!refusal.text().contains("hunter") && !detail.contains("_ga"), "{detail}");
}

#[tokio::test]
async fn an_application_can_add_to_what_is_ignored() {
    let app = serve(&Idempotency::memory().ignore_header("X-Hop-*").ignore_cookie("seen")).await;
    for path in PATHS {
        let first = app.post(path, "k").header("x-hop-id", "1").await.ran(200);
        let retry = [("x-hop-id", "2"), ("cookie", "seen=2")];
        with(app.post(path, "k"), &retry).await.replays(&first);
        app.post(path, "k").header("cookie", "Seen=2").await.refused(422, "caller_mismatch");
    }
}

#[tokio::test]
async fn a_service_with_several_names_can_ignore_the_host() {
    let app = serve(&Idempotency::memory().ignore_header("Host")).await;
    for path in PATHS {
        let first = app.post(path, "k").header("host", "api1.example").await.ran(200);
        app.post(path, "k").header("x-forwarded-host", "api2.example").await.replays(&first);
    }
}
