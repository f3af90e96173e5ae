//! Reads and sets `throttle_time_ms` in an encoded response of any API. Frames are taken without their size prefix.

use std::ops::Range;
use std::time::Duration;

use crate::primitives::Encoding;
use crate::{api, bounds_check, layout};

/// Returns the throttle time, which is zero if this version of the response has none.
pub fn get(frame: &[u8], key: i16, version: i16) -> Duration {
    let field = find(frame, key, version).and_then(|field| frame[field].try_into().ok());
    Duration::from_millis(field.map_or(0, i32::from_be_bytes).try_into().unwrap_or(0))
}

/// Sets the throttle time, if this version of the response has one. A fetch response need not have its records yet.
pub fn set(frame: &mut [u8], key: i16, version: i16, time: Duration) {
    if let Some(field) = find(frame, key, version) {
        frame[field].copy_from_slice(&i32::try_from(time.as_millis()).unwrap_or(i32::MAX).to_be_bytes());
    }
}

fn find(frame: &[u8], key: i16, version: i16) -> Option<Range<usize>> {
    let api = api::check(key, version).ok()?;
    let mut body = frame.get(size_of::<i32>()..)?;
    Encoding { flexible: api.key.response_header_version(version) >= 1 }.skip_tagged_fields(&mut body).ok()?;
    let fields = layout::requests::response_by_key(key)?;
    let position = bounds_check::position_of("throttle_time_ms", body, fields, version, api.encoding(version))?;
    let start = frame.len() - body.len() + position;
    Some(start..start + size_of::<i32>()).filter(|field| field.end <= frame.len())
}
