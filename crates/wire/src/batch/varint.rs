//! The zigzag variable-length integers inside records.

use bytes::BufMut;

/// Reads an integer off the front of `bytes`. Nearly all take one or two bytes.
#[inline(always)]
pub(super) fn take_i64(bytes: &mut &[u8]) -> Option<i64> {
    let (zigzag, rest) = match **bytes {
        [low, ref rest @ ..] if low < 0x80 => (u64::from(low), rest),
        [low, high, ref rest @ ..] if high < 0x80 => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => take_long(bytes, 10)?,
    };
    *bytes = rest;
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline(always)]
pub(super) fn take_i32(bytes: &mut &[u8]) -> Option<i32> {
    let (zigzag, rest) = match **bytes {
        [low, ref rest @ ..] if low < 0x80 => (u32::from(low), rest),
        [low, high, ref rest @ ..] if high < 0x80 => (u32::from(low & 0x7f) | u32::from(high) << 7, rest),
        _ => take_long(bytes, 5).and_then(|(zigzag, rest)| Some((u32::try_from(zigzag).ok()?, rest)))?,
    };
    *bytes = rest;
    Some((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
}

/// Reads a length and that many bytes. The inner `None` is a null.
#[inline(always)]
pub(super) fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_i32(bytes)? {
        -1 => Some(None),
        length => {
            let (taken, rest) = bytes.split_at_checked(usize::try_from(length).ok()?)?;
            *bytes = rest;
            Some(Some(taken))
        }
    }
}

#[inline]
pub(super) fn put(output: &mut impl BufMut, value: i64) {
    let mut zigzag = zigzag(value);
    while zigzag >= 0x80 {
        output.put_u8(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    output.put_u8(zigzag as u8);
}

#[inline]
pub(super) fn put_bytes(output: &mut impl BufMut, bytes: Option<&[u8]>) {
    put(output, bytes.map_or(-1, |bytes| bytes.len() as i64));
    output.put_slice(bytes.unwrap_or_default());
}

#[inline]
pub(super) fn size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub(super) fn size_of_bytes(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}

#[inline]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn take_long(bytes: &[u8], most_bytes: usize) -> Option<(u64, &[u8])> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(most_bytes).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some((value, &bytes[index + 1..]));
        }
    }
    None
}
