//! Verifies a segment batch by batch, and finds where damage begins and ends.

use std::io;

use highwater_metadata::Offset;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::cursor::{BatchInfo, Cursor};
use crate::epochs::Epochs;

/// The limit of a survey that does not know where its segment ends.
pub(crate) const NO_LIMIT: Offset = Offset(i64::MAX);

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

/// A checksum leaves out a batch's base offset and leader epoch, so those are checked against what else is known.
#[derive(Debug)]
pub(crate) struct Survey {
    pub cursor: Cursor,
    pub position: u64,
    /// The offset after the last batch or damage.
    next: Offset,
    limit: Offset,
    epochs: Option<Epochs>,
}

impl Survey {
    /// Starts at `position`, where batches from offset `next` up to `limit` should follow.
    pub fn new(cursor: Cursor, position: u64, next: Offset, limit: Offset, epochs: Option<Epochs>) -> Self {
        Self { cursor, position, next, limit, epochs }
    }

    /// The next batch, or `None` at the end or at damage.
    pub fn next_sound(&mut self) -> io::Result<Option<BatchInfo>> {
        let batch = self.sound_at(self.position)?;
        if let Some(batch) = &batch {
            (self.position, self.next) = (batch.end_position(), batch.next);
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
            _ => (self.cursor.end(), self.limit),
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
        let in_place = batch.base >= self.next
            && batch.next <= self.limit
            && self.epochs.as_ref().is_none_or(|epochs| epochs.at(batch.base) == Some(batch.epoch));
        if !in_place || !self.cursor.checksum_matches(&batch)? {
            return Ok(None);
        }
        // A gap is compaction's work, unless the following batch shows that this one's base offset has grown.
        if batch.base > self.next
            && let Some(following) = self.cursor.batch(batch.end_position())?
            && (self.next + (batch.next - batch.base)..batch.next).contains(&following.base)
        {
            return Ok(None);
        }
        Ok(Some(batch))
    }
}
