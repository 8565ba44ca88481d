use idem_runtime::idempotent;

#[idempotent(on_error = ignore)]
async fn handler1(_body: String) {}

#[idempotent(on_crash = "retry")]
async fn handler2(_body: String) {}

#[idempotent(optional = true)]
async fn handler3(_body: String) {}

#[idempotent(ttl)]
async fn handler4(_body: String) {}

#[idempotent(name = "")]
async fn handler5(_body: String) {}

#[idempotent(scope = "global")]
async fn handler6(_body: String) {}

#[idempotent(crate = "idem")]
async fn handler7(_body: String) {}

fn main() {}
