use idem_runtime::{Error, idempotent_fn};

struct Mailer;

#[idempotent_fn(key = id, on_error = retry)]
async fn ship(id: u64, _mailer: &Mailer) -> Result<u64, Error> {
    Ok(id)
}

fn main() {}
