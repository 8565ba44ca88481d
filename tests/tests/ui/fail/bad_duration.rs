use idem_runtime::idempotent;

#[idempotent(ttl = "30M")]
async fn handler1(_body: String) {}

#[idempotent(ttl = 30)]
async fn handler2(_body: String) {}

#[idempotent(wait = "1.5s")]
async fn handler3(_body: String) {}

#[idempotent(ttl = "99999d")]
async fn handler4(_body: String) {}

fn main() {}
