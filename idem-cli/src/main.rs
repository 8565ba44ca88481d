//! The `idem` command.

mod output;
mod proxy;
mod records;
mod rows;
mod store;
mod values;

use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use idem_runtime::admin::RepairError;
use idem_runtime::store::StoreError;
use idem_runtime::{Idempotency, Secrets, SetupError};

/// Inspects and repairs idempotency stores, or protects any HTTP service as a proxy.
#[derive(Parser)]
#[command(
    name = "idem",
    version,
    after_help = "Exit codes: 0 done, 1 refused or unsafe, 2 bad usage, 3 no such record, 4 store failed\n\nIDEM_SECRETS holds the application's secrets, if it has any, as ID:SECRET,ID:SECRET"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    /// The store, such as redis://127.0.0.1
    #[arg(long, global = true, env = "IDEM_STORE", hide_env_values = true, value_name = "URL")]
    store: Option<String>,
    /// Print one JSON object per line, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Test the store's connection, eviction, persistence and replicas
    Check,
    /// List the keys that are running, or whose outcome is unknown
    List(store::List),
    /// Find the records of a key or a scope, under any operation
    Find(store::Find),
    /// Count the records, with their bytes and ages, by operation and state
    Stats,
    /// Print one record
    Show(records::Show),
    /// Record the true result of a key whose outcome is unknown
    Resolve(records::Resolve),
    /// Free a key and its steps, so that its next call runs again
    Forget(records::Which),
    /// Remove the results of one record, or of all in --scope, and leave their keys done
    Erase(records::Which),
    /// Copy every record to another store. It can be stopped and run again
    Copy(store::Copy),
    /// Protect an HTTP service, as a sidecar in front of it
    Proxy(proxy::Proxy),
}

/// An exit code, and what to tell the user.
struct Failure(u8, String);

impl Failure {
    fn usage(message: impl ToString) -> Self {
        Self(2, message.to_string())
    }
}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        let code = match error {
            SetupError::Unsuitable(_) => 1,
            SetupError::Url(_) => 2,
            _ => 4,
        };
        Self(code, error.to_string())
    }
}

impl From<RepairError> for Failure {
    fn from(error: RepairError) -> Self {
        let code = match error {
            RepairError::Missing => 3,
            RepairError::Store(_) => 4,
            _ => 1,
        };
        Self(code, error.to_string())
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        RepairError::from(error).into()
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(Failure(code, message)) = run(Cli::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("idem: {}", output::printable(&message));
    code.into()
}

async fn run(Cli { command, common: Common { store, json } }: Cli) -> Result<(), Failure> {
    let url =
        store.ok_or_else(|| Failure::usage("name the store with --store URL, or in IDEM_STORE"))?;
    // Not a flag, since other users can see a command's arguments.
    let secrets = std::env::var("IDEM_SECRETS").ok().filter(|secrets| !secrets.trim().is_empty());
    let secrets = secrets.map(|secrets| secrets.parse::<Secrets>()).transpose();
    let secrets = secrets.map_err(|error| Failure::usage(format!("IDEM_SECRETS: {error}")))?;
    // A mistyped path or prefix must not become a new, empty store that looks healthy.
    let idem = match command {
        Command::Proxy(_) => Idempotency::connect(&url).await?,
        _ => Idempotency::connect_existing(&url).await?,
    };
    let idem = idem.secrets(secrets.unwrap_or_default());
    match command {
        Command::Check => store::check(&idem, json).await,
        Command::List(list) => list.run(&idem, json).await,
        Command::Find(find) => find.run(&idem, json).await,
        Command::Stats => store::stats(&idem, json).await,
        Command::Show(show) => show.run(&idem, json).await,
        Command::Resolve(resolve) => resolve.run(&idem, json).await,
        Command::Forget(which) => which.forget(&idem, json).await,
        Command::Erase(which) => which.erase(&idem, json).await,
        Command::Copy(copy) => copy.run(&idem, json).await,
        Command::Proxy(proxy) => proxy.run(idem).await,
    }
}
