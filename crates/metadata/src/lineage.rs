//! Determines whether an image descends from one that a broker applied earlier.
//!
//! The position alone cannot tell, because a controller that has lost entries writes new ones at the same positions.
//! But such a controller first becomes active again, and that activation differs from the one that wrote the lost
//! entries.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{MetadataImage, MetadataOffset, Timestamp};

/// An entry of the controller's log, and the activation of a controller that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryId {
    pub position: MetadataOffset,
    pub term: u64,
    /// The time when that controller became active. A store that was rolled back may reuse a term.
    pub activated: Timestamp,
}

/// The last entry of each finished activation, oldest first and without gaps. The list reaches back at most
/// [`Self::CAPACITY`] activations, and not beyond a snapshot that was written without it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Lineage(Arc<VecDeque<EntryId>>);

/// How an image relates to an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descent {
    /// The image has applied exactly that entry.
    Includes,
    /// The image has not reached the entry's position. Either it lags, or the entry is lost.
    Behind,
    /// The image has passed the entry's position without that entry.
    Diverged,
    /// The image's lineage does not reach back to the entry.
    Unknown,
}

impl Lineage {
    pub const CAPACITY: usize = 1024;

    pub(crate) fn push(&mut self, last_entry: EntryId) {
        let ends = Arc::make_mut(&mut self.0);
        if ends.len() >= Self::CAPACITY {
            ends.pop_front();
        }
        ends.push_back(last_entry);
    }
}

impl MetadataImage {
    /// Returns the last entry that was applied, if there is one.
    pub fn entry_id(&self) -> Option<EntryId> {
        let controller = self.controller.as_ref()?;
        Some(EntryId { position: self.position, term: controller.term, activated: controller.cause.time })
    }

    pub fn descent_from(&self, entry: EntryId) -> Descent {
        let ends = self.lineage.0.iter().copied().chain(self.entry_id());
        let Some((earlier_activations, end)) = ends.enumerate().find(|(_, end)| end.position >= entry.position) else {
            return Descent::Behind;
        };
        if (end.term, end.activated) == (entry.term, entry.activated) {
            Descent::Includes
        } else if earlier_activations > 0 || end.term < entry.term {
            Descent::Diverged
        } else {
            // The start of the oldest activation is unknown, so the entry may lie before it.
            Descent::Unknown
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Entry, NodeId, Reason, Record};

    fn activate(image: &MetadataImage, position: u64, term: u64, time: i64) -> MetadataImage {
        let records = vec![Record::ControllerChanged { id: NodeId(1), term, reason: Reason::Started }];
        let mut image = image.clone();
        image.apply(MetadataOffset(position), &Entry { time: Timestamp(time), records });
        image
    }

    fn advance(image: &MetadataImage, position: u64) -> MetadataImage {
        let mut image = image.clone();
        image.apply(MetadataOffset(position), &Entry::default());
        image
    }

    fn descent(image: &MetadataImage, applied: &MetadataImage) -> Descent {
        image.descent_from(applied.entry_id().unwrap())
    }

    #[test]
    fn an_image_includes_its_ancestors_and_is_behind_its_descendants() {
        let mut images = vec![activate(&MetadataImage::default(), 2, 1, 100)];
        for step in 1..12 {
            let last = images.last().unwrap();
            let position = 2 + 2 * step;
            // Terms repeat, and the clock goes back.
            let next = if step % 3 == 0 {
                activate(last, position, 1 + step / 6, -(step as i64))
            } else {
                advance(last, position)
            };
            images.push(serde_json::from_str(&serde_json::to_string(&next).unwrap()).unwrap());
        }
        for image in &images {
            for applied in &images {
                let expected = if image.position >= applied.position { Descent::Includes } else { Descent::Behind };
                assert_eq!(descent(image, applied), expected);
            }
        }
    }

    #[test]
    fn a_restored_log_has_diverged_once_it_passes_the_lost_entries() {
        let backup = advance(&activate(&MetadataImage::default(), 2, 1, 100), 10);
        let restored = advance(&activate(&backup, 12, 2, 900), 50);
        let lost = [advance(&backup, 11), advance(&backup, 30), advance(&activate(&backup, 12, 2, 200), 30)];
        for applied in &lost {
            assert_eq!(descent(&restored, applied), Descent::Diverged);
        }
        assert_eq!(descent(&restored, &backup), Descent::Includes);
    }

    #[test]
    fn a_lineage_that_does_not_reach_back_raises_no_alarm() {
        let applied = activate(&MetadataImage::default(), 2, 1, 100);
        let later = activate(&applied, 4, 2, 200);
        let mut json = serde_json::to_value(&later).unwrap();
        json.as_object_mut().unwrap().remove("lineage").unwrap();
        let without: MetadataImage = serde_json::from_value(json).unwrap();
        assert_eq!(descent(&without, &applied), Descent::Unknown);
        assert_eq!(descent(&activate(&without, 6, 3, 300), &applied), Descent::Unknown);
        assert_eq!(descent(&activate(&without, 6, 3, 300), &later), Descent::Includes);

        let many = (0..Lineage::CAPACITY as u64).fold(later.clone(), |image, n| activate(&image, 6 + n, 3 + n, 0));
        assert_eq!((descent(&many, &applied), descent(&many, &later)), (Descent::Unknown, Descent::Includes));
    }
}
