//! Verifies a segment batch by batch, and finds where damage begins and ends.

use std::io;

use highwater_metadata::{LeaderEpoch, Offset};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::cursor::{BatchInfo, Cursor};
use crate::placement::Placement;

/// A stretch of a segment that holds no sound batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Damage {
    /// The offsets between the sound batches on either side.
    pub from: Offset,
    pub to: Offset,
    /// The same as positions in the file.
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Finding {
    Batch(BatchInfo),
    Damage(Damage),
}

/// Reads batches in order, and checks each one's checksum and [placement](Placement).
#[derive(Debug)]
pub(crate) struct Survey {
    pub cursor: Cursor,
    pub position: u64,
    /// The offset after the last batch or damage.
    next: Offset,
    /// The epoch of the last batch.
    epoch: Option<LeaderEpoch>,
    placement: Placement,
}

impl Survey {
    /// Starts at `position`, where batches from offset `next` on should follow.
    pub fn new(cursor: Cursor, position: u64, next: Offset, placement: Placement) -> Self {
        Self { cursor, position, next, epoch: None, placement }
    }

    /// Sets the epoch of the batch before the first.
    pub fn after_epoch(self, epoch: Option<LeaderEpoch>) -> Self {
        Self { epoch, ..self }
    }

    /// The next batch, or `None` at the end or at damage.
    pub fn next_sound(&mut self) -> io::Result<Option<BatchInfo>> {
        let batch = self.sound_at(self.position)?;
        if let Some(batch) = &batch {
            (self.position, self.next, self.epoch) = (batch.end_position(), batch.next, Some(batch.epoch));
        }
        Ok(batch)
    }

    pub fn next_finding(&mut self) -> io::Result<Option<Finding>> {
        if self.position >= self.cursor.end() {
            return Ok(None);
        }
        let resumption = match self.next_sound() {
            Ok(Some(batch)) => return Ok(Some(Finding::Batch(batch))),
            Ok(None) => self.resumption(),
            Err(error) => Err(error),
        };
        let (end, to) = match resumption {
            Ok(Some(batch)) => (batch.position, batch.base),
            // An unreadable sector is damage too.
            Err(error) if Errno::from_io_error(&error) != Some(Errno::IO) => return Err(error),
            _ => (self.cursor.end(), self.placement.limit),
        };
        let damage = Damage { from: self.next, to, start: self.position, end };
        (self.position, self.next) = (end, to);
        Ok(Some(Finding::Damage(damage)))
    }

    /// The first sound batch after the damaged one at the current position.
    fn resumption(&mut self) -> io::Result<Option<BatchInfo>> {
        // The length is usually intact. Trying it first passes over record values that look like batches.
        if let Some(damaged) = self.cursor.batch(self.position)?
            && let Some(batch) = self.sound_at(damaged.end_position())?
            && batch.base == self.next + (damaged.next - damaged.base)
        {
            return Ok(Some(batch));
        }
        for position in self.position + 1..self.cursor.end().min(self.cursor.file_length()?) {
            if let Some(batch) = self.sound_at(position)?.filter(|batch| batch.base > self.next) {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    fn sound_at(&mut self, position: u64) -> io::Result<Option<BatchInfo>> {
        let Some(batch) = self.cursor.batch(position)? else { return Ok(None) };
        let sound = self.placement.admits(&mut self.cursor, &batch, self.next, position != self.position)?
            && self.cursor.checksum_matches(&batch)?
            && (self.placement.epochs.is_some() || self.fits_neighbours(&batch)?);
        Ok(sound.then_some(batch))
    }

    /// Where the epochs are not known, they must at least not fall.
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
