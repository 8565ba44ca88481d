//! How long 200 handlers take to compile, with the attribute and without.

use std::process::Command;
use std::time::Instant;

use crate::apps::Who;
use crate::children::output;
use crate::report::{Report, Unit};

fn source(attribute: &str) -> String {
    let handler = |n| {
        format!(
            "#[derive(serde::Deserialize, serde::Serialize)] struct Order{n} {{ id: u64, note: String }}\n\
             {attribute} async fn pay{n}(State(base): State<u64>, Json(order): Json<Order{n}>) -> Result<Json<Order{n}>, StatusCode> {{\n\
             Ok(Json(Order{n} {{ id: order.id.checked_add(base + {n}).ok_or(StatusCode::CONFLICT)?, ..order }})) }}\n"
        )
    };
    let routes: String =
        (0..200).map(|n| format!("let app = app.route(\"/{n}\", post(pay{n}));\n")).collect();
    format!(
        "use axum::{{Json, Router, extract::State, http::StatusCode, routing::post}};\n{}\n\
         fn main() {{ let app = Router::new();\n{routes} let _: Router = std::hint::black_box(app.with_state(1)); }}",
        (0..200).map(handler).collect::<String>()
    )
}

pub async fn all(report: &mut Report) {
    let benches = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let project = benches.join("target/build-time");
    std::fs::create_dir_all(project.join("src")).unwrap();
    let manifest = "[package]\nname = 'handlers'\nedition = '2024'\n[workspace]\n[dependencies]\naxum = '0.8'\n\
                    serde = { version = '1', features = ['derive'] }\nidem-runtime.path = '../../../idem-runtime'\n";
    std::fs::write(project.join("Cargo.toml"), manifest).unwrap();
    let build = |source: &str| {
        std::fs::write(project.join("src/main.rs"), source).unwrap();
        let start = Instant::now();
        output(
            Command::new("cargo").arg("build").env("CARGO_INCREMENTAL", "0").current_dir(&project),
        );
        start.elapsed().as_secs_f64()
    };
    build("fn main() {}");
    for who in Who::rounds(&[Who::Plain, Who::Idem], 3) {
        let attribute = if who == Who::Idem { "#[idem_runtime::idempotent]" } else { "" };
        report.add("debug build of 200 handlers", Unit::Seconds, who, build(&source(attribute)));
    }
}
