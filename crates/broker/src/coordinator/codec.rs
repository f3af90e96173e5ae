//! The primitives of the records in the internal topics, which have Kafka's classic encoding.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use highwater_wire::batch::RecordRef;

/// Returns the value of a record's header.
pub fn header<'a>(record: &RecordRef<'a>, name: &[u8]) -> Option<&'a [u8]> {
    record.headers().find(|(key, _)| *key == name)?.1
}

/// Every string came from a request or was truncated, so its length fits.
pub fn put_string(out: &mut Vec<u8>, text: Option<&str>) {
    out.put_i16(text.map_or(-1, |text| text.len() as i16));
    out.put_slice(text.unwrap_or_default().as_bytes());
}

/// Each method gives `None` for input that is cut off or malformed.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn i8(&mut self) -> Option<i8> {
        self.0.try_get_i8().ok()
    }

    pub fn i16(&mut self) -> Option<i16> {
        self.0.try_get_i16().ok()
    }

    pub fn i32(&mut self) -> Option<i32> {
        self.0.try_get_i32().ok()
    }

    pub fn i64(&mut self) -> Option<i64> {
        self.0.try_get_i64().ok()
    }

    pub fn millis(&mut self) -> Option<Duration> {
        self.i32()?.try_into().ok().map(Duration::from_millis)
    }

    pub fn string(&mut self) -> Option<Arc<str>> {
        self.nullable_string()?
    }

    pub fn nullable_string(&mut self) -> Option<Option<Arc<str>>> {
        Some(self.nullable_str()?.map(Arc::from))
    }

    pub fn nullable_str(&mut self) -> Option<Option<&'a str>> {
        let Ok(length) = usize::try_from(self.i16()?) else { return Some(None) };
        Some(Some(str::from_utf8(self.0.split_off(..length)?).ok()?))
    }

    pub fn bytes(&mut self) -> Option<Bytes> {
        let length = usize::try_from(self.i32()?).ok()?;
        self.0.split_off(..length).map(Bytes::copy_from_slice)
    }
}
