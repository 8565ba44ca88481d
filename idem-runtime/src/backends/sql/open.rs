//! Opening a SQL store, and making its table.

use std::time::Duration;

use super::SqlStore;
use super::client::Client;
use super::connections::Connections;
use super::dialect::Statements;
use super::role::Role;
use super::table::Table;
use crate::SetupError;
use crate::backends::url::Upkeep;
use crate::store::{BoxError, StoreError, usage};

pub(super) fn failed(cause: impl Into<BoxError>) -> SetupError {
    SetupError::Connect(StoreError::refused(cause))
}

impl<C: Client> SqlStore<C> {
    /// Keeps records in the table `<prefix>records` of `client`'s database, and creates it if it is
    /// missing. The usual prefix is `idem_`.
    ///
    /// # Errors
    ///
    /// The database is unreachable, or the table is missing and cannot be created, or `prefix` is not a
    /// plain lower-case identifier, or a call has already used the built-in store.
    pub async fn with_client(client: C, prefix: &str) -> Result<Self, SetupError> {
        Self::open_table(Box::new(client), prefix, Upkeep::Done).await
    }
}

impl<C> SqlStore<C> {
    pub(super) async fn open_table(
        client: Box<dyn Client>,
        prefix: &str,
        upkeep: Upkeep,
    ) -> Result<Self, SetupError> {
        let connections = Connections::new(client);
        let mut lease = connections.acquire().await.map_err(failed)?;
        let connection = lease.connection();
        let mut sql = Statements::new(connection.dialect(), prefix)?;
        // Looking first needs no right to create. Creating can fail when processes start together.
        let look = format!("SELECT id, value, expires_at FROM {} WHERE 1 = 0", sql.table);
        let mut failures = Vec::new();
        while let Err(missing) = connection.script(look.clone()).await {
            if upkeep == Upkeep::LeftToOthers {
                let cause = BoxError::from(missing);
                return Err(failed(format!(
                    "cannot read the table {}; is its `prefix` right? {cause}",
                    sql.name
                )));
            }
            if failures.len() == 5 {
                return Err(failed(failures.into_iter().flatten().next().unwrap_or(missing)));
            }
            failures.push(connection.script(sql.schema()).await.err());
            tokio::time::sleep(Duration::from_millis(10) * (failures.len() as u32 - 1)).await;
        }
        let schema = connection.texts(sql.locate()).await.map_err(failed)?;
        // A `?` would be taken for a parameter.
        if let Some(schema) = schema.first().filter(|schema| !schema.contains('?')) {
            sql.table = format!("{schema}.{}", sql.name);
        }
        let role = Role::current(&mut lease.session(&sql)).await.map_err(failed)?;
        connections.release(lease, &Ok(()));
        usage::open_shared()?;
        Ok(Self::start(Table::new(connections, sql, role), upkeep))
    }
}
