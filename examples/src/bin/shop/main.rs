//! A shop whose orders, payments and refunds are safe to retry.

mod auth;
mod orders;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::{get, post};
use clap::Parser;
use idem_runtime::Idempotency;

/// Serves a small shop whose requests are safe to retry.
#[derive(Parser)]
struct Arguments {
    /// Where idempotency records live, such as redis://127.0.0.1
    #[arg(long, value_name = "URL", default_value = "memory://")]
    store: String,
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let idem = Idempotency::connect(&arguments.store).await?;
    idem.install()?;

    let app = Router::new()
        .route("/orders", post(orders::create))
        .route("/orders/{id}", get(orders::show))
        .route("/orders/{id}/pay", post(orders::pay))
        .route("/orders/{id}/refund", post(orders::refund))
        .with_state(orders::Orders::default());
    let listener = tokio::net::TcpListener::bind(arguments.listen).await?;
    let stop = stop_signal()?;
    print_tour(listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;

    let unfinished = idem.drain(Duration::from_secs(20)).await;
    anyhow::ensure!(unfinished == 0, "stopped with {unfinished} keys unfinished");
    Ok(())
}

fn print_tour(address: SocketAddr) {
    let order = |quantity: u32| {
        format!(
            "curl -i http://{address}/orders -H 'Authorization: Bearer demo-1' \
             -H 'X-Idempotency-Key: order-1' -H 'Content-Type: application/json' \
             -d '{{\"sku\":\"tea\",\"quantity\":{quantity}}}'"
        )
    };
    println!("The shop is at http://{address}\n");
    println!("A first call makes an order:\n{}\n", order(2));
    println!("The same call again is replayed, and makes none:\n{}\n", order(2));
    println!("The same key on another order is refused:\n{}", order(3));
}

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

#[cfg(windows)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { _ = interrupt.recv().await })
}
