//! The alerts in the manual, as Prometheus evaluates them.

use std::process::Command;

/// Each series is sampled once a minute. An alert must fire at minute ten, or else not at all.
const CASES: [(&str, &str, &str, bool); 9] = [
    ("IdemOutcomeUnknown", r#"idem_calls_total{outcome="outcome_unknown"}"#, "_x8 1 1 1", true),
    ("IdemOutcomeUnknown", r#"idem_calls_total{outcome="outcome_unknown"}"#, "3x7 4 4 4", true),
    // The process restarted, and its count began again below the old one.
    ("IdemOutcomeUnknown", r#"idem_calls_total{outcome="outcome_unknown"}"#, "3x7 1 1 1", true),
    ("IdemOutcomeUnknown", r#"idem_calls_total{outcome="outcome_unknown"}"#, "3x10", false),
    ("IdemRequestsRefused", r#"idem_calls_total{outcome="store_unavailable"}"#, "0+5x10", true),
    ("IdemRequestsRefused", r#"idem_calls_total{outcome="record_unreadable"}"#, "_x8 2 2 2", true),
    ("IdemRequestsRefused", r#"idem_calls_total{outcome="key_reused"}"#, "0+5x10", false),
    ("IdemResultsUnsaved", "idem_unsaved", "0x5 2x5", true),
    ("IdemResultsUnsaved", "idem_unsaved", "0x9 2", false),
];

#[test]
fn each_alert_fires_when_it_should() {
    let manual = include_str!("../../../docs/operations.md");
    let rules = manual.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let cases = CASES.map(|(alert, series, values, fires)| {
        let firing = serde_json::json!([{ "labels": "{}", "value": u8::from(fires) }]);
        let count =
            format!(r#"count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)"#);
        serde_json::json!({
            "name": format!("{alert} on {values}"),
            "interval": "1m",
            "input_series": [{ "series": series, "values": values }],
            "promql_expr_test": [{ "expr": count, "eval_time": "10m", "exp_samples": firing }],
        })
    });
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("rules.yml"), rules).unwrap();
    // JSON is YAML.
    let tests = serde_json::json!({ "rule_files": ["rules.yml"], "tests": cases });
    std::fs::write(dir.path().join("tests.yml"), tests.to_string()).unwrap();
    let promtool =
        Command::new("promtool").args(["test", "rules", "tests.yml"]).current_dir(&dir).output();
    let output = promtool.expect("`tests/run` installs promtool");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}
