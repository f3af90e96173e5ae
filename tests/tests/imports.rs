//! Imports point one way: between the crates, and between the top-level modules of each crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each crate, and the crates that it may import. A crate may name only crates that are listed before it.
const CRATES: &[(&str, &[&str])] = &[
    ("wire", &[]),
    ("security", &[]),
    ("metadata", &["security"]),
    ("env", &["metadata", "security"]),
    ("rpc", &["env", "metadata", "security"]),
    ("log", &["env", "metadata", "wire"]),
    ("controller", &["env", "metadata", "rpc", "security"]),
    ("broker", &["env", "log", "metadata", "rpc", "security", "wire"]),
    ("client", &["metadata", "security", "wire"]),
    ("page", &["client", "metadata", "security"]),
    ("node", &["broker", "client", "controller", "env", "log", "metadata", "page", "rpc", "security"]),
    ("lab", &["client", "log", "metadata", "page", "wire"]),
    ("highwater", &["client", "lab", "log", "metadata", "node", "wire"]),
];

/// Modules whose own children are held to the rule too.
const NESTED: &[(&str, &str)] = &[("broker", "replication")];

/// For each module, the sibling modules that it imports.
type Graph = BTreeMap<String, BTreeSet<String>>;

#[test]
fn a_crate_imports_only_the_crates_that_are_listed_for_it() {
    let folders = fs::read_dir(crates_dir()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    assert_eq!(BTreeSet::from_iter(folders), CRATES.iter().map(|(name, _)| name.to_string()).collect());
    for (place, (name, allowed)) in CRATES.iter().enumerate() {
        for other in *allowed {
            assert!(CRATES[..place].iter().any(|(earlier, _)| earlier == other), "{other} must come before {name}");
        }
        for import in dependencies(name) {
            assert!(allowed.contains(&import.as_str()), "{name} must not import {import}");
        }
    }
}

#[test]
fn the_modules_of_a_crate_import_each_other_in_one_direction() {
    let roots = CRATES.iter().map(|(name, _)| (*name, None));
    let mut found = BTreeMap::new();
    for (name, parent) in roots.chain(NESTED.iter().map(|(name, module)| (*name, Some(*module)))) {
        let graph = module_graph(name, parent);
        assert!(!graph.is_empty(), "{name} seems to have no modules");
        let label = parent.map_or(name.to_owned(), |parent| format!("{name}::{parent}"));
        for circle in circles(&graph) {
            let imports = circle.iter().map(|module| (module.clone(), &graph[module] & &circle));
            let imports: Graph = imports.collect();
            found.insert(format!("{label}: {}", Vec::from_iter(circle).join(" ")), imports);
        }
    }
    assert!(found.is_empty(), "these modules import each other: {found:#?}");
}

#[test]
fn paths_are_found_in_imports_and_in_code_but_not_in_comments_or_strings() {
    let source = r##"use crate::{a::{B, C}, d}; // crate::no
        fn f<'a>() { super::e::g('"', "crate::\"no", r#"crate::"no"#) }"##;
    let found: Vec<_> = paths(&tokens(source)).iter().map(|path| path.join("::")).collect();
    assert_eq!(found, ["crate::a::B", "crate::a::C", "crate::d", "super::e::g"]);
}

#[test]
fn a_circle_is_found_without_the_modules_that_only_lead_to_it() {
    let edges = [("a", "b"), ("b", "c"), ("c", "d"), ("d", "b")];
    let graph = edges.map(|(from, to)| (from.to_owned(), BTreeSet::from([to.to_owned()]))).into();
    assert_eq!(circles(&graph), [["b", "c", "d"].map(String::from).into()].into());
}

fn crates_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates")
}

/// Returns the crates of this workspace that a crate's code, other than its tests, depends on.
fn dependencies(name: &str) -> Vec<String> {
    let manifest = fs::read_to_string(crates_dir().join(name).join("Cargo.toml")).unwrap();
    let tables = manifest.split("\n[").filter(|table| !table.starts_with("dev-dependencies"));
    let names = tables.flat_map(str::lines).filter_map(|line| line.strip_prefix("highwater-"));
    names.map(|rest| rest.chars().take_while(char::is_ascii_lowercase).collect()).collect()
}

/// Returns the imports between the children of `parent`, or of the crate's root.
fn module_graph(name: &str, parent: Option<&str>) -> Graph {
    let source = crates_dir().join(name).join("src");
    let root = ["lib.rs", "main.rs"].map(|file| source.join(file)).into_iter().find(|file| file.exists()).unwrap();
    let mut modules = BTreeMap::new();
    read_module(&root, &source, Vec::new(), &mut modules);

    let parent = Vec::from_iter(parent.map(String::from));
    let child_of = |module: &[String]| module.strip_prefix(&parent[..])?.first().cloned();
    let mut graph: Graph = modules.keys().filter_map(|module| Some((child_of(module)?, BTreeSet::new()))).collect();

    // A path may reach a child by its own name, or by a name that the parent imports from it.
    let mut owners: BTreeMap<_, _> = graph.keys().map(|child| (child.clone(), child.clone())).collect();
    for path in paths(&modules[&parent]) {
        let target = resolve(&parent, &path);
        let Some(child) = child_of(&target).filter(|child| graph.contains_key(child)) else { continue };
        let (last, module) = target.split_last().unwrap();
        let names = if last == "*" { public_names(&modules[module]) } else { vec![last.clone()] };
        for name in names {
            owners.entry(name).or_insert_with(|| child.clone());
        }
    }
    for (module, tokens) in &modules {
        let Some(from) = child_of(module) else { continue };
        let targets = paths(tokens).into_iter().filter_map(|path| owners.get(&child_of(&resolve(module, &path))?));
        graph.get_mut(&from).unwrap().extend(targets.filter(|to| **to != from).cloned());
    }
    graph
}

