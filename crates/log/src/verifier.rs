//! Verifies a segment batch by batch, and finds where damage starts and ends.

use std::io;

use highwater_metadata::{LeaderEpoch, Offset};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::constraints::BatchConstraints;
use crate::cursor::{BatchInfo, Cursor};

/// A range of a segment that holds no valid batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Damage {
    /// The offsets between the valid batches on either side.
    pub from: Offset,
    pub to: Offset,
    /// The same range as file positions.
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ScanItem {
    Batch(BatchInfo),
    Damage(Damage),
}

/// Reads batches in order, and checks each one's CRC and [constraints](BatchConstraints).
#[derive(Debug)]
pub(crate) struct SegmentVerifier {
    pub cursor: Cursor,
    pub position: u64,
    /// The offset after the last batch or damaged range.
    next: Offset,
    /// The epoch of the last batch.
    epoch: Option<LeaderEpoch>,
    constraints: BatchConstraints,
}

impl SegmentVerifier {
    /// Starts at `position`, where batches from offset `next` on should follow.
    pub fn new(cursor: Cursor, position: u64, next: Offset, constraints: BatchConstraints) -> Self {
        Self { cursor, position, next, epoch: None, constraints }
    }

    /// Sets the epoch of the batch before the first.
    pub fn after_epoch(self, epoch: Option<LeaderEpoch>) -> Self {
        Self { epoch, ..self }
    }

    /// Returns the next batch, or `None` at the end or at damage.
    pub fn next_valid(&mut self) -> io::Result<Option<BatchInfo>> {
        let batch = self.valid_batch_at(self.position)?;
        if let Some(batch) = &batch {
            self.position = batch.end_position();
            self.next = batch.next;
            self.epoch = Some(batch.epoch);
        }
        Ok(batch)
    }

    pub fn next_item(&mut self) -> io::Result<Option<ScanItem>> {
        if self.position >= self.cursor.end() {
            return Ok(None);
        }
        let next_valid = match self.next_valid() {
            Ok(Some(batch)) => return Ok(Some(ScanItem::Batch(batch))),
            Ok(None) => self.next_valid_after_damage(),
            Err(error) => Err(error),
        };
        let (end, to) = match next_valid {
            Ok(Some(batch)) => (batch.position, batch.base),
            // An unreadable sector is damage too.
            Err(error) if Errno::from_io_error(&error) != Some(Errno::IO) => return Err(error),
            _ => (self.cursor.end(), self.constraints.limit),
        };
        let damage = Damage { from: self.next, to, start: self.position, end };
        self.position = end;
        self.next = to;
        Ok(Some(ScanItem::Damage(damage)))
    }

    /// Returns the first valid batch after the damaged one at the current position.
    fn next_valid_after_damage(&mut self) -> io::Result<Option<BatchInfo>> {
        // The length field is usually intact. Trying it first avoids mistaking a record value for a batch.
        if let Some(damaged) = self.cursor.batch(self.position)?
            && let Some(batch) = self.valid_batch_at(damaged.end_position())?
            && batch.base == self.next + (damaged.next - damaged.base)
        {
            return Ok(Some(batch));
        }
        for position in self.position + 1..self.cursor.end().min(self.cursor.file_length()?) {
            if let Some(batch) = self.valid_batch_at(position)?.filter(|batch| batch.base > self.next) {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    fn valid_batch_at(&mut self, position: u64) -> io::Result<Option<BatchInfo>> {
        let Some(batch) = self.cursor.batch(position)? else { return Ok(None) };
        let sound = self.constraints.admits(&mut self.cursor, &batch, self.next, position != self.position)?
            && self.cursor.checksum_matches(&batch)?
            && (self.constraints.epochs.is_some() || self.fits_neighbours(&batch)?);
        Ok(sound.then_some(batch))
    }

    /// Checks that the leader epoch does not decrease. This is used when the epochs are not known.
    fn fits_neighbours(&mut self, batch: &BatchInfo) -> io::Result<bool> {
        let before = self.epoch.unwrap_or_default();
        if batch.epoch <= before {
            return Ok(batch.epoch == before);
        }
        let following = self.cursor.batch(batch.end_position())?;
        Ok(following
            .is_none_or(|following| following.base < batch.next || !(before..batch.epoch).contains(&following.epoch)))
    }
}
