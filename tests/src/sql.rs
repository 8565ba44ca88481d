//! Real databases, each in a folder of its own.
//!
//! `IDEM_MYSQL_SERVER` names a `mysqld` of MySQL to test in place of MariaDB.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Signal, geteuid};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Connection};
use tempfile::TempDir;

use crate::eventually;
use crate::process::{Process, free_port, program};

pub struct Database {
    pub url: String,
    /// Zero for SQLite.
    pub port: u16,
    /// For the test's own statements.
    pub pool: AnyPool,
    server: Option<Process>,
    pub dir: TempDir,
}

const NOBODY: u32 = 65_534;

/// Runs `command` in `dir`, and not as root, which Postgres and PgBouncer refuse.
fn unprivileged(command: &mut Command, dir: &Path) {
    if geteuid().is_root() {
        std::os::unix::fs::chown(dir, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(dir);
}

fn prepare(mut command: Command) {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}; `tests/run` installs the servers"));
    assert!(output.status.success(), "{command:?}: {output:?}");
}

impl Database {
    pub async fn postgres() -> Self {
        let dir = TempDir::new().unwrap();
        let port = free_port();
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let folder: PathBuf =
            versions.map(|version| version.path().join("bin")).max().unwrap_or_default();
        let command = |name| {
            let mut command = program(&folder, name);
            unprivileged(&mut command, dir.path());
            command.args(["-D", "data"]);
            command
        };
        let mut init = command("initdb");
        init.args([
            "--no-sync",
            "--auth=trust",
            "--username=postgres",
            "--locale=C",
            "--encoding=UTF8",
        ]);
        prepare(init);
        let mut server = command("postgres");
        server.args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]).stderr(Stdio::null());
        let server = Process::start(server).ended_by(Signal::QUIT);
        Self::ready(
            format!("postgres://postgres@127.0.0.1:{port}/postgres"),
            port,
            Some(server),
            dir,
        )
        .await
    }

    pub async fn mysql() -> Self {
        let dir = TempDir::new().unwrap();
        let port = free_port();
        let mysql = std::env::var("IDEM_MYSQL_SERVER").ok();
        let command = |mariadb_program: &str| {
            let name = mysql.as_deref().unwrap_or(mariadb_program);
            let mut command = program(Path::new("/usr/sbin"), name);
            command.arg("--no-defaults");
            command.arg(format!("--datadir={}", dir.path().join("data").display()));
            command.arg(format!("--tmpdir={}", dir.path().display()));
            command.args(geteuid().is_root().then_some("--user=root"));
            command.args(match mysql {
                Some(_) => &["--innodb-redo-log-capacity=64M", "--mysqlx=0"][..],
                None => &["--innodb-log-file-size=16M"],
            });
            command
        };
        let mut init = command("mariadb-install-db");
        init.arg(match mysql {
            Some(_) => "--initialize-insecure",
            None => "--auth-root-authentication-method=normal",
        });
        prepare(init);
        let first_statements = dir.path().join("init.sql");
        std::fs::write(&first_statements, "CREATE DATABASE IF NOT EXISTS test;\n").unwrap();
        let mut server = command("mariadbd");
        server
            .args(["--bind-address=127.0.0.1", "--socket=socket", &format!("--port={port}")])
            .arg(format!("--init-file={}", first_statements.display()))
            .stderr(Stdio::null());
        // Without TLS, so that a relay can read the statements.
        Self::ready(
            format!("mysql://root@127.0.0.1:{port}/test?ssl-mode=disabled"),
            port,
            Some(Process::start(server)),
            dir,
        )
        .await
    }

    pub async fn sqlite() -> Self {
        let dir = TempDir::new().unwrap();
        let database = Self::ready(
            format!("sqlite://{}/test.db?mode=rwc", dir.path().display()),
            0,
            None,
            dir,
        )
        .await;
        database.run("PRAGMA journal_mode = WAL").await;
        database
    }

    async fn ready(url: String, port: u16, server: Option<Process>, dir: TempDir) -> Self {
        sqlx::any::install_default_drivers();
        eventually("a database to start", async || AnyConnection::connect(&url).await.ok()).await;
        Self { pool: AnyPool::connect_lazy(&url).unwrap(), url, port, server, dir }
    }

    /// Ends the server as a crash would, and starts it again. SQLite has none.
    pub async fn restart(&mut self) {
        if let Some(server) = &mut self.server {
            server.restart();
            eventually("a database to recover", async || {
                AnyConnection::connect(&self.url).await.ok()
            })
            .await;
        }
    }

    /// The URL of this database, as something that listens on `port` passes it on.
    pub fn url_at(&self, port: u16) -> String {
        self.url.replace(&format!(":{}/", self.port), &format!(":{port}/"))
    }

    pub async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&self.pool)
            .await
            .unwrap_or_else(|error| panic!("{sql}: {error}"));
    }

    /// How many rows `from` has: a table, and any condition.
    pub async fn count(&self, from: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {from}")))
            .fetch_one(&self.pool)
            .await
            .unwrap()
    }
}

/// PgBouncer in transaction mode, with its defaults, in front of a test's Postgres.
pub struct Pooler {
    pub url: String,
    pub port: u16,
    _process: Process,
    _dir: TempDir,
}

impl Pooler {
    pub async fn start(database: &Database, settings: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let port = free_port();
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nserver_login_retry = 1\n{settings}\n",
            database.port
        );
        std::fs::write(dir.path().join("pgbouncer.ini"), config).unwrap();
        let mut command = program(Path::new("/usr/sbin"), "pgbouncer");
        command.arg("pgbouncer.ini").stderr(Stdio::null());
        unprivileged(&mut command, dir.path());
        let mut process = Process::start(command);
        process.listens(port).await;
        Self { url: database.url_at(port), port, _process: process, _dir: dir }
    }
}
