use idem_runtime::idempotent;

#[idempotent(scope = global)]
async fn handler(global: String) -> String {
    global
}

fn main() {}
