//! The primitives of records in Kafka's flexible encoding, which has compact lengths and tagged fields.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use uuid::Uuid;

use super::codec::Reader;

pub fn put_compact_string(out: &mut Vec<u8>, text: Option<&str>) {
    match text {
        Some(text) => put_compact_bytes(out, text.as_bytes()),
        None => put_varint(out, 0),
    }
}

pub fn put_compact_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() + 1);
    out.put_slice(bytes);
}

pub fn put_compact_array<T>(out: &mut Vec<u8>, items: impl Iterator<Item = T> + Clone, put: impl Fn(&mut Vec<u8>, T)) {
    put_varint(out, items.clone().count() + 1);
    items.for_each(|item| put(out, item));
}

/// Ends a structure with its tagged fields: none, or the one with tag 0.
pub fn put_first_tag(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, usize::from(field.is_some()));
    if let Some(field) = field {
        put_varint(out, 0);
        put_varint(out, field.len());
        out.put_slice(field);
    }
}

fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

impl Reader<'_> {
    pub fn uuid(&mut self) -> Option<Uuid> {
        self.0.try_get_u128().ok().map(Uuid::from_u128)
    }

    /// The inner `None` is a null string.
    pub fn compact_string(&mut self) -> Option<Option<Arc<str>>> {
        let Some(length) = self.varint()?.checked_sub(1) else { return Some(None) };
        Some(Some(str::from_utf8(self.0.split_off(..length)?).ok()?.into()))
    }

    pub fn compact_bytes(&mut self) -> Option<Bytes> {
        let length = self.varint()?.checked_sub(1)?;
        self.0.split_off(..length).map(Bytes::copy_from_slice)
    }

    /// A null array reads as an empty one.
    pub fn compact_array<T>(&mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (1..self.varint()?).map(|_| read(self)).collect()
    }

    /// Reads the tagged fields that end a structure, and returns the one with tag 0 if it is there.
    pub fn first_tag(&mut self) -> Option<Option<Self>> {
        let mut first = None;
        for _ in 0..self.varint()? {
            let tag = self.varint()?;
            let length = self.varint()?;
            let field = self.0.split_off(..length)?;
            if tag == 0 {
                first = Some(Reader(field));
            }
        }
        Some(first)
    }

    fn varint(&mut self) -> Option<usize> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.0.try_get_u8().ok()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}
