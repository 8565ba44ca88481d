//! Annotated handlers under aide and utoipa.

use axum::Json;
use idem_runtime::idempotent;
use idem_runtime::openapi::{Documented, documented};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Deserialize, Serialize, schemars::JsonSchema, utoipa::ToSchema)]
struct Order {
    cents: u32,
}

#[idempotent]
#[utoipa::path(post, path = "/pay", params(Documented), responses((status = 200, body = Order), Documented))]
async fn pay(Json(order): Json<Order>) -> Json<Order> {
    Json(order)
}

#[utoipa::path(post, path = "/pay", request_body = Order, params(Documented), responses((status = 200, body = Order), Documented))]
#[idempotent]
async fn below(Json(order): Json<Order>) -> Json<Order> {
    Json(order)
}

#[track_caller]
fn is_documented(document: &Value) {
    let operation = &document["paths"]["/pay"]["post"];
    for message in [&operation["requestBody"], &operation["responses"]["200"]] {
        assert_eq!(
            message["content"]["application/json"]["schema"]["$ref"], "#/components/schemas/Order",
            "{operation}"
        );
    }
    assert_eq!(
        (&operation["parameters"][0]["name"], &operation["parameters"][0]["in"]),
        (&"Idempotency-Key".into(), &"header".into())
    );
    for status in ["409", "410", "500", "503"] {
        assert_eq!(
            operation["responses"][status]["content"]["application/problem+json"]["schema"]["properties"]
                ["code"]["type"],
            "string"
        );
    }
}

#[test]
fn aide_keeps_the_schemas() {
    let mut api = aide::openapi::OpenApi::default();
    let route = aide::axum::routing::post_with(pay, documented("Idempotency-Key")).put(below);
    let _: axum::Router =
        aide::axum::ApiRouter::new().api_route("/pay", route).finish_api(&mut api);
    is_documented(&serde_json::to_value(api).unwrap());
}

#[test]
fn utoipa_keeps_the_schemas() {
    use utoipa::OpenApi;
    #[derive(OpenApi)]
    #[openapi(paths(pay))]
    struct Above;
    #[derive(OpenApi)]
    #[openapi(paths(below))]
    struct Below;
    for api in [Above::openapi(), Below::openapi()] {
        is_documented(&serde_json::to_value(api).unwrap());
    }
}
