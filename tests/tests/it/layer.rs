//! The layer that protects whole routers.

use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use futures_util::future::join_all;
use idem_runtime::Idempotency;
use idem_runtime::http::{Callers, ProtectLayer};
use idem_runtime::store::MemoryStore;
use idem_tests::app::{App, World};
use idem_tests::hooked::{Fate, Hooked};
use idem_tests::until;
use tower::Service;

use crate::{Counted, counted, pay, plain, settle};

async fn serve(layer: impl FnOnce(&Idempotency) -> ProtectLayer) -> (Idempotency, App) {
    let idem = Idempotency::memory();
    let own = Router::new().route("/own", counted!(fingerprint = none, scope = global));
    let app = App::serve(&idem, pay(any(plain)).merge(own).route_layer(layer(&idem))).await;
    (idem, app)
}

#[tokio::test(flavor = "multi_thread")]
async fn it_gives_every_unsafe_method_the_contract() {
    let (_, app) = serve(|idem| idem.protect(Callers::credentials())).await;
    for method in [Method::POST, Method::PUT, Method::PATCH, Method::DELETE] {
        let send = |body| app.post("/pay", "k").method(method.clone()).json(body);
        let replies = join_all((0..50).map(|_| send("[1]").spawn())).await;
        let first =
            replies.into_iter().map(Result::unwrap).find(|reply| !reply.is_replay()).unwrap();
        send("[ 1 ]").await.replays(&first);
        send("[2]").await.refused(422, "key_reused");
        send("[1]").header("cookie", "a=1").await.refused(422, "caller_mismatch");
    }
    app.keyless("/pay").await.refused(400, "key_missing");
    assert_eq!(app.runs(), 4);
    assert_ne!(app.get("/pay").await.body, app.get("/pay").await.body);
    for _ in 0..2 {
        app.post("/pay", "p").json("panic").await.refused(500, "outcome_unknown");
    }
    assert_eq!(app.runs(), 7);
}

#[tokio::test]
async fn a_hang_up_cannot_cancel_it() {
    let (_, app) = serve(|idem| idem.protect(Callers::global())).await;
    app.hang_up_on_first_run("/pay", "k").await;
    assert_eq!((app.post("/pay", "k").await.text(), app.runs()), ("1", 1));
}

#[tokio::test]
async fn scopes_and_optional_keys() {
    let user = || {
        Callers::by(|request| request.headers.get("x-user").map(|user| user.as_bytes().to_vec()))
    };
    let (_, app) =
        serve(|idem| idem.protect(user()).header("x-key".parse().unwrap()).optional()).await;
    let send = |user| app.keyless("/pay").header("x-key", "k").header("x-user", user);
    let first = send("a").await.ran(200);
    send("b").await.ran(200);
    send("a").header("authorization", "refreshed").await.replays(&first);
    app.keyless("/pay").await.ran(200);
    app.keyless("/pay").await.ran(200);
    assert_eq!(app.runs(), 4);
}

#[tokio::test]
async fn a_handler_with_the_attribute_is_protected_once_by_its_own_options() {
    let (idem, app) = serve(|idem| idem.protect(Callers::credentials())).await;
    app.world.hold(1);
    let first = app.post("/own", "k").json(1).spawn();
    app.world.started(1).await;
    app.world.release();
    let first = first.await.unwrap().ran(200);
    for body in 1..4 {
        settle(&idem).await;
        app.post("/own", "k")
            .json(body)
            .header("cookie", format!("a={body}"))
            .await
            .replays(&first);
    }
    settle(&idem).await;
    let records = idem.scan().next_page().await.unwrap().unwrap();
    let results = records.iter().filter(|record| record.state != idem_runtime::admin::State::Free);
    assert_eq!((app.runs(), results.count()), (1, 1));
}

#[tokio::test]
async fn it_does_not_record_the_rejections_of_a_handler_with_the_attribute() {
    #[idem_runtime::idempotent]
    async fn own(_: idem_runtime::http::IfMatch, _: String) {}
    let idem = Idempotency::memory();
    let app = App::serve(&idem, pay(any(own)).layer(idem.protect(Callers::global()))).await;
    app.post("/pay", "k").await.refused(428, "version_required");
    app.post("/pay", "k").header("if-match", "1").await.ran(200);
}

