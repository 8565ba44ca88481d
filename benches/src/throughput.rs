//! First requests and then their replays, calling the router in process.

use idem_runtime::Idempotency;
use idem_tests::redis::{Cluster, Redis};

use crate::apps::{self, PAYMENT, Who, take_runs};
use crate::load::{BASE, Load, Timing};
use crate::report::{Report, Unit};

const MEMORY: &str = "memory://";
const RIVALS: &[Who] = &[Who::Idem, Who::Peer];

/// Times one pass, and checks how many bodies ran.
pub async fn pass(load: &Load, router: &axum::Router, who: Who, is_first: bool) -> Timing {
    let timing = load.drive(router).await;
    let expected =
        if who == Who::Plain { load.requests } else { load.keys * usize::from(is_first) };
    assert_eq!(take_runs(), expected, "bodies run by {who:?}");
    timing
}

/// Adds a row for first requests and, if asked, one for replays.
pub async fn compare(
    report: &mut Report,
    name: &str,
    load: &Load,
    url: &str,
    contenders: &[Who],
    replays: bool,
) {
    for who in Who::rounds(contenders, 5) {
        let router = apps::router(who, url).await;
        let load = &load.with_new_keys();
        report.add(name, Unit::PerSecond, who, pass(load, &router, who, true).await.rate);
        if replays {
            report.add(
                format!("{name}, replay"),
                Unit::PerSecond,
                who,
                pass(load, &router, who, false).await.rate,
            );
        }
    }
}

pub async fn shapes(report: &mut Report) {
    let server = Redis::start("").await;
    let awaits =
        |requests| Load { path: "/awaits".parse().unwrap(), ..Load::payments(64, requests) };
    for (store, url, contenders, requests) in
        [("moka", MEMORY, &Who::ALL[..], BASE / 2), ("Redis", &server.url(), RIVALS, BASE / 4)]
    {
        compare(
            report,
            &format!("{store}, 1 task"),
            &Load::payments(1, requests / 8),
            url,
            contenders,
            true,
        )
        .await;
        compare(
            report,
            &format!("{store}, 1,024 tasks"),
            &Load::payments(1024, requests),
            url,
            contenders,
            true,
        )
        .await;
        compare(
            report,
            &format!("{store}, a handler that awaits"),
            &awaits(requests),
            url,
            contenders,
            false,
        )
        .await;
        let name = format!("{store}, layered on the router");
        compare(report, &name, &Load::payments(64, requests * 2), url, contenders, true).await;
    }
    let many = Load::payments(64, BASE * 10);
    for who in Who::rounds(RIVALS, 1) {
        let router = apps::router(who, "memory://?budget=4GiB").await;
        report.add(
            "moka, ten times the records",
            Unit::PerSecond,
            who,
            pass(&many, &router, who, true).await.rate,
        );
        report.add(
            "moka, ten times the records, replay",
            Unit::PerSecond,
            who,
            pass(&many, &router, who, false).await.rate,
        );
    }
}

pub async fn bodies(report: &mut Report) {
    const PARTS: &str = "multipart/form-data; boundary=b0undary";
    let json = |size: usize| format!("[{}]", vec![PAYMENT; size / (PAYMENT.len() + 1)].join(","));
    let form = |size: usize| {
        (0..size / 32)
            .rev()
            .map(|n| format!("field{n:06}=some+text%2C+here{:02}&", n % 100))
            .collect::<String>()
    };
    let parts = |size: usize| {
        let part = |name, text: &str| {
            format!(
                "--b0undary\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{text}\r\n"
            )
        };
        part("title", "receipt")
            + &part("file", &"0123456789abcdef".repeat(size / 16 - 12))
            + "--b0undary--\r\n"
    };
    let mut cases = vec![(
        "empty request".to_owned(),
        "/raw".to_owned(),
        "application/octet-stream",
        String::new(),
        0,
    )];
    for (label, size) in [("1 KiB", 1 << 10), ("64 KiB", 64 << 10), ("2 MiB", 2 << 20)] {
        let (json_label, json_size) =
            if size > 1 << 20 { ("1 MiB", 1 << 20) } else { (label, size) };
        cases.extend([
            (
                format!("{json_label} JSON"),
                "/many".into(),
                "application/json",
                json(json_size),
                size,
            ),
            (
                format!("{label} form"),
                "/form".into(),
                "application/x-www-form-urlencoded",
                form(size),
                size,
            ),
            (format!("{label} multipart"), "/parts".into(), PARTS, parts(size), size),
            (
                format!("{label} binary"),
                "/raw".into(),
                "application/octet-stream",
                "x".repeat(size),
                size,
            ),
            (
                format!("{label} response"),
                format!("/large/{size}"),
                "application/octet-stream",
                String::new(),
                size,
            ),
        ]);
    }
    for (name, path, media, body, size) in cases {
        let requests = ((256 << 20) / (size + 1)).min(BASE / 4);
        let load = Load {
            path: path.parse().unwrap(),
            media,
            body: body.leak().as_bytes(),
            ..Load::payments(64, requests)
        };
        let replays = path.starts_with("/large") || size == 64 << 10;
        compare(report, &name, &load, MEMORY, &Who::ALL, replays).await;
    }
}

pub async fn topologies(report: &mut Report) {
    let load = Load::payments(64, BASE / 4);
    let primary = Redis::start("").await;
    let hot = Load { keys: 100, ..Load::payments(64, BASE) };
    for who in Who::rounds(RIVALS, 3) {
        let hot = hot.with_new_keys();
        let mut routers = vec![("Redis, 100 hot keys", apps::router(who, &primary.url()).await)];
        Load { tasks: 1, requests: 100, ..hot.clone() }.drive(&routers[0].1).await;
        take_runs();
        if who == Who::Idem {
            let idem = Idempotency::connect(&primary.url()).await.unwrap();
            routers.push((
                "Redis, 100 hot keys, local cache",
                apps::protected(idem.local_cache(std::time::Duration::from_secs(3))),
            ));
        }
        for (name, router) in routers {
            report.add(name, Unit::PerSecond, who, pass(&hot, &router, who, false).await.rate);
        }
    }

    primary.run("FLUSHALL").await;
    let replica = primary.replica().await;
    compare(
        report,
        "Redis with a replica (the peer does not wait)",
        &load,
        &primary.url(),
        RIVALS,
        false,
    )
    .await;
    drop((primary, replica));
    let cluster = Cluster::start().await;
    compare(
        report,
        "Cluster of 3 primaries and 3 replicas",
        &load,
        &cluster.url(),
        &[Who::Idem],
        true,
    )
    .await;
}

pub async fn layer(report: &mut Report) {
    let server = Redis::start("").await;
    for (store, url, requests) in [("moka", MEMORY, BASE / 2), ("Redis", &server.url(), BASE / 4)] {
        for who in Who::rounds(RIVALS, 5) {
            let idem = Idempotency::connect(url).await.unwrap();
            let router =
                if who == Who::Idem { apps::layered(&idem) } else { apps::router(who, url).await };
            let load = Load::payments(64, requests).with_new_keys();
            for (name, is_first) in [("first request", true), ("replay", false)] {
                let rate = pass(&load, &router, who, is_first).await.rate;
                report.add(
                    format!("protecting layer, {store}, {name}"),
                    Unit::PerSecond,
                    who,
                    rate,
                );
            }
        }
    }
}
