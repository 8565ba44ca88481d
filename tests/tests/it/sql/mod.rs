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

/// In a batch of twenty, one result has `size` bytes, which the store refuses for good.
#[cfg(feature = "servers")]
pub async fn one_result_is_refused(idem: &idem_runtime::Idempotency, size: usize) {
    use idem_runtime::{Error, Outcome};

    let result = |item: &u8| Ok::<_, Error>("x".repeat(if *item == 7 { size } else { 1 }));
    let bulk = async |new: Vec<u8>| new.iter().map(result).collect();
    let import = idem.operation("import");
    assert!(import.batch(0..20, |item| *item, bulk).await.iter().all(Result::is_ok));
    assert_eq!(idem.drain(std::time::Duration::ZERO).await, 0, "no save is left to retry");
    for (item, again) in import.batch(0..20, |item| *item, bulk).await.into_iter().enumerate() {
        let expected =
            if item == 7 { Err("not_replayable") } else { Ok(Outcome::Replayed("x".into())) };
        assert_eq!(again.map_err(|error| error.code()), expected);
    }
}
