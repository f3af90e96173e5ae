//! Reads batches out of a segment file through a buffer.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::{CRC_START, HEADER_BYTES, Header, NO_TIMESTAMP, Producer};

/// The buffer for finding a batch: the default distance between index entries, and a header.
pub(crate) const LOOKUP_BYTES: usize = 4096 + HEADER_BYTES;
/// The buffer for reading through a segment.
pub(crate) const SCAN_BYTES: usize = 256 << 10;

/// The most that a stored batch's records may take. It has passed the limit that held when it was written.
pub(crate) const DECOMPRESSED_BYTES: usize = i32::MAX as usize;

/// What a batch's header says, and where the batch lies in its segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchInfo {
    pub position: u64,
    pub size: u64,
    pub base: Offset,
    /// The offset after the last that it covers.
    pub next: Offset,
    pub epoch: LeaderEpoch,
    /// Whether compaction has removed all its records. It then has no timestamp.
    pub emptied: bool,
    /// Whether compaction has removed any of its records.
    pub thinned: bool,
    pub max_timestamp: i64,
    pub producer: Option<Producer>,
    pub crc: u32,
}

/// A window on the first `end` bytes of a file.
#[derive(Debug)]
pub(crate) struct Cursor {
    file: Arc<File>,
    end: u64,
    read_ahead: usize,
    buffer: Vec<u8>,
    /// Where in the file the valid part of `buffer` comes from.
    start: u64,
    valid: usize,
}

impl BatchInfo {
    #[inline]
    pub fn new(header: Header<'_>, position: u64) -> Self {
        let emptied = header.record_count() == 0;
        Self {
            position,
            size: header.size() as u64,
            base: Offset(header.base_offset()),
            next: Offset(header.next_offset()),
            epoch: LeaderEpoch(header.leader_epoch()),
            emptied,
            thinned: header.base_offset().saturating_add(header.record_count().into()) < header.next_offset(),
            max_timestamp: if emptied { NO_TIMESTAMP } else { header.max_timestamp() },
            producer: header.producer(),
            crc: header.crc(),
        }
    }

    pub fn end_position(&self) -> u64 {
        self.position + self.size
    }
}

impl Cursor {
    pub fn new(file: Arc<File>, end: u64, read_ahead: usize) -> Self {
        Self { file, end, read_ahead, buffer: Vec::new(), start: 0, valid: 0 }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn file_length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// The batch at `position`, or `None` if what is there is no header of a batch that fits.
    pub fn batch(&mut self, position: u64) -> io::Result<Option<BatchInfo>> {
        let end = self.end;
        let header = self.bytes(position, HEADER_BYTES)?.and_then(|bytes| Header::parse(bytes).ok());
        let batch = header.map(|header| BatchInfo::new(header, position));
        Ok(batch.filter(|batch| batch.end_position() <= end && batch.next > batch.base))
    }

    /// Works in pieces, since a damaged length may be huge.
    pub fn checksum_matches(&mut self, batch: &BatchInfo) -> io::Result<bool> {
        let (mut position, mut crc) = (batch.position + CRC_START as u64, 0);
        while position < batch.end_position() {
            let buffered = (self.start + self.valid as u64).saturating_sub(position);
            let most = if buffered > 0 && position >= self.start { buffered } else { self.read_ahead as u64 };
            let length = most.min(batch.end_position() - position);
            let Some(bytes) = self.bytes(position, length as usize)? else { return Ok(false) };
            crc = crc32c::crc32c_append(crc, bytes);
            position += length;
        }
        Ok(crc == batch.crc)
    }

    /// Whether all from `position` on is what a crash leaves of a write: the first part of a batch, or zeros.
    pub fn is_unfinished_write(&mut self, position: u64) -> io::Result<bool> {
        let left = self.end - position;
        let Some(header) = self.bytes(position, HEADER_BYTES)? else { return Ok(true) };
        let Ok(header) = Header::parse(header) else { return Ok(header.iter().all(|&byte| byte == 0)) };
        let batch = BatchInfo::new(header, position);
        // A whole batch whose length has grown looks cut off too.
        Ok(batch.size > left && !self.checksum_matches(&BatchInfo { size: left, ..batch })?)
    }

    /// Takes the buffer, if it holds exactly the bytes from `position` to the end.
    pub fn into_bytes(mut self, position: u64) -> Option<Vec<u8>> {
        self.buffer.truncate(self.valid);
        (self.start == position && position + self.valid as u64 == self.end).then_some(self.buffer)
    }

    /// All of a batch's bytes.
    pub fn contents(&mut self, batch: &BatchInfo) -> io::Result<&[u8]> {
        self.bytes(batch.position, batch.size as usize)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// `None` if the file ends first.
    pub fn bytes(&mut self, position: u64, length: usize) -> io::Result<Option<&[u8]>> {
        if position + length as u64 > self.end {
            return Ok(None);
        }
        if position < self.start || position + length as u64 > self.start + self.valid as u64 {
            let wanted = length.max(self.read_ahead).min((self.end - position) as usize);
            if self.buffer.len() < wanted {
                self.buffer = vec![0; wanted];
            }
            (self.start, self.valid) = (position, 0);
            while self.valid < length {
                match self.file.read_at(&mut self.buffer[self.valid..wanted], position + self.valid as u64) {
                    Ok(0) => return Ok(None),
                    Ok(read) => self.valid += read,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(Some(&self.buffer[(position - self.start) as usize..][..length]))
    }
}
