//! The attributes of idem. Depend on `idem-runtime`, which re-exports them.
//!
//! Each attribute parses (`options`, `item`), validates (`valid`), and then expands to one call
//! into the runtime. The expansion cannot fail, and knows no store.

mod arguments;
mod attribute;
mod expand;
mod function;
mod handler;
mod item;
mod options;
mod valid;

use proc_macro::TokenStream;

use crate::attribute::Attribute;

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
/// | `key` | `header("Name")`, EXPR, `token(either)` | `header("Idempotency-Key")` |
/// | `ttl` | how long a result is kept | `"24h"` |
/// | `scope` | EXPR, `credentials`, `global` | `credentials`, if no extractor can see the caller |
/// | `fingerprint` | EXPR, `none` | the request; without `name`, its host and path always count |
/// | `optional` | a flag: with no key, run unprotected | a key is required |
/// | `wait` | how long a duplicate waits for the original | `"10s"` |
/// | `lease` | how long a silent owner counts as alive | `"10s"` |
/// | `on_error` | `replay`, `retry`, `retry_if(predicate)` | `replay` |
/// | `on_crash` | `refuse`, `retry`, `recover(EXPR)` | `refuse` |
/// | `transaction` | the name of a `&mut` sqlx connection argument, which idem supplies | |
/// | `lock` | EXPR naming a resource that one body at a time may hold | |
/// | `accept_after` | answer 202 if the body is still running by then | |
/// | `name` | a stable name for the operation | the method and route |
/// | `store` | EXPR giving an `Idempotency` | the layer's, the installed or the built-in one |
/// | `crate` | the path to the runtime | `::idem_runtime` |
///
/// EXPR is ordinary Rust over the arguments. Durations are whole numbers of `ms`, `s`, `m`, `h` and
/// `d`, as in `"1h30m"`.
#[proc_macro_attribute]
pub fn idempotent(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Handler, options, item, false)
}

/// Runs an async function's body at most once per key, and returns its result to later calls.
///
/// ```text
/// #[idempotent_fn(key = order.id, on_error = retry, scope = self.tenant)]
/// async fn fulfil(&self, order: &Order) -> Result<Shipment, AppError> { … }
/// ```
///
/// The function returns `Result<T, E>`, with `E: From<idem_runtime::Error>` and a `T` that serde can
/// write and read. It takes the options of `#[idempotent]`, with these differences:
///
/// | option | for a function |
/// |---|---|
/// | `key` | required: EXPR or `token(EXPR)` |
/// | `on_error` | required, but under `transaction`: `retry`, `replay` or `retry_if(predicate)`; `replay` needs an error that serde can store |
/// | `scope` | EXPR or `global`; required with `self` or a type or const parameter, and otherwise `global` by default |
/// | `fingerprint` | by default, every argument but `self` and those that idem supplies |
/// | `name` | by default, the function's full path; give one before you move or rename it |
/// | `accept_after` | not accepted |
///
/// A call that is dropped in its body counts as a crash.
#[proc_macro_attribute]
pub fn idempotent_fn(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Function, options, item, false)
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn idempotent_last(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Handler, options, item, true)
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn idempotent_fn_last(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Function, options, item, true)
}

/// On an error the item is emitted beside it, so that its callers and the editor keep working.
fn expand(
    attribute: Attribute,
    options: TokenStream,
    item: TokenStream,
    is_last: bool,
) -> TokenStream {
    match attribute.expand(options.into(), item.clone().into(), is_last) {
        Ok(expanded) => expanded.into(),
        Err(error) => TokenStream::from_iter([error.into_compile_error().into(), item]),
    }
}

/// Makes property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
