//! The records that a check feeds: made-up ones, or the user's own. No key is ever fed twice.

use std::collections::HashSet;

use serde_json::Value;

use super::output_key::scalar_fields;

/// The trials after the baseline usually take fewer records than this.
pub(super) const TRIAL_RECORDS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// An endless series of records. When the user's own run out, copies of them follow under new keys.
#[derive(Debug, Default)]
pub struct Feed {
    own: Vec<FeedRecord>,
    keys: HashSet<Vec<u8>>,
    /// The JSON fields that hold the key in every record. A field that equals it only by chance is left as it is.
    key_fields: Vec<Vec<String>>,
    /// The highest key that is a number.
    highest: u64,
}

impl Feed {
    /// Takes the user's records, whose keys must differ.
    pub fn new(own: Vec<FeedRecord>) -> Self {
        let mut each = own.iter().map(fields_with_key);
        let mut key_fields = each.next().unwrap_or_default();
        each.for_each(|fields| key_fields.retain(|field| fields.contains(field)));
        let keys = own.iter().map(|record| record.key.clone()).collect();
        let highest = own.iter().filter_map(|record| number(&record.key)).max().unwrap_or(0);
        Self { own, keys, key_fields, highest }
    }

    /// Returns the key of a record that comes without one.
    pub fn made_up_key(number: u64) -> String {
        format!("key-{number}")
    }

    pub(super) fn own_records(&self) -> usize {
        self.own.len()
    }

    pub(super) fn record(&self, index: usize) -> FeedRecord {
        if self.own.is_empty() {
            let number = index as u64 + 1;
            let key = Self::made_up_key(number);
            let value = format!(r#"{{"id":"{key}","number":{number}}}"#);
            return FeedRecord { key: key.into(), value: Some(value.into()), headers: Vec::new() };
        }
        let original = &self.own[index % self.own.len()];
        if index < self.own.len() { original.clone() } else { self.copy(original, index) }
    }

    fn copy(&self, original: &FeedRecord, index: usize) -> FeedRecord {
        let key = self.new_key(&original.key, index);
        let replaced = |part: &Vec<u8>| if *part == original.key { key.clone() } else { part.clone() };
        let value = original.value.as_ref().map(|value| self.with_key(value, &key).unwrap_or_else(|| replaced(value)));
        let headers = original.headers.iter().map(|(name, value)| (name.clone(), value.as_ref().map(replaced)));
        FeedRecord { value, headers: headers.collect(), key: key.clone() }
    }

    /// Returns an unused key of the same form, since the service may parse it: a number, a UUID, or any text.
    fn new_key(&self, key: &[u8], index: usize) -> Vec<u8> {
        let is_uuid = key.split(|&byte| byte == b'-').map(<[u8]>::len).eq([8, 4, 4, 4, 12]);
        let mut new = if number(key).is_some() {
            (u128::from(self.highest) + (index + 1 - self.own.len()) as u128).to_string().into_bytes()
        } else if is_uuid {
            [&key[..24], format!("c0c0{index:08x}").as_bytes()].concat()
        } else {
            [key, format!("-{}", index / self.own.len() + 1).as_bytes()].concat()
        };
        while self.keys.contains(&new) {
            new.extend(format!("+{index}").bytes());
        }
        new
    }

    /// Puts a key into the JSON fields that hold it. Returns `None` if there are none.
    fn with_key(&self, value: &[u8], key: &[u8]) -> Option<Vec<u8>> {
        let mut document: Value = serde_json::from_slice(value).ok().filter(|_| !self.key_fields.is_empty())?;
        for path in &self.key_fields {
            let field = path.iter().try_fold(&mut document, |object, name| object.get_mut(name))?;
            *field = match number(key) {
                Some(number) if field.is_number() => number.into(),
                _ => String::from_utf8_lossy(key).into(),
            };
        }
        Some(document.to_string().into_bytes())
    }
}

fn fields_with_key(record: &FeedRecord) -> Vec<Vec<String>> {
    let document = record.value.as_ref().and_then(|value| serde_json::from_slice(value).ok()).unwrap_or_default();
    let fields = scalar_fields(&document).into_iter().filter(|(_, text)| text.as_bytes() == record.key);
    fields.map(|(path, _)| path.into_iter().map(str::to_owned).collect()).collect()
}

fn number(key: &[u8]) -> Option<u64> {
    str::from_utf8(key).ok()?.parse().ok()
}
