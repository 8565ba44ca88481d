//! Times an unprotected handler, idem and the `idempotent` crate in alternating rounds.
//!
//! `benches/run [GROUP…]` prints medians and ratios. `ROUNDS` overrides the number of rounds, and
//! `ONLY` names the one contender to run, for profiling.

mod apps;
mod build_time;
mod children;
mod data;
mod distance;
mod functions;
mod load;
mod report;
mod sql;
mod throughput;
mod waiting;

use report::Report;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Some((child, arguments)) =
        arguments.split_first().filter(|(first, _)| first.starts_with("--"))
    {
        return children::main(child, arguments).await;
    }
    let mut report = Report::default();
    macro_rules! groups {
        ($($name:literal => $group:path),* $(,)?) => {$(
            if arguments.is_empty() || arguments.iter().any(|wanted| $name.starts_with(wanted)) {
                Box::pin($group(&mut report)).await;
                report.print($name);
            }
        )*};
    }
    groups!(
        "memory" => children::memory,
        "redis" => children::redis,
        "http" => children::loopback,
        "footprint" => children::footprint,
        "allocations" => children::allocations,
        "shapes" => throughput::shapes,
        "bodies" => throughput::bodies,
        "topologies" => throughput::topologies,
        "distance" => distance::all,
        "waiting" => waiting::all,
        "sql" => sql::all,
        "encryption" => data::encryption,
        "command" => data::command,
        "functions" => functions::calls,
        "batches" => functions::batches,
        "guards" => functions::guards,
        "layer" => throughput::layer,
        "proxy" => children::proxy,
        "build" => build_time::all,
    );
    if arguments.is_empty() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/speed.svg"), report.chart())
            .unwrap();
    }
}
