//! Where an output record carries the key of the input record that it came from.

use std::str::FromStr;
use std::{fmt, iter};

use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OutputKey {
    Key,
    Value,
    Header(String),
    /// A field of the value, with dots between the names of nested fields.
    Json(String),
}

/// The parts of a record that can hold a key.
pub(super) struct RecordParts<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

impl OutputKey {
    /// Returns the key of an input record that has only a value. The output may nest the input, so a JSON field is
    /// also looked for without its outer names.
    pub fn in_input(&self, value: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Key | Self::Header(_) => None,
            Self::Value => Some(value.to_vec()),
            Self::Json(path) => {
                let mut paths = iter::successors(Some(&**path), |path| Some(path.split_once('.')?.1));
                paths.find_map(|path| json_field(value, path))
            }
        }
    }

    pub(super) fn find(&self, record: &RecordParts<'_>) -> Option<Vec<u8>> {
        match self {
            Self::Key => record.key.map(<[u8]>::to_vec),
            Self::Value => record.value.map(<[u8]>::to_vec),
            Self::Header(name) => record.headers.iter().rfind(|it| it.0 == name.as_bytes())?.1.map(<[u8]>::to_vec),
            Self::Json(path) => json_field(record.value?, path),
        }
    }

    /// Returns every place in a record that could hold a key.
    pub(super) fn places_in(record: &RecordParts<'_>) -> Vec<Self> {
        let headers = record.headers.iter().map(|(name, _)| Self::Header(String::from_utf8_lossy(name).into()));
        let document = record.value.and_then(|value| serde_json::from_slice(value).ok()).unwrap_or_default();
        let fields = scalar_fields(&document).into_iter().map(|(path, _)| Self::Json(path.join(".")));
        [Self::Key, Self::Value].into_iter().chain(headers).chain(fields).collect()
    }
}

/// Returns the path and the text of each string and number in an object, and in the objects within it.
pub(super) fn scalar_fields(document: &Value) -> Vec<(Vec<&str>, String)> {
    let mut found = Vec::new();
    for (name, value) in document.as_object().into_iter().flatten() {
        found.extend(scalar_text(value).map(|text| (vec![name.as_str()], text)));
        let nested = scalar_fields(value).into_iter();
        found.extend(nested.map(|(path, text)| ([vec![name.as_str()], path].concat(), text)));
    }
    found
}

fn json_field(value: &[u8], path: &str) -> Option<Vec<u8>> {
    let document: Value = serde_json::from_slice(value).ok()?;
    let nested = || document.pointer(&format!("/{}", path.replace('.', "/")));
    scalar_text(document.get(path).or_else(nested)?).map(String::into_bytes)
}

fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

impl FromStr for OutputKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.split_once(':')) {
            ("key", _) => Ok(Self::Key),
            ("value", _) => Ok(Self::Value),
            (_, Some(("header", name))) if !name.is_empty() => Ok(Self::Header(name.to_owned())),
            (_, Some(("json", path))) if !path.is_empty() => Ok(Self::Json(path.to_owned())),
            _ => Err("it must be key, value, header:NAME or json:FIELD"),
        }
    }
}

impl fmt::Display for OutputKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key => f.write_str("key"),
            Self::Value => f.write_str("value"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Json(path) => write!(f, "json:{path}"),
        }
    }
}
