//! Limits what the faults may destroy, so that the checks know which losses to excuse.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::cluster::Layout;

pub struct LossBudget {
    layout: Layout,
    minimum: usize,
    losses: Losses,
    /// The brokers that may have lost records, each with the latest time at which it may have.
    at_risk: BTreeMap<u8, Duration>,
    /// The same for brokers whose reads fail. They may cut what they cannot read, but destroy no last copy by themselves.
    unreadable: BTreeMap<u8, Duration>,
    /// Only this controller's store is ever lost or damaged.
    damaged_controller: Option<u8>,
}

/// What the brokers of a run may lose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Losses {
    /// They lose only as much as the cluster promises to survive, so every lost record is a failure.
    WithinPromise,
    /// Any number of them lose their whole disk, and none loses a part of it. Only an unclean election may lose records.
    Disks,
    /// Any number of them lose their disk or their tail. Only an election that compares logs may lose records.
    DisksAndTails,
}

/// What a fault may cost a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// It may lose what it has not synced.
    Unsynced,
    /// It cannot read for a while.
    Reads,
    /// It loses its whole disk.
    Disk,
    /// It may lose any of its records, and notices that at its next start.
    Logs,
    /// It may lose any part of its controller's store, and notices that at its next start.
    Store,
    /// It may lose anything, and nobody can say when it has noticed.
    Latent,
}

impl LossBudget {
    pub fn new(layout: Layout, minimum: usize, losses: Losses) -> Self {
        Self {
            layout,
            minimum,
            losses,
            at_risk: BTreeMap::new(),
            unreadable: BTreeMap::new(),
            damaged_controller: None,
        }
    }

    /// Counts a loss that may go on until `until`, or returns false if the run does not allow it.
    pub fn spend(&mut self, node: u8, loss: Loss, until: Duration) -> bool {
        let hits_logs = self.layout.brokers.contains(&node) && loss != Loss::Store;
        let hits_store =
            self.layout.controllers.contains(&node) && !matches!(loss, Loss::Unsynced | Loss::Logs | Loss::Reads);
        let is_allowed = match self.losses {
            Losses::WithinPromise if loss == Loss::Reads && self.at_risk.is_empty() => true,
            Losses::WithinPromise => {
                BTreeSet::from_iter(self.at_risk.keys().chain(self.unreadable.keys()).chain([&node])).len()
                    < self.minimum
            }
            Losses::Disks => loss == Loss::Disk,
            // A follower cannot copy past damage of which no replica has a good copy.
            Losses::DisksAndTails => loss != Loss::Latent,
        };
        if hits_logs && !is_allowed {
            return false;
        }
        if hits_store && (self.layout.voters.len() < 3 || *self.damaged_controller.get_or_insert(node) != node) {
            return false;
        }
        if hits_logs {
            let brokers = if loss == Loss::Reads { &mut self.unreadable } else { &mut self.at_risk };
            let latest = brokers.entry(node).or_default();
            *latest = if loss == Loss::Latent { Duration::MAX } else { until.max(*latest) };
        }
        true
    }

    /// Frees the share of each broker that has since said, in a later process, that every ISR is full.
    pub fn release(&mut self, was_whole_after: impl Fn(u8, Duration) -> bool) {
        for brokers in [&mut self.at_risk, &mut self.unreadable] {
            brokers.retain(|&node, latest| !was_whole_after(node, *latest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_broker_fewer_than_the_minimum_may_lose_data_at_a_time() {
        let nodes = vec![1, 2, 3];
        let layout = Layout { brokers: nodes.clone(), controllers: nodes.clone(), voters: nodes };
        let mut budget = LossBudget::new(layout, 2, Losses::WithinPromise);
        assert!(budget.spend(1, Loss::Disk, Duration::ZERO));
        assert!(!budget.spend(2, Loss::Unsynced, Duration::ZERO));
        budget.release(|_, _| true);
        assert!(!budget.spend(2, Loss::Disk, Duration::ZERO), "another controller has lost its store");
        assert!(budget.spend(2, Loss::Unsynced, Duration::ZERO));
    }
}
