use idem_runtime::idempotent;

#[idempotent(ttl = "0s")]
async fn handler1(_body: String) {}

#[idempotent(lease = "0ms")]
async fn handler2(_body: String) {}

fn main() {}
