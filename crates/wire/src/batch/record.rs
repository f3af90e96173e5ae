//! Reads the records of a batch, either borrowed or as slices of a shared buffer.

use std::borrow::Cow;

use bytes::Bytes;

use super::{Batch, BatchError, Codec, HEADER_BYTES, Header, varint};

/// A record that shares its batch's buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    /// The headers in order. A key may repeat.
    pub headers: Vec<RecordHeader>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordHeader {
    /// The key is meant to be UTF-8, which brokers do not enforce.
    pub key: Bytes,
    pub value: Option<Bytes>,
}

/// See [`records`].
#[derive(Clone, Debug)]
pub struct Records {
    rest: Bytes,
    decoder: RecordDecoder,
}

/// A batch's records, decompressed if need be.
#[derive(Debug)]
pub struct Payload<'a> {
    bytes: Cow<'a, [u8]>,
    decoder: RecordDecoder,
}

/// A record that borrows from a [`Payload`].
#[derive(Clone, Copy, Debug)]
pub struct RecordRef<'a> {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub(super) offset_delta: i32,
    /// The record as it is encoded.
    bytes: &'a [u8],
    headers: &'a [u8],
}

/// The records of a [`Payload`]. An error ends the iteration.
#[derive(Clone, Debug)]
pub struct RecordRefs<'a> {
    rest: &'a [u8],
    decoder: RecordDecoder,
}

/// The keys and values of a record's headers.
#[derive(Clone, Debug)]
pub struct Headers<'a>(&'a [u8]);

/// Returns the records of the batch at the start of `batch`, which may take `limit` bytes when decompressed. An error
/// ends the iteration. The checksum is not verified.
pub fn records(batch: &Bytes, limit: usize) -> Result<Records, BatchError> {
    let Payload { bytes, decoder } = Batch::parse(batch)?.payload(limit)?;
    let rest = match bytes {
        Cow::Borrowed(bytes) => batch.slice_ref(bytes),
        Cow::Owned(bytes) => bytes.into(),
    };
    Ok(Records { rest, decoder })
}

impl<'a> Batch<'a> {
    /// Returns the records, which may take `limit` bytes when decompressed. Uncompressed ones are not copied.
    #[inline]
    pub fn payload(self, limit: usize) -> Result<Payload<'a>, BatchError> {
        let stored = &self.bytes()[HEADER_BYTES..];
        let bytes = match self.codec()? {
            codec if codec == Codec::None || stored.is_empty() => Cow::Borrowed(stored),
            codec => Cow::Owned(codec.decompress(stored, limit)?),
        };
        Ok(Payload { bytes, decoder: RecordDecoder::new(self.header()) })
    }

    /// Like [`payload`](Self::payload), but decompresses into `scratch`.
    #[inline]
    pub fn records_in(self, limit: usize, scratch: &'a mut Vec<u8>) -> Result<RecordRefs<'a>, BatchError> {
        let mut rest = &self.bytes()[HEADER_BYTES..];
        let codec = self.codec()?;
        if codec != Codec::None && !rest.is_empty() {
            codec.decompress_into(rest, limit, scratch)?;
            rest = scratch;
        }
        Ok(RecordRefs { rest, decoder: RecordDecoder::new(self.header()) })
    }
}

impl Payload<'_> {
    #[inline]
    pub fn records(&self) -> RecordRefs<'_> {
        RecordRefs { rest: &self.bytes, decoder: self.decoder }
    }

    /// Returns the encoded records that `keep` accepts. They are moved in place, because they may be large.
    pub(super) fn retain(self, mut keep: impl FnMut(&RecordRef<'_>) -> bool) -> Result<Vec<u8>, BatchError> {
        let mut bytes = self.bytes.into_owned();
        let mut decoder = self.decoder;
        let mut read = 0;
        let mut written = 0;
        while let Some(record) = decoder.step(&mut &bytes[read..]).transpose()? {
            let length = record.bytes.len();
            if keep(&record) {
                bytes.copy_within(read..read + length, written);
                written += length;
            }
            read += length;
        }
        bytes.truncate(written);
        Ok(bytes)
    }
}

impl<'a> RecordRef<'a> {
    pub fn headers(&self) -> Headers<'a> {
        Headers(self.headers)
    }
}

impl<'a> Iterator for RecordRefs<'a> {
    type Item = Result<RecordRef<'a>, BatchError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.decoder.step(&mut self.rest)
    }
}

impl Iterator for Records {
    type Item = Result<Record, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut rest = &self.rest[..];
        let share = |part| self.rest.slice_ref(part);
        let record = self.decoder.step(&mut rest)?.map(|record| Record {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.map(share),
            value: record.value.map(share),
            headers: record
                .headers()
                .map(|(key, value)| RecordHeader { key: share(key), value: value.map(share) })
                .collect(),
        });
        let taken = self.rest.len() - rest.len();
        bytes::Buf::advance(&mut self.rest, taken);
        Some(record)
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((varint::take_bytes(&mut self.0)??, varint::take_bytes(&mut self.0)?))
    }
}

/// The header fields that are needed to decode a batch's records, and the progress through them.
#[derive(Clone, Copy, Debug)]
struct RecordDecoder {
    base_offset: i64,
    base_timestamp: i64,
    append_time: Option<i64>,
    count: i32,
    index: i32,
}

impl RecordDecoder {
    #[inline]
    fn new(header: Header<'_>) -> Self {
        Self {
            base_offset: header.base_offset(),
            base_timestamp: header.base_timestamp(),
            append_time: header.is_log_append_time().then(|| header.max_timestamp()),
            count: header.record_count(),
            index: 0,
        }
    }

    #[inline(always)]
    fn step<'a>(&mut self, rest: &mut &'a [u8]) -> Option<Result<RecordRef<'a>, BatchError>> {
        let error = if self.index < self.count {
            if let Some(record) = self.take_record(rest) {
                self.index += 1;
                return Some(Ok(record));
            }
            BatchError::Record(self.index)
        } else if rest.is_empty() {
            return None;
        } else {
            BatchError::Surplus(self.count)
        };
        (self.index, *rest) = (self.count, &[]);
        Some(Err(error))
    }

    #[inline(always)]
    fn take_record<'a>(&self, rest: &mut &'a [u8]) -> Option<RecordRef<'a>> {
        let from = *rest;
        let (_attributes, mut body) = varint::take_bytes(rest)??.split_first()?;
        let timestamp = self.base_timestamp.wrapping_add(varint::take_i64(&mut body)?);
        let offset_delta = varint::take_i32(&mut body)?;
        let key = varint::take_bytes(&mut body)?;
        let value = varint::take_bytes(&mut body)?;
        let header_count = u32::try_from(varint::take_i32(&mut body)?).ok()?;
        let mut headers = Headers(body);
        for _ in 0..header_count {
            headers.next()?;
        }
        headers.0.is_empty().then(|| RecordRef {
            offset: self.base_offset.wrapping_add(offset_delta.into()),
            timestamp: self.append_time.unwrap_or(timestamp),
            key,
            value,
            offset_delta,
            bytes: &from[..from.len() - rest.len()],
            headers: body,
        })
    }
}
