//! A shop whose requests are safe to retry, with each of idem's guards where it belongs.

mod auth;
mod callback;
mod checkout;
mod data;
mod orders;
mod products;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::{get, post};
use clap::Parser;
use idem_runtime::Idempotency;
use idem_runtime::store::SqlStore;
use metrics_exporter_prometheus::PrometheusBuilder;

/// Serves a small shop whose requests are safe to retry.
#[derive(Parser)]
struct Arguments {
    /// The shop's data: sqlite://FILE or postgres://… [default: a SQLite file in the temporary folder]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// Where records live, but for those of transactions, such as redis://127.0.0.1 [default: the database]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// Hold every checkout after this step, so that you can kill the shop there
    #[arg(long, value_name = "STEP", value_parser = ["reserve", "charge"])]
    pause_after: Option<String>,
}

#[derive(Clone)]
struct Shop {
    pool: sqlx::AnyPool,
    /// The store in the shop's own database, for `transaction`.
    ledger: Idempotency,
    /// The installed store.
    idem: Idempotency,
    pause_after: Option<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { database, store, listen, pause_after } = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let metrics = PrometheusBuilder::new().install_recorder()?;

    let file = std::env::temp_dir().join("idem-shop.db");
    let pool =
        data::open(&database.unwrap_or_else(|| format!("sqlite://{}", file.display()))).await?;
    let ledger = Idempotency::new(SqlStore::open(pool.clone()).await?);
    let idem =
        if let Some(url) = store { Idempotency::connect(&url).await? } else { ledger.clone() };
    idem.install()?;

    let app = Router::new()
        .route("/orders", post(orders::create))
        .route("/orders/bulk", post(orders::bulk))
        .route("/orders/form", get(orders::form).post(orders::submit))
        .route("/orders/{id}", get(orders::show))
        .route("/orders/{id}/{action}", post(orders::act))
        .route("/products/{sku}", get(products::show).put(products::restock))
        .route("/products/{sku}/buy", post(products::buy))
        .route("/checkout", post(checkout::checkout))
        .route("/callbacks/payment", post(callback::payment))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(Shop { pool, ledger, idem: idem.clone(), pause_after });
    let stop = stop_signal()?;
    let listener = tokio::net::TcpListener::bind(listen).await?;
    print_tour(listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;

    // A transaction cut off by the exit is rolled back, so only the installed store needs this.
    let unfinished = idem.drain(Duration::from_secs(20)).await;
    anyhow::ensure!(unfinished == 0, "stopped with {unfinished} keys unfinished");
    Ok(())
}

fn print_tour(address: SocketAddr) {
    let key: u32 = rand::random();
    let order = |quantity: u32| {
        format!(
            "curl -i http://{address}/orders -H 'Authorization: Bearer demo-1' \
             -H 'X-Idempotency-Key: {key:08x}' -H 'Content-Type: application/json' \
             -d '{{\"sku\":\"tea\",\"quantity\":{quantity}}}'"
        )
    };
    println!("The shop is at http://{address}\n");
    println!("A first call makes an order:\n{}\n", order(2));
    println!("The same call again is replayed, and makes none:\n{}\n", order(2));
    println!("The same key on another order is refused:\n{}", order(3));
}

fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} }
    })
}
