//! Draws random well-formed messages from a layout, and damages them.

use bytes::{BufMut, BytesMut};
use fastrand::Rng;

use crate::layout::{Field, Kind};
use crate::primitives::{Encoding, put_tag};

pub struct Sampler {
    pub rng: Rng,
    version: i16,
    encoding: Encoding,
    /// A tag to add to every struct whose layout lacks it.
    pub unknown_tag: Option<u32>,
}

impl Sampler {
    pub fn new(key: i16, version: i16, seed: u64) -> Self {
        let encoding = crate::api::check(key, version).unwrap().encoding(version);
        Self { rng: Rng::with_seed(seed), version, encoding, unknown_tag: None }
    }

    pub fn message(&mut self, fields: &[Field]) -> BytesMut {
        let mut out = BytesMut::new();
        self.fields(&mut out, fields);
        out
    }

    /// Returns a message with a few bytes changed, often into what reads as a huge count or as null.
    pub fn damaged(&mut self, fields: &[Field]) -> BytesMut {
        const PATCHES: [&[u8]; 6] =
            [&[0x7f, 0xff, 0xff, 0xff], &[0xff, 0xff, 0xff, 0xff, 0x07], &[0xff; 4], &[0, 1, 0, 0], &[0], &[1]];
        let mut bytes = self.message(fields).to_vec();
        for _ in 0..self.rng.usize(1..4) {
            let at = self.rng.usize(..=bytes.len());
            let noise = [self.rng.u8(..)];
            let patch = PATCHES.get(self.rng.usize(..8)).copied().unwrap_or(&noise);
            let replaced = [0, 1, patch.len(), patch.len(), bytes.len()][self.rng.usize(..5)];
            bytes.splice(at..bytes.len().min(at + replaced), patch.iter().copied());
        }
        bytes[..].into()
    }

    fn fields(&mut self, out: &mut BytesMut, fields: &[Field]) {
        let mut tagged = std::collections::BTreeMap::new();
        for field in fields {
            match field.tag {
                _ if !field.is_in(self.version) => {}
                None => self.value(out, &field.kind, false),
                Some(tag) if self.rng.bool() => self.value(tagged.entry(tag).or_default(), &field.kind, true),
                Some(_) => {}
            }
        }
        if let Some(tag) = self.unknown_tag.filter(|&tag| fields.iter().all(|field| field.tag != Some(tag))) {
            tagged.insert(tag, BytesMut::from(&[0xff; 3][..]));
        }
        if self.encoding.flexible {
            self.encoding.put_tag_count(out, tagged.len());
            for (tag, value) in tagged {
                put_tag(out, tag as usize, value.len());
                out.put_slice(&value);
            }
        }
    }

    /// A tagged value is never its default, since an encoder would leave that out.
    fn value(&mut self, out: &mut BytesMut, kind: &Kind, tagged: bool) {
        match *kind {
            Kind::Boolean => out.put_u8(u8::from(tagged || self.rng.bool())),
            Kind::Fixed(size) => out.extend((0..size).map(|_| self.rng.u8(1..0xff))),
            Kind::String => {
                let text: String = (0..self.rng.usize(1..9)).map(|_| self.rng.alphabetic()).collect();
                self.encoding.put_string(out, Some(&text));
            }
            Kind::Bytes => {
                let length = self.rng.usize(..200);
                self.encoding.put_length(out, length);
                out.put_bytes(self.rng.u8(..), length);
            }
            Kind::Array(element) => {
                let count = self.rng.usize(usize::from(tagged)..3);
                self.encoding.put_length(out, count);
                (0..count).for_each(|_| self.value(out, element, false));
            }
            Kind::Struct(fields) => self.fields(out, fields),
            Kind::OptionalStruct(_) if self.rng.bool() => out.put_i8(-1),
            Kind::OptionalStruct(fields) => {
                out.put_i8(1);
                self.fields(out, fields);
            }
        }
    }
}
