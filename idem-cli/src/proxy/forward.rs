//! Passing one request to the service, and its answer back.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::{Authority, PathAndQuery};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::{IntoResponse, Response};
use http_body::Body as _;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use idem_runtime::NoEffect;
use idem_runtime::http::is_hop_by_hop;

use super::cors::Own;

/// A service gives these from its routing, authentication and limits, before any of its work.
const BEFORE_WORK: [u16; 8] = [307, 308, 401, 407, 408, 421, 425, 429];

#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    client: Client<HttpConnector, Body>,
    authority: Authority,
    key_header: HeaderName,
    /// The statuses that free a key.
    no_effect: Vec<u16>,
}

/// Marks the 502 for a request that the service may have got.
#[derive(Clone, Copy)]
pub struct Lost;

impl Upstream {
    pub fn new(authority: Authority, key_header: HeaderName, retry_on: &[StatusCode]) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(Duration::from_secs(5)));
        // A request sent just as the service closes an idle connection has an unknown outcome. So
        // this side closes first.
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(1))
            .build(connector);
        let no_effect = retry_on.iter().map(StatusCode::as_u16).chain(BEFORE_WORK).collect();
        Self(Arc::new(Shared { client, authority, key_header, no_effect }))
    }
}

pub async fn forward(
    State(Upstream(upstream)): State<Upstream>,
    ConnectInfo(client): ConnectInfo<SocketAddr>,
    mut request: Request,
) -> Response {
    let path = request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    let uri =
        Uri::builder().scheme("http").authority(upstream.authority.clone()).path_and_query(path);
    let Ok(uri) = uri.build() else { return not_sent() };
    *request.uri_mut() = uri;
    if !request.method().is_safe() && request.headers().contains_key(&upstream.key_header) {
        // The answer is recorded, and a retry may accept other encodings than this request does.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    start_next_hop(&mut request, client.ip());

    let mut response = match upstream.client.request(request).await {
        Ok(response) => response.map(Body::new),
        Err(cause) => {
            tracing::warn!(?cause, "the service did not answer");
            return if cause.is_connect() { not_sent() } else { lost() };
        }
    };
    strip(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    // They describe the connection, and would make an empty answer look like one for middleware.
    response.extensions_mut().clear();
    if upstream.no_effect.contains(&response.status().as_u16()) {
        return NoEffect(response).into_response();
    }
    response
}

fn not_sent() -> Response {
    let text = "The service cannot be reached, and did not get this request. Retry later.\n";
    NoEffect((StatusCode::BAD_GATEWAY, Extension(Own), text)).into_response()
}

fn lost() -> Response {
    let text = "The connection to the service was lost.\n";
    (StatusCode::BAD_GATEWAY, Extension(Own), Extension(Lost), text).into_response()
}

/// Replaces the headers of the client's connection with those of the proxy's own.
fn start_next_hop(request: &mut Request, client: IpAddr) {
    let via = if request.version() == Version::HTTP_10 { "1.0 idem" } else { "1.1 idem" };
    *request.version_mut() = Version::HTTP_11;
    let is_chunked = request.body().size_hint().exact().is_none();
    let headers = request.headers_mut();
    let takes_trailers = headers.get_all(header::TE).iter().any(|codings| {
        let codings = codings.to_str().unwrap_or_default();
        codings.split(',').any(|coding| coding.trim().eq_ignore_ascii_case("trailers"))
    });
    strip(headers);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        headers.insert(header::CONNECTION, header::TE.into());
    }
    // Unless it is told, hyper takes a GET of unknown size to have no body.
    if is_chunked && !headers.contains_key(header::CONTENT_LENGTH) {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    append(headers, HeaderName::from_static("x-forwarded-for"), &client.to_canonical().to_string());
    append(headers, header::VIA, via);
}

/// Adds `item` to a list, on one line, since many frameworks read only the first or the last.
fn append(headers: &mut HeaderMap, name: HeaderName, item: &str) {
    let earlier = headers.get_all(&name).iter().map(HeaderValue::as_bytes);
    let list = earlier.chain([item.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]);
    if let Ok(list) = HeaderValue::try_from(list) {
        headers.insert(name, list);
    }
}

fn strip(headers: &mut HeaderMap) {
    let names: Vec<_> =
        headers.keys().filter(|name| is_hop_by_hop(name, headers)).cloned().collect();
    names.into_iter().for_each(|name| drop(headers.remove(name)));
}
