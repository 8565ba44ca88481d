use idem_runtime::idempotent;

#[idempotent]
#[idempotent(ttl = "1h")]
async fn handler() {}

fn main() {}
