//! The SQL that differs between databases. Every statement takes a list of rows, in one round trip.

use std::time::Duration;

use super::MAX_ROWS;
use crate::SetupError;

/// Gives `client` on a direct connection to Postgres. sqlx sends this setting when it connects, and
/// a pooler, whose sessions outlast their clients, does not pass it on.
pub(super) const DIRECTNESS: &str =
    "SELECT source FROM pg_catalog.pg_settings WHERE name = 'extra_float_digits'";

/// For one statement behind a pooler, what `Dialect::start_session` does for a direct connection.
pub(super) const POOLED_BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";

/// Gives the two settings that decide whose rights a Postgres statement has.
pub(super) const ROLE: &str = "SELECT convert_to(current_setting('session_authorization'), 'UTF8'), \
    convert_to(current_setting('role'), 'UTF8')";

/// Takes what `ROLE` gives, and sets it until the transaction ends.
pub(super) const SET_ROLE: &str = "SELECT set_config('session_authorization', convert_from(?, 'UTF8'), true), \
    set_config('role', convert_from(?, 'UTF8'), true)";

/// A kind of database server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// Postgres.
    Postgres,
    /// MySQL or MariaDB.
    MySql,
    /// SQLite.
    Sqlite,
}

impl Dialect {
    /// Milliseconds since 1970. Unlike Postgres's `now()`, it moves on within a transaction.
    fn now(self) -> &'static str {
        match self {
            Self::Postgres => "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)",
            Self::MySql => "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
            Self::Sqlite => "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
        }
    }

    /// Readies one of idem's own connections, whatever the server's defaults. On MySQL it gives the
    /// packet limit, and on SQLite the database's file.
    pub(super) fn start_session(self) -> &'static str {
        match self {
            Self::Postgres => {
                "SET default_transaction_isolation = 'read committed'; \
                SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
            }
            Self::MySql => {
                "SET autocommit = 1, sql_select_limit = 18446744073709551615, sql_safe_updates = 0; \
                SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ; \
                SELECT CAST(@@max_allowed_packet AS CHAR)"
            }
            Self::Sqlite => "SELECT file FROM pragma_database_list WHERE name = 'main'",
        }
    }

    /// Rewrites each `?` as the database wants it.
    pub(crate) fn number(self, sql: String) -> String {
        if self != Self::Postgres {
            return sql;
        }
        let mut pieces = sql.split('?');
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.zip(1..).fold(first, |sql, (piece, number)| sql + &format!("${number}") + piece)
    }
}

/// The statements for one table.
#[derive(Clone, Debug)]
pub(super) struct Statements {
    pub(super) dialect: Dialect,
    /// The table's name, as the prefix gives it.
    pub(super) name: String,
    /// With its schema, once that is known, so that no body can point it elsewhere.
    pub(super) table: String,
}

impl Statements {
    pub(super) fn new(dialect: Dialect, prefix: &str) -> Result<Self, SetupError> {
        let is_plain = prefix.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if !is_plain
            || prefix.len() > 40
            || prefix.starts_with(|first: char| first.is_ascii_digit())
        {
            let fix =
                "a table's `prefix` is up to 40 of a-z, 0-9 and _, and does not start with a digit";
            return Err(SetupError::Url(fix.to_owned()));
        }
        let name = format!("{prefix}records");
        Ok(Self { dialect, table: name.clone(), name })
    }

    /// Gives the quoted name of the schema in which this session finds the table.
    pub(super) fn locate(&self) -> String {
        match self.dialect {
            Dialect::Postgres => format!(
                "SELECT CAST(CAST(relnamespace AS regnamespace) AS text) FROM pg_catalog.pg_class WHERE oid = CAST('{}' AS regclass)",
                self.name
            ),
            Dialect::MySql => "SELECT CONCAT('`', REPLACE(DATABASE(), '`', '``'), '`')".to_owned(),
            Dialect::Sqlite => "SELECT 'main'".to_owned(),
        }
    }

    pub(super) fn schema(&self) -> String {
        let schema = match self.dialect {
            Dialect::Postgres => include_str!("../../../sql/postgres.sql"),
            Dialect::MySql => include_str!("../../../sql/mysql.sql"),
            Dialect::Sqlite => include_str!("../../../sql/sqlite.sql"),
        };
        schema.replace("idem_records", &self.name)
    }

    /// Takes value, lifetime and id for each row. Skips ids that have a row, expired or not.
    pub(super) fn insert(&self, rows: usize) -> String {
        let into = format!("INTO {} (value, expires_at, id)", self.table);
        let values = list(&format!("(?, {} + ?, ?)", self.dialect.now()), rows, ", ");
        match self.dialect {
            Dialect::MySql => format!("INSERT IGNORE {into} VALUES {values}"),
            _ => format!("INSERT {into} VALUES {values} ON CONFLICT DO NOTHING"),
        }
    }

