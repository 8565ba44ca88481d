use idem_runtime::{Error, idempotent_fn};

struct Tenant;

impl Tenant {
    #[idempotent_fn(key = id, on_error = retry)]
    async fn invoice(&self, id: u64) -> Result<u64, Error> {
        Ok(id)
    }
}

#[idempotent_fn(key = id, on_error = retry)]
async fn notify<Channel>(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[idempotent_fn(key = id, on_error = retry)]
async fn shard<const NUMBER: u64>(id: u64) -> Result<u64, Error> {
    Ok(id + NUMBER)
}

#[idempotent_fn(key = id, on_error = retry)]
async fn send(id: u64, _channel: &impl serde::Serialize) -> Result<u64, Error> {
    Ok(id)
}

fn main() {}
