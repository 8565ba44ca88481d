//! A router served on a socket in this process, with a count of the bodies that ran.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::extract::Request;
use idem_runtime::Idempotency;
use tokio::sync::watch;

use crate::client::Client;
use crate::until;

/// What bodies act on. It can hold them after their side effect.
#[derive(Clone, Debug, Default)]
pub struct World {
    runs: Arc<AtomicUsize>,
    /// The numbers of the runs that are held.
    held: watch::Sender<Range<usize>>,
}

impl World {
    /// Counts a run, waits while it is held, and returns its number.
    pub async fn effect(&self) -> usize {
        let run = self.runs.fetch_add(1, SeqCst) + 1;
        self.held.subscribe().wait_for(|held| !held.contains(&run)).await.unwrap();
        run
    }

    pub fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }

    /// Holds the first `runs` runs.
    pub fn hold(&self, runs: usize) {
        self.held.send_replace(1..runs + 1);
    }

    pub fn hold_only(&self, run: usize) {
        self.held.send_replace(run..run + 1);
    }

    pub fn release(&self) {
        self.hold(0);
    }

    pub async fn started(&self, runs: usize) {
        until("a body to start", async || self.runs() >= runs).await;
    }
}

pub struct App {
    pub world: World,
    client: Client,
    prefix: String,
    router: Router<World>,
    /// One clone for each request that the server is working on.
    requests: Arc<()>,
}

impl App {
    /// Serves `router` under a random prefix, so that apps on one store have their own keys.
    pub async fn serve(idem: &Idempotency, router: Router<World>) -> Self {
        Self::start(idem, router, World::default(), format!("/{}", rand::random::<u64>())).await
    }

    /// The same app and world again, as another process would serve them.
    pub async fn twin(&self, idem: &Idempotency) -> Self {
        self.redeploy(idem, self.router.clone()).await
    }

    /// The same world and paths, with other code.
    pub async fn redeploy(&self, idem: &Idempotency, router: Router<World>) -> Self {
        Self::start(idem, router, self.world.clone(), self.prefix.clone()).await
    }

    async fn start(
        idem: &Idempotency,
        router: Router<World>,
        world: World,
        prefix: String,
    ) -> Self {
        let requests = Arc::new(());
        let counter = Arc::downgrade(&requests);
        let count = move |request: Request, next: axum::middleware::Next| {
            let counted = counter.upgrade();
            async move { (next.run(request).await, counted).0 }
        };
        let served = Router::new().nest(&prefix, router.clone()).layer(idem.clone());
        let port =
            serve(served.layer(axum::middleware::from_fn(count)).with_state(world.clone())).await;
        Self {
            world,
            client: Client::new(format!("http://127.0.0.1:{port}{prefix}")),
            prefix,
            router,
            requests,
        }
    }

    /// Waits until the server has exactly `count` requests in hand.
    pub async fn has_requests(&self, count: usize) {
        until("requests to arrive or end", async || Arc::strong_count(&self.requests) == count + 1)
            .await;
    }

    /// Sends the first request, and hangs up while its body runs. The body goes on once the server
    /// has dropped the request.
    pub async fn hang_up_on_first_run(&self, path: &str, key: &str) {
        self.world.hold(1);
        let first = self.post(path, key).spawn();
        self.world.started(1).await;
        first.abort();
        self.has_requests(0).await;
        self.world.release();
    }

    pub fn runs(&self) -> usize {
        self.world.runs()
    }
}

impl Deref for App {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// Serves `router` on a free port, and returns the port.
pub async fn serve(router: Router) -> u16 {
    let listener = listen(0);
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, router).into_future());
    port
}

/// A loopback listener with room for a thousand connections at once.
pub fn listen(port: u16) -> tokio::net::TcpListener {
    crate::process::allow_many_sockets();
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).unwrap();
    socket.listen(2048).unwrap()
}
