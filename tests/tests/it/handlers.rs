//! The attribute takes any handler that axum takes, and each is protected.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::extract::{FromRef, FromRequestParts, Query, State};
use axum::http::{Method, StatusCode, request::Parts};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, post};
use axum::{Extension, Json};
use idem_runtime::{CallerBlind, Idempotency, idempotent};
use idem_tests::app::{App, World};
use serde::Deserialize;

use crate::{Counted, pay, settle};

/// Asserts that `handler` answers `expected`, and replays it.
async fn protects(handler: MethodRouter<World>, expected: &str) {
    let app = App::serve(&Idempotency::memory(), pay(handler)).await;
    let send = || app.post("/pay?x=5&y=6", "k").json(r#"{"x":1,"y":2}"#);
    let first = send().await.ran(200);
    assert_eq!(send().await.replays(&first).text(), expected);
    assert!(app.runs() <= 1);
}

#[derive(Debug, Deserialize)]
struct Point {
    x: u8,
    y: u8,
}

struct Blind;

impl CallerBlind for Blind {}

impl Blind {
    #[idempotent]
    async fn by_value(self, Json(point): Json<Point>) -> String {
        let Self = self;
        point.y.to_string()
    }
}

impl<S: Sync> FromRequestParts<S> for Blind {
    type Rejection = StatusCode;

    async fn from_request_parts(_: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        Ok(Self)
    }
}

#[tokio::test]
async fn no_arguments_or_sixteen() {
    type M = Method;
    #[idempotent]
    async fn none() {}
    #[idempotent]
    #[expect(clippy::too_many_arguments)]
    async fn sixteen(
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: Blind,
        (world, method): (Counted, M),
        point: Option<Json<Point>>,
    ) -> String {
        format!("{} {method} {}", world.effect().await, point.unwrap().x)
    }
    protects(post(none), "").await;
    protects(post(sixteen), "1 POST 1").await;
}

#[tokio::test]
async fn patterns_and_conditional_arguments() {
    #[idempotent(key = format!("{x}"))]
    async fn patterns(
        #[cfg(false)] missing: Missing,
        Query(Point { ref y, .. }): Query<Point>,
        mut _world: Counted,
        #[cfg(test)] Json(Point { mut x, .. }): Json<Point>,
        #[cfg(false)] body: String,
    ) -> String {
        x += y;
        x.to_string()
    }
    #[idempotent]
    async fn none_left(#[cfg(false)] body: String) -> &'static str {
        "none"
    }
    protects(post(patterns), "7").await;
    protects(post(none_left), "none").await;
}

#[tokio::test]
async fn return_types_infer_as_without_the_attribute() {
    struct Failure;
    impl<E: std::error::Error> From<E> for Failure {
        fn from(_: E) -> Self {
            Self
        }
    }
    impl IntoResponse for Failure {
        fn into_response(self) -> axum::response::Response {
            StatusCode::BAD_REQUEST.into_response()
        }
    }
    #[idempotent(on_error = retry)]
    async fn early(Json(point): Json<Point>) -> Result<impl IntoResponse, Failure> {
        if point.x == "1".parse::<u8>()? {
            return Ok("early");
        }
        Ok("late")
    }

    trait Page {}
    impl Page for u8 {}
    impl Page for std::rc::Rc<u8> {}
    impl IntoResponse for Box<dyn Page> {
        fn into_response(self) -> axum::response::Response {
            "page".into_response()
        }
    }
    #[idempotent(on_error = retry)]
    async fn coerced(Json(point): Json<Point>) -> Box<dyn Page> {
        if point.x == 0 {
            return Box::new(point.x);
        }
        Box::new(std::rc::Rc::new(point.y))
    }
    protects(post(early), "early").await;
    protects(post(coerced), "page").await;
}

#[tokio::test]
async fn generics_and_associated_functions() {
    /// Its futures are not declared `Send`, which axum allows.
    trait Ledger {
        async fn post(&self) -> usize;
    }
    impl Ledger for World {
        async fn post(&self) -> usize {
            self.effect().await
        }
    }
    #[idempotent]
    async fn generic<L, const ADD: usize>(State(ledger): State<L>) -> String
    where
        L: Ledger,
    {
        (ledger.post().await + ADD).to_string()
    }

    struct Api<L>(L);
    impl<L: Ledger + FromRef<World>> Api<L> {
        const NAME: &str = "api";

        #[idempotent]
        async fn pay(State(ledger): State<L>) -> String {
            format!("{} {}", Self::NAME, Self(ledger).0.post().await)
        }
    }
    protects(post(generic::<World, 2>), "3").await;
    protects(post(Api::<World>::pay), "api 1").await;
    protects(post(Blind::by_value), "2").await;
}

#[tokio::test]
async fn no_name_clashes() {
    mod shadowed {
        #![allow(dead_code)]
        mod axum {}
        mod std {}
        mod idem_runtime {}
        struct Some;
        struct None;
        struct Ok;
        struct Box;
        trait Future {}

        #[::idem_runtime::idempotent(on_error = retry, scope = key.as_str())]
        pub async fn handler(key: super::Method, store: super::Counted, request: String) -> String {
            let __idem_head = key;
            let __idem_attempt = store.effect().await;
            format!("{__idem_head} {__idem_attempt} {}", request.len())
        }
    }
    mod facade {
        pub use idem_runtime as inner;
    }
    macro_rules! define {
        ($name:ident, $ttl:literal, $key:expr, $argument:pat, $ty:ty, $body:block) => {
            #[idempotent(ttl = $ttl, key = $key, crate = facade::inner)]
            #[inline]
            async fn $name($argument: $ty) -> String $body
        };
    }
    define!(by_key, "1h", point.x, Json(point), Json<Point>, { point.y.to_string() });
    define!(by_header, "1h", header("Idempotency-Key"), _, Method, { String::new() });

    protects(post(shadowed::handler), "POST 1 13").await;
    protects(post(by_key), "2").await;
    protects(post(by_header), "").await;
}

#[tokio::test]
async fn other_attributes_above_or_below() {
    macro_rules! under {
        ($(#[$attribute:meta])*) => {{
            $(#[$attribute])*
            async fn handler(State(world): State<World>, Json(point): Json<Point>) -> Result<impl IntoResponse, StatusCode> {
                Ok(format!("{} {}", world.effect().await, point.x))
            }
            protects(post(handler), "1 1").await;
        }};
    }
    under!(#[idempotent] #[tracing::instrument(skip_all)]);
    under!(#[tracing::instrument] #[idempotent]);
    under!(#[idempotent] #[axum::debug_handler]);
    under!(#[axum::debug_handler] #[idempotent]);
    under!(#[idempotent] #[axum::debug_handler] #[tracing::instrument]);

    #[idempotent]
    #[tracing::instrument(skip(world), fields(x = point.x))]
    async fn named(State(world): State<World>, Json(point): Json<Point>) -> String {
        format!("{} {}", world.effect().await, point.x)
    }
    protects(post(named), "1 1").await;

    #[idempotent]
    #[axum::debug_handler]
    async fn only_state(State(_): State<World>) {}
    #[idempotent]
    #[axum::debug_handler]
    async fn supplied(State(_): State<World>, _: idem_runtime::Attempt, _: String) {}
    protects(post(only_state), "").await;
    protects(post(supplied), "").await;
}

#[tokio::test]
async fn expressions_run_once_and_unnamed_guards_outlive_a_hang_up() {
    static EVALUATED: AtomicUsize = AtomicUsize::new(0);
    #[idempotent(key = { EVALUATED.fetch_add(1, SeqCst); &key }, scope = global)]
    async fn handler(_: Extension<Arc<()>>, world: Counted, key: String) -> String {
        world.effect().await;
        key
    }
    let guard = Arc::new(());
    let idem = Idempotency::memory();
    let weak = Arc::downgrade(&guard);
    let insert = axum::middleware::map_request(move |mut request: axum::extract::Request| {
        request.extensions_mut().insert(weak.upgrade().unwrap());
        async { request }
    });
    let app = App::serve(&idem, pay(post(handler)).layer(insert)).await;
    app.world.hold(1);
    let first = app.keyless("/pay").json("k").spawn();
    app.world.started(1).await;
    first.abort();
    app.has_requests(0).await;
    assert_eq!((Arc::strong_count(&guard), EVALUATED.load(SeqCst)), (2, 1));
    app.world.release();
    settle(&idem).await;
    assert_eq!(Arc::strong_count(&guard), 1);
}

#[tokio::test]
async fn the_store_option_beats_the_layer() {
    #[idempotent(store = own, scope = global)]
    async fn handler(world: Counted, Extension(own): Extension<Arc<Idempotency>>) -> String {
        world.effect().await.to_string()
    }
    let router = pay(post(handler)).layer(Extension(Arc::new(Idempotency::memory())));
    let app = App::serve(&Idempotency::memory(), router).await;
    let first = app.post("/pay", "k").await.ran(200);
    app.twin(&Idempotency::memory()).await.post("/pay", "k").await.replays(&first);
}
