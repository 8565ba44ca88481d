//! An HTTP client whose replies can be asserted on.

use axum::body::Body;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

#[derive(Clone)]
pub struct Client {
    base: String,
    http: legacy::Client<HttpConnector, Body>,
}

impl Client {
    pub fn new(base: String) -> Self {
        crate::process::allow_many_sockets();
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self { base, http: legacy::Client::builder(TokioExecutor::new()).build(connector) }
    }

    /// The server's host and port.
    pub fn authority(&self) -> &str {
        self.base.split('/').nth(2).unwrap()
    }

    /// A POST with no key.
    pub fn keyless(&self, path: &str) -> Call {
        let request = Request::post(format!("{}{path}", self.base)).body(Body::empty()).unwrap();
        Call { http: self.http.clone(), request }
    }

    pub fn get(&self, path: &str) -> Call {
        self.keyless(path).method(Method::GET)
    }

    pub fn post(&self, path: &str, key: &str) -> Call {
        self.keyless(path).header("idempotency-key", key)
    }
}

/// A request. Await it for its reply.
pub struct Call {
    http: legacy::Client<HttpConnector, Body>,
    request: Request<Body>,
}

impl Call {
    pub fn method(mut self, method: Method) -> Self {
        *self.request.method_mut() = method;
        self
    }

    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.request.headers_mut().append(HeaderName::from_static(name), value);
        self
    }

    pub fn body(mut self, media_type: &str, body: impl Into<Body>) -> Self {
        *self.request.body_mut() = body.into();
        self.header("content-type", media_type)
    }

    pub fn json(self, body: impl ToString) -> Self {
        self.body("application/json", body.to_string())
    }

    /// The response, with its body unread.
    pub async fn open(self) -> Option<Response<Body>> {
        Some(self.http.request(self.request).await.ok()?.map(Body::new))
    }

    /// The reply, or `None` if the connection failed.
    pub async fn attempt(self) -> Option<Reply> {
        Reply::read(self.open().await?).await
    }

    /// Sends it in the background. Aborting the task hangs up.
    pub fn spawn(self) -> tokio::task::JoinHandle<Reply> {
        tokio::spawn(self.into_future())
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = BoxFuture<'static, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.attempt().await.expect("the connection failed") })
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub async fn read(response: Response<Body>) -> Option<Self> {
        let (parts, body) = response.into_parts();
        let body = body.collect().await.ok()?.to_bytes();
        Some(Self { status: parts.status.as_u16(), headers: parts.headers, body })
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn is_replay(&self) -> bool {
        self.headers.get("idempotent-replayed").is_some_and(|value| value == "true")
    }

    /// The `code` of a refusal.
    pub fn code(&self) -> Option<String> {
        self.headers.get("content-type").filter(|media| *media == "application/problem+json")?;
        self.json()["code"].as_str().map(str::to_owned)
    }

    /// Asserts that the body ran for this very request, and answered `status`.
    #[track_caller]
    pub fn ran(self, status: u16) -> Self {
        assert_eq!((self.status, self.is_replay(), self.code()), (status, false, None), "{self:?}");
        self
    }

    #[track_caller]
    pub fn replays(self, first: &Self) -> Self {
        assert!(self.is_replay(), "not a replay: {self:?}");
        assert_eq!((self.status, &self.body), (first.status, &first.body));
        self
    }

    #[track_caller]
    pub fn refused(self, status: u16, code: &str) -> Self {
        assert_eq!((self.status, self.code().as_deref()), (status, Some(code)), "{self:?}");
        assert_eq!(self.json()["status"], status);
        assert_eq!(
            self.headers.contains_key("retry-after"),
            matches!(status, 409 | 503) || code == "rolled_back"
        );
        self
    }
}

/// Repeats a request for as long as a client should: after a lost connection, a 409 or a 503.
pub async fn persist(call: impl Fn() -> Call) -> Reply {
    let is_final = |reply: &Reply| !reply.headers.contains_key("retry-after");
    crate::eventually("a final answer", async || call().attempt().await.filter(is_final)).await
}
