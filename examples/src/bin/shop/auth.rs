//! Signing in, as simply as a demonstration allows.

use axum::extract::FromRequestParts;
use axum::http::{StatusCode, header::AUTHORIZATION, request::Parts};

/// The token `demo-7` signs in user 7.
pub struct User {
    pub id: i64,
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        let token = parts.headers.get(AUTHORIZATION).and_then(|token| token.to_str().ok());
        let id = token.and_then(|token| token.strip_prefix("Bearer demo-")?.parse().ok());
        id.map(|id| Self { id })
            .ok_or((StatusCode::UNAUTHORIZED, "send `Authorization: Bearer demo-1`\n"))
    }
}
