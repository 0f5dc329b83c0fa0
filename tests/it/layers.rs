//! The structure of the source, as `docs/architecture.md` describes it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::repository;

/// From the top down. A module may import only from those after it.
const LAYERS: [&str; 26] = [
    "cli",
    "api",
    "daemons",
    "control",
    "supervisor",
    "registry",
    "config",
    "gateway",
    "batch",
    "table",
    "media",
    "agent",
    "provision",
    "scheduler",
    "engine",
    "transport",
    "store",
    "gpu",
    "link",
    "translate",
    "openai",
    "types",
    "rpc",
    "logging",
    "os",
    "text",
];
/// Below all of them, and what only unit tests use.
const BOTTOM: [&str; 2] = ["error", "testing"];

fn files_in(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| files_in(&entry.unwrap().path()))
            .collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// Each file's module path, and its code without comments and unit tests.
fn modules() -> Vec<(Vec<String>, String)> {
    let root = PathBuf::from(repository("src"));
    let read = |path: PathBuf| {
        let relative = path.strip_prefix(&root).unwrap().with_extension("");
        let names = relative
            .iter()
            .map(|name| name.to_str().unwrap().to_owned());
        let text = fs::read_to_string(&path).unwrap();
        let code = text
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .lines();
        let code: Vec<_> = code
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        (
            names.filter(|name| name != "mod").collect(),
            code.join("\n"),
        )
    };
    files_in(&root)
        .into_iter()
        .filter(|path| !path.ends_with("tests.rs"))
        .map(read)
        .collect()
}

fn first_word(text: &str) -> &str {
    let text = text.trim_start();
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .next()
        .unwrap()
}

/// The first name of a path, or of each path in a `{...}` group.
fn heads(tree: &str) -> Vec<&str> {
    if !tree.starts_with('{') {
        return vec![first_word(tree)];
    }
    let mut heads = Vec::new();
    let mut depth = 0;
    for (at, character) in tree.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        if depth == 0 {
            break;
        }
        if depth == 1 && matches!(character, '{' | ',') {
            heads.push(first_word(&tree[at + 1..]));
        }
    }
    heads.retain(|head| !head.is_empty());
    heads
}

/// The items of the module `parent` that this code of the module `own` names.
fn imports_from<'a>(parent: &[&str], own: &[String], code: &'a str) -> BTreeSet<&'a str> {
    let absolute = parent
        .iter()
        .fold("crate::".to_owned(), |path, name| format!("{path}{name}::"));
    let relative = "super::".repeat(own.len() - parent.len());
    let mut names = BTreeSet::new();
    for prefix in [absolute, relative] {
        for (at, _) in code
            .match_indices(&prefix)
            .filter(|(at, _)| !code[..*at].ends_with("::"))
        {
            names.extend(heads(&code[at + prefix.len()..]));
        }
    }
    names
}

fn upward_imports(own: &[String], code: &str) -> Vec<String> {
    let depth = |name: &str| {
        LAYERS
            .iter()
            .chain(&BOTTOM)
            .position(|layer| *layer == name)
    };
    let own_depth = depth(&own[0]).unwrap_or_else(|| panic!("{} has no place in LAYERS", own[0]));
    // What is no module is an item of `lib.rs`, which is above them all.
    let upward = imports_from(&[], own, code)
        .into_iter()
        .filter(|name| depth(name) < Some(own_depth));
    upward
        .map(|name| format!("{} imports {name}", own.join("::")))
        .collect()
}

#[test]
fn no_import_points_upwards() {
    let mut found = Vec::new();
    for (path, code) in modules() {
        if !["lib", "main", "testing"].contains(&path[0].as_str()) {
            found.extend(upward_imports(&path, &code));
        }
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let own = ["link".to_owned(), "tls".to_owned()];
    for code in [
        "use crate::supervisor::Record;",
        "use crate::{os::{self, files}, supervisor};",
        "let record = super::super::supervisor::record();",
        "use crate::Endpoint;",
    ] {
        assert_eq!(upward_imports(&own, code).len(), 1, "{code}");
    }
    assert_eq!(
        upward_imports(
            &own,
            "use crate::{error, os::{agent, files}}; use super::Link;"
        ),
        [""; 0]
    );
}

/// The children of `parent` that are part of a circle of imports, or import one.
fn in_circles(parent: &[&str]) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (path, code) in modules() {
        if path.len() > parent.len() && path.iter().zip(parent).all(|(own, name)| own == name) {
            let child = &path[parent.len()];
            let others = imports_from(parent, &path, &code)
                .into_iter()
                .filter(|name| name != child);
            imports
                .entry(child.clone())
                .or_default()
                .extend(others.map(String::from));
        }
    }
    assert!(
        imports
            .values()
            .flatten()
            .any(|name| imports.contains_key(name)),
        "no imports were found in {parent:?}"
    );

    let is_leaf = |imports: &BTreeMap<String, BTreeSet<String>>, name: &str| {
        imports[name]
            .iter()
            .all(|other| !imports.contains_key(other))
    };
    while let Some(leaf) = imports.keys().find(|name| is_leaf(&imports, name)).cloned() {
        imports.remove(&leaf);
    }
    imports
}

#[test]
fn no_modules_children_import_each_other_in_a_circle() {
    for parent in [
        "api",
        "daemons",
        "control",
        "supervisor",
        "registry",
        "config",
        "gateway",
        "batch",
        "scheduler::kubernetes",
    ] {
        let circles = in_circles(&Vec::from_iter(parent.split("::")));
        assert!(circles.is_empty(), "in {parent}: {circles:#?}");
    }
}

#[test]
fn engines_and_schedulers_are_known_by_name_only_in_their_own_folders() {
    let names = [
        ("engine", ["llamacpp", "ollama", "vllm"].as_slice()),
        ("scheduler", &["slurm", "kubernetes", "k8s"]),
    ];
    let mut found = Vec::new();
    // The first release's format is frozen with the names that it had, and a reference's `ollama` is a registry.
    let exceptions = ["registry::saved::v1", "types::reference"];
    for (path, code) in modules()
        .into_iter()
        .filter(|(path, _)| !exceptions.contains(&path.join("::").as_str()))
    {
        let code = code.replace("feature = \"kubernetes\"", "");
        for (_, names) in names.iter().filter(|(owner, _)| path[0] != *owner) {
            for name in names.iter() {
                if code.contains(&format!("{name}::")) || code.contains(&format!("\"{name}\"")) {
                    found.push(format!("{} names {name}", path.join("::")));
                }
            }
        }
    }
    assert_eq!(found, [""; 0]);
}
