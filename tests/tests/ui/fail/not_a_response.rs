use idem_runtime::idempotent;

struct Receipt;

#[idempotent]
async fn handler() -> Receipt {
    Receipt
}

fn main() {}
