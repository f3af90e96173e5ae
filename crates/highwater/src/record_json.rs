//! A record as one line of JSON, which `consume` writes and `produce` reads.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use highwater_client::ConsumerRecord;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A record in JSON. Unknown fields are refused, or any JSON document would pass as a record with no value.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JsonRecord<'a> {
    pub topic: Option<Cow<'a, str>>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub timestamp: Option<i64>,
    pub key: Option<Data<'a>>,
    pub value: Option<Data<'a>>,
    pub headers: Vec<JsonHeader<'a>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JsonHeader<'a> {
    pub name: Data<'a>,
    pub value: Option<Data<'a>>,
}

/// Bytes: a string if they are UTF-8, and otherwise `{"base64": "..."}`.
pub struct Data<'a>(pub Cow<'a, [u8]>);

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a key, value or header must be a string, null or {\"base64\": ...}"
)]
enum Encoded<'a> {
    Text(Cow<'a, str>),
    Binary { base64: String },
}

impl<'a> From<&'a ConsumerRecord> for JsonRecord<'a> {
    fn from(record: &'a ConsumerRecord) -> Self {
        let data = |bytes: &'a [u8]| Data(bytes.into());
        let headers = (record.headers.iter())
            .map(|header| JsonHeader { name: data(&header.name), value: header.value.as_deref().map(data) });
        Self {
            topic: Some(record.partition.topic().into()),
            partition: Some(record.partition.partition()),
            offset: Some(record.offset),
            timestamp: Some(record.timestamp),
            key: record.key.as_deref().map(data),
            value: record.value.as_deref().map(data),
            headers: headers.collect(),
        }
    }
}

impl Serialize for Data<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match std::str::from_utf8(&self.0) {
            Ok(text) => Encoded::Text(text.into()),
            Err(_) => Encoded::Binary { base64: STANDARD.encode(&self.0) },
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Data<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = match Encoded::deserialize(deserializer)? {
            Encoded::Text(text) => text.into_owned().into_bytes(),
            Encoded::Binary { base64 } => STANDARD.decode(base64).map_err(de::Error::custom)?,
        };
        Ok(Self(bytes.into()))
    }
}
