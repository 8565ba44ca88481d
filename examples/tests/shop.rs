//! The shop, as its users meet it.

use std::process::{Command, Stdio};

use idem_tests::client::Client;
use idem_tests::process::{Process, free_port};

#[tokio::test]
async fn orders_payments_and_refunds_are_safe_to_retry() {
    let port = free_port();
    let mut command = Command::new(env!("CARGO_BIN_EXE_shop"));
    command.args(["--listen", &format!("127.0.0.1:{port}")]).stdout(Stdio::null());
    let mut shop = Process::start(command);
    shop.listens(port).await;
    let client = Client::new(format!("http://127.0.0.1:{port}"));
    let send = |path, user| {
        client
            .keyless(path)
            .header("x-idempotency-key", "k")
            .header("authorization", format!("Bearer demo-{user}"))
    };

    let order = || r#"{"sku":"tea","quantity":2}"#;
    let first = send("/orders", 1).json(order()).await.ran(201);
    send("/orders", 1).json(order()).await.replays(&first);
    assert_eq!(send("/orders", 2).json(order()).await.ran(201).json()["id"], 2);
    for path in ["/orders/1/pay", "/orders/1/refund"] {
        let first = send(path, 1).await.ran(200);
        send(path, 1).await.replays(&first);
    }
    shop.terminate();
    assert!(shop.exit().await.success());
}
