use axum::extract::{Json as Body, State};
use idem_runtime::idempotent;

type App = State<u8>;

#[idempotent]
async fn aliased(_: App, _: Result<Body<u8>, axum::extract::rejection::JsonRejection>) {}

#[idempotent(scope = &credentials)]
async fn named_like_a_keyword(credentials: String) {}

fn main() {
    let _: axum::routing::MethodRouter<u8> = axum::routing::post(aliased).put(named_like_a_keyword);
}
