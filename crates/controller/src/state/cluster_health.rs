//! Compares the conditions of the brokers, to tell one that cannot serve from trouble that all of them share.

use std::collections::BTreeSet;
use std::time::Duration;

use highwater_metadata::display::Seconds;
use highwater_metadata::{
    BrokerState, Fault, FeatureLevel, MetadataImage, MonotonicTime, NodeId, PartitionId, PartitionRegistration, Reason,
    Suspicion, SuspicionKind, millis,
};

use super::broker_condition::BrokerCondition;
use super::heartbeats::HeartbeatTracker;
use super::settings::ControllerSettings;

/// At most this many suspicions of each kind go into each answer to a heartbeat.
const MAX_SUSPICIONS: usize = 32;

#[derive(Clone, Copy)]
pub struct ClusterHealth<'a> {
    pub image: &'a MetadataImage,
    pub heartbeats: &'a HeartbeatTracker,
    pub settings: &'a ControllerSettings,
    pub now: MonotonicTime,
}

impl<'a> ClusterHealth<'a> {
    /// Returns the condition of a broker that is active and sends heartbeats.
    pub fn condition(&self, id: NodeId) -> Option<&'a BrokerCondition> {
        let broker = self.image.brokers.get(&id).filter(|broker| broker.state == BrokerState::Active)?;
        let is_heard = self.now - self.heartbeats.last_heard(broker)? < self.settings.session_timeout(id) * 2 / 3;
        self.heartbeats
            .condition(broker)
            .filter(|_| is_heard && self.image.feature_level >= FeatureLevel::GREY_FAILURES)
    }

    pub fn conditions(&self) -> impl Iterator<Item = (NodeId, &'a BrokerCondition)> {
        self.image.brokers.keys().filter_map(|&id| Some((id, self.condition(id)?)))
    }

    /// Returns the reason to fence a broker that sends heartbeats but does not serve. That needs at least half of the
    /// active brokers to be well. Otherwise the cause is likely to be shared, and there is nowhere to go.
    pub fn fence_reason(&self, id: NodeId) -> Option<Reason> {
        let condition = self.condition(id)?;
        let session_timeout = self.settings.session_timeout(id);
        let (reason, _) = condition.troubles().find(|(reason, lasted)| match reason {
            Reason::Deaf { .. } => *lasted >= session_timeout,
            _ => *lasted >= condition.limit().max(session_timeout),
        })?;
        let active = self.image.brokers.values().filter(|broker| broker.state == BrokerState::Active).count();
        let well = self.conditions().filter(|(_, condition)| condition.is_settled()).count();
        (2 * well >= active).then_some(reason)
    }

    /// Returns for how long `peer` has not answered a broker, although both were well enough.
    pub fn silence(&self, of: &BrokerCondition, peer: NodeId) -> Duration {
        let silence = of.silence_of(peer);
        let peer = (!silence.is_zero()).then(|| self.condition(peer)).flatten();
        peer.map_or(Duration::ZERO, |peer| {
            silence.saturating_sub(peer.overdue_at(of.reported())).min(peer.well_for()).min(of.well_for())
        })
    }

    /// Returns whether there is a sign that the replica could not serve as the leader.
    pub fn is_doubtful(&self, replica: NodeId, id: PartitionId, partition: &PartitionRegistration) -> bool {
        self.condition(replica).is_some_and(|it| it.is_doubtful(id) || self.misses_followers(it, partition))
    }

    /// Like [`Self::is_doubtful`], but only for signs that have lasted.
    pub fn is_suspect(&self, replica: NodeId, id: PartitionId, partition: &PartitionRegistration) -> bool {
        self.condition(replica).is_some_and(|it| it.is_suspect(id) || self.misses_followers(it, partition))
    }

    /// Returns the partitions of which some replica waits for its own files.
    pub fn named_partitions(&self) -> BTreeSet<PartitionId> {
        self.conditions().flat_map(|(_, condition)| condition.disk_waits()).filter_map(|(id, ..)| id).collect()
    }

    /// Returns the replicas that may be in the ISR.
    pub fn live_replicas(&self, partition: &PartitionRegistration) -> impl Iterator<Item = NodeId> {
        let replicas = partition.replicas.iter().copied();
        replicas.filter(|&id| self.image.active_epoch(id).is_some() && partition.fault(id).is_none())
    }

    pub fn suspicions(&self) -> Vec<Suspicion> {
        let mut suspicions = Vec::new();
        let mut counts = [0; SuspicionKind::ALL.len()];
        for (broker, condition) in self.conditions() {
            let mut add = |kind: SuspicionKind, partition, peer, text: &dyn std::fmt::Display| {
                counts[kind as usize] += 1;
                if counts[kind as usize] <= MAX_SUSPICIONS {
                    suspicions.push(Suspicion { broker, kind, partition, peer, text: text.to_string() });
                }
            };
            for (reason, _) in condition.troubles() {
                let kind = match reason {
                    Reason::Deaf { .. } => SuspicionKind::Link,
                    Reason::RuntimeStalled { .. } => SuspicionKind::Runtime,
                    _ => SuspicionKind::Metadata,
                };
                add(kind, None, None, &reason);
            }
            // If the whole disk waits, that comes first and says it all.
            for (partition, operation, waited) in condition.disk_waits() {
                if waited >= condition.suspect_after() {
                    let fault = Fault::DiskStalled { operation, millis: millis(waited) };
                    add(SuspicionKind::Disk, partition, None, &Reason::Faulty { broker, fault });
                    if partition.is_none() {
                        break;
                    }
                }
            }
            for (peer, _) in condition.silent_peers() {
                let silence = self.silence(condition, peer);
                if silence >= condition.suspect_after() {
                    let waited = Seconds(millis(silence));
                    let text = format_args!("broker {broker} has not heard from broker {peer} for {waited}");
                    add(SuspicionKind::Link, None, Some(peer), &text);
                }
            }
        }
        suspicions
    }

    /// Returns whether a broker, as the leader, would have to wait for a member of the ISR or could not reach the minimum.
    fn misses_followers(&self, condition: &BrokerCondition, partition: &PartitionRegistration) -> bool {
        let is_cut = |id: &NodeId| {
            // The silence of a peer's earlier process says nothing about the link to this one.
            let age = self.condition(*id).map_or(Duration::MAX, |peer| peer.age_at(condition.reported()));
            self.silence(condition, *id) >= condition.suspect_after()
                || condition.silence_of(*id).min(age) >= condition.limit()
        };
        let live = || self.live_replicas(partition);
        partition.isr.iter().any(is_cut)
            || (live().any(|id| is_cut(&id)) && live().filter(|id| !is_cut(id)).count() < partition.min_isr.into())
    }
}
