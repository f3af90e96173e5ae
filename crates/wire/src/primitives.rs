//! Lengths, strings, tagged fields and the size prefix, in the protocol's two encodings.

use bytes::{Buf, BufMut, BytesMut};

use crate::WireError;

/// How one version of an API writes lengths. Flexible versions use varints, and end each struct with tagged fields.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Encoding {
    pub flexible: bool,
}

impl Encoding {
    /// Request headers write the client id this way in every version.
    pub const CLASSIC: Self = Self { flexible: false };

    /// Reads the length of a string, and checks that so many bytes follow. `None` is null.
    pub fn string_length(self, input: &mut impl Buf) -> Result<Option<usize>, WireError> {
        let length = if self.flexible { i64::from(get_varint(input)?) - 1 } else { input.try_get_i16()?.into() };
        // Longer strings fit in a flexible request, but not in the classic responses and records that repeat them.
        if length > i16::MAX.into() {
            return Err(WireError::malformed(format_args!("a string of {length} bytes is longer than {}", i16::MAX)));
        }
        within(input, nullable(length)?)
    }

    /// Reads the length of a byte field, and checks that so many bytes follow. `None` is null.
    pub fn bytes_length(self, input: &mut impl Buf) -> Result<Option<usize>, WireError> {
        let length = self.length(input)?;
        within(input, length)
    }

    /// Reads the element count of an array, and checks it against what follows: no element is shorter than a byte.
    pub fn count(self, input: &mut impl Buf, field: &'static str) -> Result<Option<usize>, WireError> {
        match self.length(input)? {
            Some(count) if count > input.remaining() => {
                Err(WireError::CountBeyondFrame { field, count, remaining: input.remaining() })
            }
            count => Ok(count),
        }
    }

    pub fn skip_tagged_fields(self, input: &mut impl Buf) -> Result<(), WireError> {
        if self.flexible {
            for _ in 0..get_varint(input)? {
                let (_tag, size) = get_tag(input)?;
                input.advance(size);
            }
        }
        Ok(())
    }

    /// Writes the length of an array or a byte field. [`write_frame`] catches one that is too large.
    pub fn put_length(self, out: &mut BytesMut, length: usize) {
        if self.flexible { put_varint(out, length + 1) } else { out.put_i32(length as i32) }
    }

    /// Writes a string, cut to the 32,767 bytes that the protocol allows.
    pub fn put_string(self, out: &mut BytesMut, text: Option<&str>) {
        let Some(text) = text else {
            return if self.flexible { out.put_u8(0) } else { out.put_i16(-1) };
        };
        let length = text.floor_char_boundary(i16::MAX as usize);
        if self.flexible {
            put_varint(out, length + 1)
        } else {
            out.put_i16(length as i16)
        }
        out.put_slice(&text.as_bytes()[..length]);
    }

    /// Ends a struct, announcing the `count` tagged fields that the caller writes next.
    pub fn put_tag_count(self, out: &mut BytesMut, count: usize) {
        if self.flexible {
            put_varint(out, count);
        }
    }

    fn length(self, input: &mut impl Buf) -> Result<Option<usize>, WireError> {
        nullable(if self.flexible { i64::from(get_varint(input)?) - 1 } else { input.try_get_i32()?.into() })
    }
}

/// Reads a tagged field's tag and size, and checks that so many bytes follow.
pub(crate) fn get_tag(input: &mut impl Buf) -> Result<(u32, usize), WireError> {
    let tag = get_varint(input)?;
    // The library would keep it as a negative number, and could not write the message again.
    if i32::try_from(tag).is_err() {
        return Err(WireError::malformed("a tag exceeds 31 bits"));
    }
    let size = get_varint(input)? as usize;
    within(input, Some(size))?;
    Ok((tag, size))
}

pub(crate) fn put_tag(out: &mut BytesMut, tag: usize, size: usize) {
    put_varint(out, tag);
    put_varint(out, size);
}

pub(crate) fn get_varint(input: &mut impl Buf) -> Result<u32, WireError> {
    let mut value = 0u64;
    for shift in [0, 7, 14, 21, 28] {
        let byte = input.try_get_u8()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return u32::try_from(value).map_err(|_| WireError::malformed("a varint exceeds 32 bits"));
        }
    }
    Err(WireError::malformed("a varint is longer than five bytes"))
}

pub(crate) fn put_varint(out: &mut BytesMut, mut value: usize) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

/// Appends one frame to `out`, or nothing on an error. `write` returns how many more bytes its caller will splice in.
pub(crate) fn write_frame(
    out: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> Result<usize, WireError>,
) -> Result<(), WireError> {
    let start = out.len();
    out.put_i32(0);
    let size = write(out).and_then(|spliced| {
        let size = (out.len() - start - 4).saturating_add(spliced);
        i32::try_from(size).map_err(|_| WireError::unencodable(format_args!("{size} bytes do not fit in a frame")))
    });
    match size {
        Ok(size) => out[start..start + 4].copy_from_slice(&size.to_be_bytes()),
        Err(_) => out.truncate(start),
    }
    size.map(drop)
}

fn nullable(length: i64) -> Result<Option<usize>, WireError> {
    match length {
        -1 => Ok(None),
        _ => usize::try_from(length).map(Some).map_err(|_| WireError::malformed("a length is negative")),
    }
}

fn within(input: &impl Buf, length: Option<usize>) -> Result<Option<usize>, WireError> {
    if length.is_some_and(|length| length > input.remaining()) { Err(WireError::Truncated) } else { Ok(length) }
}
