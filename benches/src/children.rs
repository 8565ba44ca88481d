//! The measures that need a process of their own: an installed store, HTTP under wrk, and memory.

use std::process::Command;

use idem_tests::client::Client;
use idem_tests::process::{Process, free_port};
use idem_tests::redis::Redis;

use crate::apps::{self, PAYMENT, Who};
use crate::load::{BASE, Load, Timing};
use crate::report::{Report, Unit};
use crate::throughput::pass;

fn child(job: &str, who: Who) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([job, &(who as usize).to_string()]);
    command
}

pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub async fn main(job: &str, arguments: &[String]) {
    let who = Who::ALL[arguments[0].parse::<usize>().unwrap()];
    let url = &arguments[1];
    let mut router =
        if who == Who::Idem { apps::installed(url).await } else { apps::router(who, url).await };
    if job == "--serve" {
        return axum::serve(idem_tests::app::listen(arguments[2].parse().unwrap()), router)
            .await
            .unwrap();
    }
    if job == "--passes" {
        for name in &arguments[2..] {
            let timing = pass(&Load::payments(64, BASE), &router, who, name == "first").await;
            println!("{} {}", timing.rate, timing.p99_micros);
        }
        return;
    }
    let resident = || idem_tests::process::memory(std::process::id()) as f64 * 1024.0;
    Load::payments(64, 10_000).with_new_keys().drive(&router).await;
    let before = resident();
    let load = Load::payments(64, BASE * 4);
    load.drive(&router).await;
    let response =
        load.send(&mut router, BASE).await + "content-type".len() + "application/json".len();
    println!("{}", (resident() - before) / load.requests as f64 - response as f64);
}

/// Times the base workload on an installed store, of which a process can have one. Each of `names`
/// is `first` or `replay`.
fn passes(who: Who, url: &str, names: &[&str]) -> Vec<Timing> {
    let printed = output(child("--passes", who).arg(url).args(names));
    let timings = printed.lines().map(|line| line.split_once(' ').unwrap());
    timings
        .map(|(rate, p99)| Timing { rate: rate.parse().unwrap(), p99_micros: p99.parse().unwrap() })
        .collect()
}

pub async fn memory(report: &mut Report) {
    for who in Who::rounds(&Who::ALL, 15) {
        let timings = passes(who, "memory://", &["first", "replay"]);
        for (name, timing) in ["moka, first request", "moka, replay"].into_iter().zip(timings) {
            report.add(name, Unit::PerSecond, who, timing.rate);
        }
    }
}

pub async fn redis(report: &mut Report) {
    for who in Who::rounds(&[Who::Idem, Who::Peer], 9) {
        let server = Redis::start("").await;
        let figure = async |name: &str| -> f64 {
            let info: String = server.query("INFO").await.unwrap();
            info.lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok())
                .unwrap()
        };
        let cpu = async || figure("used_cpu_sys").await + figure("used_cpu_user").await;
        let empty = figure("used_memory").await;
        for (name, pass) in [("Redis, first request", "first"), ("Redis, replay", "replay")] {
            let before = cpu().await;
            let timing = &passes(who, &server.url(), &[pass])[0];
            let cpu_micros = (cpu().await - before) * 1e6 / BASE as f64;
            report.add(name, Unit::PerSecond, who, timing.rate);
            report.add(format!("{name}: p99 latency"), Unit::Micros, who, timing.p99_micros);
            report.add(format!("{name}: server CPU"), Unit::Micros, who, cpu_micros);
        }
        let bytes = (figure("used_memory").await - empty) / BASE as f64;
        report.add("Redis, memory per record", Unit::Bytes, who, bytes);
    }
}

pub async fn footprint(report: &mut Report) {
    for who in Who::rounds(&[Who::Idem, Who::Peer], 1) {
        let bytes = output(child("--footprint", who).arg("memory://")).trim().parse().unwrap();
        report.add("moka, memory per record beyond the response", Unit::Bytes, who, bytes);
    }
}

