//! The key header and the refusals, for OpenAPI documents made with aide or utoipa.
//!
//! An annotated handler keeps its own request and response schemas under both.

use serde::de::DeserializeOwned;
use serde_json::json;

/// Each status that idem refuses with, and why.
const REFUSALS: [(u16, &str); 6] = [
    (400, "The idempotency key is missing or invalid."),
    (409, "The first request with this key is still running. Retry after `Retry-After` seconds."),
    (410, "The first request with this key finished, but its answer could not be kept."),
    (422, "This key was first used for another request, or by another caller."),
    (500, "The first request with this key was interrupted, and its outcome is unknown."),
    (503, "The idempotency store is unavailable. Retry after `Retry-After` seconds."),
];

// Both libraries read OpenAPI's own JSON, so each piece is described once.
fn parameter<T: DeserializeOwned>(header: &str) -> Option<T> {
    let description = "A unique key, such as a UUID. Send the same one with each retry.";
    let schema = json!({ "type": "string", "minLength": 1, "maxLength": 255 });
    let parameter = json!({ "name": header, "in": "header", "required": true, "description": description, "schema": schema });
    serde_json::from_value(parameter).ok()
}

fn refusals<T: DeserializeOwned>() -> impl Iterator<Item = (u16, T)> {
    REFUSALS.into_iter().filter_map(|(status, description)| {
        let text = json!({ "type": "string" });
        let error = json!({ "type": "object", "properties": { "code": text, "message": text } });
        let properties = json!({ "type": text, "title": text, "status": { "type": "integer" }, "code": text, "detail": text, "id": text, "error": error });
        let schema = json!({ "type": "object", "required": ["status", "code", "detail"], "properties": properties });
        let response = json!({ "description": description, "content": { "application/problem+json": { "schema": schema } } });
        Some((status, serde_json::from_value(response).ok()?))
    })
}

/// For utoipa: `params(Documented), responses(Documented)` adds `Idempotency-Key` and the refusals.
#[cfg(feature = "utoipa")]
#[derive(Debug)]
pub struct Documented;

#[cfg(feature = "utoipa")]
mod with_utoipa {
    use std::collections::BTreeMap;

    use utoipa::openapi::path::{Parameter, ParameterIn};
    use utoipa::openapi::{RefOr, Response};

    impl utoipa::IntoParams for super::Documented {
        fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
            Vec::from_iter(super::parameter("Idempotency-Key"))
        }
    }

    impl utoipa::IntoResponses for super::Documented {
        fn responses() -> BTreeMap<String, RefOr<Response>> {
            super::refusals().map(|(status, response)| (status.to_string(), response)).collect()
        }
    }
}

#[cfg(feature = "aide")]
pub use with_aide::documented;

#[cfg(feature = "aide")]
mod with_aide {
    use aide::generate::GenContext;
    use aide::openapi::{Operation, Response, StatusCode};
    use aide::transform::TransformOperation;
    use aide::{OperationInput, OperationOutput};

    use crate::NoEffect;
    use crate::axum::extract::{First, Seen};
    use crate::axum::handler::HandlerResponse;

    /// For aide: `post_with(pay, documented("Idempotency-Key"))` adds that header and the refusals.
    pub fn documented(header: &str) -> impl Fn(TransformOperation<'_>) -> TransformOperation<'_> {
        move |mut transform| {
            let operation = transform.inner_mut();
            operation.parameters.extend(super::parameter(header));
            let responses = &mut operation.responses.get_or_insert_default().responses;
            for (status, response) in super::refusals() {
                responses.entry(StatusCode::Code(status)).or_insert(response);
            }
            transform
        }
    }

    macro_rules! transparent {
        ($wrapper:ident $(, $name:ident: $ty:ty)*) => {
            impl<T: OperationInput, $(const $name: $ty),*> OperationInput for $wrapper<T, $($name),*> {
                fn operation_input(context: &mut GenContext, operation: &mut Operation) {
                    T::operation_input(context, operation);
                }

                fn inferred_early_responses(
                    context: &mut GenContext,
                    operation: &mut Operation,
                ) -> Vec<(Option<u16>, Response)> {
                    T::inferred_early_responses(context, operation)
                }
            }
        };
    }

    transparent!(First, OPTIONAL: bool);
    transparent!(Seen, BUFFER: bool, KEY: usize, OPTIONAL: bool);

    macro_rules! transparent_output {
        ($wrapper:ident) => {
            impl<R: OperationOutput> OperationOutput for $wrapper<R> {
                type Inner = R::Inner;

                fn operation_response(
                    context: &mut GenContext,
                    operation: &mut Operation,
                ) -> Option<Response> {
                    R::operation_response(context, operation)
                }

                fn inferred_responses(
                    context: &mut GenContext,
                    operation: &mut Operation,
                ) -> Vec<(Option<u16>, Response)> {
                    R::inferred_responses(context, operation)
                }
            }
        };
    }

    transparent_output!(HandlerResponse);
    transparent_output!(NoEffect);
}
