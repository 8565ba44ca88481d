//! Opening a SQL store, and making its table.

use std::time::Duration;

use sqlx::Pool;

use super::SqlStore;
use super::connections::Connections;
use super::database::Database;
use super::dialect::Statements;
use super::role::Role;
use super::table::Table;
use crate::SetupError;
use crate::store::{StoreError, usage};

pub(super) const PREFIX: &str = "idem_";

pub(super) fn failed(cause: sqlx::Error) -> SetupError {
    SetupError::Connect(StoreError::refused(cause))
}

impl<DB: Database> SqlStore<DB> {
    /// Keeps records in `pool`'s database, and creates the table if it is missing.
    ///
    /// # Errors
    ///
    /// The database is unreachable, or the table is missing and cannot be created, or a call has
    /// already used the built-in store.
    pub async fn open(pool: Pool<DB>) -> Result<Self, SetupError> {
        Self::with_prefix(pool, PREFIX).await
    }

    /// Like [`open`](Self::open), with the table `<prefix>records`.
    ///
    /// # Errors
    ///
    /// As for `open`, or `prefix` is not a plain lower-case identifier.
    pub async fn with_prefix(pool: Pool<DB>, prefix: &str) -> Result<Self, SetupError> {
        let connections = Connections::new(pool);
        let mut lease = connections.acquire().await.map_err(failed)?;
        let connection = lease.connection();
        let mut sql = Statements::new(DB::dialect(connection), prefix)?;
        // Looking first needs no right to create. Creating can fail when processes start together.
        let look = format!("SELECT id, value, expires_at FROM {} WHERE 1 = 0", sql.table);
        let mut failures = Vec::new();
        while let Err(missing) = DB::script(connection, look.clone()).await {
            if failures.len() == 5 {
                return Err(failed(failures.into_iter().flatten().next().unwrap_or(missing)));
            }
            failures.push(DB::script(connection, sql.schema()).await.err());
            tokio::time::sleep(Duration::from_millis(10) * (failures.len() as u32 - 1)).await;
        }
        let schema = DB::texts(connection, sql.locate()).await.map_err(failed)?;
        // A `?` would be taken for a parameter.
        if let Some(schema) = schema.first().filter(|schema| !schema.contains('?')) {
            sql.table = format!("{schema}.{}", sql.name);
        }
        let role = Role::current(&mut lease.session(&sql)).await.map_err(failed)?;
        connections.release(lease, &Ok(()));
        usage::open_shared()?;
        Ok(Self::start(Table::new(connections, sql, role)))
    }
}
