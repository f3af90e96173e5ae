//! Constraints on a batch's base offset and leader epoch. They need their own check because the CRC covers neither
//! field.

use std::io;

use highwater_metadata::Offset;

use crate::cursor::{BatchInfo, Cursor};
use crate::epochs::LeaderEpochCache;
use crate::index::IndexReader;

/// The limit of a segment whose end is not known.
pub(crate) const NO_LIMIT: Offset = Offset(i64::MAX);

/// The offsets and epochs that a segment's batches may have.
#[derive(Clone, Debug)]
pub(crate) struct BatchConstraints {
    /// No batch reaches past this offset.
    pub limit: Offset,
    pub epochs: Option<LeaderEpochCache>,
    pub gaps: Gaps,
}

/// Says where compaction may have left a gap between one batch's end and the next batch's base offset.
#[derive(Clone, Debug)]
pub(crate) enum Gaps {
    Nowhere,
    /// A gap may precede a batch that has an entry in the offset index.
    Indexed {
        base: Offset,
        index: Box<IndexReader>,
    },
    /// A gap may end anywhere up to this offset, unless the following batch contradicts it.
    UpTo(Offset),
}

impl BatchConstraints {
    /// The constraints for batches of which nothing is known.
    pub const UNKNOWN: Self = Self { limit: NO_LIMIT, epochs: None, gaps: Gaps::UpTo(NO_LIMIT) };

    /// Returns whether `batch` can follow one that ends at `next`, either directly or with damage in between.
    pub fn admits(
        &mut self,
        cursor: &mut Cursor,
        batch: &BatchInfo,
        next: Offset,
        after_damage: bool,
    ) -> io::Result<bool> {
        let other_epoch = self.epochs.as_ref().is_some_and(|epochs| epochs.at(batch.base) != Some(batch.epoch));
        if batch.base < next || batch.next > self.limit || other_epoch {
            return Ok(false);
        }
        let may_follow_gap = match &mut self.gaps {
            Gaps::Nowhere => false,
            Gaps::Indexed { base, index } => match index.entry_at(batch.position)? {
                Some(entry) => return Ok(batch.next == *base + entry.offset.into() + 1),
                None => false,
            },
            Gaps::UpTo(last) => batch.base <= *last,
        };
        if batch.base == next {
            return Ok(true);
        }
        if !may_follow_gap && !after_damage {
            return Ok(false);
        }
        // If the following batch starts inside this one, this one's base offset is damaged.
        let overlap = next + (batch.next - batch.base)..batch.next;
        Ok(cursor.batch(batch.end_position())?.is_none_or(|following| !overlap.contains(&following.base)))
    }
}
