//! Checks a message's counts and lengths against its layout before `kafka-protocol` decodes it.
//!
//! That decoder reserves memory for whatever an array's count claims, so a few bytes could abort the process. After
//! this check, every count is backed by elements that are really there, and their total is bounded.

use bytes::Buf;

use crate::layout::{self, Field, Kind};
use crate::primitives::{Encoding, get_tag, get_varint};
use crate::{WireError, api};

/// The most array elements in one request, at all depths together. Reassigning 30,000 partitions takes half of it.
pub const MAX_REQUEST_ELEMENTS: usize = 250_000;

/// The most array elements in one response. Metadata takes about seven for each partition.
pub const MAX_RESPONSE_ELEMENTS: usize = 4_000_000;

/// The decoder keeps an unknown tagged field in a map, whose node is as large as several elements.
const TAGGED_FIELD_WEIGHT: usize = 4;

/// Walks `body`, and returns how many bytes of it the message takes.
pub(crate) fn check(
    body: &[u8],
    layout: &[Field],
    version: i16,
    encoding: Encoding,
    limit: usize,
) -> Result<usize, WireError> {
    let mut rest = body;
    BoundsChecker { version, encoding, budget: Budget::new(limit) }.fields(&mut rest, layout)?;
    Ok(body.len() - rest.len())
}

/// Returns the position in `body` of the top-level field of this name, if the version has it.
pub(crate) fn position_of(
    name: &str,
    body: &[u8],
    layout: &[Field],
    version: i16,
    encoding: Encoding,
) -> Option<usize> {
    let place = layout.iter().position(|field| field.name == name && field.is_in(version))?;
    let mut checker = BoundsChecker { version, encoding, budget: Budget::new(MAX_RESPONSE_ELEMENTS) };
    let mut rest = body;
    for field in layout[..place].iter().filter(|field| field.tag.is_none() && field.is_in(version)) {
        checker.value(&mut rest, &field.kind, field.name).ok()?;
    }
    Some(body.len() - rest.len())
}

/// Returns how many elements a request's body has, for a caller who wants to know what decoding it will cost.
pub fn count_elements(key: i16, version: i16, mut body: &[u8]) -> Result<usize, WireError> {
    let (Ok(api), Some(layout)) = (api::check(key, version), layout::requests::by_key(key)) else { return Ok(0) };
    let mut checker =
        BoundsChecker { version, encoding: api.encoding(version), budget: Budget::new(MAX_REQUEST_ELEMENTS) };
    checker.fields(&mut body, layout)?;
    Ok(MAX_REQUEST_ELEMENTS - checker.budget.left)
}

/// Counts a message's elements against a limit.
pub(crate) struct Budget {
    limit: usize,
    left: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, left: limit }
    }

    pub fn spend(&mut self, elements: usize) -> Result<(), WireError> {
        self.left = self.left.checked_sub(elements).ok_or(WireError::TooManyElements { limit: self.limit })?;
        Ok(())
    }
}

struct BoundsChecker {
    version: i16,
    encoding: Encoding,
    budget: Budget,
}

impl BoundsChecker {
    fn fields(&mut self, input: &mut &[u8], fields: &[Field]) -> Result<(), WireError> {
        for field in fields {
            if field.tag.is_none() && field.is_in(self.version) {
                self.value(input, &field.kind, field.name)?;
            }
        }
        if self.encoding.flexible {
            for _ in 0..get_varint(input)? {
                self.tagged_field(input, fields)?;
            }
        }
        Ok(())
    }

    fn tagged_field(&mut self, input: &mut &[u8], fields: &[Field]) -> Result<(), WireError> {
        self.budget.spend(TAGGED_FIELD_WEIGHT)?;
        let (tag, size) = get_tag(input)?;
        let (mut value, rest) = input.split_at(size);
        *input = rest;
        // The decoder ignores the declared size of a tag that it knows. If the real size differed, the decoder would
        // continue from another position than this check, and read counts that were never checked.
        if let Some(field) = fields.iter().find(|field| field.tag == Some(tag) && field.is_in(self.version)) {
            self.value(&mut value, &field.kind, field.name)?;
            if !value.is_empty() {
                return Err(WireError::malformed(format_args!("{} is shorter than its declared size", field.name)));
            }
        }
        Ok(())
    }

    fn elements(&mut self, input: &mut &[u8], kind: &Kind, count: usize, name: &'static str) -> Result<(), WireError> {
        // A fetch lists thousands of partitions, each a struct of numbers without a tagged field. Those are passed whole.
        let plain_size = if count > 1 { self.plain_size(kind) } else { None };
        for _ in 0..count {
            match plain_size.and_then(|size| input.split_at_checked(size)) {
                Some((element, rest)) if !self.encoding.flexible || element.ends_with(&[0]) => *input = rest,
                _ => self.value(input, kind, name)?,
            }
        }
        Ok(())
    }

    /// Returns the size that a struct of numbers has without tagged fields, or `None` for any other kind.
    fn plain_size(&self, kind: &Kind) -> Option<usize> {
        let Kind::Struct(fields) = kind else { return None };
        let mut present = fields.iter().filter(|field| field.tag.is_none() && field.is_in(self.version));
        present.try_fold(usize::from(self.encoding.flexible), |sum, field| match field.kind {
            Kind::Fixed(size) => Some(sum + size),
            _ => None,
        })
    }

    fn value(&mut self, input: &mut &[u8], kind: &Kind, name: &'static str) -> Result<(), WireError> {
        let size = match *kind {
            Kind::Boolean => 1,
            Kind::Fixed(size) => size,
            Kind::String => self.encoding.string_length(input)?.unwrap_or(0),
            Kind::Bytes => self.encoding.bytes_length(input)?.unwrap_or(0),
            Kind::Struct(fields) => return self.fields(input, fields),
            Kind::OptionalStruct(fields) => match input.try_get_i8()? {
                1 => return self.fields(input, fields),
                _ => 0,
            },
            Kind::Array(element) => {
                let count = self.encoding.count(input, name)?.unwrap_or(0);
                self.budget.spend(count)?;
                return self.elements(input, element, count, name);
            }
        };
        if size > input.len() {
            return Err(WireError::Truncated);
        }
        input.advance(size);
        Ok(())
    }
}
