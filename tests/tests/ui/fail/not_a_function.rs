use idem_runtime::idempotent;

#[idempotent]
struct Payment;

trait Api {
    #[idempotent]
    async fn pay();
}

fn main() {}
