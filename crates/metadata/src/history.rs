//! The bounded history of events that every image carries.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::event_summary::fold_oldest;
use crate::{Change, Event, Reason, SharedMap, Subject, Totals};

/// A category is compacted when it has more events than this.
const CATEGORY_LIMIT: usize = 2048;
/// Compaction keeps this many of the newest events, whatever their subject.
const RECENT: usize = 768;
/// Of the older events, compaction keeps this many for each topic, group or node.
const FAIR_SHARE: usize = 48;
/// Compaction keeps at most this many events in total.
const COMPACTED_LIMIT: usize = 1536;
/// Of the many partition events that one cause makes, compaction keeps at least this many of the newest.
const RECENT_DETAILS: usize = 512;

/// The latest events. Each category is bounded separately, and within one a busy topic or group evicts only its own
/// events. The partition events of one failure or drain give way to a summary before they evict any other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    latest: u64,
    #[serde(default)]
    totals: Totals,
    #[serde(rename = "shelves")]
    categories: BTreeMap<EventCategory, Events>,
}

/// Events by their sequence numbers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<Arc<Event>>", into = "Vec<Arc<Event>>")]
struct Events(SharedMap<u64, Arc<Event>>);

impl History {
    /// Returns the sequence number of the latest event, or 0.
    pub fn latest(&self) -> u64 {
        self.latest
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Returns the events after this sequence number that are still kept, oldest first.
    pub fn since(&self, sequence: u64) -> Vec<&Arc<Event>> {
        let newer = self.categories.values().flat_map(|events| events.0.range_from(Bound::Excluded(&sequence)));
        let mut events: Vec<_> = newer.map(|(_, event)| event).collect();
        events.sort_by_key(|event| event.sequence);
        events
    }

    /// Returns whether an event with the same subject, change and reason is still kept.
    pub(crate) fn has_same(&self, new: &Event) -> bool {
        let mut category =
            self.categories.get(&EventCategory::of(new)).into_iter().flat_map(|events| events.0.values());
        category.any(|old| old.subject == new.subject && old.change == new.change && old.reason == new.reason)
    }

    /// Adds the events and the counts of one entry.
    pub(crate) fn extend(&mut self, events: Vec<Event>, totals: Totals) {
        self.totals += totals;
        events.into_iter().for_each(|event| self.push(event));
    }

    fn push(&mut self, mut event: Event) {
        self.latest += 1;
        event.sequence = self.latest;
        let category = self.categories.entry(EventCategory::of(&event)).or_default();
        category.0.insert(event.sequence, Arc::new(event));
        if category.0.len() > CATEGORY_LIMIT {
            let folded = fold_oldest(&Vec::from(category.clone()), COMPACTED_LIMIT, RECENT_DETAILS);
            *category = if folded.len() > COMPACTED_LIMIT { compacted(&folded) } else { folded }.into();
        }
    }
}

impl From<Vec<Arc<Event>>> for Events {
    fn from(events: Vec<Arc<Event>>) -> Self {
        Self(events.into_iter().map(|event| (event.sequence, event)).collect())
    }
}

impl From<Events> for Vec<Arc<Event>> {
    fn from(events: Events) -> Self {
        events.0.values().cloned().collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum EventCategory {
    Nodes,
    Topics,
    Partitions,
    /// Events that lost, or may have lost, committed records.
    Losses,
    Groups,
    Transactions,
    /// Changes to ACLs and users.
    Access,
}

impl EventCategory {
    fn of(event: &Event) -> Self {
        match (&event.subject, &event.change) {
            (_, Change::Partition { election: Some(election), .. }) if election.is_unclean() => Self::Losses,
            (_, Change::Truncated { .. }) if event.cuts_committed_records() => Self::Losses,
            (_, Change::Repaired { .. }) => Self::Losses,
            (_, Change::TransactionAborted { .. }) if matches!(event.reason, Reason::UncleanElection { .. }) => {
                Self::Losses
            }
            (_, Change::TransactionAborted { .. }) | (Subject::Transaction { .. }, _) => Self::Transactions,
            (_, change) if change.is_of_access() => Self::Access,
            (Subject::Partition { .. }, _) | (_, Change::MorePartitions { .. }) => Self::Partitions,
            (Subject::Topic { .. }, _) => Self::Topics,
            (Subject::Group { .. }, _) => Self::Groups,
            (Subject::Cluster | Subject::Controller { .. } | Subject::Broker { .. }, _) => Self::Nodes,
        }
    }
}

fn compacted(category: &[Arc<Event>]) -> Vec<Arc<Event>> {
    let (older, recent) = category.split_at(category.len() - RECENT);
    let mut shares = BTreeMap::new();
    let within_share = older.iter().rev().filter(|event| {
        let share = shares.entry(event.subject.topic().ok_or(&event.subject)).or_insert(0);
        *share += 1;
        *share <= FAIR_SHARE
    });
    let mut kept: Vec<_> = within_share.take(COMPACTED_LIMIT - RECENT).cloned().collect();
    kept.reverse();
    kept.extend_from_slice(recent);
    kept
}
