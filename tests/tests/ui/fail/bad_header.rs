use idem_runtime::idempotent;

#[idempotent(key = header("Idempotency Key"))]
async fn handler1(_body: String) {}

#[idempotent(key = header(NAME))]
async fn handler2(_body: String) {}

fn main() {}
