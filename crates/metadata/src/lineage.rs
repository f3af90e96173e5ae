//! Determines whether an image descends from one that a broker applied earlier.
//!
//! The position alone cannot tell, because a controller that has lost entries writes new ones at the same positions.
//! But such a controller first becomes active again, and that activation differs from the one that wrote the lost
//! entries.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{MetadataOffset, Timestamp};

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

    /// Returns how an image with this lineage, whose last entry is `latest`, relates to `entry`.
    pub(crate) fn descent(&self, latest: Option<EntryId>, entry: EntryId) -> Descent {
        let ends = self.0.iter().copied().chain(latest);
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
