//! A segment's index of the transactions that its markers abort, in the order of those markers.
//!
//! Consumers are told to skip these, so a wrong entry would show aborted records or hide committed ones. Each entry
//! therefore has a checksum. The file is created with its first entry.

use std::ops::Range;

use bytes::{Buf, BufMut};
use highwater_metadata::{Offset, ProducerId};
use serde::{Deserialize, Serialize};

use crate::ReadError;
use crate::cursor::{BatchInfo, BatchKind};
use crate::index::{Entry, Index};

const VERSION: i16 = 1;
/// How many entries a lookup reads at a time.
const PAGE_ENTRIES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    pub marker_offset: Offset,
}

/// An entry as it is read. It is `None` if its checksum is wrong.
pub(crate) type AbortEntry = Option<AbortedTransaction>;

/// What a lookup needs to know about an index without opening it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AbortSummary {
    /// No transaction in the index begins before this offset.
    earliest: Option<Offset>,
    /// None begins more than this many offsets before its marker.
    longest: i64,
    /// No marker in the index lies after this offset.
    latest: Offset,
    /// If the index was built from a damaged segment, it may lack the markers below this offset. Otherwise this is zero.
    pub unknown_below: Offset,
}

impl AbortedTransaction {
    /// Returns the transaction that a batch aborts, if it aborts one that has written to this log.
    #[inline]
    pub(crate) fn ended_by(batch: &BatchInfo) -> Option<Self> {
        let BatchKind::Control(Some(marker)) = batch.kind else { return None };
        let first_offset = Offset(marker.first_offset.filter(|_| !marker.committed)?);
        Some(Self { producer_id: ProducerId(marker.producer_id), first_offset, marker_offset: batch.base })
    }
}

impl AbortSummary {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, aborted: AbortedTransaction) {
        self.earliest = Some(self.earliest.map_or(aborted.first_offset, |earliest| earliest.min(aborted.first_offset)));
        self.longest = self.longest.max(aborted.marker_offset - aborted.first_offset);
        self.latest = self.latest.max(aborted.marker_offset);
    }

    /// Returns whether a marker lies at or after `offset`.
    pub fn reaches(&self, offset: Offset) -> bool {
        self.earliest.is_some() && self.latest >= offset
    }
}

impl Index<AbortEntry> {
    /// Adds the transactions that overlap `range` to `found`.
    pub fn overlapping(
        &self,
        summary: &AbortSummary,
        range: &Range<Offset>,
        found: &mut Vec<AbortedTransaction>,
    ) -> Result<(), ReadError> {
        if summary.earliest.is_none_or(|earliest| earliest >= range.end) || summary.latest < range.start {
            return Ok(());
        }
        for start in (self.count_before(range.start)?..self.len()).step_by(PAGE_ENTRIES) {
            for aborted in self.checked(start..self.len().min(start + PAGE_ENTRIES))? {
                if aborted.marker_offset >= range.end + summary.longest {
                    return Ok(());
                }
                found.extend((aborted.first_offset < range.end).then_some(aborted));
            }
        }
        Ok(())
    }

    /// Returns the number of entries whose marker lies before `offset`.
    pub fn count_before(&self, offset: Offset) -> Result<usize, ReadError> {
        let (mut low, mut high) = (0, self.len());
        // Most reads are at the log end, where the entries have not left memory yet.
        let mut probe = self.first_buffered().min(high.saturating_sub(1));
        while low < high {
            if self.checked(probe..probe + 1)?[0].marker_offset < offset {
                low = probe + 1;
            } else {
                high = probe;
            }
            probe = low.midpoint(high);
        }
        Ok(low)
    }

    pub fn is_intact(&self) -> bool {
        self.entries().is_ok_and(|entries| entries.iter().all(Option::is_some))
    }

    /// A failure requests a scrub, which builds the index again.
    fn checked(&self, range: Range<usize>) -> Result<Vec<AbortedTransaction>, ReadError> {
        let checked = self.read(range).and_then(|entries| {
            let damaged =
                || std::io::Error::new(std::io::ErrorKind::InvalidData, "an entry does not match its checksum");
            entries.into_iter().collect::<Option<_>>().ok_or_else(|| self.file.error("read", damaged()))
        });
        Ok(checked.inspect_err(|_| self.file.request_scrub())?)
    }
}

impl Entry for AbortEntry {
    const BYTES: usize = 30;

    fn encode(self, output: &mut Vec<u8>) {
        let aborted = self.expect("only intact entries are written");
        let start = output.len();
        output.put_i16(VERSION);
        output.put_i64(aborted.producer_id.0);
        output.put_i64(aborted.first_offset.0);
        output.put_i64(aborted.marker_offset.0);
        output.put_u32(crc32c::crc32c(&output[start..]));
    }

    fn decode(bytes: &[u8]) -> Self {
        let (mut fields, checksum) = bytes.split_last_chunk()?;
        let is_intact = crc32c::crc32c(fields) == u32::from_be_bytes(*checksum) && fields.get_i16() == VERSION;
        is_intact.then(|| AbortedTransaction {
            producer_id: ProducerId(fields.get_i64()),
            first_offset: Offset(fields.get_i64()),
            marker_offset: Offset(fields.get_i64()),
        })
    }
}
