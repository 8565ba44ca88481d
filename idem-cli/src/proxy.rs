//! The protecting layer, as a sidecar for a service in any language.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri, Version, header, uri::Authority};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use bytesize::ByteSize;
use clap::Args;
use futures_util::{StreamExt, stream};
use http_body::Body as _;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use idem_runtime::http::{Callers, is_hop_by_hop};
use idem_runtime::{Idempotency, Limits};
use tokio::time::{Instant, timeout_at};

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
    /// How long a result is kept
    #[arg(long, default_value = "24h", value_parser = parse_duration)]
    ttl: Duration,
    /// The largest request with a key, and the largest answer that is recorded
    #[arg(long, value_name = "SIZE", default_value = "2MiB")]
    max_body: ByteSize,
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
    let span = text
        .parse::<jiff::Span>()
        .ok()
        .filter(|span| span.is_positive() && text == text.to_lowercase());
    let duration =
        span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
    duration
        .map(jiff::SignedDuration::unsigned_abs)
        .ok_or("write a duration such as 30m, 12h or 7d")
}

#[derive(Clone)]
struct Upstream {
    client: Client<HttpConnector, Body>,
    authority: Authority,
    key_header: HeaderName,
    max_body: usize,
}

/// Marks the proxy's own 502s.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    NotSent,
    Lost,
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let text = match self {
            Self::NotSent => {
                "The service cannot be reached, and did not get this request. Retry later.\n"
            }
            Self::Lost => "The connection to the service was lost.\n",
        };
        (StatusCode::BAD_GATEWAY, axum::Extension(self), text).into_response()
    }
}

impl Proxy {
    pub async fn run(self, idem: Idempotency) -> Result<(), Failure> {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(tracing::Level::WARN)
            .init();
        let max_body = self.max_body.as_u64().try_into().unwrap_or(usize::MAX);
        let idem = idem.limits(Limits::default().stored_size(max_body));
        let callers = self.scope_header.map_or_else(Callers::credentials, |name| {
            Callers::by(move |request| {
                request
                    .headers
                    .get_all(&name)
                    .iter()
                    .map(|value| value.as_bytes().escape_ascii().to_string())
                    .collect::<Vec<_>>()
            })
        });
        let is = |fault| move |response: &Response| response.extensions().get() == Some(&fault);
        let protect =
            idem.protect(callers).header(self.key_header.clone()).optional().ttl(self.ttl);

        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(Duration::from_secs(5)));
        // A request sent just as the service closes an idle connection has an unknown outcome. So
        // this side closes first.
        let mut client = Client::builder(TokioExecutor::new());
        let client = client
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(1))
            .build(connector);
        let app = Router::new()
            .fallback(forward)
            .layer(protect.retry_if(is(Fault::NotSent)).unknown_if(is(Fault::Lost)))
            .layer(DefaultBodyLimit::max(max_body))
            .with_state(Upstream {
                client,
                authority: self.upstream,
                key_header: self.key_header,
                max_body,
            });

        let cannot = |error| Failure(1, format!("cannot serve on {}: {error}", self.listen));
        let stop = stop_signal().map_err(cannot)?;
        let listener = tokio::net::TcpListener::bind(self.listen).await.map_err(cannot)?;
        eprintln!("idem: serving on {}", listener.local_addr().map_err(cannot)?);
        let (stopping, stopped) = tokio::sync::oneshot::channel::<()>();
        let server = axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), app);
        let server =
            tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());

        stop.await;
        drop(stopping);
        let deadline = Instant::now() + self.drain;
        _ = timeout_at(deadline, server).await;
        match idem.drain(deadline.saturating_duration_since(Instant::now())).await {
            0 => Ok(()),
            unfinished => Err(Failure(
                1,
                format!("stopped with {unfinished} keys unfinished; find them with `idem list`"),
            )),
        }
    }
}

async fn forward(
    State(upstream): State<Upstream>,
    mut request: Request,
) -> Result<Response, Fault> {
    let is_recorded =
        !request.method().is_safe() && request.headers().contains_key(&upstream.key_header);
    let path = request
        .uri()
        .path_and_query()
        .cloned()
        .unwrap_or_else(|| axum::http::uri::PathAndQuery::from_static("/"));
    let uri =
        Uri::builder().scheme("http").authority(upstream.authority).path_and_query(path).build();
    (*request.uri_mut(), *request.version_mut()) =
        (uri.map_err(|_| Fault::NotSent)?, Version::HTTP_11);
    strip(request.headers_mut());

    let response = upstream.client.request(request).await.map_err(|cause| {
        tracing::warn!(?cause, "the service did not answer");
        if cause.is_connect() { Fault::NotSent } else { Fault::Lost }
    })?;
    let (mut parts, mut body) = response.map(Body::new).into_parts();
    strip(&mut parts.headers);
    parts.version = Version::HTTP_11;
    let is_events = parts
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|media| media.as_bytes().starts_with(b"text/event-stream"));
    if is_recorded && !is_events && body.size_hint().lower() <= upstream.max_body as u64 {
        body = gather(body, upstream.max_body).await?;
    }
    Ok(Response::from_parts(parts, body))
}

/// Gives a chunked answer a known size, so that it is recorded, unless it passes `limit`.
async fn gather(mut body: Body, limit: usize) -> Result<Body, Fault> {
    let mut data = Vec::new();
    while let Some(frame) = body.frame().await {
        data.extend_from_slice(&frame.map_err(|_| Fault::Lost)?.into_data().unwrap_or_default());
        if data.len() > limit {
            let read = stream::iter([Ok(http_body::Frame::data(data.into()))]);
            return Ok(Body::new(StreamBody::new(read.chain(BodyStream::new(body)))));
        }
    }
    Ok(data.into())
}

fn strip(headers: &mut HeaderMap) {
    let names: Vec<_> =
        headers.keys().filter(|name| is_hop_by_hop(name, headers)).cloned().collect();
    names.into_iter().for_each(|name| drop(headers.remove(name)));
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
