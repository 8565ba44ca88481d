//! Whose rights a statement has. A Postgres body may change that, as row-level security asks, and
//! its record must still be written with the store's.

use sqlx::Result;

use super::database::{Argument, Driver, Statement};
use super::dialect::{Dialect, ROLE, SET_ROLE};
use super::session::Session;

#[derive(PartialEq)]
pub(super) struct Role([Vec<u8>; 2]);

impl Role {
    /// `None` on other databases.
    pub(super) async fn current<DB: Driver>(session: &mut Session<'_, DB>) -> Result<Option<Self>> {
        if session.sql.dialect != Dialect::Postgres {
            return Ok(None);
        }
        let rows = session.fetch(Statement::new(ROLE.to_owned(), [])?).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok(Some(Self([DB::bytes(row, 0)?, DB::bytes(row, 1)?])))
    }

    /// Takes this role until the transaction ends.
    pub(super) async fn assume<DB: Driver>(&self, session: &mut Session<'_, DB>) -> Result<()> {
        let names = self.0.iter().map(|name| Argument::Bytes(name));
        session.fetch(Statement::new(SET_ROLE.to_owned(), names)?).await.map(drop)
    }
}
