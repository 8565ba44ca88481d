//! What the attributes must leave as it is: the order in which arguments drop, and deep chains of calls.

use std::sync::{Arc, Mutex};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::routing::post;
use axum::{Extension, Router};
use idem_runtime::{Attempt, Error, Idempotency, Outcome, Recovery, idempotent, idempotent_fn};
use idem_tests::app::App;
use serde::Serialize;

type Dropped = Arc<Mutex<String>>;

/// Adds its name to a list when it is dropped.
#[derive(Serialize)]
struct Noisy<const NAME: char> {
    id: u8,
    #[serde(skip)]
    dropped: Dropped,
}

impl<const NAME: char> Drop for Noisy<NAME> {
    fn drop(&mut self) {
        self.dropped.lock().unwrap().push(NAME);
    }
}

impl<S: Sync, const NAME: char> FromRequestParts<S> for Noisy<NAME> {
    type Rejection = ();

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ()> {
        Ok(noisy(parts.extensions.get().unwrap()))
    }
}

fn noisy<const NAME: char>(dropped: &Dropped) -> Noisy<NAME> {
    Noisy { id: 1, dropped: Arc::clone(dropped) }
}

fn take(dropped: &Dropped) -> String {
    std::mem::take(&mut dropped.lock().unwrap())
}

