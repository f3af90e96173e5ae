//! Drains, rebalances and the removal of brokers.

use super::*;

const REBALANCE: MoveGoal = MoveGoal::Rebalance;

fn drain(broker: i32) -> MoveGoal {
    MoveGoal::Drain { broker: NodeId(broker) }
}

impl Cluster {
    /// Brokers in these racks, with ids from 1, at the latest feature level.
    pub(super) fn for_moves(racks: &[Option<String>]) -> Self {
        let mut cluster = Self::new(0);
        cluster.commit(vec![Record::FeatureLevelRaised { level: FeatureLevel::LATEST }]);
        for (id, rack) in (1..).zip(racks) {
            cluster.start_with(id, Start::Wiped, BrokerInfo { rack: rack.clone(), ..BrokerInfo::default() });
        }
        cluster
    }

    /// Topic `t` is placed on the first three brokers, and the others are empty.
    fn with_topic(brokers: i32, partitions: i32, replication_factor: i16) -> Self {
        let mut cluster = Self::for_moves(&[None, None, None]);
        succeeded(cluster.create_placed("t", partitions, replication_factor));
        (4..=brokers).for_each(|id| cluster.start(id, Start::Wiped));
        cluster
    }

    fn create_placed(&mut self, name: &str, partitions: i32, replication_factor: i16) -> Reply {
        let overrides = overrides(&[("min.insync.replicas", "2")]);
        let id = if name == "t" { TOPIC } else { TopicId(self.unique()) };
        let (partitions, replication_factor) = (Some(partitions), Some(replication_factor));
        let topic = NewTopic { id, partitions, replication_factor, overrides, ..self.topic(name) };
        self.create(topic)
    }

    pub(super) fn act(&mut self, goal: MoveGoal, action: MoveAction) -> Reply {
        let reply = self.admin(AdminRequest::Move { goal, action });
        self.poll();
        reply
    }

    pub(super) fn begin(&mut self, goal: MoveGoal) -> Reply {
        self.act(goal, MoveAction::Start { throttle: None })
    }

    /// Lets every live replica of a partition that has a leader catch up. Returns whether any did.
    fn catch_up(&mut self) -> bool {
        let mut proposals = BTreeMap::<NodeId, Vec<AlterPartition>>::new();
        for (id, partition) in self.image.partitions() {
            let missing = partition.replicas.iter().filter(|id| !partition.isr.contains(id));
            let joiner =
                |id: &NodeId| Some(IsrAddition { id: *id, epoch: self.image.active_epoch(*id)?, log_end: Offset(9) });
            let add: Vec<_> = missing.filter_map(joiner).collect();
            if let Some(leader) = partition.leader.filter(|_| !add.is_empty()) {
                let (leader_epoch, partition_epoch) = (partition.leader_epoch, partition.epoch);
                let proposal = AlterPartition { partition: id, leader_epoch, partition_epoch, add, remove: Vec::new() };
                proposals.entry(leader).or_default().push(proposal);
            }
        }
        let any = !proposals.is_empty();
        proposals.into_iter().for_each(|(leader, all)| succeeded(self.tell(leader.0, BrokerRequest::AlterIsr(all))));
        self.poll();
        any
    }

    pub(super) fn settle(&mut self) {
        let mut position = None;
        while position.replace(self.image.position) != Some(self.image.position) {
            self.catch_up();
        }
    }

    pub(super) fn operation(&self, goal: MoveGoal) -> &MoveOperation {
        self.image.move_operation(goal).unwrap()
    }

    fn holdings(&self) -> Vec<usize> {
        let held = |id| self.image.partitions().filter(|(_, partition)| partition.replicas.contains(id)).count();
        self.image.brokers.keys().map(held).collect()
    }

    fn leaderships(&self) -> Vec<usize> {
        let led = |id: &NodeId| self.image.partitions().filter(|(_, partition)| partition.leader == Some(*id)).count();
        self.image.brokers.keys().map(led).collect()
    }

    fn throttles(&self) -> Vec<Option<u64>> {
        self.image.partitions().filter_map(|(_, it)| Some(it.reassignment.as_ref()?.throttle)).collect()
    }

    fn summarized_events(&self, after: u64) -> Vec<String> {
        let events: Vec<_> = self.image.history.since(after).into_iter().cloned().collect();
        summarize(&events).iter().map(ToString::to_string).collect()
    }
}

