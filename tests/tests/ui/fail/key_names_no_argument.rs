use idem_runtime::idempotent;

#[idempotent(key = ordre.len())]
async fn misspelled(order: String) -> String {
    order
}

#[idempotent(key = "X-Idempotency-Key")]
async fn constant() {}

fn main() {}
