use idem_runtime::idempotent;

#[idempotent(tll = "30m")]
async fn handler1(_body: String) {}

#[idempotent(expires_after = "30m")]
async fn handler2(_body: String) {}

fn main() {}
