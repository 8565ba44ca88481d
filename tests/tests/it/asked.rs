//! What was asked: where a request went, and what counts as the same request.

use axum::Router;
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::get;
use idem_runtime::store::MemoryStore;
use idem_runtime::{Idempotency, idempotent};
use idem_tests::app::{App, World, serve};
use idem_tests::client::Client;
use tower::ServiceExt;

use crate::{Counted, counted, pay};

async fn client(router: Router) -> Client {
    let port = serve(router.layer(Idempotency::memory())).await;
    Client::new(format!("http://127.0.0.1:{port}"))
}

fn host(request: &Request) -> &str {
    request.headers()["host"].to_str().unwrap()
}

#[tokio::test]
async fn a_router_for_each_host_has_answers_of_its_own() {
    #[idempotent]
    async fn tenant(State(name): State<&'static str>) -> &'static str {
        name
    }
    let by_host = async |request: Request| {
        let name = if host(&request) == "a.example" { "a" } else { "b" };
        Router::new().route("/pay", get(tenant)).with_state(name).oneshot(request).await
    };
    let client = client(Router::new().fallback(by_host)).await;
    let send = |host| client.post("/pay", "k").method(Method::GET).header("host", host);
    assert_eq!(send("a.example").await.text(), "a");
    send("b.example").await.refused(422, "caller_mismatch");
}

#[tokio::test]
async fn services_with_their_own_hosts_share_a_store_and_no_answer() {
    let store = MemoryStore::new();
    let router = pay(counted!(scope = global))
        .route("/none", counted!(scope = global, fingerprint = none))
        .route("/value", counted!(scope = 1 + 1, fingerprint = 7));
    let a = App::serve(&Idempotency::new(store.clone()), router).await;
    let b = a.twin(&Idempotency::new(store)).await;
    for path in ["/pay", "/none", "/value"] {
        let first = a.post(path, "k").header("host", "a.example").await.ran(200);
        b.post(path, "k").header("host", "b.example").await.refused(422, "key_reused");
        b.post(path, "k").header("host", "A.example:81").await.replays(&first);
    }
    assert_eq!(a.runs(), 3);
}

#[tokio::test]
async fn handlers_mounted_apart_share_no_answer_whatever_their_fingerprint() {
    #[idempotent(fingerprint = none)]
    async fn handler(world: Counted) -> String {
        world.effect().await.to_string()
    }
    let world = World::default();
    let service = || handler.with_state(world.clone());
    let router = Router::new().nest_service("/a", service()).nest_service("/b", service());
    let client = client(router).await;
    let first = client.post("/a/pay", "k").await.ran(200);
    client.post("/b/pay", "k").await.refused(422, "key_reused");
    client.post("/a/pay", "k").json("changed").await.replays(&first);
    assert_eq!(world.runs(), 1);
}

#[tokio::test]
async fn a_rewritten_request_counts_as_it_was_routed() {
    let routes = Router::new()
        .route("/pay", counted!(scope = global))
        .route("/none", counted!(scope = global, fingerprint = none))
        .route("/named", counted!(scope = global, name = "pay"));
    let inner = Router::new().nest("/t/{tenant}", routes).with_state(World::default());
    // A gateway may also have put the subdomain in a header, and left no host.
    for header in ["host", "x-subdomain"] {
        let inner = inner.clone();
        let rewrite = async move |mut request: Request| {
            let tenant = request.headers()[header].to_str().unwrap().split('.').next().unwrap();
            *request.uri_mut() = format!("/t/{tenant}{}", request.uri().path()).parse().unwrap();
            inner.oneshot(request).await
        };
        let client = client(Router::new().fallback(rewrite)).await;
        for path in ["/pay", "/none", "/named"] {
            let first = client.post(path, "k").header(header, "a.example").await.ran(200);
            client.post(path, "k").header(header, "b.example").await.refused(422, "key_reused");
            client.post(path, "k").header(header, "a.example").await.replays(&first);
        }
    }
}

#[tokio::test]
async fn a_named_operation_is_the_same_wherever_it_is_served() {
    let named = || counted!(name = "pay", scope = global);
    let router = Router::new().route("/v1/{id}/pay", named()).route("/v2/pay/{order}", named());
    let app = App::serve(&Idempotency::memory(), router).await;
    let first = app.post("/v1/7/pay", "k").header("host", "old.example").await.ran(200);
    app.post("/v2/pay/7", "k").header("host", "new.example").await.replays(&first);
    app.post("/v2/pay/8", "k").await.refused(422, "key_reused");
    app.post("/v2/pay/7?a=1", "k").await.refused(422, "key_reused");
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn preconditions_and_the_content_encoding_count() {
    let router = pay(counted!()).route("/global", counted!(scope = global));
    let app = App::serve(&Idempotency::memory(), router).await;
    let names = ["if-match", "if-none-match", "if-unmodified-since", "content-encoding"];
    for path in ["/pay", "/global"] {
        for name in names {
            let first = app.post(path, name).header(name, "\"2\"").await.ran(200);
            app.post(path, name).header(name, "\"99\"").await.refused(422, "key_reused");
            app.post(path, name).await.refused(422, "key_reused");
            app.post(path, name).header(name, "\"2\"").await.replays(&first);
        }
    }
    assert_eq!(app.runs(), 2 * names.len());
}

#[tokio::test]
async fn numbers_compare_by_their_exact_value() {
    let app = App::serve(&Idempotency::memory(), pay(counted!())).await;
    let send = |key, number| app.post("/pay", key).json(format!(r#"{{"total":{number}}}"#));
    for (number, same, other) in [
        ("19.90", "19.9", "19.09"),
        ("2", "2.0", "20"),
        ("1500", "1.5E+3", "150"),
        ("0.1", "1e-1", "0.10000000000000001"),
    ] {
        let first = send(number, number).await.ran(200);
        send(number, same).await.replays(&first);
        send(number, other).await.refused(422, "key_reused");
    }
    // In a request, as in a merge patch, null says something that absence does not.
    send("null", "null").await.ran(200);
    app.post("/pay", "null").json("{}").await.refused(422, "key_reused");
}

#[tokio::test]
async fn every_parameter_of_a_part_counts() {
    let app = App::serve(&Idempotency::memory(), pay(counted!())).await;
    let send = |name: &str| {
        let disposition = format!("form-data; name=\"f\"; filename*=UTF-8''{name}");
        let body = format!("--a\r\nContent-Disposition: {disposition}\r\n\r\nx\r\n--a--\r\n");
        app.post("/pay", "k").body("multipart/form-data; boundary=a", body)
    };
    let first = send("one").await.ran(200);
    send("two").await.refused(422, "key_reused");
    send("one").await.replays(&first);
}

#[tokio::test]
async fn head_and_get_are_one_operation() {
    let app = App::serve(&Idempotency::memory(), pay(counted!())).await;
    app.post("/pay", "k").method(Method::HEAD).await.ran(200);
    let again = app.post("/pay", "k").method(Method::GET).await;
    assert_eq!((again.is_replay(), again.text(), app.runs()), (true, "1", 1));
}

#[tokio::test]
async fn a_quoted_key_may_have_parameters() {
    let app = App::serve(&Idempotency::memory(), pay(counted!())).await;
    let first = app.post("/pay", "\"k\";a=1").await.ran(200);
    for key in ["k", "\"k\"; b;c=\"x;y\""] {
        app.post("/pay", key).await.replays(&first);
    }
    app.post("/pay", "\"k\";a=1, \"j\"").await.refused(400, "key_invalid");
}

#[tokio::test]
async fn an_empty_key_is_refused_even_where_none_is_needed() {
    let app = App::serve(&Idempotency::memory(), pay(counted!(optional))).await;
    for key in ["", "\"\""] {
        app.post("/pay", key).await.refused(400, "key_missing");
    }
    assert_eq!(app.runs(), 0);
}
