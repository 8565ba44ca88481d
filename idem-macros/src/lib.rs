//! The attributes of idem. Depend on `idem-runtime`, which re-exports them.
//!
//! Each attribute parses (`options`, `function`), validates (`valid`), and then expands to one call
//! into the runtime. The expansion cannot fail, and knows no store.

mod duration;
mod expand;
mod function;
mod handler;
mod options;
mod valid;

use proc_macro::TokenStream;

/// Runs an axum handler's body at most once per key, and replays its response to retries.
///
/// ```text
/// #[idempotent(key = header("X-Idempotency-Key"), ttl = "30m", scope = user.id)]
/// async fn pay(user: User, Json(order): Json<Order>) -> Result<Json<Receipt>, AppError> { … }
/// ```
///
/// The extractors run on every request. Checks inside the body are skipped on a replay.
///
/// | option | values | default |
/// |---|---|---|
/// | `key` | `header("Name")`, EXPR | `header("Idempotency-Key")` |
/// | `ttl` | how long a result is kept | `"24h"` |
/// | `scope` | EXPR, `credentials`, `global` | `credentials`, if no extractor can see the caller |
/// | `fingerprint` | EXPR, `none` | the request |
/// | `optional` | a flag: with no key, run unprotected | a key is required |
/// | `wait` | how long a duplicate waits for the original | `"10s"` |
/// | `lease` | how long a silent owner counts as alive | `"10s"` |
/// | `on_error` | `replay`, `retry`, `retry_if(predicate)` | `replay` |
/// | `on_crash` | `refuse`, `retry`, `recover(EXPR)` | `refuse` |
/// | `name` | a stable name for the operation | the method and route |
/// | `store` | EXPR giving an `Idempotency` | the layer's, the installed or the built-in one |
/// | `crate` | the path to the runtime | `::idem_runtime` |
///
/// EXPR is ordinary Rust over the arguments. Durations are whole numbers of `ms`, `s`, `m`, `h` and
/// `d`, as in `"1h30m"`.
#[proc_macro_attribute]
pub fn idempotent(options: TokenStream, item: TokenStream) -> TokenStream {
    or_unchanged(handler::go_last(options.into(), item.clone().into()), item)
}

/// `#[idempotent]`, once the function's other attributes have had their turn.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn idempotent_last(options: TokenStream, item: TokenStream) -> TokenStream {
    or_unchanged(handler::expand(options.into(), item.clone().into()), item)
}

/// On an error the item is emitted beside it, so that its callers and the editor keep working.
fn or_unchanged(expanded: syn::Result<proc_macro2::TokenStream>, item: TokenStream) -> TokenStream {
    expanded.map_or_else(
        |error| TokenStream::from_iter([error.into_compile_error().into(), item]),
        Into::into,
    )
}

/// Makes property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
