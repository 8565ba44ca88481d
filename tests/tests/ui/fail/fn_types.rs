use idem_runtime::{Error, idempotent_fn};

struct Receipt;

#[idempotent_fn(key = _id, on_error = retry)]
async fn unstorable(_id: u64) -> Result<Receipt, Error> {
    Ok(Receipt)
}

#[idempotent_fn(key = id, on_error = retry)]
async fn unrefusable(id: u64) -> Result<u64, String> {
    Ok(id)
}

fn main() {}
