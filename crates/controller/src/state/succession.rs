//! Decides when the active controller gives way to a voter that the brokers can reach.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::{FeatureLevel, MonotonicTime, NodeId, Reason, millis};

use super::cluster_health::ClusterHealth;

/// Voters report with each answer to a Raft heartbeat, which is more often than this.
const REPORT_LIFETIME: Duration = Duration::from_secs(1);

/// For each other voter, the brokers that reach it and tell it that this voter does not answer.
#[derive(Default)]
pub struct Succession(BTreeMap<NodeId, (Vec<NodeId>, MonotonicTime)>);

impl Succession {
    pub fn handle_report(&mut self, voter: NodeId, brokers: Vec<NodeId>, now: MonotonicTime) {
        self.0.insert(voter, (brokers, now));
    }

    /// Returns the voter that would gain the most brokers, if those are more than all that reach this one. The
    /// successor then has more brokers than it can have lost, so it does not give way in turn.
    pub fn successor(&self, me: NodeId, health: ClusterHealth<'_>) -> Option<(NodeId, Reason)> {
        let ClusterHealth { image, heartbeats, settings, now } = health;
        let reports = self.0.iter().filter(|(_, (brokers, at))| !brokers.is_empty() && now - *at < REPORT_LIFETIME);
        let unreached_for = |id: NodeId| Some(heartbeats.unreached_for(image.brokers.get(&id)?, now));
        let is_lost = |id: NodeId| unreached_for(id).is_some_and(|lasted| lasted >= settings.session_timeout(id) / 2);
        let gains = reports.map(|(voter, (brokers, _))| {
            (*voter, brokers.iter().copied().filter(|&id| is_lost(id)).collect::<Vec<_>>())
        });
        let (voter, brokers) = gains.min_by_key(|(_, brokers)| std::cmp::Reverse(brokers.len()))?;
        let kept = image.brokers.keys().filter(|&&id| !is_lost(id)).count();
        let lasted = brokers.iter().filter_map(|&id| unreached_for(id)).min()?;
        (brokers.len() > kept && image.feature_level >= FeatureLevel::GREY_FAILURES)
            .then(|| (voter, Reason::ControllerUnreachable { previous: me, brokers, millis: millis(lasted) }))
    }
}
