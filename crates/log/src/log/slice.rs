//! Ranges of batches that a read has located. Their bytes are available only after they are verified.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use highwater_env::fs::File;
use highwater_metadata::Offset;

use super::Log;
use crate::ReadError;
use crate::constraints::BatchConstraints;
use crate::cursor::{BatchKind, Cursor};
use crate::files::{FileLease, SegmentFile};
use crate::segment::Segment;
use crate::verifier::SegmentVerifier;

/// How much a check reads at a time. Of the sizes from 32 KiB up to this one, it took the least CPU time.
const CHECK_BYTES: usize = 512 << 10;

thread_local! {
    /// Checks share a buffer, which spares each of them allocating and zeroing one.
    static CHECK_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A range of whole batches in one file. Its bytes stay the same even if the log is truncated or compacted.
///
/// A slice holds no file descriptor, so a fetch can have one for each of thousands of partitions.
#[derive(Debug)]
pub struct Slice {
    lease: FileLease,
    position: u64,
    length: usize,
    /// The first batch starts at this offset, or later if there is a compaction gap.
    from: Offset,
    constraints: BatchConstraints,
    /// The outcome of a transactional batch below this offset is unknown, so a check ends the slice before one.
    pub(super) outcomes_unknown_below: Offset,
}

/// A range of batches that have just been verified.
#[derive(Debug)]
pub struct CheckedSlice {
    lease: FileLease,
    position: u64,
    length: usize,
    bytes: Option<Box<[u8]>>,
}

impl Log {
    /// Creates a slice. `start` and `end` are batch boundaries, each given as an offset and a position.
    pub(super) fn slice(&self, segment: &Segment, start: (Offset, u64), end: (Offset, u64)) -> Slice {
        let constraints =
            BatchConstraints { limit: end.0, ..segment.constraints(Some(self.epochs.between(start.0, end.0))) };
        Slice {
            lease: segment.log.lease(),
            position: start.1,
            length: (end.1 - start.1) as usize,
            from: start.0,
            constraints,
            outcomes_unknown_below: Offset(0),
        }
    }
}

impl Slice {
    #[expect(clippy::len_without_is_empty, reason = "a slice has at least one batch")]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Returns the offset at which the first batch, or the compaction gap before it, starts.
    pub fn first_offset(&self) -> Offset {
        self.from
    }

    /// Returns the offset at which the last batch, or the compaction gap after it, ends.
    pub fn next_offset(&self) -> Offset {
        self.constraints.limit
    }

    /// Reads the batches, and fails unless all are valid. A failure requests a scrub of the segment.
    pub fn read(&self) -> io::Result<Bytes> {
        let (sound, cursor) = self.valid_prefix(self.length, Vec::new()).map_err(io::Error::other)?;
        let bytes = cursor.into_bytes(self.position).filter(|_| sound == self.length);
        bytes.map(Bytes::from).ok_or_else(|| io::Error::other(self.damaged()))
    }

    /// Returns the valid batches at the start of the slice, and fails if there are none. Damage requests a scrub of the
    /// segment. This blocks. With `keep_bytes`, the result holds the bytes, so that they need not be read again.
    pub fn check(self, keep_bytes: bool) -> Result<CheckedSlice, ReadError> {
        let (length, mut cursor) = self.valid_prefix(CHECK_BYTES, CHECK_BUFFER.take())?;
        let bytes = if keep_bytes { cursor.bytes(self.position, length).ok().flatten().map(Box::from) } else { None };
        CHECK_BUFFER.set(cursor.into_buffer());
        if length == 0 {
            return Err(self.damaged());
        }
        Ok(CheckedSlice { lease: self.lease, position: self.position, length, bytes })
    }

    /// Returns the length of the valid batches at the start of the slice.
    fn valid_prefix(&self, read_ahead: usize, buffer: Vec<u8>) -> Result<(usize, Cursor), ReadError> {
        let file = self.lease.handle();
        let mut cursor = Cursor::new(file.file()?, self.position + self.length as u64, read_ahead).with_buffer(buffer);
        cursor.bytes(self.position, read_ahead.min(self.length)).map_err(|error| unreadable(file, error))?;
        let mut verifier = SegmentVerifier::new(cursor, self.position, self.from, self.constraints.clone());
        while let Some(batch) = verifier.next_valid().map_err(|error| unreadable(file, error))? {
            if batch.base < self.outcomes_unknown_below && batch.kind == BatchKind::Transactional {
                let before = (batch.position - self.position) as usize;
                return if before > 0 { Ok((before, verifier.cursor)) } else { Err(ReadError::UnknownTransactions) };
            }
        }
        let sound = (verifier.position - self.position) as usize;
        if sound < self.length {
            file.request_scrub();
        }
        Ok((sound, verifier.cursor))
    }

    fn damaged(&self) -> ReadError {
        ReadError::Damaged { from: self.from, to: self.next_offset() }
    }
}

impl CheckedSlice {
    pub fn bytes(&self) -> Option<&[u8]> {
        self.bytes.as_deref()
    }

    /// Returns the file if it is open already, which never blocks.
    pub fn file_if_open(&self) -> Option<Arc<dyn File>> {
        self.lease.handle().file_if_open()
    }

    /// Returns the open file, for `sendfile`. Keep it only while sending. This may block.
    pub fn file(&self) -> io::Result<Arc<dyn File>> {
        Ok(self.lease.handle().file()?)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    #[expect(clippy::len_without_is_empty, reason = "a slice has at least one batch")]
    pub fn len(&self) -> usize {
        self.length
    }
}

/// Requests a scrub of the segment, and returns the error for a failed read of its file.
pub(super) fn unreadable(file: &SegmentFile, error: io::Error) -> ReadError {
    file.request_scrub();
    file.error("read", error).into()
}
