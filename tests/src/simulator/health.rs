//! What a broker's shell notices of its disk and its peers, and says in its heartbeats.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::Heartbeat;
use highwater_metadata::{
    BrokerHealth, DiskOperation, DiskWait, FeatureLevel, MonotonicTime, NodeId, millis, suspect_after,
};

use super::agenda::Event;
use super::broker::TICK;
use super::controller::{VOTERS, voter_id};
use super::network::Host;
use super::world::{PARTITION, World};

#[derive(Default)]
pub struct Monitor {
    /// Since when the replica has waited for its disk.
    pub replica_waits_since: Option<MonotonicTime>,
    probe_waits_since: Option<MonotonicTime>,
    /// The longest wait for the disk, and when it was last under way.
    longest_wait: (Duration, MonotonicTime),
    peers_answered: BTreeMap<NodeId, MonotonicTime>,
    /// These times are on the world's clock, because heartbeats go on while the rest of a process stalls.
    voters_answered: [Option<Duration>; VOTERS],
}

/// Writes and fsyncs do not return until then.
#[derive(Clone, Copy, Default)]
pub struct Hang {
    pub until: Duration,
    /// Whether this hits the probe's file too, and not only the partition's.
    pub is_whole_disk: bool,
}

impl World {
    /// A heartbeat counts as answered when it is sent. That is taken back if its link was cut while it was under way.
    pub fn note_lost_heartbeat(&mut self, id: NodeId) {
        let previous = self.agenda.now().saturating_sub(TICK);
        let Some(process) = &mut self.brokers[id].process else { return };
        for (index, answered) in process.monitor.voters_answered.iter_mut().enumerate() {
            if !self.network.reaches(Host::Broker(id), Host::Voter(index)) {
                *answered = answered.map(|at| at.min(previous));
            }
        }
    }

    pub fn send_heartbeat(&mut self, id: NodeId) {
        let time = self.agenda.now();
        let is_linked =
            |other| self.network.reaches(Host::Broker(id), other) && self.network.reaches(other, Host::Broker(id));
        let answers = |peer: &NodeId| {
            self.brokers[*peer].running().is_some_and(|it| it.epoch.is_some()) && is_linked(Host::Broker(*peer))
        };
        let answering: Vec<_> = self.plan.broker_ids().filter(answers).collect();
        let linked_voters: Vec<_> = (0..VOTERS).map(|index| is_linked(Host::Voter(index))).collect();
        let broker = &mut self.brokers[id];
        let Some(process) = &mut broker.process else { return };
        let now = process.clock(time);
        let image = &self.quorum.images[process.applied];
        let incarnation = process.incarnation_id();
        let lag_limit = self.plan.lag_limit;
        let monitor = &mut process.monitor;

        if process.pause.is_none() {
            monitor.peers_answered.extend(answering.into_iter().map(|peer| (peer, now)));
        }
        let silence = |peer| now - monitor.peers_answered.get(&peer).copied().unwrap_or_default();
        let peers = self.plan.broker_ids().filter(|&peer| peer != id && image.active_epoch(peer).is_some());
        let silent_peers = peers.filter(|&peer| silence(peer) >= suspect_after(lag_limit));
        let silent_peers = silent_peers.map(|peer| (peer, millis(silence(peer)))).collect();

        let mut silent_voters = Vec::new();
        for (index, answered) in monitor.voters_answered.iter_mut().enumerate() {
            if time - *answered.get_or_insert(time) > TICK * 7 / 4 {
                silent_voters.push(voter_id(index));
            }
            if linked_voters[index] {
                *answered = Some(time);
            }
        }

        let probe_hangs = broker.hang.is_whole_disk && time < broker.hang.until;
        monitor.probe_waits_since = probe_hangs.then(|| monitor.probe_waits_since.unwrap_or(now));
        let waits = [(Some(PARTITION), monitor.replica_waits_since), (None, monitor.probe_waits_since)];
        let waits: Vec<_> =
            waits.into_iter().filter_map(|(partition, since)| Some((partition, now - since?))).collect();
        let (longest, at) = monitor.longest_wait;
        monitor.longest_wait = match waits.iter().map(|(_, waited)| *waited).max() {
            Some(waited) if waited >= longest || now - at > lag_limit => (waited, now),
            _ if now - at > lag_limit => (Duration::ZERO, now),
            _ => (longest, at),
        };
        let to_wait =
            |(partition, waited)| DiskWait { partition, operation: DiskOperation::Write, millis: millis(waited) };
        let health = BrokerHealth {
            lag_limit_ms: millis(lag_limit),
            runtime_progress: millis(now.0),
            metadata_progress: 0,
            disk_waits: waits.into_iter().map(to_wait).collect(),
            longest_disk_wait_ms: millis(monitor.longest_wait.0),
            disk_probe_ms: (!probe_hangs).then_some(1),
            silent_peers,
        };
        let heartbeat = Heartbeat {
            id,
            incarnation,
            applied: image.position,
            feature_level: FeatureLevel::LATEST,
            silent_voters,
            connect_ms: self.plan.latency_millis,
            health: Some(health),
        };
        let delay = self.network.delay(&mut self.agenda);
        self.agenda.after(delay, Event::Heartbeat(Box::new(heartbeat)));
    }
}
