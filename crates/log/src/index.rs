//! A segment's sparse offset and time indexes, in Kafka's formats. New entries are buffered and written together.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::LogError;
use crate::files::{FileLease, SegmentFile};

/// A batch's last offset, relative to the segment's base offset, and the batch's position in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OffsetEntry {
    pub offset: u32,
    pub position: u32,
}

/// The segment's largest timestamp so far, and the relative last offset of the batch that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TimeEntry {
    pub timestamp: i64,
    pub offset: u32,
}

pub(crate) trait Entry: Copy {
    const BYTES: usize;

    fn encode(self, output: &mut Vec<u8>);

    /// Decodes an entry from exactly [`BYTES`](Self::BYTES) bytes.
    fn decode(bytes: &[u8]) -> Self;
}

/// An index file, whose entries are in increasing order.
#[derive(Clone, Debug)]
pub(crate) struct Index<E> {
    pub file: Arc<SegmentFile>,
    /// The number of entries in the file. Any bytes after them are ignored.
    written: usize,
    pending: Vec<u8>,
    entry: PhantomData<E>,
}

/// An index as a warm checkpoint describes it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedIndex {
    written: usize,
    pending: Vec<u8>,
}

/// Finds offset entries by their position, for a reader that mostly moves forward.
#[derive(Clone, Debug)]
pub(crate) struct IndexReader {
    index: Index<OffsetEntry>,
    _lease: FileLease,
    /// The entries that were read last.
    page: Vec<OffsetEntry>,
    /// The positions for which `page` has every entry.
    covered: Range<u64>,
    next_page: usize,
}

/// The number of buffered entries that triggers a write.
const WRITE_ENTRIES: usize = 128;
/// How many entries a search reads at a time.
const PAGE_ENTRIES: usize = 256;

impl<E: Entry> Index<E> {
    pub fn new(file: Arc<SegmentFile>, written: usize) -> Self {
        Self { file, written, pending: Vec::new(), entry: PhantomData }
    }

    pub fn restore(file: Arc<SegmentFile>, SavedIndex { written, pending }: SavedIndex) -> Self {
        Self { file, written, pending, entry: PhantomData }
    }

    pub fn save(&self) -> SavedIndex {
        SavedIndex { written: self.written, pending: self.pending.clone() }
    }

    pub fn len(&self) -> usize {
        self.written + self.pending.len() / E::BYTES
    }

    /// Returns the number of the first entry that is still in memory.
    pub fn first_buffered(&self) -> usize {
        self.written
    }

    pub fn push(&mut self, entry: E) {
        entry.encode(&mut self.pending);
    }

    /// Drops all but the first `length` entries.
    pub fn truncate(&mut self, length: usize) {
        self.written = self.written.min(length);
        self.pending.truncate((length - self.written) * E::BYTES);
    }

    /// Writes the buffered entries, and truncates the file after the last one.
    pub fn rewrite_tail(&mut self) -> Result<(), LogError> {
        self.write()?;
        self.file.with("cut", |file| file.set_len((self.written * E::BYTES) as u64))
    }

    pub fn is_due(&self) -> bool {
        self.pending.len() >= WRITE_ENTRIES * E::BYTES
    }

    pub fn write_if_due(&mut self) -> Result<(), LogError> {
        if self.is_due() { self.write() } else { Ok(()) }
    }

    /// Writes the buffered entries. A clone may do so while the original is in use, because both write the same bytes
    /// at the same position.
    pub fn write(&mut self) -> Result<(), LogError> {
        if self.pending.is_empty() {
            return self.file.create();
        }
        self.file.with("write", |file| file.write_all_at(&self.pending, (self.written * E::BYTES) as u64))?;
        self.written = self.len();
        self.pending.clear();
        Ok(())
    }

    /// Drops the buffered entries that a clone has written.
    pub fn catch_up_with(&mut self, clone: &Self) {
        if Arc::ptr_eq(&self.file, &clone.file) && clone.written > self.written {
            self.pending = self.pending.split_off((clone.written - self.written) * E::BYTES);
            self.written = clone.written;
        }
    }

