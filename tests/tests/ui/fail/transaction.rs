use idem_runtime::idempotent;
use sqlx::PgConnection;

#[idempotent(transaction = _tx)]
async fn no_result(_tx: &mut PgConnection) -> String {
    String::new()
}

#[idempotent(transaction = tx)]
async fn no_argument() -> Result<(), ()> {
    Ok(())
}

#[idempotent(transaction = _tx)]
async fn by_value(_tx: PgConnection) -> Result<(), ()> {
    Ok(())
}

#[idempotent(transaction = _tx)]
async fn no_connection(_tx: &mut String) -> Result<(), ()> {
    Ok(())
}

#[idempotent(transaction = _tx, on_error = replay)]
async fn replays(_tx: &mut PgConnection) -> Result<(), ()> {
    Ok(())
}

fn main() {}
