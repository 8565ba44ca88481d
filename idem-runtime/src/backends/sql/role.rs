//! Whose rights a statement has. A Postgres body may change that, as row-level security asks, and
//! its record must still be written with the store's.

use super::client::{Argument, Column, SqlError, SqlResult, Statement};
use super::dialect::{Dialect, ROLE, SET_ROLE};
use super::session::{self, Session};

#[derive(PartialEq)]
pub(super) struct Role([Vec<u8>; 2]);

impl Role {
    /// `None` on other databases.
    pub(super) async fn current(session: &mut Session<'_>) -> SqlResult<Option<Self>> {
        if session.sql.dialect != Dialect::Postgres {
            return Ok(None);
        }
        let statement = Statement::new(ROLE.to_owned(), []).giving(&[Column::Bytes; 2]);
        let row = session::rows(session.fetch(statement).await?).next();
        let [user, role] =
            row.ok_or_else(|| SqlError::other("the server did not give its role"))?;
        Ok(Some(Self([session::bytes(user)?, session::bytes(role)?])))
    }

    /// Takes this role until the transaction ends.
    pub(super) async fn assume(&self, session: &mut Session<'_>) -> SqlResult<()> {
        let names = self.0.iter().map(|name| Argument::Bytes(name));
        session.fetch(Statement::new(SET_ROLE.to_owned(), names)).await.map(drop)
    }
}
