//! Tests of the controller's state machine, whose records are committed at once.

mod access;
mod admin;
mod elections;
mod feature_level;
mod grey_failures;
mod heartbeats;
mod isr;
mod move_plans;
mod moves;
mod shared_states;
mod topics;

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::*;
use highwater_metadata::*;
use uuid::Uuid;

use super::{ControllerState, ControllerStateConfig};

const STEP: Duration = Duration::from_millis(50);
const OTHER_VOTER: NodeId = NodeId(101);
const TOPIC: TopicId = TopicId(Uuid::from_u128(1));
const PARTITION: PartitionId = PartitionId { topic: TOPIC, index: 0 };

/// A controller and the processes of some brokers. Most tests have one partition, `t/0`.
struct Cluster {
    controller_state: ControllerState,
    image: MetadataImage,
    now: MonotonicTime,
    /// Each broker's latest process, and whether it sends heartbeats.
    processes: BTreeMap<i32, (RegistrationRequest, bool)>,
    serial: u128,
}

#[derive(Clone, Copy)]
enum Start {
    Clean,
    Crashed,
    Wiped,
}

fn ids(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

fn overrides(pairs: &[(&str, &str)]) -> ConfigMap {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn controller_state(settings: &[(&str, &str)], now: MonotonicTime) -> ControllerState {
    ControllerState::new(
        ControllerStateConfig {
            node_id: NodeId(100),
            cluster_id: "c".into(),
            overrides: overrides(settings),
            voters: vec![NodeId(100), OTHER_VOTER],
        },
        now,
    )
}

fn refused(reply: Reply) -> RequestErrorKind {
    match reply {
        Reply::Refused(refusal) => refusal.kind,
        Reply::Results(mut results) => results.remove(0).unwrap_err().kind,
        Reply::Created(mut results) => results.remove(0).unwrap_err().kind,
        other => panic!("{other:?} is no refusal"),
    }
}

fn succeeded(reply: Reply) {
    match reply {
        Reply::Results(results) => results.into_iter().for_each(Result::unwrap),
        Reply::Created(results) => results.into_iter().for_each(|result| _ = result.unwrap()),
        other => assert_eq!(other, Reply::Done),
    }
}

impl Cluster {
    fn new(brokers: i32) -> Self {
        Self::configured(brokers, &[])
    }

    fn configured(brokers: i32, settings: &[(&str, &str)]) -> Self {
        let now = MonotonicTime::default();
        let controller_state = controller_state(settings, now);
        let image = MetadataImage::default();
        let mut cluster = Self { controller_state, image, now, processes: BTreeMap::new(), serial: 1 };
        cluster.controller_state.activate(1, Reason::Started, now);
        (1..=brokers).for_each(|id| cluster.start(id, Start::Wiped));
        cluster
    }

    /// Four brokers, and `t/0` on these.
    fn with_partition(replicas: &[i32], min_isr: u16) -> Self {
        let mut cluster = Self::new(4);
        let overrides = overrides(&[("min.insync.replicas", &min_isr.to_string())]);
        let topic = NewTopic { id: TOPIC, assignment: vec![ids(replicas)], overrides, ..cluster.topic("t") };
        succeeded(cluster.create(topic));
        cluster
    }

    fn unique(&mut self) -> Uuid {
        self.serial += 1;
        Uuid::from_u128(self.serial)
    }

    fn commit(&mut self, records: Vec<Record>) {
        if !records.is_empty() {
            let json = serde_json::to_vec(&Entry { time: Timestamp(7), records }).unwrap();
            self.image.apply(MetadataOffset(self.image.position.0 + 1), &serde_json::from_slice(&json).unwrap());
        }
    }

    fn ask(&mut self, request: Request) -> Reply {
        let decision = self.controller_state.decide(&self.image, request, self.now, Timestamp(7));
        self.commit(decision.records);
        decision.reply
    }

    fn poll(&mut self) {
        let records = self.controller_state.poll(&self.image, self.now, Timestamp(7));
        self.commit(records);
    }

    fn beat(&mut self) {
        for (process, _) in self.processes.values().filter(|(_, beats)| *beats) {
            let heartbeat = Heartbeat {
                id: process.id,
                incarnation: process.incarnation,
                applied: self.image.position,
                feature_level: process.feature_level,
                ..Heartbeat::default()
            };
            self.controller_state.handle_heartbeat(&heartbeat, self.now);
        }
        self.poll();
    }

    fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.now < end {
            self.now = self.now + STEP;
            self.beat();
        }
    }

    /// Returns a new process for this broker, which has not registered yet.
    fn process(&mut self, id: i32, how: Start) -> RegistrationRequest {
        let previous = self.image.brokers.get(&NodeId(id)).cloned().filter(|_| !matches!(how, Start::Wiped));
        RegistrationRequest {
            id: NodeId(id),
            cluster_id: None,
            incarnation: IncarnationId(self.unique()),
            storage: previous.as_ref().map_or(StorageId(self.unique()), |broker| broker.storage),
            profile: BrokerInfo::default(),
            stopped_cleanly: previous.filter(|_| matches!(how, Start::Clean)).map(|broker| broker.epoch),
            feature_level: self.image.feature_level,
        }
    }

    fn register(&mut self, process: RegistrationRequest) -> Reply {
        self.processes.insert(process.id.0, (process.clone(), true));
        self.ask(Request::Register(process))
    }

    fn start_with(&mut self, id: i32, how: Start, profile: BrokerInfo) {
        let process = RegistrationRequest { profile, ..self.process(id, how) };
        assert!(matches!(self.register(process), Reply::Registered(_)));
        self.beat();
    }

    fn start(&mut self, id: i32, how: Start) {
        self.start_with(id, how, BrokerInfo::default());
    }

    fn set_beating(&mut self, id: i32, beats: bool) -> IncarnationId {
        let process = self.processes.get_mut(&id).unwrap();
        process.1 = beats;
        process.0.incarnation
    }

    /// Ends these brokers' processes at the same moment.
    fn kill(&mut self, brokers: &[i32]) {
        for &id in brokers {
            let incarnation = self.set_beating(id, false);
            self.controller_state.process_gone(NodeId(id), incarnation, self.now);
        }
        self.poll();
    }

    fn kill_in_turn(&mut self, brokers: &[i32]) {
        brokers.iter().for_each(|id| self.kill(&[*id]));
    }

    /// Resumes a process whose session had expired.
    fn resume(&mut self, id: i32) {
        self.set_beating(id, true);
        self.beat();
    }

    /// Kills every process, and activates a new controller that has only the image.
    fn restart_controller_after_blackout(&mut self) {
        self.processes.values_mut().for_each(|(_, beats)| *beats = false);
        self.controller_state = controller_state(&[], self.now);
        self.controller_state.activate(2, Reason::Started, self.now);
        self.poll();
    }

    fn broker(&self, id: i32) -> &BrokerRegistration {
        &self.image.brokers[&NodeId(id)]
    }

    fn tell(&mut self, id: i32, request: BrokerRequest) -> Reply {
        self.ask(Request::Broker { id: NodeId(id), epoch: self.broker(id).epoch, request })
    }

    fn admin(&mut self, request: AdminRequest) -> Reply {
        self.ask(Request::Admin { request, validate_only: false })
    }

    fn topic(&mut self, name: &str) -> NewTopic {
        NewTopic {
            id: TopicId(self.unique()),
            name: name.into(),
            partitions: None,
            replication_factor: None,
            assignment: Vec::new(),
            overrides: ConfigMap::new(),
            automatic: false,
        }
    }

    fn create(&mut self, topic: NewTopic) -> Reply {
        self.admin(AdminRequest::CreateTopics(vec![topic]))
    }

    fn set(&mut self, topic: Option<TopicId>, name: &str, value: &str) -> Reply {
        let edits = vec![(name.to_owned(), Edit::Set(value.to_owned()))];
        self.admin(AdminRequest::AlterSettings(vec![SettingsChange { topic, replace: false, edits }]))
    }

    fn elect(&mut self, kind: ElectionKind) -> Reply {
        self.admin(AdminRequest::Elect { kind, partitions: vec![PARTITION] })
    }

    fn partition(&self) -> &PartitionRegistration {
        self.image.partition(PARTITION).unwrap()
    }

    /// Returns the leader and every set that is not empty.
    fn standing(&self) -> String {
        let partition = self.partition();
        let mut words = vec![partition.leader.map_or("offline".to_owned(), |id| format!("leader {id}"))];
        for (name, set) in
            [("isr", &partition.isr), ("eligible", &partition.eligible), ("unverified", &partition.unverified)]
        {
            let mut members: Vec<_> = set.iter().map(NodeId::to_string).collect();
            members.sort();
            words.extend((!set.is_empty()).then(|| format!("{name} {}", members.concat())));
        }
        words.join(", ")
    }

    fn proposal(&self, add: &[i32], remove: &[i32]) -> AlterPartition {
        let joiner = |id: &i32| IsrAddition { id: NodeId(*id), epoch: self.broker(*id).epoch, log_end: Offset(9) };
        AlterPartition {
            partition: PARTITION,
            leader_epoch: self.partition().leader_epoch,
            partition_epoch: self.partition().epoch,
            add: add.iter().map(joiner).collect(),
            remove: remove.iter().map(|id| (NodeId(*id), Lag::Behind { records: 412, millis: 5000 })).collect(),
        }
    }

    fn propose(&mut self, proposal: AlterPartition) {
        succeeded(self.tell(self.partition().leader.unwrap().0, BrokerRequest::AlterIsr(vec![proposal])));
    }

    fn alter_isr(&mut self, add: &[i32], remove: &[i32]) {
        self.propose(self.proposal(add, remove));
    }

    fn answer(&mut self, id: i32, epoch: i32, offset: i64) {
        let end = LogEnd { epoch: Some(LeaderEpoch(epoch)), offset: Offset(offset) };
        let answer = LogEndAnswer {
            partition: PARTITION,
            leader_epoch: self.partition().leader_epoch,
            end,
            has_lost_records: false,
        };
        succeeded(self.tell(id, BrokerRequest::LogEnds(vec![answer])));
    }

    fn fault(&mut self, id: i32, fault: Option<Fault>) {
        succeeded(self.tell(id, BrokerRequest::Faults(vec![(PARTITION, fault)])));
    }

    fn last_event(&self) -> String {
        self.image.history.since(0).last().unwrap().to_string()
    }
}
