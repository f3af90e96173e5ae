//! Batches that a read has found. Their bytes can be had only by checking them.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::Offset;

use super::Log;
use crate::ReadError;
use crate::cursor::Cursor;
use crate::files::{Handle, Lease};
use crate::placement::Placement;
use crate::segment::Segment;
use crate::survey::Survey;

/// How much a check reads at a time. It stays in the processor's cache until its checksum has been computed.
const CHECK_BYTES: usize = 128 << 10;

/// Whole batches in one file. Their bytes stay the same whatever happens to the log.
///
/// It holds no descriptor, so a fetch may have one for each of thousands of partitions.
#[derive(Debug)]
pub struct Slice {
    lease: Lease,
    position: u64,
    length: usize,
    /// The first batch begins here, or later after a gap.
    from: Offset,
    placement: Placement,
}

/// Batches that were found sound a moment ago.
#[derive(Debug)]
pub struct CheckedSlice {
    lease: Lease,
    position: u64,
    length: usize,
}

impl Log {
    /// `start` and `end` are each an offset and a position between two batches.
    pub(super) fn slice(&self, segment: &Segment, start: (Offset, u64), end: (Offset, u64)) -> Slice {
        let placement = Placement { limit: end.0, ..segment.placement(Some(self.epochs.between(start.0, end.0))) };
        Slice {
            lease: segment.log.lease(),
            position: start.1,
            length: (end.1 - start.1) as usize,
            from: start.0,
            placement,
        }
    }
}

impl Slice {
    #[expect(clippy::len_without_is_empty, reason = "a slice has at least one batch")]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Where the first batch begins, or the gap before it.
    pub fn first_offset(&self) -> Offset {
        self.from
    }

    /// Where the last batch ends, or the gap after it.
    pub fn next_offset(&self) -> Offset {
        self.placement.limit
    }

    /// The batches, if all of them are sound. A failure makes the segment a suspect.
    pub fn read(&self) -> io::Result<Bytes> {
        let (sound, cursor) = self.survey(self.length).map_err(io::Error::other)?;
        let bytes = cursor.into_bytes(self.position).filter(|_| sound == self.length);
        bytes.map(Bytes::from).ok_or_else(|| io::Error::other(self.damaged()))
    }

    /// The batches before the first that is not sound, unless there are none. Damage makes the segment a suspect.
    pub fn check(self) -> Result<CheckedSlice, ReadError> {
        match self.survey(CHECK_BYTES)? {
            (0, _) => Err(self.damaged()),
            (length, _) => Ok(CheckedSlice { lease: self.lease, position: self.position, length }),
        }
    }

    /// Returns how many first bytes are sound.
    fn survey(&self, read_ahead: usize) -> Result<(usize, Cursor), ReadError> {
        let file = self.lease.handle();
        let mut cursor = Cursor::new(file.file()?, self.position + self.length as u64, read_ahead);
        cursor.bytes(self.position, read_ahead.min(self.length)).map_err(|error| unreadable(file, error))?;
        let mut survey = Survey::new(cursor, self.position, self.from, self.placement.clone());
        while survey.next_sound().map_err(|error| unreadable(file, error))?.is_some() {}
        let sound = (survey.position - self.position) as usize;
        if sound < self.length {
            file.suspect();
        }
        Ok((sound, survey.cursor))
    }

    fn damaged(&self) -> ReadError {
        ReadError::Damaged { from: self.from, to: self.next_offset() }
    }
}

impl CheckedSlice {
    /// For `sendfile`. Keep it only while sending.
    pub fn file(&self) -> io::Result<Arc<File>> {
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

/// The error for a failed read of a segment's file, which makes the segment a suspect.
pub(super) fn unreadable(file: &Handle, error: io::Error) -> ReadError {
    file.suspect();
    file.error("read", error).into()
}
