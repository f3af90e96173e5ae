//! One run of a fault. It tells the state machine what the brokers would, and applies the records that come back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::protocol::{
    AlterPartition, BrokerRequest, Heartbeat, IsrAddition, Lag, LogEndAnswer, RegistrationRequest, Request,
};
use highwater_metadata::query::what_if::{Hypothesis, NodeFault, Situation};
use highwater_metadata::{
    BrokerHealth, DiskOperation, DiskWait, Fault, IncarnationId, LogEnd, MetadataImage, MonotonicTime, NodeId, Offset,
    PartitionId, PartitionRegistration, Reason, Record, Timestamp, millis,
};

use super::world::World;
use crate::state::{ControllerState, ControllerStateConfig};

/// This outlasts an election's wait for more answers.
const ELECTION_WAIT: Duration = Duration::from_secs(2);
/// The brokers claim this `replica.lag.time.max.ms`. It decides when a grey failure is acted on, and not how.
const LAG_LIMIT: Duration = Duration::from_secs(1);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const GREY_HEARTBEATS: u32 = 30;

/// One guess at each thing that the metadata does not show.
#[derive(Clone, Copy, Default)]
pub struct Assumptions {
    /// Every live replica joins the ISR before the fault.
    pub caught_up: bool,
    /// The quorum is lost before a stopping broker has handed over.
    pub no_handover: bool,
    /// The brokers that are down did not stop cleanly.
    pub crashed: bool,
    /// The unverified replicas know that they have lost records.
    pub lost_records: bool,
    /// This broker is back well before the others.
    pub first: Option<NodeId>,
}

pub struct Trial {
    pub image: MetadataImage,
    /// The partitions that had no leader in the middle of a restart.
    pub interrupted: BTreeSet<PartitionId>,
    state: ControllerState,
    now: MonotonicTime,
    /// The brokers that send heartbeats, and what they say of their health.
    heard: BTreeMap<NodeId, Option<BrokerHealth>>,
    assumptions: Assumptions,
}

impl Trial {
    pub fn run(situation: &Situation, hypothesis: &Hypothesis, after: &World<'_>, assumptions: &Assumptions) -> Self {
        let before = World::present(situation);
        let mut trial = Self::new(situation, &before, *assumptions);
        if assumptions.caught_up {
            trial.alter_isrs(|partition| (before.catching_up(partition).collect(), Vec::new()));
        }
        let stops = matches!(hypothesis.fault, NodeFault::Stop | NodeFault::Restart);
        let stopping = before.running.iter().copied().filter(|id| stops && hypothesis.nodes.contains(id));
        if before.can_decide && !assumptions.no_handover && stops {
            trial.end_processes(|id| before.running.contains(&id) && !hypothesis.nodes.contains(&id));
            let offline = trial.image.partitions().filter(|(_, partition)| partition.leader.is_none());
            trial.interrupted = offline.map(|(id, _)| id).collect();
        }
        if !after.can_decide {
            return trial;
        }
        let stopped_cleanly: BTreeSet<_> = stopping.collect();
        trial.end_processes(|id| after.heard.contains(&id) && !after.returning.contains(&id));
        let (first, others) = after.returning.iter().partition::<Vec<_>, _>(|id| Some(**id) == assumptions.first);
        for together in [first, others].into_iter().filter(|together| !together.is_empty()) {
            for &id in together {
                if hypothesis.fault != NodeFault::Resume {
                    trial.register(id, !assumptions.crashed || stopped_cleanly.contains(&id));
                }
                trial.heard.insert(id, None);
            }
            trial.settle();
        }
        match hypothesis.fault {
            NodeFault::DiskFull => trial.report_faults(hypothesis, &Fault::DiskFull),
            NodeFault::DiskError => trial.report_faults(hypothesis, &Fault::DiskFailed { error: String::new() }),
            NodeFault::DiskHang | NodeFault::Cut => trial.suffer_grey_failure(after),
            _ => {}
        }
        trial
    }

    fn new(situation: &Situation, before: &World<'_>, assumptions: Assumptions) -> Self {
        let image = MetadataImage::clone(&situation.image);
        let (node_id, term) = image.controller.as_ref().map(|it| (it.id, it.term)).unwrap_or_default();
        let config = ControllerStateConfig {
            node_id,
            cluster_id: image.cluster_id.clone().unwrap_or_default(),
            overrides: situation.controller_settings.clone(),
            voters: situation.voters.keys().copied().collect(),
        };
        let now = MonotonicTime::default();
        let mut state = ControllerState::new(config, now);
        state.activate(term, Reason::Started, now);
        let heard = before.running.iter().map(|id| (*id, None)).collect();
        let mut trial = Self { image, interrupted: BTreeSet::new(), state, now, heard, assumptions };
        trial.send_heartbeats();
        trial
    }

    /// Ends every broker's process but those that are kept. To the partitions, silence and a handover come to the same.
    fn end_processes(&mut self, is_kept: impl Fn(NodeId) -> bool) {
        self.heard.retain(|id, _| is_kept(*id));
        for broker in self.image.brokers.values().filter(|broker| !self.heard.contains_key(&broker.id)) {
            self.state.process_gone(broker.id, broker.incarnation, self.now);
        }
        self.settle();
    }

    fn register(&mut self, id: NodeId, is_clean: bool) {
        let previous = &self.image.brokers[&id];
        self.decide(Request::Register(RegistrationRequest {
            id,
            cluster_id: None,
            // A real process draws its id at random, and so never has this one.
            incarnation: IncarnationId::default(),
            storage: previous.storage,
            profile: previous.profile.clone(),
            stopped_cleanly: is_clean.then_some(previous.epoch),
            feature_level: self.image.feature_level,
        }));
    }

