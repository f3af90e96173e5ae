//! Reads batches out of a segment file through a buffer.

use std::io;
use std::sync::Arc;

use highwater_env::fs::File;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::{Batch, CRC_START, HEADER_BYTES, Header, MAX_MARKER_BYTES, Marker, NO_TIMESTAMP, Producer};

/// The buffer size for finding a batch. It covers the default `index.interval.bytes` and one header.
pub(crate) const LOOKUP_BYTES: usize = 4096 + HEADER_BYTES;
/// The buffer size for scanning a whole segment.
pub(crate) const SCAN_BYTES: usize = 256 << 10;

/// The decompression limit for stored batches. It can be this high because each batch passed the configured limit when
/// it was produced.
pub(crate) const DECOMPRESSED_BYTES: usize = i32::MAX as usize;

/// The header fields of a batch, and the batch's position in its segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchInfo {
    pub position: u64,
    pub size: u64,
    pub base: Offset,
    /// The batch's last offset plus one.
    pub next: Offset,
    pub epoch: LeaderEpoch,
    /// Whether compaction has removed all its records. Such a batch has no timestamp.
    pub emptied: bool,
    /// Whether compaction has removed any of its records.
    pub compacted: bool,
    pub max_timestamp: i64,
    pub producer: Option<Producer>,
    pub kind: BatchKind,
    pub crc: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchKind {
    Plain,
    /// The batch holds records of a transaction.
    Transactional,
    /// The batch ends a transaction. Its marker is `None` if compaction has removed it, or only the header was read.
    Control(Option<Marker>),
}

/// A buffered reader of the first `end` bytes of a file.
#[derive(Debug)]
pub(crate) struct Cursor {
    file: Arc<dyn File>,
    end: u64,
    read_ahead: usize,
    buffer: Vec<u8>,
    /// The file position of the first byte in `buffer`.
    start: u64,
    valid: usize,
}

impl BatchInfo {
    #[inline]
    pub fn new(batch: Batch<'_>) -> Self {
        let info = Self::of_header(batch.header(), 0);
        if batch.is_control() { Self { kind: BatchKind::Control(Marker::parse(batch)), ..info } } else { info }
    }

    pub fn is_control(&self) -> bool {
        matches!(self.kind, BatchKind::Control(_))
    }

    #[inline]
    fn of_header(header: Header<'_>, position: u64) -> Self {
        let emptied = header.record_count() == 0;
        Self {
            position,
            size: header.size() as u64,
            base: Offset(header.base_offset()),
            next: Offset(header.next_offset()),
            epoch: LeaderEpoch(header.leader_epoch()),
            emptied,
            compacted: header.base_offset().saturating_add(header.record_count().into()) < header.next_offset(),
            max_timestamp: if emptied { NO_TIMESTAMP } else { header.max_timestamp() },
            producer: header.producer(),
            kind: match header.is_transactional() {
                _ if header.is_control() => BatchKind::Control(None),
                true => BatchKind::Transactional,
                false => BatchKind::Plain,
            },
            crc: header.crc(),
        }
    }

    pub fn end_position(&self) -> u64 {
        self.position + self.size
    }
}

impl Cursor {
    pub fn new(file: Arc<dyn File>, end: u64, read_ahead: usize) -> Self {
        Self { file, end, read_ahead, buffer: Vec::new(), start: 0, valid: 0 }
    }

    /// Makes a new cursor use memory that an earlier one has given up.
    pub fn with_buffer(self, buffer: Vec<u8>) -> Self {
        Self { buffer, valid: 0, ..self }
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn file_length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len)
    }

    /// Returns the batch at `position`, or `None` if there is no valid header or the batch runs past the end.
    pub fn batch(&mut self, position: u64) -> io::Result<Option<BatchInfo>> {
        let end = self.end;
        let header = self.bytes(position, HEADER_BYTES)?.and_then(|bytes| Header::parse(bytes).ok());
        let batch = header.map(|header| BatchInfo::of_header(header, position));
        let batch = batch.filter(|batch| batch.end_position() <= end && batch.next > batch.base);
        match batch {
            Some(batch) if batch.is_control() && batch.size <= MAX_MARKER_BYTES as u64 => {
                let whole = self.bytes(position, batch.size as usize)?.and_then(|bytes| Batch::parse(bytes).ok());
                Ok(Some(BatchInfo { kind: BatchKind::Control(whole.and_then(Marker::parse)), ..batch }))
            }
            _ => Ok(batch),
        }
    }

    /// Verifies the batch's CRC. The batch is read in pieces, because a damaged length field may be huge.
    pub fn checksum_matches(&mut self, batch: &BatchInfo) -> io::Result<bool> {
        let mut position = batch.position + CRC_START as u64;
        let mut crc = 0;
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

    /// Returns whether the bytes from `position` on look like a torn write: the first part of a batch, or zeros.
    pub fn is_unfinished_write(&mut self, position: u64) -> io::Result<bool> {
        let left = self.end - position;
        let Some(header) = self.bytes(position, HEADER_BYTES)? else { return Ok(true) };
        let Ok(header) = Header::parse(header) else { return Ok(header.iter().all(|&byte| byte == 0)) };
        let batch = BatchInfo::of_header(header, position);
        // A complete batch with a damaged, larger length field also looks torn. Its CRC tells the two cases apart.
        Ok(batch.size > left && !self.checksum_matches(&BatchInfo { size: left, ..batch })?)
    }

    /// Takes the buffer, if it holds exactly the bytes from `position` to the end.
    pub fn into_bytes(mut self, position: u64) -> Option<Vec<u8>> {
        self.buffer.truncate(self.valid);
        (self.start == position && position + self.valid as u64 == self.end).then_some(self.buffer)
    }

    /// Returns the bytes of a whole batch.
    pub fn contents(&mut self, batch: &BatchInfo) -> io::Result<&[u8]> {
        self.bytes(batch.position, batch.size as usize)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Returns `length` bytes at `position`, or `None` if the file ends first.
    pub fn bytes(&mut self, position: u64, length: usize) -> io::Result<Option<&[u8]>> {
        if position + length as u64 > self.end {
            return Ok(None);
        }
        if position < self.start || position + length as u64 > self.start + self.valid as u64 {
            let wanted = length.max(self.read_ahead).min((self.end - position) as usize);
            if self.buffer.len() < wanted {
                self.buffer = vec![0; wanted];
            }
            self.start = position;
            self.valid = 0;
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
