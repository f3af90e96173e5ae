//! Partitions that are in the same state are decided and written once, with the same outcome as one by one.

use std::sync::Arc;

use super::*;

const PARTITIONS: usize = 600;

impl Cluster {
    /// Four brokers, and a topic `t` with many partitions of three replicas.
    fn with_large_topic(level: FeatureLevel) -> Self {
        let mut cluster = Self::new(4);
        cluster.commit(vec![Record::FeatureLevelRaised { level }]);
        let topic = cluster.topic("t");
        let partitions = Some(PARTITIONS as i32);
        succeeded(cluster.create(NewTopic { id: TOPIC, partitions, replication_factor: Some(3), ..topic }));
        cluster
    }

    /// Has each leader propose to add a broker to every ISR that lacks it. Each proposal is sent twice.
    fn rejoin(&mut self, joiner: i32) {
        for leader in 1..=4 {
            let led = self.image.partitions().filter(|(_, it)| it.leader == Some(NodeId(leader)));
            let lacking = led.filter(|(_, it)| it.replicas.contains(&NodeId(joiner)) && it.isr.len() < 3);
            let proposals = lacking.map(|(partition, state)| {
                let log_end = Offset(i64::from(partition.index % 5));
                let add = vec![IsrAddition { id: NodeId(joiner), epoch: self.broker(joiner).epoch, log_end }];
                let (leader_epoch, partition_epoch) = (state.leader_epoch, state.epoch);
                AlterPartition { partition, leader_epoch, partition_epoch, add, remove: Vec::new() }
            });
            let twice = proposals.flat_map(|proposal| [proposal.clone(), proposal]).collect();
            succeeded(self.tell(leader, BrokerRequest::AlterIsr(twice)));
        }
    }
}

fn distinct_states(image: &MetadataImage) -> usize {
    std::collections::BTreeSet::from_iter(image.partitions().map(|(_, state)| Arc::as_ptr(state))).len()
}

#[test]
fn a_failure_and_a_return_end_as_they_do_without_sharing() {
    let [plain, shared] = [FeatureLevel::OPERATIONS, FeatureLevel::SHARED_STATES].map(|level| {
        let mut cluster = Cluster::with_large_topic(level);
        let created = cluster.image.history.latest();
        cluster.kill(&[1]);
        cluster.start(1, Start::Crashed);
        cluster.rejoin(1);
        assert!(cluster.image.partitions().all(|(_, partition)| partition.isr.len() == 3));
        cluster.kill_in_turn(&[2, 3, 4]);
        let history = &cluster.image.history;
        let events: Vec<_> = history.since(created).into_iter().cloned().collect();
        (cluster.image.topics.clone(), history.totals(), events)
    });
    assert_eq!(plain, shared);
}

#[test]
fn a_fencing_is_one_entry_with_each_state_once() {
    let mut cluster = Cluster::with_large_topic(FeatureLevel::SHARED_STATES);
    let states = distinct_states(&cluster.image);
    assert!(states <= 4 * 3 * 2, "{states} states");
    let incarnation = cluster.set_beating(1, false);
    cluster.controller_state.process_gone(NodeId(1), incarnation, cluster.now);
    let records = cluster.controller_state.poll(&cluster.image, cluster.now, Timestamp(7));
    let [Record::BrokerChanged { .. }, Record::PartitionsChanged { changes, .. }] = &records[..] else {
        panic!("{records:?}")
    };
    assert!(changes.len() <= states);

    cluster.commit(records);
    assert!(cluster.image.partitions().all(|(_, partition)| !partition.isr.contains(&NodeId(1))));
    assert_eq!(distinct_states(&cluster.image), states);
    let json = cluster.image.to_json();
    assert_eq!(String::from_utf8_lossy(&json).matches("\"states\"").count(), 1);
    let restored = MetadataImage::from_json(&json).unwrap();
    assert_eq!((distinct_states(&restored), restored), (states, cluster.image));
}

#[test]
fn a_broker_whose_file_hangs_is_passed_over_for_that_partition_alone() {
    let mut cluster = Cluster::new(3);
    cluster.commit(vec![Record::FeatureLevelRaised { level: FeatureLevel::SHARED_STATES }]);
    let topic = NewTopic { id: TOPIC, assignment: vec![ids(&[1, 2, 3]); 3], ..cluster.topic("t") };
    succeeded(cluster.create(topic));
    for millis in (0..3000).step_by(250) {
        cluster.now = cluster.now + Duration::from_millis(250);
        for (process, _) in cluster.processes.values() {
            let partition = Some(PartitionId { index: 1, ..PARTITION });
            let wait = DiskWait { partition, operation: DiskOperation::Write, millis };
            let disk_waits = Vec::from_iter((process.id == NodeId(2)).then_some(wait));
            let health =
                BrokerHealth { lag_limit_ms: 30_000, runtime_progress: millis, disk_waits, ..Default::default() };
            let heartbeat = Heartbeat {
                id: process.id,
                incarnation: process.incarnation,
                applied: cluster.image.position,
                health: Some(health),
                ..Heartbeat::default()
            };
            cluster.controller_state.handle_heartbeat(&heartbeat, cluster.now);
        }
    }
    cluster.kill(&[1]);
    let leaders: Vec<_> = cluster.image.partitions().filter_map(|(_, partition)| partition.leader).collect();
    assert_eq!(leaders, ids(&[2, 3, 2]));
}
