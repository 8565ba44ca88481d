use idem_runtime::idempotent;

#[derive(Clone)]
struct App {
    order: Order,
}

#[derive(Clone)]
struct Order;

#[idempotent(key = app.order)]
async fn handler(app: axum::extract::State<App>) {}

fn main() {}
