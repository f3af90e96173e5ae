//! What a batch's base offset and leader epoch are held against, since its checksum covers neither.

use std::io;

use highwater_metadata::Offset;

use crate::cursor::{BatchInfo, Cursor};
use crate::epochs::Epochs;
use crate::index::IndexReader;

/// The limit of a segment whose end is not known.
pub(crate) const NO_LIMIT: Offset = Offset(i64::MAX);

/// What is known of where a segment's batches belong.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// No batch reaches past this offset.
    pub limit: Offset,
    pub epochs: Option<Epochs>,
    pub gaps: Gaps,
}

/// Where a batch may begin later than the one before it ends. Such gaps are compaction's work.
#[derive(Clone, Debug)]
pub(crate) enum Gaps {
    Nowhere,
    /// Where the offset index has an entry for the batch.
    Indexed {
        base: Offset,
        index: Box<IndexReader>,
    },
    /// Anywhere up to this offset, unless the following batch contradicts it.
    UpTo(Offset),
}

impl Placement {
    /// For batches of which nothing else is known.
    pub const UNKNOWN: Self = Self { limit: NO_LIMIT, epochs: None, gaps: Gaps::UpTo(NO_LIMIT) };

    /// Whether `batch` can follow one that ends at `next`, either directly or with damage in between.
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
        // If the following batch begins inside this one, this one's base offset has grown.
        let overlap = next + (batch.next - batch.base)..batch.next;
        Ok(cursor.batch(batch.end_position())?.is_none_or(|following| !overlap.contains(&following.base)))
    }
}
