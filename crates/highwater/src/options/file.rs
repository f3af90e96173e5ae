//! A file of client properties, as Kafka's tools take with `--command-config`.

use std::fs::File;
use std::io;
use std::path::Path;

use highwater_client::admin::AdminBuilder;
use highwater_client::consumer::ConsumerBuilder;
use highwater_client::producer::ProducerBuilder;
use highwater_metadata::settings::Setting;
use highwater_node::{Property, parse_properties};

use super::Builder;
use crate::failure::Failure;
use crate::lines::read_text;
use crate::output::remark;

const MAX_FILE_BYTES: usize = 4 << 20;

/// Returns the properties that some kind of client knows, in order. Such a file often serves other programs too, so the
/// rest only get a warning. No message quotes a line, since any may hold a password.
pub fn properties(path: &Path) -> Result<Vec<(String, String)>, Failure> {
    let at = |line: usize, problem: &str| format!("{}, line {line}: {problem}", path.display());

    let mut properties = Vec::new();
    let lines = Vec::from_iter(parse_properties(&read_file(path)?));
    // Kafka's `add-controller` takes a node's own file, with any client properties added to it.
    let is_of_node = lines.iter().flatten().any(|property| property.name == "process.roles");
    for parsed in lines {
        let Property { name, value, line_number, line } =
            parsed.map_err(|line| Failure::Refused(at(line, "a \\u escape is not valid")))?;
        if is_known(&name) {
            properties.push((name, value));
            continue;
        }
        if is_of_node && (Setting::of_node(&name).is_ok() || name.starts_with("listener.name.")) {
            continue;
        }
        let is_plain = |letter| matches!(letter, 'a'..='z' | '0'..='9' | '.' | '-' | '_');
        let has_value = line.len() > name.len();
        if !(name.contains('.') && name.chars().all(is_plain) && has_value) {
            let problem = "expected a client's property as NAME=VALUE; to continue a line, end it with a backslash";
            return Err(Failure::Refused(at(line_number, problem)));
        }
        let unknown = at(line_number, &format!("unknown property {name:?}"));
        // Ignoring one of these could leave the connection unprotected.
        if ["security.", "ssl.", "sasl."].iter().any(|start| name.starts_with(start)) {
            return Err(Failure::Refused(unknown));
        }
        remark(format_args!("warning: {unknown}"));
    }
    Ok(properties)
}

fn read_file(path: &Path) -> Result<String, Failure> {
    File::open(path).and_then(|file| read_text(file, MAX_FILE_BYTES)).map_err(|error| unreadable(path, &error))
}

pub fn unreadable(path: &Path, error: &io::Error) -> Failure {
    Failure::Refused(format!("cannot read {}: {error}", path.display()))
}

fn is_known(name: &str) -> bool {
    AdminBuilder::knows(name) || ProducerBuilder::knows(name) || ConsumerBuilder::knows(name)
}
