//! Keeps the faults within what the cluster promises to survive, so that every lost record is a failure.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cluster::Layout;

pub struct LossBudget {
    layout: Layout,
    minimum: usize,
    /// The brokers that may have lost records, each with the latest time at which it may have.
    at_risk: BTreeMap<u8, Duration>,
    /// Only this controller's store is ever lost or damaged.
    damaged_controller: Option<u8>,
}

/// What a fault may cost a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// It may lose what it has not synced.
    Unsynced,
    /// It may lose anything, and notices that at its next start.
    Anything,
    /// It may lose anything, and nobody can say when it has noticed.
    Latent,
}

impl LossBudget {
    pub fn new(layout: Layout, minimum: usize) -> Self {
        Self { layout, minimum, at_risk: BTreeMap::new(), damaged_controller: None }
    }

    /// Counts a loss that may go on until `until`, or returns false if the promise does not cover it.
    pub fn spend(&mut self, node: u8, loss: Loss, until: Duration) -> bool {
        let hits_logs = self.layout.brokers.contains(&node);
        let hits_store = self.layout.controllers.contains(&node) && loss != Loss::Unsynced;
        if hits_logs && !self.at_risk.contains_key(&node) && self.at_risk.len() + 1 >= self.minimum {
            return false;
        }
        if hits_store && (self.layout.voters.len() < 3 || *self.damaged_controller.get_or_insert(node) != node) {
            return false;
        }
        if hits_logs {
            let latest = self.at_risk.entry(node).or_default();
            *latest = if loss == Loss::Latent { Duration::MAX } else { until.max(*latest) };
        }
        true
    }

    /// Frees the share of each broker that has since said, in a later process, that every ISR is full.
    pub fn release(&mut self, was_whole_after: impl Fn(u8, Duration) -> bool) {
        self.at_risk.retain(|&node, latest| !was_whole_after(node, *latest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_broker_fewer_than_the_minimum_may_lose_data_at_a_time() {
        let nodes = vec![1, 2, 3];
        let layout = Layout { brokers: nodes.clone(), controllers: nodes.clone(), voters: nodes };
        let mut budget = LossBudget::new(layout, 2);
        assert!(budget.spend(1, Loss::Anything, Duration::ZERO));
        assert!(!budget.spend(2, Loss::Unsynced, Duration::ZERO));
        budget.release(|_, _| true);
        assert!(!budget.spend(2, Loss::Anything, Duration::ZERO), "another controller has lost its store");
        assert!(budget.spend(2, Loss::Unsynced, Duration::ZERO));
    }
}
