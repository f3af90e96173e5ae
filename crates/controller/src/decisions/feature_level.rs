//! Raises the cluster's feature level once every node supports a higher one.

use std::collections::BTreeMap;

use highwater_metadata::{FeatureLevel, NodeId, Record};

use super::draft::Draft;

/// The highest level that each of the other voters supports.
pub struct VoterLevels(BTreeMap<NodeId, FeatureLevel>);

impl VoterLevels {
    pub fn new(others: impl Iterator<Item = NodeId>) -> Self {
        Self(others.map(|id| (id, FeatureLevel::INITIAL)).collect())
    }

    /// Returns whether that is news.
    pub fn set(&mut self, voter: NodeId, level: FeatureLevel) -> bool {
        self.0.get_mut(&voter).is_some_and(|known| std::mem::replace(known, level) != level)
    }

    /// Any voter may have been replaced by an older release while this one was not active.
    pub fn forget(&mut self) {
        self.0.values_mut().for_each(|level| *level = FeatureLevel::INITIAL);
    }
}

/// A registered broker counts even while it is down, since it may come back with the release that it had.
pub fn raise_if_supported(draft: &mut Draft<'_>, voters: &VoterLevels) {
    let image = draft.image();
    if image.feature_level >= FeatureLevel::LATEST || image.brokers.is_empty() {
        return;
    }
    let brokers = image.brokers.values().map(|broker| draft.health.feature_level(broker));
    let level = brokers.chain(voters.0.values().copied()).fold(FeatureLevel::LATEST, Ord::min);
    if level > image.feature_level {
        draft.push(Record::FeatureLevelRaised { level });
    }
}
