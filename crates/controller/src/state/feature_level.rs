//! Raises the cluster's feature level once every node supports a higher one.

use std::collections::BTreeMap;

use highwater_metadata::{FeatureLevel, NodeId, Record};

use super::builder::DecisionBuilder;

/// The highest level that each of the other voters supports.
pub struct VoterLevels(BTreeMap<NodeId, FeatureLevel>);

impl VoterLevels {
    pub fn new(others: impl Iterator<Item = NodeId>) -> Self {
        Self(others.map(|id| (id, FeatureLevel::INITIAL)).collect())
    }

    /// Replaces the voters, and keeps the levels of those that stay.
    pub fn set_voters(&mut self, others: impl Iterator<Item = NodeId>) {
        self.0 = others.map(|id| (id, self.0.get(&id).copied().unwrap_or_default())).collect();
    }

    /// Records a voter's level, and returns whether it changed.
    pub fn set(&mut self, voter: NodeId, level: FeatureLevel) -> bool {
        self.0.get_mut(&voter).is_some_and(|known| std::mem::replace(known, level) != level)
    }

    /// Resets the levels, because any voter may be downgraded while this one is not active.
    pub fn reset(&mut self) {
        self.0.values_mut().for_each(|level| *level = FeatureLevel::INITIAL);
    }
}

/// Raises the level to the highest that every node supports. A registered broker counts even while it is down, because
/// it may come back with the same release.
pub fn raise_if_supported(builder: &mut DecisionBuilder<'_>, voters: &VoterLevels) {
    let image = builder.image();
    if image.feature_level >= FeatureLevel::LATEST || image.brokers.is_empty() {
        return;
    }
    let brokers = image.brokers.values().map(|broker| builder.heartbeats.feature_level(broker));
    let level = brokers.chain(voters.0.values().copied()).fold(FeatureLevel::LATEST, Ord::min);
    if level > image.feature_level {
        builder.push(Record::FeatureLevelRaised { level });
    }
}