    /// Lets the controller act on what it knows, and hold the elections that compare logs. All logs are given the same
    /// end. Such an election lists those that it compared, and any of them might have won.
    fn settle(&mut self) {
        self.poll();
        let mut answers = BTreeMap::<NodeId, Vec<_>>::new();
        for (id, partition) in self.image.partitions().filter(|(_, partition)| partition.leader.is_none()) {
            for replica in partition.replicas.iter().filter(|replica| self.heard.contains_key(replica)) {
                answers.entry(*replica).or_default().push(LogEndAnswer {
                    partition: id,
                    leader_epoch: partition.leader_epoch,
                    end: LogEnd::default(),
                    has_lost_records: self.assumptions.lost_records,
                });
            }
        }
        if !answers.is_empty() {
            answers.into_iter().for_each(|(id, answers)| self.tell(id, BrokerRequest::LogEnds(answers)));
            self.now = self.now + ELECTION_WAIT;
            self.poll();
        }
    }

    fn report_faults(&mut self, hypothesis: &Hypothesis, fault: &Fault) {
        for &broker in &hypothesis.nodes {
            let held = self.image.partitions().filter(|(_, partition)| partition.replicas.contains(&broker));
            let faults = held.map(|(id, _)| (id, Some(fault.clone()))).collect();
            self.tell(broker, BrokerRequest::Faults(faults));
        }
    }

    /// The leaders drop the followers that keep them waiting, and the heartbeats tell of hung disks and silent peers.
    fn suffer_grey_failure(&mut self, world: &World<'_>) {
        let drop_late_followers = |partition: &PartitionRegistration| {
            let leader = partition.leader.filter(|&id| world.disk_fault(id).is_none());
            let is_late = |id: &NodeId| leader.is_some_and(|leader| !world.follows(*id, leader));
            (Vec::new(), partition.isr.iter().copied().filter(is_late).collect())
        };
        self.alter_isrs(drop_late_followers);
        // A report of good health would clear the mark of a disk that is stalled already.
        let faults = self.image.partitions().flat_map(|(_, partition)| &partition.faults);
        let stalled: BTreeSet<_> =
            faults.filter(|(_, fault)| matches!(fault, Fault::DiskStalled { .. })).map(|(id, _)| *id).collect();
        for count in 1..=GREY_HEARTBEATS {
            self.now = self.now + HEARTBEAT_INTERVAL;
            let lasted = millis(HEARTBEAT_INTERVAL * count);
            for (&id, health) in self.heard.iter_mut().filter(|(id, _)| !stalled.contains(id)) {
                let hangs = world.disk_fault(id).is_some();
                let wait = DiskWait { partition: None, operation: DiskOperation::Write, millis: lasted };
                let silent_peers = world.heard.iter().filter(|peer| world.is_cut(id, **peer));
                *health = Some(BrokerHealth {
                    lag_limit_ms: millis(LAG_LIMIT),
                    runtime_progress: lasted,
                    disk_waits: hangs.then_some(wait).into_iter().collect(),
                    disk_probe_ms: (!hangs).then_some(0),
                    silent_peers: silent_peers.map(|peer| (*peer, lasted)).collect(),
                    ..BrokerHealth::default()
                });
            }
            self.poll();
        }
        self.alter_isrs(drop_late_followers);
    }

    /// Has each leader propose the followers to add and those to remove.
    fn alter_isrs(&mut self, changes: impl Fn(&PartitionRegistration) -> (Vec<NodeId>, Vec<NodeId>)) {
        let mut proposals = BTreeMap::<NodeId, Vec<_>>::new();
        for (id, partition) in self.image.partitions() {
            let (add, remove) = changes(partition);
            let Some(leader) = partition.leader.filter(|_| !add.is_empty() || !remove.is_empty()) else { continue };
            let addition = |id| Some(IsrAddition { id, epoch: self.image.active_epoch(id)?, log_end: Offset(0) });
            proposals.entry(leader).or_default().push(AlterPartition {
                partition: id,
                leader_epoch: partition.leader_epoch,
                partition_epoch: partition.epoch,
                add: add.into_iter().filter_map(addition).collect(),
                remove: remove.into_iter().map(|id| (id, Lag::Silent { millis: millis(LAG_LIMIT) })).collect(),
            });
        }
        proposals.into_iter().for_each(|(id, proposals)| self.tell(id, BrokerRequest::AlterIsr(proposals)));
    }

    fn tell(&mut self, id: NodeId, request: BrokerRequest) {
        if let Some(epoch) = self.image.active_epoch(id) {
            self.decide(Request::Broker { id, epoch, request });
        }
    }

    fn decide(&mut self, request: Request) {
        let decision = self.state.decide(&self.image, request, self.now, Timestamp::default());
        self.apply(&decision.records);
    }

    fn poll(&mut self) {
        self.send_heartbeats();
        let records = self.state.poll(&self.image, self.now, Timestamp::default());
        self.apply(&records);
    }

    fn send_heartbeats(&mut self) {
        for (&id, health) in &self.heard {
            let heartbeat = Heartbeat {
                id,
                incarnation: self.image.brokers[&id].incarnation,
                applied: self.image.position,
                feature_level: self.image.feature_level,
                health: health.clone(),
                ..Heartbeat::default()
            };
            self.state.handle_heartbeat(&heartbeat, self.now);
        }
    }

    fn apply(&mut self, records: &[Record]) {
        records.iter().for_each(|record| self.image.apply_record(Timestamp::default(), record));
    }
}
