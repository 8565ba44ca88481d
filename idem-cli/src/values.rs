//! Keys and scopes, as an operator types them.

use serde_json::Value;

pub fn parse_json(text: &str) -> serde_json::Result<Value> {
    text.parse()
}

/// JSON if it is that, such as `7` or `["eu",7]`, and otherwise text.
pub fn json_or_text(text: &str) -> Value {
    parse_json(text).unwrap_or_else(|_| text.into())
}

/// Each value that `text` may stand for: itself, and its JSON if it has any.
pub fn readings(text: &str) -> impl Iterator<Item = Value> {
    [Value::from(text)].into_iter().chain(parse_json(text).ok())
}