#[test]
fn a_drain_moves_a_few_partitions_at_a_time_and_keeps_each_at_its_minimum() {
    let mut cluster = Cluster::with_topic(5, 30, 3);
    let before = cluster.image.history.latest();
    succeeded(cluster.begin(drain(3)));
    loop {
        assert!(cluster.throttles().len() <= 10);
        assert!(cluster.image.partitions().all(|(_, partition)| partition.isr.len() >= 3));
        if !cluster.catch_up() {
            break;
        }
    }
    assert_eq!(cluster.holdings(), [30, 30, 0, 15, 15]);
    assert_eq!(
        cluster.summarized_events(before),
        [
            "broker 3: draining 30 partitions, because an operator asked for it",
            "broker 3: drained, with 30 partitions moved, because nothing is left to move"
        ]
    );
}

#[test]
fn a_drained_broker_gets_no_replica_until_the_drain_is_undone() {
    let mut cluster = Cluster::with_topic(4, 1, 3);
    succeeded(cluster.begin(drain(4)));
    succeeded(cluster.create_placed("placed", 8, 3));
    assert_eq!(cluster.holdings()[3], 0);
    assert_eq!(refused(cluster.create_placed("wide", 1, 4)), RequestErrorKind::InvalidReplicationFactor);
    let assigned = NewTopic { assignment: vec![ids(&[4])], ..cluster.topic("assigned") };
    assert_eq!(refused(cluster.create(assigned.clone())), RequestErrorKind::InvalidAssignment);
    let onto_drained = AdminRequest::Reassign(vec![(PARTITION, Some(ids(&[1, 2, 4])))]);
    assert_eq!(refused(cluster.admin(onto_drained)), RequestErrorKind::InvalidAssignment);

    succeeded(cluster.act(drain(4), MoveAction::Cancel));
    succeeded(cluster.create(assigned));
}

#[test]
fn a_drain_is_refused_if_a_replication_factor_would_not_fit() {
    let mut cluster = Cluster::with_topic(3, 2, 3);
    assert_eq!(refused(cluster.act(drain(1), MoveAction::Plan)), RequestErrorKind::InvalidReplicationFactor);
    assert_eq!(refused(cluster.begin(drain(1))), RequestErrorKind::InvalidReplicationFactor);
    assert_eq!(refused(cluster.begin(drain(9))), RequestErrorKind::UnknownBroker);
    assert!(cluster.image.moves.is_empty());
}

#[test]
fn the_offsets_topic_shrinks_with_a_drain_and_grows_when_that_is_undone() {
    let mut cluster = Cluster::for_moves(&[None]);
    let offsets = NewTopic { partitions: Some(4), ..cluster.topic(OFFSETS_TOPIC) };
    succeeded(cluster.create(offsets));
    cluster.start(2, Start::Wiped);
    succeeded(cluster.begin(drain(1)));
    cluster.settle();
    assert_eq!(cluster.holdings(), [0, 4]);
    assert_eq!(refused(cluster.begin(drain(2))), RequestErrorKind::InvalidRequest);
    cluster.start(3, Start::Wiped);
    cluster.settle();
    assert_eq!(cluster.holdings(), [0, 4, 4]);
    succeeded(cluster.act(drain(1), MoveAction::Cancel));
    cluster.settle();
    assert_eq!(cluster.holdings(), [4, 4, 4]);
}

#[test]
fn a_dead_broker_is_drained_but_for_a_partition_that_only_it_has() {
    let mut cluster = Cluster::with_topic(4, 6, 3);
    let lone = NewTopic { assignment: vec![ids(&[3])], ..cluster.topic("lone") };
    succeeded(cluster.create(lone.clone()));
    cluster.kill(&[3]);
    succeeded(cluster.begin(drain(3)));
    cluster.settle();
    assert_eq!(cluster.holdings(), [6, 6, 1, 6]);
    assert!(cluster.operation(drain(3)).obstacle.as_ref().unwrap().contains("offline"));
    succeeded(cluster.admin(AdminRequest::DeleteTopics(vec![lone.id])));
    cluster.poll();
    assert_eq!(cluster.operation(drain(3)).state, MoveState::Done);
}

