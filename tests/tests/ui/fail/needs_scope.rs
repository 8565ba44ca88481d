use idem_runtime::idempotent;

#[idempotent]
async fn extension(_user: axum::Extension<u64>, _body: String) {}

#[idempotent]
async fn headers(_headers: axum::http::HeaderMap) {}

fn main() {}
