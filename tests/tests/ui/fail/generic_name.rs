use idem_runtime::idempotent;

#[idempotent(name = "pay")]
async fn pay<Provider>() {}

fn main() {}
