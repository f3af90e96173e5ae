//! Reads the records of `--feed`.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use highwater_lab::internal::{Feed, FeedRecord, OutputKey};
use highwater_metadata::display::Excerpt;
use serde_json::Value;

use crate::lines::read_text;
use crate::record_json::{Data, JsonRecord};

const MAX_FILE_BYTES: usize = 16 << 20;
/// This leaves room for a record's framing under the brokers' limit of 1 MiB.
const MAX_LINE_BYTES: usize = 1_000_000;

pub fn read(path: &Path, key_separator: Option<&str>, output_key: &OutputKey) -> Result<Vec<FeedRecord>, String> {
    let text = File::open(path).and_then(|file| read_text(file, MAX_FILE_BYTES));
    let text = text.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    parse(&text, key_separator, output_key).map_err(|problem| format!("{}: {problem}", path.display()))
}

fn parse(text: &str, key_separator: Option<&str>, output_key: &OutputKey) -> Result<Vec<FeedRecord>, String> {
    if text.trim().lines().nth(1).is_some() && serde_json::from_str::<Value>(text).is_ok() {
        return Err("it is one JSON document; put each record on a line of its own, as `jq -c '.[]'` does".to_owned());
    }
    let mut records = Vec::new();
    let mut lines_by_key = HashMap::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let parsed = parse_line(line, key_separator).map_err(|problem| format!("line {number}: {problem}"))?;
        let bytes = |data: Data<'_>| data.0.into_owned();
        let value = parsed.value.map(bytes);
        let key = parsed.key.map(bytes).or_else(|| output_key.in_input(value.as_ref()?));
        let key = key.unwrap_or_else(|| Feed::made_up_key(number).into());
        if let Some(first) = lines_by_key.insert(key.clone(), number) {
            return Err(format!(
                "line {number}: the key {} is on line {first} too, but the output is matched by key, so each must differ",
                Excerpt(&String::from_utf8_lossy(&key))
            ));
        }
        let headers = parsed.headers.into_iter().map(|header| (bytes(header.name), header.value.map(bytes)));
        records.push(FeedRecord { key, value, headers: headers.collect() });
    }
    if records.is_empty() { Err("it has no records".to_owned()) } else { Ok(records) }
}

fn parse_line<'a>(line: &'a str, key_separator: Option<&str>) -> Result<JsonRecord<'a>, String> {
    let data = |text: &'a str| Some(Data(text.as_bytes().into()));
    if line.len() > MAX_LINE_BYTES {
        return Err(format!("it is longer than {MAX_LINE_BYTES} bytes"));
    }
    if let Some(separator) = key_separator {
        let (key, value) =
            line.split_once(separator).ok_or_else(|| format!("it has no key separator {separator:?}"))?;
        return Ok(JsonRecord { key: data(key), value: data(value), ..JsonRecord::default() });
    }
    let Some(mut record) = serde_json::from_str(line).ok().filter(is_record) else {
        return Ok(JsonRecord { value: data(line), ..JsonRecord::default() });
    };
    // People write a JSON value in place, and not as a string.
    for field in ["key", "value"] {
        let part = &mut record[field];
        if !(part.is_null() || part.is_string() || part.get("base64").is_some()) {
            *part = part.to_string().into();
        }
    }
    serde_json::from_value(record)
        .map_err(|error| format!("it is not a record as `consume --json` prints them ({error})"))
}

/// Tells a record from a value that happens to be JSON.
fn is_record(line: &Value) -> bool {
    const FIELDS: [&str; 7] = ["topic", "partition", "offset", "timestamp", "key", "value", "headers"];
    let has_only_those = line.as_object().is_some_and(|object| object.keys().all(|name| FIELDS.contains(&&**name)));
    has_only_those && line.get("key").is_some() && line.get("value").is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str, separator: Option<&str>, place: &str) -> Result<Vec<String>, String> {
        let pair =
            |it: FeedRecord| format!("{} {}", it.key.escape_ascii(), String::from_utf8_lossy(&it.value.unwrap()));
        Ok(parse(text, separator, &place.parse().unwrap())?.into_iter().map(pair).collect())
    }

    #[test]
    fn a_line_is_a_record_or_a_value() {
        let text = "{\"key\":\"a\",\"value\":\"x\"}\n\n{\"key\":7,\"value\":{\"n\":1}}\n{\"value\":3}\n  \nplain\n";
        assert_eq!(pairs(text, None, "key").unwrap(), ["a x", "7 {\"n\":1}", "key-4 {\"value\":3}", "key-6 plain"]);
        assert_eq!(pairs("a:b:c\n", Some(":"), "key").unwrap(), ["a b:c"]);
    }

    #[test]
    fn a_value_gives_its_key_from_where_the_output_has_it() {
        assert_eq!(pairs("{\"o\":{\"id\":5}}\n", None, "json:o.id").unwrap(), ["5 {\"o\":{\"id\":5}}"]);
        assert_eq!(pairs("{\"id\":5}\n", None, "json:o.id").unwrap(), ["5 {\"id\":5}"]);
        assert_eq!(pairs("pear\n", None, "value").unwrap(), ["pear pear"]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let problem = |text, separator| pairs(text, separator, "key").unwrap_err();
        assert!(problem("a:1\n\na:2\n", Some(":")).starts_with("line 3: the key a is on line 1 too"));
        assert_eq!(problem("a:1\nb\n", Some(":")), "line 2: it has no key separator \":\"");
        assert!(
            problem("{\"key\":\"a\",\"value\":{\"base64\":\"!\"}}\n", None).starts_with("line 1: it is not a record")
        );
        assert!(problem("[\n{\"id\":1}\n]\n", None).starts_with("it is one JSON document"));
        assert_eq!(problem("\n \n", None), "it has no records");
    }
}
