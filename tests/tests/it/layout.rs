//! The runtime's imports point one way, down the layout in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// From the top down. Modules on one line may use each other, but not in a cycle.
const LAYOUT: [&[&str]; 10] = [
    &["private"],
    &["axum"],
    &["http"],
    &["function", "guards", "admin"],
    &["call"],
    &["payload"],
    &["engine", "framework"],
    &["backends"],
    &["store"],
    &["identity"],
];

/// A path that starts with `crate` or `super`, as seen from the crate's root.
struct Import {
    /// The top-level module that it is written in, or `""` for the root.
    from: String,
    path: Vec<String>,
    /// It is a `pub use` in a top-level module or the root, which gives an item its public path.
    is_export: bool,
}

fn find_imports(tokens: TokenStream, module: &[String], imports: &mut Vec<Import>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let word = |at: usize, back: usize| at.checked_sub(back).map(|at| tokens[at].to_string());
    for (at, token) in tokens.iter().enumerate() {
        let starts_path = [word(at, 2), word(at, 1)] != [Some(":".into()), Some(":".into())]
            && tokens.get(at + 1).is_some_and(|next| next.to_string() == ":");
        match token {
            TokenTree::Ident(start) if starts_path && (start == "crate" || start == "super") => {
                let is_pub_use =
                    [word(at, 2), word(at, 1)] == [Some("pub".into()), Some("use".into())];
                for path in paths(&tokens[at..], module.to_vec()) {
                    let from = module.first().cloned().unwrap_or_default();
                    imports.push(Import { from, path, is_export: is_pub_use && module.len() <= 1 });
                }
            }
            TokenTree::Group(group) => {
                let inline_module = word(at, 1).filter(|_| word(at, 2).as_deref() == Some("mod"));
                find_imports(group.stream(), &[module, inline_module.as_slice()].concat(), imports);
            }
            _ => {}
        }
    }
}

/// Each path in the `use` tree or expression at the start of `tokens`.
fn paths(tokens: &[TokenTree], mut path: Vec<String>) -> Vec<Vec<String>> {
    match tokens.first() {
        Some(TokenTree::Ident(name)) if name == "crate" => path.clear(),
        Some(TokenTree::Ident(name)) if name == "super" => drop(path.pop()),
        Some(TokenTree::Ident(name)) => path.push(name.to_string()),
        Some(TokenTree::Group(group)) => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            let trees =
                tokens.split(|token| token.to_string() == ",").filter(|tree| !tree.is_empty());
            return trees.flat_map(|tree| paths(tree, path.clone())).collect();
        }
        _ => {}
    }
    match tokens {
        [_, first, second, rest @ ..] if format!("{first}{second}") == "::" => paths(rest, path),
        _ => vec![path],
    }
}

/// Takes each file's path under `src`, and its text.
fn violations(files: &[(String, String)]) -> BTreeSet<String> {
    let mut imports = Vec::new();
    for (file, text) in files {
        let segments = file.trim_end_matches(".rs").split('/');
        let module: Vec<_> =
            segments.filter(|name| !["mod", "lib"].contains(name)).map(String::from).collect();
        find_imports(text.parse().unwrap(), &module, &mut imports);
    }
    // An item counts as its own module's, whatever path it is imported by.
    let exports = imports.iter().filter(|import| import.is_export);
    let owners: BTreeMap<_, _> = exports
        .map(|export| ((&*export.from, &**export.path.last().unwrap()), &*export.path[0]))
        .collect();
    let owner = |path: &[String]| {
        let first = path.first()?;
        let second = path.get(1).map_or("", |name| name);
        let exported = owners.get(&("", &**first)).or(owners.get(&(&**first, second)));
        Some(exported.map_or(first.clone(), |owner| (*owner).to_owned()))
    };
    let uses = imports.iter().filter(|import| !import.is_export && !import.from.is_empty());
    let edges: BTreeSet<_> =
        uses.filter_map(|import| Some((import.from.clone(), owner(&import.path)?))).collect();

    let level = |module: &str| LAYOUT.iter().position(|line| line.contains(&module));
    let violation = |(from, to): &(String, String)| match (level(from), level(to)) {
        (None, _) => Some(format!("{from} is not in the layout")),
        (Some(above), Some(below)) if below < above => {
            Some(format!("{from} imports {to}, above it"))
        }
        (Some(above), Some(below)) if below == above && from != to && reaches(&edges, to, from) => {
            Some(format!("{from} imports {to}, in a cycle"))
        }
        _ => None,
    };
    edges.iter().filter_map(violation).collect()
}

fn reaches(edges: &BTreeSet<(String, String)>, start: &str, end: &str) -> bool {
    let mut reached = BTreeSet::from([start]);
    while let Some((_, next)) =
        edges.iter().find(|(from, to)| reached.contains(&**from) && !reached.contains(&**to))
    {
        reached.insert(next);
    }
    reached.contains(end)
}

fn read_sources(root: &Path, folder: &Path, files: &mut Vec<(String, String)>) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_sources(root, &path, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root).unwrap().to_str().unwrap().to_owned();
            files.push((name, std::fs::read_to_string(&path).unwrap()));
        }
    }
}

#[test]
fn no_import_points_up_or_closes_a_cycle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../idem-runtime/src");
    let mut files = Vec::new();
    read_sources(&root, &root, &mut files);
    assert_eq!(violations(&files), BTreeSet::new());

    for (file, text, expected) in [
        (
            "engine/new.rs",
            "use crate::{Id, call::{Grant, ambient}};",
            "engine imports call, above it",
        ),
        ("engine/new.rs", "fn new() { let _: crate::Attempt; }", "engine imports call, above it"),
        ("store/new.rs", "use super::MemoryStore;", "store imports backends, above it"),
        ("identity/new.rs", "use super::super::store::Write;", "identity imports store, above it"),
        ("loose.rs", "use crate::Id;", "loose is not in the layout"),
    ] {
        let changed = [&files[..], &[(file.into(), text.into())]].concat();
        assert!(violations(&changed).contains(expected), "{text}");
    }
    let cycle = [("guards/a.rs", "use crate::admin::Scan;"), ("admin/a.rs", "use crate::Lock;")];
    files.extend(cycle.map(|(file, text)| (file.into(), text.into())));
    assert!(violations(&files).contains("admin imports guards, in a cycle"));
}
