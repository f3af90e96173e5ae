//! Reads a Java properties file, and tolerates the ways in which editors really save one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;
use highwater_metadata::settings::{Kind, Setting};
use java_properties::{LineContent, PropertiesIter};

use super::sources::unquote;
use super::{ConfigError, Origin, Problem, prefixed, stand_in};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// One `NAME=VALUE` of a properties file.
pub struct Property {
    pub name: String,
    pub value: String,
    pub line_number: usize,
    /// The line on which it starts, trimmed.
    pub line: String,
}

/// Parses the text of a properties file. An invalid escape ends the list, with the number of its line.
pub fn parse_properties(text: &str) -> Vec<Result<Property, usize>> {
    let text = text.replace("\r\n", "\n");
    // The parser would fail on escapes in comments, and on spaces after the backslash of a continued line.
    let lines: Vec<_> = (text.split(['\n', '\r']))
        .map(|line| line.trim().trim_start_matches('\u{feff}'))
        .map(|line| if line.starts_with(['#', '!']) { "#" } else { line })
        .collect();
    let normalized = lines.join("\n") + "\n";
    let mut properties = Vec::new();
    for parsed in PropertiesIter::new_with_encoding(normalized.as_bytes(), UTF_8) {
        let parsed = match parsed {
            Ok(parsed) => parsed,
            Err(error) => {
                properties.push(Err(error.line_number().unwrap_or(1)));
                break;
            }
        };
        let line_number = parsed.line_number();
        if let LineContent::KVPair(name, value) = parsed.consume_content() {
            let line = lines.get(line_number - 1).copied().unwrap_or_default().to_owned();
            properties.push(Ok(Property { name, value, line_number, line }));
        }
    }
    properties
}

/// Returns the file's names and values, in order.
pub(super) fn read(path: &Path) -> Result<Vec<(String, String, Origin)>, ConfigError> {
    let bytes = contents(path).map_err(|source| Problem::Unreadable { path: path.to_owned(), source })?;
    let origin = |line| Origin::File { path: path.to_owned(), line };

    let mut entries = Vec::new();
    let mut has_setting = false;
    for parsed in parse_properties(&UTF_8.decode(&bytes).0) {
        let Property { name, value, line_number, line } =
            parsed.map_err(|line| Problem::BadEscape.at(&origin(line)))?;
        let origin = origin(line_number);
        let lower = name.trim().to_lowercase();
        let row = Setting::of_node(&lower).ok().or_else(|| prefixed::split(&lower).map(|(_, row)| row));
        if line.contains('\0') || row.is_some() && value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Problem::NotText.at(&origin));
        }
        has_setting |= lower == stand_in::CLIENT_PORT;
        if let Some(row) = row {
            has_setting = true;
            if row.kind != Kind::Secret && (line.contains(" #") || line.contains("\t#")) {
                return Err(Problem::TrailingComment(name).at(&origin));
            }
            if line == name {
                return Err(Problem::NoValue(name).at(&origin));
            }
        }
        entries.push((name, value, origin));
    }
    // Some other kind of file would otherwise start a node with every default.
    if !has_setting && !entries.iter().all(|(name, ..)| looks_like_a_setting(name)) {
        return Err(Problem::NoSettings(path.to_owned()).into());
    }
    Ok(entries)
}

/// Escapes `value` for a properties file.
pub(super) fn escape(value: &str) -> String {
    // Reading takes one pair of quotes off.
    let quote = if unquote(value) == value { "" } else { "\"" };
    let escaped = value.replace('\\', "\\\\").replace('#', "\\#");
    format!("{quote}{}{quote}", printable(&escaped))
}

/// Escapes the control characters in `text` as a properties file does.
pub(super) fn printable(text: &str) -> String {
    let spell = |letter| match letter {
        '\n' => "\\n".to_owned(),
        '\r' => "\\r".to_owned(),
        _ if char::is_control(letter) => format!("\\u{:04x}", letter as u32),
        _ => letter.to_string(),
    };
    text.chars().map(spell).collect()
}

fn looks_like_a_setting(name: &str) -> bool {
    name.contains('.') && name.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-_".contains(letter))
}

fn contents(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(bytes)
}