#[test]
fn a_drain_waits_for_a_restart_of_its_target_and_then_takes_another() {
    let mut cluster = Cluster::with_topic(5, 4, 3);
    succeeded(cluster.begin(drain(3)));
    cluster.kill(&[4]);
    cluster.wait(10_000);
    cluster.settle();
    assert_eq!(cluster.holdings(), [4, 4, 2, 2, 2]);
    assert!(cluster.operation(drain(3)).obstacle.as_ref().unwrap().starts_with("broker 4 is down"));
    cluster.wait(6000);
    cluster.settle();
    assert_eq!(cluster.holdings(), [4, 4, 0, 0, 4]);
}

#[test]
fn a_drain_takes_over_a_reassignment_that_waits_for_the_drained_broker() {
    let mut cluster = Cluster::with_topic(5, 1, 3);
    cluster.kill(&[4]);
    succeeded(cluster.admin(AdminRequest::Reassign(vec![(PARTITION, Some(ids(&[1, 2, 4])))])));
    succeeded(cluster.begin(drain(4)));
    cluster.settle();
    assert_eq!((cluster.holdings()[3], cluster.partition().replicas.len()), (0, 3));
    assert_eq!(cluster.operation(drain(4)).state, MoveState::Done);
}

#[test]
fn a_drain_leaves_a_target_whose_disk_stays_full_for_another() {
    let mut cluster = Cluster::with_topic(5, 1, 3);
    succeeded(cluster.begin(drain(3)));
    let target = |cluster: &Cluster| cluster.partition().adding().next().unwrap().0;
    let first = target(&cluster);
    cluster.fault(first, Some(Fault::DiskFull));
    cluster.wait(16_000);
    assert_ne!(target(&cluster), first);
    cluster.settle();
    assert_eq!(cluster.operation(drain(3)).state, MoveState::Done);
}

#[test]
fn a_cancelled_drain_keeps_the_replication_factor_that_an_operator_asked_for() {
    let mut cluster = Cluster::with_topic(4, 1, 2);
    let drained = cluster.partition().replicas[0].0;
    succeeded(cluster.admin(AdminRequest::Reassign(vec![(PARTITION, Some(ids(&[1, 2, 3])))])));
    succeeded(cluster.begin(drain(drained)));
    succeeded(cluster.act(drain(drained), MoveAction::Cancel));
    cluster.settle();
    assert_eq!(cluster.partition().replicas.len(), 3);
}

#[test]
fn a_drain_waits_for_no_rebalance_and_a_shared_move_has_the_lower_throttle() {
    let mut cluster = Cluster::with_topic(5, 20, 3);
    succeeded(cluster.act(REBALANCE, MoveAction::Start { throttle: Some(1) }));
    succeeded(cluster.begin(drain(1)));
    assert_eq!(cluster.throttles(), [None; 10]);

    let mut cluster = Cluster::with_topic(5, 1, 3);
    succeeded(cluster.begin(drain(1)));
    succeeded(cluster.act(drain(2), MoveAction::Start { throttle: Some(7) }));
    assert_eq!(cluster.throttles(), [Some(7)]);
}

#[test]
fn a_throttle_can_change_and_ends_with_the_moves_that_a_cancellation_takes_back() {
    let mut cluster = Cluster::with_topic(4, 8, 3);
    succeeded(cluster.act(drain(1), MoveAction::Start { throttle: Some(100) }));
    succeeded(cluster.begin(drain(1)));
    assert_eq!(cluster.throttles(), [Some(100); 5]);
    succeeded(cluster.act(drain(1), MoveAction::Start { throttle: Some(7) }));
    assert_eq!(cluster.throttles(), [Some(7); 5]);
    let cancel_one = AdminRequest::Reassign(vec![(PARTITION, None)]);
    assert_eq!(refused(cluster.admin(cancel_one)), RequestErrorKind::InvalidRequest);
    succeeded(cluster.act(drain(1), MoveAction::Cancel));
    assert_eq!((cluster.throttles(), cluster.holdings()), (vec![], vec![8, 8, 8, 0]));
}

