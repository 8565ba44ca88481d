//! Turning a page of the manual into rustdoc. The pages link to each other as files.

use std::path::Path;

/// The text of `guides/<name>.md` in the crate being documented.
pub(crate) fn read(name: &str) -> std::io::Result<String> {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default();
    let page = std::fs::read_to_string(Path::new(&package).join(format!("guides/{name}.md")))?;
    // rustdoc gives the page a heading, and has nowhere to keep an image.
    let lines = page.trim_start_matches("# ").lines().filter(|line| !line.starts_with("!["));
    Ok(lines.map(|line| rewrite_links(line) + "\n").collect())
}

fn rewrite_links(line: &str) -> String {
    let Some((before, rest)) = line.split_once("](") else { return line.to_owned() };
    let Some((target, after)) = rest.split_once(')') else { return line.to_owned() };
    let after = rewrite_links(after);
    match (target.strip_prefix("../"), before.rsplit_once('['), target.split_once(".md")) {
        (Some(path), Some((before, text)), _) => {
            format!("{before}{text} (`{path}` in the repository){after}")
        }
        (_, _, Some((page, anchor))) => {
            format!("{before}](crate::guide::{}{anchor}){after}", page.replace('-', "_"))
        }
        _ => format!("{before}]({target}){after}"),
    }
}