pub async fn allocations(report: &mut Report) {
    let server = Redis::start("").await;
    let program = std::env::current_exe().unwrap().with_file_name("allocations");
    for (store, url) in [("moka", "memory://"), ("Redis", &server.url())] {
        for who in Who::rounds(&Who::ALL, 1) {
            let printed = output(Command::new(&program).args([&format!("{who:?}"), url]));
            for (pass, count) in ["first request", "replay"].into_iter().zip(printed.lines()) {
                report.add(
                    format!("{store}, {pass}: allocations"),
                    Unit::Count,
                    who,
                    count.parse().unwrap(),
                );
            }
        }
    }
}

pub async fn loopback(report: &mut Report) {
    for (store, contenders) in [("moka", &Who::ALL[..]), ("Redis", &[Who::Idem, Who::Peer])] {
        for who in Who::rounds(contenders, 5) {
            let server = Redis::start("").await;
            let port = free_port();
            let mut command = child("--serve", who);
            command.args([
                if store == "moka" { "memory://".into() } else { server.url() },
                port.to_string(),
            ]);
            let mut process = Process::start(command);
            process.listens(port).await;
            report.add(
                format!("{store} over loopback HTTP"),
                Unit::PerSecond,
                who,
                wrk(port, port).await,
            );
        }
    }
}

/// The proxy against itself passing requests through, which it does when it sees no key.
pub async fn proxy(report: &mut Report) {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    output(
        Command::new("cargo")
            .args(["build", "--release", "--locked", "-p", "idem-cli", "--target-dir", "target"])
            .current_dir(&root),
    );
    let server = Redis::start("").await;
    for (store, url) in [("moka", "memory://"), ("Redis", &server.url())] {
        for who in Who::rounds(&[Who::Plain, Who::Idem], 3) {
            let upstream = free_port();
            let port = free_port();
            let mut service = child("--serve", Who::Plain);
            let mut proxy = Command::new(root.join("target/release/idem"));
            service.args(["", &upstream.to_string()]);
            proxy.args([
                "proxy",
                "--store",
                url,
                "--listen",
                &format!("127.0.0.1:{port}"),
                "--upstream",
                &format!("http://127.0.0.1:{upstream}"),
            ]);
            proxy
                .args(["--key-header", if who == Who::Idem { "Idempotency-Key" } else { "Unsent" }])
                .stderr(std::process::Stdio::null());
            let mut service = Process::start(service);
            let mut proxy = Process::start(proxy);
            tokio::join!(service.listens(upstream), proxy.listens(port));
            report.add(format!("proxy, {store}"), Unit::PerSecond, who, wrk(port, upstream).await);
        }
    }
}

/// Sends new keys to `port` for two seconds, and checks the count of bodies at `counter`.
pub async fn wrk(port: u16, counter: u16) -> f64 {
    let script = tempfile::NamedTempFile::new().unwrap();
    let lua = format!(
        r#"local n, before, after = 0
        function init()
          local headers = {{["Content-Type"] = "application/json", Authorization = "Bearer sk_test_0123456789abcdefghijklmn", ["Idempotency-Key"] = "@"}}
          before, after = wrk.format("POST", "/pay", headers, '{PAYMENT}'):match("(.*)@(.*)")
        end
        function request() n = n + 1; return string.format("%s{}%012x%s", before, n, after) end
        function done(summary) print(summary.requests, summary.duration, summary.errors.status) end"#,
        &crate::load::key(rand::random_range(0..1 << 60)).to_string()[..24]
    );
    std::fs::write(&script, lua).unwrap();
    let printed = output(
        Command::new("wrk")
            .args(["-t1", "-c64", "-d2s", "-s"])
            .arg(script.path())
            .arg(format!("http://127.0.0.1:{port}")),
    );
    let figures: Vec<f64> =
        printed.lines().last().unwrap().split('\t').map(|figure| figure.parse().unwrap()).collect();
    let requests = figures[0];
    let micros = figures[1];
    let errors = figures[2];

    let runs = Client::new(format!("http://127.0.0.1:{counter}"))
        .keyless("/runs")
        .method(axum::http::Method::GET)
        .await;
    let runs: f64 = runs.text().parse().unwrap();
    // Up to one request per connection is still in flight when wrk stops.
    assert!(
        errors == 0.0 && (requests..=requests + 64.0).contains(&runs),
        "{runs} bodies ran: {printed}"
    );
    requests / micros * 1e6
}
