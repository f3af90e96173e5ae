//! Checks that the tables in `docs/configuration.md` match the settings table.

use std::fmt::Write;
use std::{env, fs};

use super::{Kind, Scope, keys};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
const MARK: &str = "<!-- From the settings table. To refresh: UPDATE_DOCS=1 cargo test -p highwater-metadata -->\n";

fn tables() -> String {
    let mut text = String::new();
    for (title, rows) in keys::SECTIONS {
        write!(text, "\n### {title}\n\n| Setting | Default | Values | Meaning |\n|---|---|---|---|\n").unwrap();
        for row in *rows {
            let mark = if row.is_cluster_only { '‡' } else { '†' };
            let mut name = match (row.scope, row.topic_name) {
                (Scope::Topic, _) => format!("topic: `{}`", row.name),
                (_, Some(topic_name)) => format!("`{}` {mark}<br>topic: `{topic_name}`", row.name),
                (Scope::Cluster, None) => format!("`{}` {mark}", row.name),
                (Scope::Node, None) => format!("`{}`", row.name),
            };
            if let Some(group_name) = row.group_name {
                write!(name, "<br>group: `{group_name}`").unwrap();
            }
            let default = row.default.map(|value| format!("`{value}`")).unwrap_or_default();
            let values = match row.kind {
                Kind::Off(_) => "false".to_owned(),
                kind => kind.allowed().replace("a whole number from", "from").replace(" to 2147483647", ""),
            };
            writeln!(text, "| {name} | {default} | {values} | {} |", row.description).unwrap();
        }
    }
    text
}

#[test]
fn the_manual_lists_every_setting_as_the_table_has_it() {
    let manual = fs::read_to_string(PATH).unwrap();
    let (prose, _) = manual.split_once(MARK).unwrap();
    let expected = format!("{prose}{MARK}{}", tables());
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PATH, &expected).unwrap();
    }
    assert!(fs::read_to_string(PATH).unwrap() == expected, "docs/configuration.md is out of date: {MARK}");
}
