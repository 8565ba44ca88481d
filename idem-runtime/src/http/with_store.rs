//! An [`Idempotency`] as a layer, which gives a router its store.

use std::task::{Context, Poll};

use http::Request;
use tokio::task::futures::TaskLocalFuture;
use tower_service::Service;

use crate::Idempotency;
use crate::call::ambient;

/// Gives this store to the routes added so far: to their handlers, and to the functions that those call.
impl<S> tower_layer::Layer<S> for Idempotency {
    type Service = WithStore<S>;

    fn layer(&self, inner: S) -> WithStore<S> {
        WithStore { inner, idem: self.clone() }
    }
}

/// The service that an [`Idempotency`] makes as a layer.
#[derive(Clone, Debug)]
pub struct WithStore<S> {
    inner: S,
    idem: Idempotency,
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for WithStore<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = TaskLocalFuture<Idempotency, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        // Unlike the scope, the extension follows a request that middleware moves to another task.
        request.extensions_mut().insert(self.idem.clone());
        ambient::scope_call(&self.idem, || self.inner.call(request))
    }
}