    /// Takes value, lifetime, id and the value to replace, for each row.
    pub(super) fn update(&self, rows: usize) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        let set = |value, keep| format!("SET value = {value}, expires_at = {now} + {keep}");
        let holds = |over| format!("(r.value = {over} OR r.expires_at <= {now})");
        if rows == 1 {
            return format!(
                "UPDATE {table} AS r {} WHERE id = ? AND {}",
                set("?", "?"),
                holds("?")
            );
        }
        let set = set("w.column1", "w.column2");
        let holds = holds("w.column4");
        match self.dialect {
            Dialect::MySql => format!(
                "UPDATE {} {set} WHERE {holds}",
                self.joined(rows, &["value", "expires_at", "id", "value"])
            ),
            _ => {
                let values = list("(?, ?, ?, ?)", rows, ", ");
                format!(
                    "UPDATE {table} AS r {set} FROM (VALUES {values}) AS w WHERE r.id = w.column3 AND {holds}"
                )
            }
        }
    }

    /// `update` of one row that must hold the value named. A transaction that has ended may have left
    /// an expired row in its claim's place.
    pub(super) fn update_claimed(&self) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        format!("UPDATE {table} SET value = ?, expires_at = {now} + ? WHERE id = ? AND value = ?")
    }

    /// Takes ids. Gives the id, value and time left of each row, expired or not.
    pub(super) fn select(&self, rows: usize) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        format!(
            "SELECT id, value, expires_at - {now} FROM {table} WHERE id IN ({})",
            list("?", rows, ", ")
        )
    }

    /// Takes an id to start after. Gives the id, the first `head` bytes, the size and the time left of a
    /// page of rows, expired or not.
    pub(super) fn page(&self, head: usize) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        let head = head.clamp(1, 1 << 30);
        let integer = if self.dialect == Dialect::MySql { "SIGNED" } else { "BIGINT" };
        format!(
            "SELECT id, SUBSTR(value, 1, {head}), CAST(LENGTH(value) AS {integer}), expires_at - {now} \
             FROM {table} WHERE id > ? ORDER BY id LIMIT {MAX_ROWS}"
        )
    }

    /// Gives a page of the ids whose rows have expired.
    pub(super) fn expired(&self) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        format!(
            "SELECT id FROM {table} WHERE expires_at <= {now} ORDER BY expires_at LIMIT {MAX_ROWS}"
        )
    }

    /// Takes ids, and deletes those rows that have expired.
    pub(super) fn purge(&self, rows: usize) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        match self.dialect {
            Dialect::MySql => {
                format!("DELETE r FROM {} WHERE r.expires_at <= {now}", self.joined(rows, &["id"]))
            }
            _ => format!(
                "DELETE FROM {table} WHERE id IN ({}) AND expires_at <= {now}",
                list("?", rows, ", ")
            ),
        }
    }

    /// Joins the table to `rows` rows of parameters, which are typed as its `columns` are.
    ///
    /// Without the empty first branch, MySQL takes each for text of up to 64 KiB. It also locks every
    /// row that it reads on the way, so it must be held to the primary key.
    fn joined(&self, rows: usize, columns: &[&str]) -> String {
        let table = &self.table;
        let numbered = || columns.iter().zip(1..);
        let typed: Vec<_> =
            numbered().map(|(name, number)| format!("{name} AS column{number}")).collect();
        let id = numbered().find(|(name, _)| **name == "id").map_or(1, |(_, number)| number);
        let values = format!(" UNION ALL SELECT {}", list("?", columns.len(), ", ")).repeat(rows);
        format!(
            "(SELECT {} FROM {table} WHERE 1 = 0{values}) AS w STRAIGHT_JOIN {table} AS r FORCE INDEX (PRIMARY) ON r.id = w.column{id}",
            typed.join(", ")
        )
    }

    pub(super) fn begin(&self) -> &'static str {
        match self.dialect {
            Dialect::Postgres => "BEGIN",
            // A deadlock ends the transaction. With autocommit on, a body that carried on would then
            // commit each later statement.
            Dialect::MySql => "SET @idem_autocommit = @@autocommit, autocommit = 0; BEGIN",
            Dialect::Sqlite => "BEGIN IMMEDIATE",
        }
    }

    /// What undoes the settings of `begin`, once the transaction has ended.
    pub(super) fn after_end(&self) -> Option<&'static str> {
        (self.dialect == Dialect::MySql).then_some("SET autocommit = @idem_autocommit")
    }

    /// A `select` to run before a transaction, so that a duplicate need not wait inside one.
    pub(super) fn probe(&self) -> Option<String> {
        match self.dialect {
            Dialect::Postgres => None,
            Dialect::MySql => Some(self.select(1) + " FOR UPDATE NOWAIT"),
            Dialect::Sqlite => Some(self.select(1)),
        }
    }

    /// `update` or `insert` of one row, for a transaction's claim.
    ///
    /// On Postgres it does nothing while another transaction has the id, rather than wait. The
    /// advisory lock is only a hint: the unique index still decides.
    pub(super) fn claim(&self, replaces: bool) -> String {
        let table = &self.table;
        let now = self.dialect.now();
        let unlocked = format!(
            "pg_try_advisory_xact_lock(hashtextextended('{}' || encode($3, 'hex'), 0))",
            self.name
        );
        match (self.dialect, replaces) {
            (Dialect::Postgres, true) => format!("{} AND (SELECT {unlocked})", self.update(1)),
            (Dialect::Postgres, false) => format!(
                "INSERT INTO {table} (value, expires_at, id) SELECT ?, {now} + ?, ? WHERE {unlocked} ON CONFLICT DO NOTHING"
            ),
            (_, true) => self.update(1),
            (_, false) => self.insert(1),
        }
    }

    /// Takes an id twice. Locks its row, which it first makes, expired, if there is none.
    pub(super) fn lock(&self) -> String {
        let insert = format!("INSERT INTO {} (id, value, expires_at) VALUES (?, ?, 0)", self.table);
        match self.dialect {
            Dialect::MySql => insert + " ON DUPLICATE KEY UPDATE id = id",
            _ => format!("{insert} ON CONFLICT (id) DO UPDATE SET value = {}.value", self.name),
        }
    }

    /// A statement that makes the server give up on a lock after `wait`, and one that undoes it.
    pub(super) fn lock_timeout(&self, wait: Duration) -> (String, &'static str) {
        let millis = wait.as_millis().clamp(1, i32::MAX as u128);
        match self.dialect {
            Dialect::Postgres => (
                format!(
                    "SELECT set_config('idem.lock_timeout', current_setting('lock_timeout'), true); SET LOCAL lock_timeout = {millis}"
                ),
                "SELECT set_config('lock_timeout', current_setting('idem.lock_timeout'), true)",
            ),
            Dialect::MySql => (
                format!(
                    "SET @idem_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = {}",
                    millis.div_ceil(1000)
                ),
                "SET innodb_lock_wait_timeout = @idem_wait",
            ),
            // The transaction already holds the whole database.
            Dialect::Sqlite => ("SELECT 1".to_owned(), "SELECT 1"),
        }
    }

    /// Each gives a row if a crash can lose a commit, and comes with the fix.
    pub(super) fn undurable(&self) -> Vec<(String, &'static str)> {
        let Self { name, table, .. } = self;
        let when = |condition: &str, fix| {
            (format!("SELECT 'unsafe' FROM (SELECT 1 AS one) AS t WHERE {condition}"), fix)
        };
        match self.dialect {
            Dialect::Postgres => vec![
                when("current_setting('fsync') = 'off'", "turn on fsync"),
                when(
                    "(SELECT reset_val FROM pg_catalog.pg_settings WHERE name = 'synchronous_commit') = 'off'",
                    "turn on synchronous_commit",
                ),
                when(
                    &format!(
                        "(SELECT relpersistence FROM pg_catalog.pg_class WHERE oid = CAST('{}' AS regclass)) <> 'p'",
                        table.replace('\'', "''")
                    ),
                    "make the table LOGGED",
                ),
            ],
            Dialect::MySql => vec![
                when(
                    "@@innodb_flush_log_at_trx_commit <> 1",
                    "set innodb_flush_log_at_trx_commit to 1",
                ),
                when("@@log_bin AND @@sync_binlog <> 1", "set sync_binlog to 1"),
                when(
                    &format!(
                        "NOT EXISTS (SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = '{name}' AND engine = 'InnoDB')"
                    ),
                    "give the table the InnoDB engine",
                ),
            ],
            Dialect::Sqlite => vec![
                when("(SELECT synchronous FROM pragma_synchronous) < 2", "set synchronous to FULL"),
                when(
                    "(SELECT file FROM pragma_database_list WHERE name = 'main') = ''",
                    "keep the database in a file",
                ),
            ],
        }
    }
}

fn list(item: &str, count: usize, separator: &str) -> String {
    vec![item; count].join(separator)
}
