//! Tables for people, and JSON lines for scripts.

use std::io::Write;

use serde_json::Value;

/// Prints `rows`, which are JSON objects. A table shows these `columns` of them.
pub fn print(rows: &[Value], columns: &[&str], json: bool) {
    if json {
        return rows.iter().for_each(|row| line(&printable_json(row)));
    }
    let cell = |row: &Value, column: &str| match &row[column] {
        Value::Null => "-".to_owned(),
        Value::String(text) => printable(text),
        Value::Bool(is) => if *is { "yes" } else { "NO" }.to_owned(),
        other => other.to_string(),
    };
    let mut table = vec![columns.iter().map(|column| column.to_uppercase()).collect::<Vec<_>>()];
    table.extend(rows.iter().map(|row| columns.iter().map(|column| cell(row, column)).collect()));
    let width =
        |column: usize| table.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(|column| width(column).min(60)).collect();
    for cells in &table {
        let padded: String =
            cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line(padded.trim_end());
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn line(text: &str) {
    _ = writeln!(std::io::stdout(), "{text}");
}

/// Stored text, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    escaped(text, |character| character.escape_default().to_string())
}

/// JSON leaves the same characters raw, but for the first 32.
fn printable_json(value: &Value) -> String {
    escaped(&value.to_string(), |character| {
        character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
    })
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    // Rust escapes controls and invisible formatting, such as a change of direction. After a letter
    // it leaves a combining mark alone.
    let is_visible = |character: char| match character.is_ascii() {
        true => !character.is_control(),
        false => format!("a{character}").escape_debug().count() == 2,
    };
    text.chars().map(|c| if is_visible(c) { c.to_string() } else { escape(c) }).collect()
}
