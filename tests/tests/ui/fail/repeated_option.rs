use idem_runtime::idempotent;

#[idempotent(ttl = "1h", optional, ttl = "2h")]
async fn handler1(_body: String) {}

fn main() {}
