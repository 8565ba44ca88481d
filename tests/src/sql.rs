//! Real databases, each in a folder of its own.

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
    _server: Option<Process>,
    _dir: TempDir,
}

const NOBODY: u32 = 65_534;

fn prepare(mut command: Command) {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}; `tests/run` installs the servers"));
    assert!(output.status.success(), "{command:?}: {output:?}");
}

impl Database {
    pub async fn postgres() -> Self {
        let (dir, port) = (TempDir::new().unwrap(), free_port());
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let folder: PathBuf =
            versions.map(|version| version.path().join("bin")).max().unwrap_or_default();
        let command = |name| {
            let mut command = program(&folder, name);
            // Postgres refuses to run as root.
            if geteuid().is_root() {
                std::os::unix::fs::chown(dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
                command.uid(NOBODY).gid(NOBODY);
            }
            command.current_dir(dir.path()).args(["-D", "data"]);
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

    pub async fn mariadb() -> Self {
        let (dir, port) = (TempDir::new().unwrap(), free_port());
        let command = |name| {
            let mut command = program(Path::new("/usr/sbin"), name);
            command.args(["--no-defaults", "--innodb-log-file-size=16M"]);
            command.args(
                ["datadir", "tmpdir"].map(|option| format!("--{option}={}", dir.path().display())),
            );
            command.args(geteuid().is_root().then_some("--user=root"));
            command
        };
        let mut init = command("mariadb-install-db");
        init.arg("--auth-root-authentication-method=normal");
        prepare(init);
        let mut server = command("mariadbd");
        server
            .args(["--bind-address=127.0.0.1", "--socket=socket", &format!("--port={port}")])
            .stderr(Stdio::null());
        Self::ready(
            format!("mysql://root@127.0.0.1:{port}/test"),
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
        Self { pool: AnyPool::connect_lazy(&url).unwrap(), url, port, _server: server, _dir: dir }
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
