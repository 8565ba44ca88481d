//! The SQL stores, `transaction` and the guarded updates, on each database.

#![cfg_attr(feature = "servers", expect(clippy::duplicate_mod))]

use idem_tests::sql::Database;

#[path = "."]
mod sqlite {
    use sqlx::{Sqlite as Db, SqliteConnection as Connection};

    async fn start() -> super::Database {
        super::Database::sqlite().await
    }

    mod suite;
}

#[cfg(feature = "servers")]
#[path = "."]
mod postgres {
    use sqlx::{PgConnection as Connection, Postgres as Db};

    async fn start() -> super::Database {
        super::Database::postgres().await
    }

    mod suite;
}

#[cfg(feature = "servers")]
#[path = "."]
mod mysql {
    use sqlx::{MySql as Db, MySqlConnection as Connection};

    async fn start() -> super::Database {
        super::Database::mysql().await
    }

    mod suite;
}

/// Statements that each set the level of the connections made after it.
fn isolation_levels(database: &Database) -> Vec<String> {
    let levels = ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];
    match &database.url[..5] {
        "postg" => levels
            .map(|level| {
                format!("ALTER DATABASE postgres SET default_transaction_isolation = '{level}'")
            })
            .into(),
        "mysql" => {
            levels.map(|level| format!("SET GLOBAL TRANSACTION ISOLATION LEVEL {level}")).into()
        }
        _ => vec!["SELECT 'SQLite is always serializable'".into()],
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Stage(i32);

impl idem_runtime::StateMachine for Stage {
    const MOVES: &[(Self, Self)] = &[(Stage(0), Stage(1)), (Stage(1), Stage(2))];
}

impl<DB: sqlx::Database> sqlx::Type<DB> for Stage
where
    i32: sqlx::Type<DB>,
{
    fn type_info() -> DB::TypeInfo {
        i32::type_info()
    }
}

impl<'q, DB: sqlx::Database> sqlx::Encode<'q, DB> for Stage
where
    i32: sqlx::Encode<'q, DB>,
{
    fn encode_by_ref(
        &self,
        out: &mut DB::ArgumentBuffer,
    ) -> Result<sqlx::encode::IsNull, sqlx::error::BoxDynError> {
        self.0.encode_by_ref(out)
    }
}
