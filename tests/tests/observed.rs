//! Spans and metrics, in a process of their own.

use axum::{Router, extract::State, routing::any};
use idem_runtime::store::MemoryStore;
use idem_runtime::{Error, idempotent};
use idem_tests::app::{App, World};
use idem_tests::hooked::Hooked;
use idem_tests::log::Log;
use idem_tests::until;

#[idempotent]
async fn pay(world: State<World>) {
    world.effect().await;
    tracing::info!("charged");
}

#[tokio::test]
async fn a_call_can_be_followed_and_counted_without_its_secrets() {
    let log = Log::install();
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let shows = async |line: &str| {
        until(line, async || metrics.render().lines().any(|shown| shown.ends_with(line))).await
    };
    let (store, idem) = Hooked::over(MemoryStore::new());
    let app = App::serve(&idem, Router::new().route("/pay/{id}", any(pay))).await;
    let send = || app.post("/pay/hunter2", "hunter2").header("authorization", "hunter2");

    app.world.hold(1);
    store.cut_after_claim();
    let first = send().spawn();
    app.world.started(1).await;
    first.abort();
    app.has_requests(0).await;
    let duplicate = send().spawn();
    shows("idem_running 1").await;
    shows("idem_waiting 1").await;
    app.world.release();
    assert!(duplicate.await.unwrap().is_replay());
    shows("idem_unsaved 1").await;
    store.heal();
    app.keyless("/pay/1").method("HUNTER2".parse().unwrap()).await.refused(400, "key_missing");
    let import = idem.operation("import");
    import
        .batch([("hunter2", 1), ("hunter2", 2)], |item| item.0, async |_| vec![Ok::<_, Error>(())])
        .await;
    import.once("", async {}).await.unwrap_err();
    let lock = idem.lock("hunter2").wait(std::time::Duration::ZERO);
    lock.run(async |_| lock.run(async |_| ()).await).await.unwrap().unwrap_err();
    send().header("api-key", "hunter2").await.refused(422, "caller_mismatch");
    for line in [
        "\"import\",outcome=\"key_reused\"} 1",
        "\"import\",outcome=\"key_missing\"} 1",
        "\"idem lock\",outcome=\"locked\"} 1",
        "idem_unsaved 0",
        "idem_running 0",
        "/pay/{}\",outcome=\"ran\"} 1",
        "outcome=\"replayed\"} 1",
        "\"other\",outcome=\"key_missing\"} 1",
    ] {
        shows(line).await;
    }

    let log = log.text();
    let metrics = metrics.render();
    let has_line =
        |parts: &[&str]| log.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(
        has_line(&["idempotent{operation=\"POST /", "id=", "charged"])
            && has_line(&["outcome=\"replayed\""]),
        "{log}"
    );
    for parts in [
        &["import", "code=\"key_reused\"", "id="][..],
        &["import", "code=\"key_missing\""],
        &["code=\"locked\""],
        &["api-key, authorization", "`scope`", "`ignore_header`"],
    ] {
        assert!(has_line(parts), "{parts:?} in {log}");
    }
    assert!(
        ["idem_store_errors_total", "idem_store_seconds", "idem_memory_bytes"]
            .iter()
            .all(|name| metrics.contains(name))
    );
    assert!(!log.contains("hunter2") && !metrics.to_lowercase().contains("hunter2"));
}
