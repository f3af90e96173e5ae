//! Counters of ISR changes and elections since the cluster was created, for metrics.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::{Election, PartitionChange, PartitionRegistration};

/// The counters are part of the image, so they are the same on every node and survive restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The number of times that a replica left an ISR.
    pub isr_shrinks: u64,
    /// The number of times that a replica joined an ISR.
    pub isr_expansions: u64,
    pub clean_elections: u64,
    pub unclean_elections: u64,
}

impl Totals {
    /// Counts a change that was made to this many `partitions`.
    pub(crate) fn of(before: &PartitionRegistration, change: &PartitionChange, partitions: usize) -> Self {
        let only_in = |one: &PartitionRegistration, other: &PartitionRegistration| {
            one.isr.iter().filter(|id| !other.isr.contains(id)).count()
        };
        let unclean = change.election.as_ref().map(Election::is_unclean);
        Self {
            isr_shrinks: (partitions * only_in(before, &change.state)) as u64,
            isr_expansions: (partitions * only_in(&change.state, before)) as u64,
            clean_elections: if unclean == Some(false) { partitions as u64 } else { 0 },
            unclean_elections: if unclean == Some(true) { partitions as u64 } else { 0 },
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.isr_shrinks += more.isr_shrinks;
        self.isr_expansions += more.isr_expansions;
        self.clean_elections += more.clean_elections;
        self.unclean_elections += more.unclean_elections;
    }
}
