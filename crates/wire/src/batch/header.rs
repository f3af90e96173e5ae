//! Views of a batch's header and of whole batches, without a copy.

use std::ops::Deref;

use super::{BatchError, Codec};

/// The size of a batch without records.
pub const HEADER_BYTES: usize = 61;
/// Where the bytes that a batch's checksum covers begin.
pub const CRC_START: usize = at::ATTRIBUTES;
/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;
/// The sequence number of a batch that a broker writes for a producer.
pub const NO_SEQUENCE: i32 = -1;

/// The fixed part at the start of a batch. Its length and format have been checked, and nothing else.
#[derive(Clone, Copy, Debug)]
pub struct Header<'a>(&'a [u8; HEADER_BYTES]);

/// A header with all the bytes that it declares.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    header: Header<'a>,
    bytes: &'a [u8],
}

/// A batch's producer id and epoch, and the sequence number of its first record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
    pub base_sequence: i32,
}

/// See [`batches`].
#[derive(Clone, Debug)]
pub struct Batches<'a> {
    rest: &'a [u8],
    failed: bool,
}

/// Iterates over the whole batches in `bytes`. A malformed batch gives an error and ends the iteration. A truncated
/// last batch just ends it, and is left in [`Batches::rest`]. CRCs are not verified.
pub fn batches(bytes: &[u8]) -> Batches<'_> {
    Batches { rest: bytes, failed: false }
}

impl Producer {
    /// What a producer without idempotence writes.
    pub const NONE: Self = Self { id: -1, epoch: -1, base_sequence: NO_SEQUENCE };
}

impl<'a> Header<'a> {
    /// Reads the header at the start of `bytes`. Too few bytes give [`BatchError::CutOff`].
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        // Older formats have shorter headers, with the version at the same place.
        if let Some(&magic) = bytes.get(at::MAGIC).filter(|&&magic| magic != MAGIC) {
            return Err(BatchError::Magic(magic as i8));
        }
        let header = Self(bytes.first_chunk().ok_or(BatchError::CutOff(bytes.len()))?);
        match header.length() {
            length if length < (HEADER_BYTES - at::LEADER_EPOCH) as i32 => Err(BatchError::Length(length)),
            _ => Ok(header),
        }
    }

    #[inline]
    pub fn base_offset(self) -> i64 {
        i64::from_be_bytes(self.field(at::BASE_OFFSET))
    }

    #[inline]
    pub fn last_offset_delta(self) -> i32 {
        i32::from_be_bytes(self.field(at::LAST_OFFSET_DELTA))
    }

    /// Returns the last offset that the batch covers. Compaction may have removed the record there.
    #[inline]
    pub fn last_offset(self) -> i64 {
        self.base_offset().saturating_add(self.last_offset_delta().into())
    }

    #[inline]
    pub fn next_offset(self) -> i64 {
        self.last_offset().saturating_add(1)
    }

    /// Returns the size of the whole batch in bytes.
    #[inline]
    pub fn size(self) -> usize {
        at::LEADER_EPOCH + self.length() as usize
    }

    #[inline]
    pub fn leader_epoch(self) -> i32 {
        i32::from_be_bytes(self.field(at::LEADER_EPOCH))
    }

    #[inline]
    pub fn crc(self) -> u32 {
        u32::from_be_bytes(self.field(at::CRC))
    }

    #[inline]
    pub fn codec(self) -> Result<Codec, BatchError> {
        let id = self.flags() & flag::CODEC;
        Codec::from_id(id).ok_or(BatchError::UnknownCodec(id))
    }

    /// Returns whether every record's timestamp is [`max_timestamp`](Self::max_timestamp), as set by the leader.
    #[inline]
    pub fn is_log_append_time(self) -> bool {
        self.flags() & flag::LOG_APPEND_TIME != 0
    }

    #[inline]
    pub fn is_transactional(self) -> bool {
        self.flags() & flag::TRANSACTIONAL != 0
    }

    #[inline]
    pub fn is_control(self) -> bool {
        self.flags() & flag::CONTROL != 0
    }

    /// Returns the time after which compaction may remove the batch, if it has been given one.
    #[inline]
    pub fn delete_horizon(self) -> Option<i64> {
        (self.flags() & flag::DELETE_HORIZON != 0).then(|| self.base_timestamp())
    }

    #[inline]
    pub fn base_timestamp(self) -> i64 {
        i64::from_be_bytes(self.field(at::BASE_TIMESTAMP))
    }

    #[inline]
    pub fn max_timestamp(self) -> i64 {
        i64::from_be_bytes(self.field(at::MAX_TIMESTAMP))
    }

    #[inline]
    pub fn producer_id(self) -> i64 {
        i64::from_be_bytes(self.field(at::PRODUCER_ID))
    }

    #[inline]
    pub fn producer_epoch(self) -> i16 {
        i16::from_be_bytes(self.field(at::PRODUCER_EPOCH))
    }

    #[inline]
    pub fn base_sequence(self) -> i32 {
        i32::from_be_bytes(self.field(at::BASE_SEQUENCE))
    }

    /// Returns `None` if the batch was written without idempotence.
    #[inline]
    pub fn producer(self) -> Option<Producer> {
        let id = self.producer_id();
        (id >= 0).then(|| Producer { id, epoch: self.producer_epoch(), base_sequence: self.base_sequence() })
    }

    #[inline]
    pub fn record_count(self) -> i32 {
        i32::from_be_bytes(self.field(at::RECORD_COUNT))
    }

    /// Wraps bytes that this module has built or checked, without validation.
    #[inline]
    pub(super) fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes.first_chunk().expect("a batch that was built or validated has a header"))
    }

    #[inline]
    fn length(self) -> i32 {
        i32::from_be_bytes(self.field(at::LENGTH))
    }

    #[inline]
    fn flags(self) -> u8 {
        self.0[at::FLAGS]
    }

    #[inline]
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self.0[at..at + N]);
        field
    }
}

