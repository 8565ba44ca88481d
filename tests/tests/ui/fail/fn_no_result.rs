use idem_runtime::idempotent_fn;

#[idempotent_fn(key = id, on_error = retry)]
async fn number(id: u64) -> u64 {
    id
}

#[idempotent_fn(key = _id, on_error = retry)]
async fn nothing(_id: u64) {}

fn main() {}
