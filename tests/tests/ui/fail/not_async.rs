use idem_runtime::idempotent;

#[idempotent]
fn handler() {}

fn main() {}
