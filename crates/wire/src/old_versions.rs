//! The versions that `kafka-protocol` dropped when Kafka 4.0 did. Clients as recent as sarama 1.40 still send them.
//!
//! Each differs from the library's oldest version by whole fields, and none is flexible. So a message is copied from
//! one version into the other by its layout.

use bytes::{BufMut, BytesMut};

use crate::WireError;
use crate::layout::{Field, Kind};
use crate::primitives::Encoding;

/// Appends `body` to `out`, without the fields that version `to` lacks and with those that version `from` implies.
pub(crate) fn convert(
    mut body: &[u8],
    layout: &[Field],
    from: i16,
    to: i16,
    out: &mut BytesMut,
) -> Result<(), WireError> {
    Conversion { from, to, out }.fields(&mut body, layout)
}

struct Conversion<'a> {
    from: i16,
    to: i16,
    out: &'a mut BytesMut,
}

impl Conversion<'_> {
    fn fields(&mut self, input: &mut &[u8], fields: &[Field]) -> Result<(), WireError> {
        for field in fields.iter().filter(|field| field.tag.is_none()) {
            let start = self.out.len();
            match (field.is_in(self.from), field.is_in(self.to)) {
                (true, true) => self.copy(input, &field.kind, field.name)?,
                (true, false) => self.copy(input, &field.kind, field.name).map(|()| self.out.truncate(start))?,
                (false, true) => self.imply(field)?,
                (false, false) => {}
            }
        }
        Ok(())
    }

    fn copy(&mut self, input: &mut &[u8], kind: &Kind, name: &'static str) -> Result<(), WireError> {
        let size = match *kind {
            Kind::Boolean => 1,
            Kind::Fixed(size) => size,
            Kind::String => 2 + Encoding::CLASSIC.string_length(&mut &input[..])?.unwrap_or(0),
            Kind::Struct(fields) => return self.fields(input, fields),
            Kind::Array(element) => {
                let count = Encoding::CLASSIC.count(input, name)?;
                self.out.put_i32(count.map_or(-1, |count| count as i32));
                return (0..count.unwrap_or(0)).try_for_each(|_| self.copy(input, element, name));
            }
            Kind::Bytes | Kind::OptionalStruct(_) => return Err(inconvertible(name)),
        };
        self.out.put_slice(input.split_off(..size).ok_or(WireError::Truncated)?);
        Ok(())
    }

    fn imply(&mut self, field: &Field) -> Result<(), WireError> {
        match field.kind {
            Kind::Boolean => self.out.put_int(field.implied, 1),
            Kind::Fixed(size @ ..=8) => self.out.put_int(field.implied, size),
            Kind::String => Encoding::CLASSIC.put_string(self.out, None),
            Kind::Array(_) => self.out.put_i32(0),
            _ => return Err(inconvertible(field.name)),
        }
        Ok(())
    }
}

fn inconvertible(name: &str) -> WireError {
    WireError::unencodable(format_args!("no old version has a field like {name}"))
}
