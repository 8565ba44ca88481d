//! The `node` binary as a process under test, and the ledger that counts its side effects.

use std::ops::Deref;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::client::Client;
use crate::process::{Process, free_port};
use crate::until;

/// A file to which each body appends its key, so that the count outlives the process.
pub struct Ledger(TempDir);

impl Default for Ledger {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Ledger {
    pub fn keys(&self) -> Vec<String> {
        let ledger = std::fs::read_to_string(self.0.path().join("ledger")).unwrap_or_default();
        ledger.lines().map(str::to_owned).collect()
    }

    pub fn runs(&self, key: &str) -> usize {
        self.keys().iter().filter(|ran| *ran == key).count()
    }

    pub async fn started(&self, key: &str) {
        until("a body to start", async || self.runs(key) > 0).await;
    }

    /// Lets the bodies of `/held` finish.
    pub fn release(&self) {
        std::fs::write(self.0.path().join("release"), "").unwrap();
    }
}

pub struct Node {
    pub process: Process,
    port: u16,
    client: Client,
}

impl Node {
    pub async fn start(binary: &str, store: &str, ledger: &Ledger) -> Self {
        Self::with_secrets(binary, store, "none", ledger).await
    }

    pub async fn with_secrets(binary: &str, store: &str, secrets: &str, ledger: &Ledger) -> Self {
        let port = free_port();
        let mut command = Command::new(binary);
        command.env("IDEM_SECRETS", secrets);
        command.args([store, &port.to_string()]).current_dir(ledger.0.path()).stderr(Stdio::null());
        let mut process = Process::start(command);
        process.listens(port).await;
        Self { process, port, client: Client::new(format!("http://127.0.0.1:{port}")) }
    }

    pub async fn restart(&mut self) {
        self.process.restart();
        self.process.listens(self.port).await;
    }
}

impl Deref for Node {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
