//! Tables for people, and JSON lines for scripts.

use std::io::Write;

use serde_json::Value;

/// Prints `rows`, which are JSON objects. A table shows these `columns` of them.
pub fn print(rows: &[Value], columns: &[&str], json: bool) {
    if json {
        return rows.iter().for_each(|row| line(&row.to_string()));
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
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
