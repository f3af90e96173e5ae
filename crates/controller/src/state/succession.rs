//! Decides when the active controller gives way to a voter that the brokers can reach.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::{FeatureLevel, MonotonicTime, NodeId, Reason, millis};

use super::cluster_health::ClusterHealth;
use super::heartbeats::VoterReach;

/// Voters report with each answer to a Raft heartbeat, which is more often than this.
const REPORT_LIFETIME: Duration = Duration::from_secs(1);

/// The latest report of each other voter.
#[derive(Default)]
pub struct Succession(BTreeMap<NodeId, (VoterReach, MonotonicTime)>);

impl Succession {
    pub fn handle_report(&mut self, voter: NodeId, reach: VoterReach, now: MonotonicTime) {
        self.0.insert(voter, (reach, now));
    }

    /// Returns the voter that the most brokers reach, if those are more than reach this one. Each hand-over thus gains a
    /// broker, so the successor does not give way in turn.
    pub fn successor(&self, me: NodeId, health: ClusterHealth<'_>) -> Option<(NodeId, Reason)> {
        let ClusterHealth { image, heartbeats, settings, now } = health;
        let reports = self.0.iter().filter(|(_, (reach, at))| !reach.cut_off.is_empty() && now - *at < REPORT_LIFETIME);
        let unreached_for = |id: NodeId| Some(heartbeats.unreached_for(image.brokers.get(&id)?, now));
        let is_lost = |id: NodeId| unreached_for(id).is_some_and(|lasted| lasted >= settings.session_timeout(id) / 2);
        let count = |reach: &VoterReach| reach.reaching.iter().filter(|id| image.brokers.contains_key(id)).count();
        let (&voter, (reach, _)) = reports.min_by_key(|(_, (reach, _))| std::cmp::Reverse(count(reach)))?;
        let brokers: Vec<_> = reach.cut_off.iter().copied().filter(|&id| is_lost(id)).collect();
        let lasted = brokers.iter().filter_map(|&id| unreached_for(id)).min()?;
        let kept = image.brokers.keys().filter(|&&id| !is_lost(id)).count();
        (count(reach) > kept && image.feature_level >= FeatureLevel::GREY_FAILURES)
            .then(|| (voter, Reason::ControllerUnreachable { previous: me, brokers, millis: millis(lasted) }))
    }
}
