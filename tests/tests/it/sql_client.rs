//! The SQL store on a client other than sqlx, written on the public API alone.

use std::any::{Any, TypeId};

use idem_runtime::store::sql_client::{
    Argument, Cell, Client, Column, Connection, Dialect, SqlError, SqlReply, Statement,
};
use idem_runtime::store::{SqlStore, conformance, transaction};
use idem_runtime::{Error, Idempotency, idempotent_fn};
use idem_tests::sql::Database;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{NoTls, Row, SimpleQueryMessage};

/// It has no pool: each connection is a new one.
struct Postgres(String);

struct Open(tokio_postgres::Client);

impl transaction::Connection<Postgres> for tokio_postgres::Client {}

fn failed(error: tokio_postgres::Error) -> SqlError {
    match error.code().cloned() {
        Some(state) => SqlError::server(state.code(), None, error),
        None => SqlError::other(error),
    }
}

impl Client for Postgres {
    fn body_connection(&self) -> TypeId {
        TypeId::of::<tokio_postgres::Client>()
    }

    fn open(&self) -> SqlReply<'_, Box<dyn Connection>> {
        Box::pin(async {
            let (client, socket) = tokio_postgres::connect(&self.0, NoTls).await.map_err(failed)?;
            tokio::spawn(socket);
            Ok(Box::new(Open(client)) as _)
        })
    }

    fn borrow(&self) -> SqlReply<'_, Box<dyn Connection>> {
        self.open()
    }
}

impl Open {
    async fn rows(&self, statement: &Statement<'_>) -> Result<Vec<Row>, SqlError> {
        let typed = statement.arguments.iter().map(|argument| match argument {
            Argument::Bytes(bytes) => (bytes as &(dyn ToSql + Sync), Type::BYTEA),
            Argument::Int(number) => (number as _, Type::INT8),
        });
        let typed: Vec<_> = typed.collect();
        self.0.query_typed(&statement.sql, &typed).await.map_err(failed)
    }
}

impl Connection for Open {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn fetch<'a>(&'a mut self, statement: Statement<'a>) -> SqlReply<'a, Vec<Cell>> {
        Box::pin(async move {
            let mut cells = Vec::new();
            for row in self.rows(&statement).await? {
                cells.extend(statement.columns.iter().enumerate().map(
                    |(index, column)| match column {
                        Column::Bytes => Cell::Bytes(row.get(index)),
                        Column::Int => Cell::Int(row.get(index)),
                    },
                ));
            }
            Ok(cells)
        })
    }

    fn execute<'a>(&'a mut self, _: Statement<'a>) -> SqlReply<'a, u64> {
        unreachable!("only MySQL counts its rows")
    }

    fn script(&mut self, sql: String) -> SqlReply<'_, ()> {
        Box::pin(async move { self.0.batch_execute(&sql).await.map_err(failed) })
    }

    fn texts(&mut self, sql: String) -> SqlReply<'_, Vec<String>> {
        Box::pin(async move {
            let messages = self.0.simple_query(&sql).await.map_err(failed)?;
            let texts = messages.iter().filter_map(|message| match message {
                SimpleQueryMessage::Row(row) => {
                    Some((0..row.len()).filter_map(|index| row.get(index)))
                }
                _ => None,
            });
            Ok(texts.flatten().map(str::to_owned).collect())
        })
    }

    fn for_body(&mut self) -> &mut dyn Any {
        &mut self.0
    }

    fn discard(self: Box<Self>) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn another_client_passes_the_suite_and_has_transactions() {
    #[idempotent_fn(key = order, transaction = tx, fingerprint = none)]
    async fn pay(
        tx: &mut tokio_postgres::Client,
        order: i32,
        fails: bool,
    ) -> Result<(), Option<Error>> {
        tx.execute("INSERT INTO paid VALUES ($1)", &[&order]).await.unwrap();
        if fails { Err(None) } else { Ok(()) }
    }
    let database = Database::postgres().await;
    database.run("CREATE TABLE paid (id INTEGER)").await;
    let store = SqlStore::with_client(Postgres(database.url.clone()), "idem_").await.unwrap();
    conformance::check(store.clone()).await;

    let idem = Idempotency::new(store);
    for (fails, rows) in [(true, 0), (false, 1), (false, 1)] {
        assert_eq!(idem.scope(pay(1, fails)).await.is_err(), fails);
        assert_eq!(database.count("paid").await, rows);
    }
}
