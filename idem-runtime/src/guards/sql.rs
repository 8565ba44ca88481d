//! Guarded updates of the application's own rows: by version, and by state.

use sqlx::{Arguments, Encode, Error, Result, Type};

use crate::backends::sql::client::{Argument, Dialect};
pub use crate::backends::sql::sqlx::driver::Database;
use crate::backends::sql::sqlx::driver::Query;
use crate::{Moved, StateMachine, Versioned};

/// A value that sqlx can bind.
pub trait Bind<DB: Database>: for<'q> Encode<'q, DB> + Type<DB> + Send + Sync {}

impl<DB: Database, T: for<'q> Encode<'q, DB> + Type<DB> + Send + Sync> Bind<DB> for T {}

/// A table of the application's, and its key column.
///
/// Names are `&'static str`, so that none comes from a request. They go into SQL as written, so
/// quote one that needs it. Values are always bound.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    name: &'static str,
    key: &'static str,
}

impl Table {
    /// The table `name`, whose rows are found by the unique column `key`.
    pub const fn new(name: &'static str, key: &'static str) -> Self {
        Self { name, key }
    }

    /// Starts an update of the row with this `key`.
    pub fn row<DB: Database, K: Bind<DB>>(self, key: K) -> Update<DB, K> {
        Update { table: self, key, sets: String::new(), values: Ok(Default::default()) }
    }
}

/// An update of one row, which happens only if its guard holds.
#[must_use]
pub struct Update<DB: Database, K> {
    table: Table,
    key: K,
    sets: String,
    values: Result<DB::Arguments>,
}

impl<DB: Database, K: Bind<DB>> Update<DB, K> {
    /// Also sets `column` to `value`.
    pub fn set(mut self, column: &'static str, value: impl Bind<DB>) -> Self {
        self.sets += &format!("{column} = ?, ");
        self.values = self.values.and_then(|mut values| add(&mut values, value).map(|()| values));
        self
    }

    /// Updates the row if its integer `column` is `expected`, and adds one to that column.
    ///
    /// # Errors
    ///
    /// The database failed.
    pub async fn if_version(
        self,
        column: &'static str,
        expected: i64,
        connection: &mut DB::Connection,
    ) -> Result<Versioned> {
        let (Table { name, key }, mut arguments) = (self.table, self.values?);
        add(&mut arguments, &self.key)?;
        DB::bind(&mut arguments, Argument::Int(expected))?;
        let sql = format!(
            "UPDATE {name} SET {}{column} = {column} + 1 WHERE {key} = ? AND {column} = ?",
            self.sets
        );
        if update::<DB>(connection, sql, arguments).await? > 0 {
            return Ok(Versioned::Applied(expected.saturating_add(1)));
        }
        let exists =
            exists::<DB>(connection, self.table, "", |arguments| add(arguments, &self.key)).await?;
        Ok(if exists { Versioned::Stale } else { Versioned::Missing })
    }

    /// Sets `column` to `to`, if a legal move leads there from the row's present state.
    ///
    /// # Errors
    ///
    /// The database failed.
    pub async fn move_to<S: StateMachine + Bind<DB>>(
        self,
        column: &'static str,
        to: S,
        connection: &mut DB::Connection,
    ) -> Result<Moved> {
        let (Table { name, key }, mut arguments) = (self.table, self.values?);
        add(&mut arguments, to)?;
        add(&mut arguments, &self.key)?;
        // `NULL` matches nothing, and keeps the list legal when no move leads to `to`.
        let mut sql = format!(
            "UPDATE {name} SET {}{column} = ? WHERE {key} = ? AND {column} IN (NULL",
            self.sets
        );
        for (from, _) in S::MOVES.iter().filter(|(_, end)| *end == to) {
            add(&mut arguments, *from)?;
            sql += ", ?";
        }
        if update::<DB>(connection, sql + ")", arguments).await? > 0 {
            return Ok(Moved::Applied);
        }
        let row = |arguments: &mut DB::Arguments| add(arguments, &self.key);
        let there =
            |arguments: &mut DB::Arguments| row(arguments).and_then(|()| add(arguments, to));
        Ok(if exists::<DB>(connection, self.table, &format!("AND {column} = ?"), there).await? {
            Moved::Already
        } else if exists::<DB>(connection, self.table, "", row).await? {
            Moved::Illegal
        } else {
            Moved::Missing
        })
    }
}

fn add<'q, A: Arguments>(
    arguments: &mut A,
    value: impl Encode<'q, A::Database> + Type<A::Database>,
) -> Result<()> {
    arguments.add(value).map_err(Error::Encode)
}

/// Returns how many rows matched.
async fn update<DB: Database>(
    connection: &mut DB::Connection,
    sql: String,
    arguments: DB::Arguments,
) -> Result<u64> {
    let sql = DB::dialect(connection).number(sql);
    DB::execute(connection, Query { sql, arguments, may_keep: true }).await
}

async fn exists<DB: Database>(
    connection: &mut DB::Connection,
    Table { name, key }: Table,
    and: &str,
    bind: impl FnOnce(&mut DB::Arguments) -> Result<()>,
) -> Result<bool> {
    // MySQL's updates see the newest row, and its plain reads an older snapshot.
    let dialect = DB::dialect(connection);
    let current = if dialect == Dialect::MySql { "FOR UPDATE" } else { "" };
    let sql = dialect.number(format!("SELECT 1 FROM {name} WHERE {key} = ? {and} {current}"));
    let mut query = Query::<DB>::new(sql, [])?;
    bind(&mut query.arguments)?;
    Ok(!DB::fetch(connection, query).await?.is_empty())
}

impl<DB: Database, K> std::fmt::Debug for Update<DB, K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Update").field("table", &self.table).finish_non_exhaustive()
    }
}