#[test]
fn a_new_controller_finishes_a_rebalance_with_no_more_moves() {
    let mut cluster = Cluster::with_topic(5, 40, 3);
    let Reply::Planned(plan) = cluster.act(REBALANCE, MoveAction::Plan) else { panic!() };
    assert_eq!(plan.iter().flat_map(PartitionMove::added).count(), 48);
    let before = cluster.image.history.latest();
    succeeded(cluster.begin(REBALANCE));
    cluster.catch_up();
    cluster.controller_state.activate(2, Reason::Started, cluster.now);
    cluster.settle();
    assert_eq!((cluster.holdings(), cluster.leaderships()), (vec![24; 5], vec![8; 5]));
    assert_eq!(cluster.operation(REBALANCE).state, MoveState::Done);
    let copied = cluster.image.history.since(before).into_iter().map(|event| match &event.change {
        Change::Partition { before, after, .. } => after.replicas.len().saturating_sub(before.replicas.len()),
        _ => 0,
    });
    assert_eq!(copied.sum::<usize>(), 48);
}

#[test]
fn a_rebalance_gives_a_new_broker_its_share_of_each_topic() {
    let mut cluster = Cluster::with_topic(3, 48, 3);
    succeeded(cluster.create_placed("small", 4, 3));
    cluster.start(4, Start::Wiped);
    succeeded(cluster.begin(REBALANCE));
    cluster.settle();
    let small = cluster.image.topic_named("small").unwrap();
    assert!((2..=3).contains(&small.partitions.iter().filter(|it| it.replicas.contains(&NodeId(4))).count()));
}

#[test]
fn a_rebalance_waits_for_a_broker_that_is_down_until_that_is_drained() {
    let mut cluster = Cluster::with_topic(5, 20, 3);
    cluster.kill(&[2]);
    assert_eq!(refused(cluster.begin(REBALANCE)), RequestErrorKind::InvalidRequest);
    cluster.start(2, Start::Crashed);
    succeeded(cluster.begin(REBALANCE));
    cluster.kill(&[2]);
    cluster.settle();
    assert!(cluster.operation(REBALANCE).obstacle.as_ref().unwrap().starts_with("broker 2 is down"));
    succeeded(cluster.begin(drain(2)));
    cluster.settle();
    assert_eq!(cluster.holdings(), [15, 0, 15, 15, 15]);
    assert_eq!(cluster.operation(REBALANCE).state, MoveState::Done);
}

#[test]
fn only_a_stopped_and_empty_broker_is_removed_and_it_returns_with_a_higher_epoch() {
    let mut cluster = Cluster::with_topic(4, 1, 3);
    let remove = |cluster: &mut Cluster, id| cluster.admin(AdminRequest::UnregisterBroker(NodeId(id)));
    let epoch = cluster.broker(4).epoch;
    assert_eq!(refused(remove(&mut cluster, 4)), RequestErrorKind::InvalidRequest);
    cluster.kill(&[3, 4]);
    assert_eq!(refused(remove(&mut cluster, 3)), RequestErrorKind::InvalidRequest);
    succeeded(cluster.begin(drain(4)));
    succeeded(remove(&mut cluster, 4));
    assert_eq!(refused(remove(&mut cluster, 4)), RequestErrorKind::UnknownBroker);
    cluster.start(4, Start::Wiped);
    assert!(cluster.broker(4).epoch > epoch && !cluster.image.is_drained(NodeId(4)));
}

#[test]
fn nothing_is_drained_before_every_node_supports_it() {
    let mut cluster = Cluster::new(2);
    assert_eq!(refused(cluster.begin(drain(1))), RequestErrorKind::InvalidRequest);
}

#[test]
fn a_failure_is_one_summary_and_does_not_push_other_events_out_of_the_history() {
    let mut cluster = Cluster::with_topic(4, 1200, 3);
    let before = cluster.image.history.latest();
    cluster.alter_isr(&[], &[2]);
    cluster.alter_isr(&[2], &[]);
    for _ in 0..3 {
        cluster.kill(&[3]);
        cluster.start(3, Start::Crashed);
        cluster.settle();
    }
    let mut events = cluster.summarized_events(before);
    events.retain(|event| event.starts_with("t/") || event.contains("partitions changed"));
    assert_eq!(events.len(), 8, "{events:#?}");
    assert!(events[0].contains("broker 2 was 412 records behind"));
    let failure =
        "broker 3: 1200 partitions changed (400 with a new leader, 0 offline), because the process of broker 3";
    assert!(events[2].starts_with(failure), "{events:#?}");
    assert!(events[3].starts_with("broker 3: 1200 partitions") && events[3].ends_with("broker 3 caught up"));
}