impl<'a> Batch<'a> {
    /// Parses the batch at the start of `bytes`. Too few bytes give [`BatchError::CutOff`].
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let header = Header::parse(bytes)?;
        Ok(Self { header, bytes: bytes.get(..header.size()).ok_or(BatchError::CutOff(bytes.len()))? })
    }

    /// Wraps exactly one batch that this module has built or checked, without validation.
    #[inline]
    pub(super) fn trusted(bytes: &'a [u8]) -> Self {
        Self { header: Header::trusted(bytes), bytes }
    }

    #[inline]
    pub fn header(self) -> Header<'a> {
        self.header
    }

    /// Returns the whole batch.
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Verifies the CRC, which covers everything but the base offset, the length, the leader epoch and the magic byte.
    pub fn verify_crc(self) -> Result<(), BatchError> {
        let stored = self.crc();
        let computed = checksum(self.bytes);
        if stored == computed { Ok(()) } else { Err(BatchError::Checksum { stored, computed }) }
    }
}

impl<'a> Deref for Batch<'a> {
    type Target = Header<'a>;

    #[inline]
    fn deref(&self) -> &Header<'a> {
        &self.header
    }
}

impl<'a> Batches<'a> {
    /// Returns the bytes that have not been returned as a batch.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<Batch<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match Batch::parse(self.rest) {
            Ok(batch) => {
                self.rest = &self.rest[batch.size()..];
                Some(Ok(batch))
            }
            Err(BatchError::CutOff(_)) => None,
            Err(error) => (!std::mem::replace(&mut self.failed, true)).then_some(Err(error)),
        }
    }
}

pub(super) const MAGIC: u8 = 2;

/// Where each field begins.
pub(super) mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    /// The low byte of the attributes. The high one is unused.
    pub const FLAGS: usize = 22;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

pub(super) mod flag {
    pub const CODEC: u8 = 0x07;
    pub const LOG_APPEND_TIME: u8 = 0x08;
    pub const TRANSACTIONAL: u8 = 0x10;
    pub const CONTROL: u8 = 0x20;
    pub const DELETE_HORIZON: u8 = 0x40;
}

#[inline]
pub(super) fn put<const N: usize>(batch: &mut [u8], at: usize, field: [u8; N]) {
    batch[at..at + N].copy_from_slice(&field);
}

/// Sets the length and the checksum to match the contents.
pub(super) fn seal(batch: &mut [u8]) {
    let length = i32::try_from(batch.len() - at::LEADER_EPOCH).expect("a batch is smaller than 2 GiB");
    put(batch, at::LENGTH, length.to_be_bytes());
    put(batch, at::CRC, checksum(batch).to_be_bytes());
}

fn checksum(batch: &[u8]) -> u32 {
    crc32c::crc32c(&batch[CRC_START..])
}