    pub fn entries(&self) -> Result<Vec<E>, LogError> {
        self.read(0..self.len())
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<E>, LogError> {
        let mut bytes = vec![0; range.end.min(self.written).saturating_sub(range.start) * E::BYTES];
        if !bytes.is_empty() {
            self.file.with("read", |file| file.read_exact_at(&mut bytes, (range.start * E::BYTES) as u64))?;
        }
        let in_pending = |entry: usize| entry.saturating_sub(self.written) * E::BYTES;
        bytes.extend_from_slice(&self.pending[in_pending(range.start)..in_pending(range.end)]);
        Ok(decode_all(&bytes))
    }

    /// Returns the last entry that satisfies `before`, which must hold for a prefix of the entries. The search starts
    /// at `hint`, a fraction of the length, so that one read is usually enough.
    pub fn last(&self, hint: f64, before: impl Fn(E) -> bool) -> Result<Option<E>, LogError> {
        let last_in = |bytes: &[u8]| {
            let (mut low, mut high) = (0, bytes.len() / E::BYTES);
            let entry = |index: usize| E::decode(&bytes[index * E::BYTES..][..E::BYTES]);
            while low < high {
                let middle = low.midpoint(high);
                if before(entry(middle)) { low = middle + 1 } else { high = middle }
            }
            low.checked_sub(1).map(|index| (index, entry(index)))
        };
        if let Some((_, entry)) = last_in(&self.pending) {
            return Ok(Some(entry));
        }
        let mut low = 0;
        let mut high = self.written;
        let mut found = None;
        let mut middle = (self.len() as f64 * hint) as usize;
        let mut page = Vec::new();
        while low < high {
            let start = middle.saturating_sub(PAGE_ENTRIES / 2).min(high.saturating_sub(PAGE_ENTRIES)).max(low);
            let end = high.min(start + PAGE_ENTRIES);
            page.resize((end - start) * E::BYTES, 0);
            self.file.with("read", |file| file.read_exact_at(&mut page, (start * E::BYTES) as u64))?;
            match last_in(&page) {
                None => high = start,
                Some((index, entry)) if start + index + 1 < end => return Ok(Some(entry)),
                Some((_, entry)) => (low, found) = (end, Some(entry)),
            }
            middle = low.midpoint(high);
        }
        Ok(found)
    }
}

impl SavedIndex {
    /// Returns how long the file is at least.
    pub fn file_bytes<E: Entry>(&self) -> u64 {
        (self.written * E::BYTES) as u64
    }
}

impl IndexReader {
    pub fn new(index: &Index<OffsetEntry>) -> Self {
        Self { index: index.clone(), _lease: index.file.lease(), page: Vec::new(), covered: 0..0, next_page: 0 }
    }

    /// Returns the entry of the batch at `position`, if it has one.
    pub fn entry_at(&mut self, position: u64) -> io::Result<Option<OffsetEntry>> {
        let length = self.index.len();
        let (mut low, mut high) = (0, length.div_ceil(PAGE_ENTRIES));
        let mut number = if self.next_page < high { self.next_page } else { 0 };
        while !self.covered.contains(&position) {
            if low == high {
                return Ok(None);
            }
            // One extra entry is read to learn where the next page begins.
            let first = number * PAGE_ENTRIES;
            self.page = self
                .index
                .read(first..length.min(first + PAGE_ENTRIES + 1))
                .inspect_err(|_| self.index.file.request_scrub())?;
            let start = if number == 0 { 0 } else { self.page[0].position.into() };
            self.covered = start..self.page.get(PAGE_ENTRIES).map_or(u64::MAX, |entry| entry.position.into());
            self.next_page = number + 1;
            if position < start {
                high = number
            } else {
                low = number + 1
            }
            number = low.midpoint(high);
        }
        let found = self.page.binary_search_by_key(&position, |entry| entry.position.into());
        Ok(found.ok().map(|index| self.page[index]))
    }
}

pub(crate) fn decode_all<E: Entry>(bytes: &[u8]) -> Vec<E> {
    bytes.chunks_exact(E::BYTES).map(E::decode).collect()
}

impl Entry for OffsetEntry {
    const BYTES: usize = 8;

    fn encode(self, output: &mut Vec<u8>) {
        output.extend_from_slice(&self.offset.to_be_bytes());
        output.extend_from_slice(&self.position.to_be_bytes());
    }

    fn decode(mut bytes: &[u8]) -> Self {
        use bytes::Buf;
        Self { offset: bytes.get_u32(), position: bytes.get_u32() }
    }
}

impl Entry for TimeEntry {
    const BYTES: usize = 12;

    fn encode(self, output: &mut Vec<u8>) {
        output.extend_from_slice(&self.timestamp.to_be_bytes());
        output.extend_from_slice(&self.offset.to_be_bytes());
    }

    fn decode(mut bytes: &[u8]) -> Self {
        use bytes::Buf;
        Self { timestamp: bytes.get_i64(), offset: bytes.get_u32() }
    }
}
