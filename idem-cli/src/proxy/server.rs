//! Serving connections, none of which may stall for ever.

use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::serve::Listener;
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tower_http::timeout::{TimeoutBody, TimeoutError};

/// Accepts connections until `stop`, and returns those that are still open.
pub async fn serve(
    mut listener: TcpListener,
    app: Router,
    read_timeout: Duration,
    stop: impl Future<Output = ()>,
) -> GracefulShutdown {
    let connections = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    // This also ends an idle connection, which must outlast a load balancer's usual minute.
    http.timer(TokioTimer::new()).header_read_timeout(read_timeout.saturating_mul(3));
    let mut stop = pin!(stop);
    loop {
        let (socket, client) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => return connections,
        };
        _ = socket.set_nodelay(true);
        let app = TowerToHyperService::new(app.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(client));
            app.call(request.map(|body| with_timeout(body, read_timeout)))
        });
        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(socket), service)));
    }
}

fn with_timeout(body: Incoming, timeout: Duration) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    Body::new(TimeoutBody::new(timeout, body).map_err(|error| match error.is::<TimeoutError>() {
        true => io::Error::new(io::ErrorKind::TimedOut, error),
        false => io::Error::other(error),
    }))
}
