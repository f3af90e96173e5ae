//! Holds the tables of APIs in the docs to the list. To refresh them: `UPDATE_DOCS=1 cargo test -p highwater-broker`.

use std::{env, fs};

use super::definition::{Access, Versions};
use super::handlers::APIS;

/// Compares the rows below `header` with `rows`.
fn check_table(page: &str, header: &str, rows: impl Iterator<Item = String>) {
    let path = format!("{}/../../docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).unwrap();
    let (before, rest) = text.split_once(header).unwrap();
    let (_, after) = rest.split_once("\n\n").unwrap();
    let expected = format!("{before}{header}{}\n{after}", rows.collect::<String>());
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    let is_current = fs::read_to_string(&path).unwrap() == expected;
    assert!(is_current, "docs/{page} is out of date; run UPDATE_DOCS=1 cargo test -p highwater-broker");
}

#[test]
fn the_docs_list_exactly_the_served_apis_and_versions() {
    assert!(APIS.is_sorted_by(|a, b| (a.key as i16) < b.key as i16), "the list must be in order of key");
    let rows = APIS.iter().map(|api| {
        let Versions { min, max, .. } = api.versions;
        let versions = if min == max { min.to_string() } else { format!("{min} to {max}") };
        format!("| {} | {:?} | {versions} |\n", api.key as i16, api.key)
    });
    check_table("compatibility.md", "| Key | API | Versions |\n|---|---|---|\n", rows);
}

#[test]
fn the_docs_give_the_access_that_each_api_declares() {
    let mut by_access: Vec<(Access, Vec<String>)> = Vec::new();
    for api in APIS {
        let name = format!("{:?}", api.key);
        match by_access.iter_mut().find(|(access, _)| *access == api.access) {
            Some((_, names)) => names.push(name),
            None => by_access.push((api.access, vec![name])),
        }
    }
    let rows = by_access.into_iter().map(|(access, names)| {
        let needs = match access {
            Access::Open => "Nothing".to_owned(),
            Access::Cluster(operation) => format!("{operation} on the cluster"),
            Access::PerResource(text) => text.to_owned(),
        };
        format!("| {} | {needs} |\n", names.join(", "))
    });
    check_table("access-rules.md", "| API | Needs |\n|---|---|\n", rows);
}