/// A function that uses its arguments out of order, in part, and not at all.
macro_rules! function {
    ($a:ident, $c:ident, $(#[$attribute:meta])?) => {{
        $(#[$attribute])?
        async fn function(
            $a: Noisy<'a'>,
            _: Noisy<'b'>,
            mut $c: Noisy<'c'>,
            (_, _e): (Noisy<'d'>, Noisy<'e'>),
            Noisy { id, .. }: Noisy<'f'>,
            _g: Noisy<'g'>,
        ) -> Result<u8, Error> {
            $c.id += id;
            let _local = noisy::<'L'>(&$c.dropped);
            tokio::task::yield_now().await;
            Ok($a.id)
        }
        function
    }};
}

#[tokio::test]
async fn a_functions_arguments_drop_as_without_the_attribute() {
    let dropped = &Dropped::default();
    macro_rules! order {
        ($function:expr) => {{
            let pair = (noisy(dropped), noisy(dropped));
            $function(
                noisy(dropped),
                noisy(dropped),
                noisy(dropped),
                pair,
                noisy(dropped),
                noisy(dropped),
            )
            .await
            .unwrap();
            take(dropped)
        }};
    }
    let expected = order!(function!(a, c,));
    assert_eq!(expected, "Lgfedcba");
    let plain = function!(a, c, #[idempotent_fn(key = c.id, on_error = retry, name = "plain")]);
    let recovered = function!(a, c, #[idempotent_fn(key = c.id, on_error = retry, name = "recovered", on_crash = recover(look(&a)))]);
    fn look(_: &Noisy<'a'>) -> Recovery<Result<u8, Error>> {
        Recovery::Run
    }
    let calls = async {
        assert_eq!([order!(plain), order!(recovered)], [&*expected; 2]);
        // On a replay no pattern is bound, so a tuple drops from its first member.
        assert_eq!([order!(plain), order!(recovered)], ["gfdecba"; 2]);
    };
    Idempotency::memory().scope(calls).await;
}

#[tokio::test]
async fn a_handlers_arguments_drop_as_without_the_attribute() {
    #[idempotent(scope = b.id)]
    async fn pay(a: Noisy<'a'>, b: Noisy<'b'>, _: Noisy<'c'>, d: Noisy<'d'>) -> String {
        let _local = noisy::<'L'>(&a.dropped);
        d.id.to_string()
    }
    let dropped = Dropped::default();
    let router = Router::new().route("/pay", post(pay)).layer(Extension(Arc::clone(&dropped)));
    let app = App::serve(&Idempotency::memory(), router).await;
    let first = app.post("/pay", "k").await.ran(200);
    assert_eq!(take(&dropped), "Ldcba");
    app.post("/pay", "k").await.replays(&first);
    assert_eq!(take(&dropped), "dcba");
}

#[tokio::test]
async fn an_option_may_consume_or_keep_an_argument() {
    #[derive(Serialize)]
    struct Message {
        id: Option<String>,
        text: String,
    }
    #[idempotent_fn(key = message.id.unwrap_or_default(), on_error = retry_if(|error| retried.contains(&error.code())))]
    async fn consume(message: Message, retried: Vec<&str>) -> Result<String, Error> {
        Ok(message.text)
    }
    let message = Message { id: Some("1".into()), text: "hi".into() };
    assert_eq!(Idempotency::memory().scope(consume(message, Vec::new())).await.unwrap(), "hi");
}

/// Each function calls the next, and has a result type of its own.
macro_rules! chain {
    ($last:ident) => {
        async fn $last(_: &str) -> Result<(u8,), Error> {
            Ok((0,))
        }
    };
    ($first:ident $next:ident $($rest:ident)*) => {
        chain!($next $($rest)*);

        mod $first {
            #[derive(serde::Deserialize, serde::Serialize)]
            pub struct Depth(pub u8, pub String);
        }

        #[idempotent_fn(key = key, on_error = retry)]
        async fn $first(key: &str) -> Result<$first::Depth, Error> {
            Ok($first::Depth($next(key).await?.0 + 1, key.to_owned()))
        }
    };
}

chain!(f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 f12 f13 f14 f15 f16 f17 f18 f19 f20 f21 f22 f23 f24 end);

#[tokio::test]
async fn twenty_four_nested_functions_can_be_spawned() {
    // It is enough that this compiles. Run here, it would have no store.
    let _spawn = || tokio::spawn(async { f1("k").await });
    assert_eq!(Idempotency::memory().scope(f1("k")).await.unwrap().0, 24);
}

/// The release stored its records under these names.
#[tokio::test]
async fn functions_inside_others_keep_their_own_operations() {
    #[idempotent_fn(key = id, on_error = retry)]
    async fn run(id: u8) -> Result<[u8; 2], Error> {
        struct Other;
        impl Other {
            #[idempotent_fn(key = id, on_error = retry)]
            async fn run(id: u8) -> Result<u8, Error> {
                Ok(id + 10)
            }
        }
        #[idempotent_fn(key = id, on_error = retry)]
        async fn inner(id: u8, attempt: Attempt) -> Result<u8, Error> {
            #[idempotent_fn(key = id, on_error = retry)]
            async fn innermost(id: u8) -> Result<u8, Error> {
                Ok(id + 20)
            }
            innermost(id * attempt.number() as u8).await
        }
        Ok([Other::run(id).await?, inner(id).await?])
    }
    let idem = Idempotency::memory();
    assert_eq!(idem.scope(run(1)).await.unwrap(), [11, 21]);

    let body = "::{{closure}}".repeat(4);
    let outer = format!(
        "{}::functions_inside_others_keep_their_own_operations::{{{{closure}}}}::run",
        module_path!()
    );
    for (name, result) in [("Other::run".to_owned(), 11), (format!("inner{body}::innermost"), 21)] {
        let operation = idem.operation(format!("{outer}{body}::{name}")).fingerprint(&1);
        assert_eq!(operation.once(&1, async { 0 }).await.unwrap(), Outcome::Replayed(result));
    }
}

/// It is enough that these compile.
#[expect(dead_code, non_camel_case_types)]
#[deny(unused_mut, non_snake_case)]
mod unusual {
    use axum::extract::Path;
    use idem_runtime::{Error, idempotent, idempotent_fn};

    /// As a schema's `use orders::dsl::*` brings in.
    struct id;
    struct payload;

    #[idempotent_fn(key = order, on_error = retry)]
    async fn linted(
        #[allow(unused_mut)] mut order: u8,
        #[expect(non_snake_case)] unitPrice: u8,
    ) -> Result<u8, Error> {
        Ok(order * unitPrice)
    }

    #[idempotent(key = format!("{number:0width$} {type}"))]
    async fn formatted(Path(number): Path<u8>, Path(width): Path<usize>, r#type: String) {}
}
