//! The protecting layer, as a sidecar for a service in any language.

mod cors;
mod forward;
mod server;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, StatusCode, Uri, uri::Authority};
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use bytesize::ByteSize;
use clap::Args;
use idem_runtime::http::Callers;
use idem_runtime::{Idempotency, Limits};
use tokio::time::{Instant, timeout_at};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use self::forward::{Lost, Upstream};
use crate::Failure;

#[derive(Args)]
pub struct Proxy {
    /// The address to serve on
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// The service, such as http://127.0.0.1:8080
    #[arg(long, value_name = "URL", value_parser = parse_upstream)]
    upstream: Authority,
    /// The header that holds the key
    #[arg(long, value_name = "NAME", default_value = "Idempotency-Key")]
    key_header: HeaderName,
    /// Give each value of this header its own keys, rather than bind keys to credentials. Only a trusted gateway may set it
    #[arg(long, value_name = "NAME")]
    scope_header: Option<HeaderName>,
    /// A header that may differ between a request and its retry. One * stands for any text
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    ignore_header: Vec<HeaderName>,
    /// The same, for a cookie
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    ignore_cookie: Vec<String>,
    /// More statuses by which the service says that it did nothing, and which so free the key. 307, 308, 401, 407, 408, 421, 425 and 429 always do
    #[arg(long, value_name = "STATUS", value_delimiter = ',')]
    retry_on: Vec<StatusCode>,
    /// An origin, such as https://shop.example, whose pages may read the proxy's own refusals
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = cors::parse_origin)]
    allow_origin: Vec<HeaderValue>,
    /// How long a result is kept
    #[arg(long, default_value = "24h", value_parser = parse_duration)]
    ttl: Duration,
    /// The largest request with a key, and the largest answer that is recorded
    #[arg(long, value_name = "SIZE", default_value = "2MiB")]
    max_body: ByteSize,
    /// How long an upload may stall. A connection may wait three times as long for a request's head
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    read_timeout: Duration,
    /// How long to wait for running requests after SIGTERM
    #[arg(long, default_value = "25s", value_parser = parse_duration)]
    drain: Duration,
}

fn parse_upstream(url: &str) -> Result<Authority, &'static str> {
    let uri = url.parse::<Uri>().ok().filter(|uri| {
        uri.scheme_str() == Some("http") && uri.path_and_query().is_none_or(|path| path == "/")
    });
    uri.and_then(|uri| uri.authority().cloned()).ok_or("write http://host:port, with no path")
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    match idem_duration::millis(text)? {
        0 => Err("write a duration above zero"),
        millis => Ok(Duration::from_millis(millis)),
    }
}

impl Proxy {
    fn router(&self, idem: &Idempotency) -> Router {
        let callers = self.scope_header.clone().map_or_else(Callers::credentials, |name| {
            Callers::by(move |request| {
                request
                    .headers
                    .get_all(&name)
                    .iter()
                    .map(|value| value.as_bytes().escape_ascii().to_string())
                    .collect::<Vec<_>>()
            })
        });
        let protect = (idem.protect(callers).header(self.key_header.clone()).optional())
            .ttl(self.ttl)
            .max_body(self.max_body())
            .unknown_if(|response: &Response| response.extensions().get::<Lost>().is_some());
        let upstream =
            Upstream::new(self.upstream.clone(), self.key_header.clone(), &self.retry_on);
        let router = Router::new().fallback(forward::forward).layer(protect).with_state(upstream);
        if self.allow_origin.is_empty() {
            return router;
        }
        router.layer(from_fn_with_state(self.allow_origin.as_slice().into(), cors::allow))
    }

    fn max_body(&self) -> usize {
        self.max_body.as_u64().try_into().unwrap_or(usize::MAX)
    }

    pub async fn run(self, idem: Idempotency) -> Result<(), Failure> {
        // Refusals are events, and say all that their spans would.
        let events = filter_fn(|meta| meta.is_event() && *meta.level() <= tracing::Level::INFO);
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry().with(log).with(events).init();

        let idem = idem.limits(Limits::default().stored_size(self.max_body()));
        let idem = idem.render_refusals(|problem| (axum::Extension(cors::Own), problem));
        let idem =
            self.ignore_header.iter().fold(idem, |idem, name| idem.ignore_header(name.as_str()));
        let idem = self.ignore_cookie.iter().fold(idem, |idem, name| idem.ignore_cookie(name));
        let app = self.router(&idem);

        let cannot = |error| Failure(1, format!("cannot serve on {}: {error}", self.listen));
        let stop = stop_signal().map_err(cannot)?;
        let listener = tokio::net::TcpListener::bind(self.listen).await.map_err(cannot)?;
        eprintln!("idem: serving on {}", listener.local_addr().map_err(cannot)?);
        let connections = server::serve(listener, app, self.read_timeout, stop).await;

        let deadline = Instant::now() + self.drain;
        _ = timeout_at(deadline, connections.shutdown()).await;
        match idem.drain(deadline.saturating_duration_since(Instant::now())).await {
            0 => Ok(()),
            unfinished => Err(Failure(
                1,
                format!("stopped with {unfinished} keys unfinished; find them with `idem list`"),
            )),
        }
    }
}

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
