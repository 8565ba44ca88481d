//! Lets a browser on another origin read the answers that the proxy makes itself. Preflights and the
//! service's answers are left to the service's own policy.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Uri, header};
use axum::middleware::Next;
use axum::response::Response;

/// Marks a response that did not come from the service.
#[derive(Clone, Copy)]
pub struct Own;

pub fn parse_origin(text: &str) -> Result<HeaderValue, &'static str> {
    let uri =
        text.parse::<Uri>().ok().filter(|uri| uri.path_and_query().is_none_or(|path| path == "/"));
    let origin = uri.and_then(|uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?)));
    let origin = origin.and_then(|origin| origin.to_ascii_lowercase().parse().ok());
    origin.ok_or("write an origin such as https://shop.example, with no path")
}

pub async fn allow(
    State(origins): State<Arc<[HeaderValue]>>,
    request: Request,
    next: Next,
) -> Response {
    let origin =
        request.headers().get(header::ORIGIN).filter(|origin| origins.contains(origin)).cloned();
    let mut response = next.run(request).await;
    if let Some(origin) = origin
        && response.extensions().get::<Own>().is_some()
    {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true")),
            (header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into()),
            (header::VARY, header::ORIGIN.into()),
        ]);
    }
    response
}