/// Reads a module and the modules that it declares, without their tests.
fn read_module(file: &Path, folder: &Path, module: Vec<String>, modules: &mut BTreeMap<Vec<String>, Vec<String>>) {
    let source = fs::read_to_string(file).unwrap();
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let tokens = tokens(&code.replace("#[cfg(test)]\nmod ", "test_only "));
    for window in tokens.windows(3).filter(|window| window[0] == "mod" && window[2] == ";") {
        let name = &window[1];
        let folder = folder.join(name);
        let file = [folder.with_extension("rs"), folder.join("mod.rs")].into_iter().find(|file| file.exists()).unwrap();
        read_module(&file, &folder, [&module[..], std::slice::from_ref(name)].concat(), modules);
    }
    modules.insert(module, tokens);
}

/// Splits code into words, `::` and other single characters. Comments and literals are left out.
fn tokens(mut code: &str) -> Vec<String> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    while let Some(first) = code.chars().next() {
        let after = |start: usize, end: &str| code[start..].find(end).map_or(code.len(), |at| start + at + end.len());
        let length = if code.starts_with("//") {
            after(0, "\n")
        } else if code.starts_with("r#\"") {
            after(3, "\"#")
        } else if code.starts_with("r\"") {
            after(2, "\"")
        } else if code.starts_with("'\"'") {
            3
        } else if first == '"' {
            let mut is_escaped = true;
            let is_end = |c| {
                let is_end = c == '"' && !is_escaped;
                is_escaped = c == '\\' && !is_escaped;
                is_end
            };
            code.find(is_end).unwrap() + 1
        } else if first.is_whitespace() {
            first.len_utf8()
        } else {
            let length = match first {
                _ if is_word(first) => code.find(|c| !is_word(c)).unwrap_or(code.len()),
                ':' if code.starts_with("::") => 2,
                _ => first.len_utf8(),
            };
            tokens.push(code[..length].to_owned());
            length
        };
        code = &code[length..];
    }
    tokens
}

/// Returns every path in a `use`, and every other path that starts with `crate` or `super`.
fn paths(mut tokens: &[String]) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    while let [first, rest @ ..] = tokens {
        tokens = match first.as_str() {
            "use" => read_tree(rest, Vec::new(), &mut found),
            "crate" | "super" if rest[0] == "::" => read_tree(tokens, Vec::new(), &mut found),
            _ => rest,
        };
    }
    found
}

/// Reads a path that may end in a `{ .. }` list of further paths, and returns the tokens after it.
fn read_tree<'a>(mut tokens: &'a [String], mut path: Vec<String>, found: &mut Vec<Vec<String>>) -> &'a [String] {
    if tokens[0] == "{" {
        while tokens[0] != "}" && tokens[1] != "}" {
            tokens = read_tree(&tokens[1..], path.clone(), found);
        }
        return &tokens[if tokens[0] == "}" { 1 } else { 2 }..];
    }
    path.push(tokens[0].clone());
    if tokens[1] == "::" {
        return read_tree(&tokens[2..], path, found);
    }
    found.push(path);
    &tokens[if tokens[1] == "as" { 3 } else { 1 }..]
}

/// Returns a path that is written in `module` as it would be written from the crate's root.
fn resolve(module: &[String], path: &[String]) -> Vec<String> {
    let mut resolved = module.to_vec();
    for segment in path {
        match segment.as_str() {
            "crate" => resolved.clear(),
            "super" => _ = resolved.pop(),
            "self" => {}
            _ => resolved.push(segment.clone()),
        }
    }
    resolved
}

fn public_names(tokens: &[String]) -> Vec<String> {
    let kinds = ["struct", "enum", "trait", "type", "fn", "const"];
    let items = tokens.windows(3).filter(|window| window[0] == "pub" && kinds.contains(&window[1].as_str()));
    items.map(|window| window[2].clone()).collect()
}

/// Returns each largest set of modules in which every one leads to every other.
fn circles(graph: &Graph) -> BTreeSet<BTreeSet<String>> {
    let reachable = |start: &String| {
        let mut seen = BTreeSet::new();
        let mut queue = Vec::from_iter(&graph[start]);
        while let Some(next) = queue.pop() {
            if seen.insert(next.clone()) {
                queue.extend(&graph[next]);
            }
        }
        seen
    };
    let circle_of = |module| reachable(module).into_iter().filter(|other| reachable(other).contains(module)).collect();
    graph.keys().map(circle_of).filter(|circle: &BTreeSet<String>| !circle.is_empty()).collect()
}
