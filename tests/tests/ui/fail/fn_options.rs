use idem_runtime::{Error, idempotent_fn};

#[idempotent_fn(key = id)]
async fn no_on_error(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[idempotent_fn(on_error = retry)]
async fn no_key(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[idempotent_fn(key = header("Key"), on_error = retry)]
async fn header(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[idempotent_fn(key = id, on_error = retry, scope = credentials)]
async fn credentials(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[idempotent_fn(key = id, on_error = retry, accept_after = "1s")]
async fn accept(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[idempotent_fn(key = token(id), on_error = retry)]
async fn token(id: u64) -> Result<u64, Error> {
    Ok(id)
}

fn main() {}
