//! One pool for bodies and one for idem's own statements, so that slow bodies cannot hold up a
//! claim, a renewal, a save or a replay.

use std::sync::Arc;

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{Connection, Database, Pool};

/// One for each batch on its way, and one for the rest.
const OWN_CONNECTIONS: u32 = super::LANES as u32 + 1;

type ConnectOptions<DB> = <<DB as Database>::Connection as Connection>::Options;

pub(super) struct Pools<DB: Database> {
    /// The application's.
    pub(super) bodies: Pool<DB>,
    own: Pool<DB>,
    /// The application's options that `own` last copied.
    copied: Mutex<Arc<ConnectOptions<DB>>>,
}

impl<DB: Database> Pools<DB> {
    pub(super) fn new(bodies: Pool<DB>) -> Self {
        let copied = bodies.connect_options();
        let settings = bodies.options().clone().min_connections(0).max_connections(OWN_CONNECTIONS);
        let own = settings.connect_lazy_with((*copied).clone());
        Self { bodies, own, copied: copied.into() }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.bodies.is_closed()
    }

    pub(super) async fn own(&self) -> sqlx::Result<PoolConnection<DB>> {
        if self.is_closed() {
            self.own.close().await;
        }
        // An application rotates a password by giving its pool new options.
        let options = self.bodies.connect_options();
        if !Arc::ptr_eq(
            &std::mem::replace(&mut *self.copied.lock(), Arc::clone(&options)),
            &options,
        ) {
            self.own.set_connect_options((*options).clone());
        }
        self.own.acquire().await
    }
}