#[tokio::test]
async fn a_handler_that_forwards_to_one_with_the_attribute_stays_protected() {
    async fn forward(world: Counted, request: Request) -> Response {
        world.effect().await;
        pay(counted!()).with_state(world.0).call(request).await.into_response()
    }
    let idem = Idempotency::memory();
    let router = pay(any(forward)).route_layer(idem.protect(Callers::global()));
    let app = App::serve(&idem, router).await;
    let first = app.post("/pay", "k").await.ran(200);
    settle(&idem).await;
    app.post("/pay", "k").await.replays(&first);
    assert_eq!(app.runs(), 2, "each of the two bodies runs once");
}

#[tokio::test]
async fn a_nested_service_is_protected_by_its_own_options() {
    let idem = Idempotency::memory();
    let world = World::default();
    let own = Router::new().route("/", counted!()).route("/one", counted!());
    let router = Router::new().nest_service("/orders", own.with_state(world));
    let app = App::serve(&idem, router.route_layer(idem.protect(Callers::global()))).await;
    for path in ["/orders", "/orders/", "/orders/one"] {
        app.post(path, path).header("cookie", "user=a").await.ran(200);
        app.post(path, path).header("cookie", "user=b").await.refused(422, "caller_mismatch");
    }
}

/// With one thread and no socket, the retry comes before any background work.
#[tokio::test]
async fn a_rejected_request_can_be_corrected_at_once() {
    #[idem_runtime::idempotent]
    async fn own(_: axum::Json<u8>) {}
    let layer = Idempotency::memory().protect(Callers::global());
    let mut router = pay(any(own)).layer(layer).with_state(World::default());
    for (body, status) in [("", 400), ("1", 200)] {
        let request = axum::http::Request::post("/pay").header("idempotency-key", "k");
        let request = request.header("content-type", "application/json").body(body.to_owned());
        assert_eq!(router.call(request.unwrap()).await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn whatever_is_optional_inside_it_leaves_a_request_without_that_key_to_it() {
    let idem = Idempotency::memory();
    let inner = idem.protect(Callers::global()).header("x-key".parse().unwrap()).optional();
    let router = pay(any(plain).layer(inner))
        .route("/own", counted!(optional, key = header("x-key")))
        .route("/locked", counted!(optional, key = header("x-key"), lock = "stock"));
    let app = App::serve(&idem, router.route_layer(idem.protect(Callers::global()))).await;
    for path in ["/pay", "/own", "/locked"] {
        let first = app.post(path, "k").await.ran(200);
        app.post(path, "k").await.replays(&first);

        let first = app.post(path, "outer 1").header("x-key", "inner").await.ran(200);
        app.post(path, "outer 2").header("x-key", "inner").await.replays(&first);
    }
    assert_eq!(app.runs(), 6);
}

#[tokio::test]
async fn no_rejection_of_a_handler_with_the_attribute_uses_a_key() {
    use idem_runtime::http::IfMatch;
    #[idem_runtime::idempotent]
    #[axum::debug_handler]
    async fn debugged(_: IfMatch, _: idem_runtime::Attempt, _: String) {}
    #[idem_runtime::idempotent]
    async fn conditional(#[cfg(false)] _: Method, _: IfMatch, _: String) {}
    #[idem_runtime::idempotent(optional)]
    async fn optional(_: IfMatch, _: String) {}

    for handler in [any(debugged), any(conditional), any(optional)] {
        let idem = Idempotency::memory();
        let app = App::serve(&idem, pay(handler).layer(idem.protect(Callers::global()))).await;
        app.post("/pay", "k").await.refused(428, "version_required");
        app.post("/pay", "k").header("if-match", "1").await.ran(200);
    }
}

#[tokio::test]
async fn its_refusal_of_a_large_request_names_its_limit() {
    let idem = Idempotency::memory();
    let route = any(plain).layer(axum::extract::DefaultBodyLimit::max(50 << 20));
    let app = App::serve(&idem, pay(route.clone()).layer(idem.protect(Callers::global()))).await;
    let large = app.post("/pay", "k").body("a/b", vec![b'x'; (2 << 20) + 1]);
    let refusal = large.await.refused(413, "too_large");
    assert!(refusal.text().contains("2097152") && refusal.text().contains("max_body"));
    assert_eq!(app.runs(), 0);

    let app =
        App::serve(&idem, pay(route).layer(idem.protect(Callers::global()).max_body(3 << 20)))
            .await;
    let send = |size| app.post("/pay", "k").body("a/b", vec![b'x'; size]);
    assert!(send((3 << 20) + 1).await.refused(413, "too_large").text().contains("3145728"));
    send(3 << 20).await.ran(200);
}

#[tokio::test]
async fn a_handler_with_the_attribute_starts_only_once_the_store_has_the_withdrawal() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = App::serve(&idem, pay(counted!()).layer(idem.protect(Callers::global()))).await;
    store.cut_after_claim();
    app.post("/pay", "k").await.refused(503, "store_unavailable");
    assert_eq!(app.runs(), 0);
    store.heal();
    settle(&idem).await;
    app.post("/pay", "k").await.ran(200);
}

#[tokio::test]
async fn its_own_claim_does_not_refuse_what_the_attribute_would_take() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    let route = counted!(fingerprint = none);
    let app = App::serve(&idem, pay(route).layer(idem.protect(Callers::global()))).await;
    // The first request's withdrawal is held up until the second has met its claim.
    let (met, meeting) = tokio::sync::oneshot::channel::<()>();
    let mut meeting = Some(meeting);
    store.on_write(move |write| match meeting.take_if(|_| !write.claim) {
        Some(meeting) => Fate::After(Box::pin(async { meeting.await.unwrap() })),
        None => Fate::Pass,
    });
    let first = app.post("/pay", "k").json(1).spawn();
    until("the withdrawal", async || store.calls() == 2).await;
    let second = app.post("/pay", "k").json(2).spawn();
    until("the second request", async || store.calls() > 2 || second.is_finished()).await;
    met.send(()).unwrap();
    assert_eq!([first.await.unwrap().text(), second.await.unwrap().text()], ["1", "1"]);
}

#[tokio::test]
async fn neither_a_panic_nor_a_refusal_before_an_annotated_body_uses_its_key() {
    #[idem_runtime::idempotent(scope = body.parse::<u8>().expect("this is meant to panic"))]
    async fn scoped(body: String) {}
    let idem = Idempotency::memory();
    let locked = counted!(optional, key = header("x-key"), lock = "stock", wait = "0s");
    let router = pay(any(scoped)).route("/locked", locked).layer(idem.protect(Callers::global()));
    let app = App::serve(&idem, router).await;
    app.post("/pay", "k").await.ran(500);
    app.post("/pay", "k").json(1).await.ran(200);

    let while_held = async |_| app.post("/locked", "k").await.refused(409, "locked");
    idem.lock("stock").run(while_held).await.unwrap();
    app.post("/locked", "k").await.ran(200);
}

#[tokio::test]
async fn the_nearest_store_serves_a_handler_under_it() {
    let (nearest, idem) = Hooked::over(MemoryStore::new());
    let layers = (idem, Idempotency::memory().protect(Callers::global()));
    let app = App::serve(&Idempotency::memory(), pay(counted!()).layer(layers)).await;
    app.post("/pay", "k").await.ran(200);
    assert_eq!(nearest.calls(), 2);
}

#[tokio::test]
async fn a_body_that_waits_for_its_lock_past_a_timeout_does_not_run_under_a_freed_key() {
    let timeout = axum::middleware::from_fn(async |request, next: axum::middleware::Next| {
        let limit = std::time::Duration::from_millis(10);
        let response = tokio::time::timeout(limit, next.run(request)).await;
        response.map_err(|_| axum::http::StatusCode::GATEWAY_TIMEOUT)
    });
    let idem = Idempotency::memory();
    let locked = counted!(optional, key = header("x-key"), lock = "stock", wait = "1h");
    let app =
        App::serve(&idem, pay(locked).layer(timeout).layer(idem.protect(Callers::global()))).await;
    idem.lock("stock").run(async |_| app.post("/pay", "k").await.ran(504)).await.unwrap();
    // The waiter is ahead in the lock's queue.
    idem.lock("stock").run(async |_| ()).await.unwrap();
    app.post("/pay", "k").await;
    settle(&idem).await;
    assert_eq!(app.runs(), 1);
}
