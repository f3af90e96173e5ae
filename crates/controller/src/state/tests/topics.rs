//! Creating and deleting topics, and where their replicas go.

use super::*;

impl Cluster {
    fn place(&mut self, name: &str, partitions: i32, replication_factor: i16) -> Reply {
        let topic = self.topic(name);
        self.create(NewTopic { partitions: Some(partitions), replication_factor: Some(replication_factor), ..topic })
    }

    /// Returns how many more the busiest broker has than the least busy: of preferred leaderships, and of replicas.
    fn imbalance(&self) -> [usize; 2] {
        [1, usize::MAX].map(|places| {
            let load = |id| {
                self.image.partitions().filter(|(_, it)| it.replicas.iter().take(places).any(|it| it == id)).count()
            };
            let loads: Vec<_> = self.image.brokers.keys().map(load).collect();
            loads.iter().max().unwrap() - loads.iter().min().unwrap()
        })
    }
}

#[test]
fn a_topic_is_spread_evenly() {
    for brokers in 1..=7 {
        for replication_factor in 1..=brokers.min(4) {
            let mut cluster = Cluster::new(brokers.into());
            succeeded(cluster.place("t", 6 * i32::from(brokers), replication_factor));
            let [leaders, replicas] = cluster.imbalance();
            assert!(leaders == 0 && replicas <= 2, "{leaders}, {replicas} with {replication_factor} of {brokers}");
        }
    }
}

#[test]
fn small_topics_are_spread_evenly_between_them() {
    for (partitions, replication_factor) in [(1, 1), (1, 2), (1, 3), (2, 2), (3, 3)] {
        let mut cluster = Cluster::new(5);
        (0..50).for_each(|index| succeeded(cluster.place(&format!("t{index}"), partitions, replication_factor)));
        let imbalance = cluster.imbalance();
        assert!(imbalance[0] <= 2 && imbalance[1] <= 3, "{imbalance:?} with {partitions} of {replication_factor}");
    }
}

#[test]
fn replicas_go_to_different_racks() {
    let mut cluster = Cluster::new(0);
    for id in 1..=6 {
        let profile = BrokerInfo { rack: Some(format!("rack {}", (id - 1) / 2)), ..BrokerInfo::default() };
        cluster.start_with(id, Start::Wiped, profile);
    }
    succeeded(cluster.place("t", 60, 3));
    for (_, partition) in cluster.image.partitions() {
        let mut racks: Vec<_> = partition.replicas.iter().map(|id| (id.0 - 1) / 2).collect();
        racks.sort_unstable();
        assert_eq!(racks, [0, 1, 2]);
    }
    assert_eq!(cluster.imbalance()[0], 0);
}

#[test]
fn a_fenced_broker_gets_replicas_only_where_there_is_no_other() {
    let mut cluster = Cluster::new(3);
    cluster.kill(&[1]);
    succeeded(cluster.place("two", 4, 2));
    assert!(cluster.image.partitions().all(|(_, partition)| !partition.replicas.contains(&NodeId(1))));
    succeeded(cluster.place("three", 4, 3));
    let three = &cluster.image.topic_named("three").unwrap().partitions;
    assert!(three.iter().all(|partition| partition.replicas[2] == NodeId(1) && partition.isr.len() == 2));
}

#[test]
fn bad_names_and_counts_get_kafkas_errors_and_leave_nothing() {
    use RequestErrorKind::*;
    let mut cluster = Cluster::configured(2, &[("max.partitions", "10")]);
    succeeded(cluster.place("a.b_c", 1, 1));
    let before = cluster.image.clone();
    for name in ["", ".", "..", "a/b", "ü", "a b", "a_b.c", &"x".repeat(250)] {
        assert_eq!(refused(cluster.place(name, 1, 1)), InvalidTopic, "{name}");
    }
    assert_eq!(refused(cluster.place("a.b_c", 1, 1)), TopicExists);
    for partitions in [0, -2, 10, i32::MAX] {
        assert_eq!(refused(cluster.place("t", partitions, 1)), InvalidPartitions);
    }
    for replication_factor in [0, -2, 3] {
        assert_eq!(refused(cluster.place("t", 1, replication_factor)), InvalidReplicationFactor);
    }
    for assignment in [vec![ids(&[1, 1])], vec![ids(&[7])], vec![ids(&[])], vec![ids(&[1]), ids(&[1, 2])]] {
        let topic = NewTopic { assignment, ..cluster.topic("t") };
        assert_eq!(refused(cluster.create(topic)), InvalidAssignment);
    }
    let both = NewTopic { assignment: vec![ids(&[1])], partitions: Some(1), ..cluster.topic("t") };
    assert_eq!(refused(cluster.create(both)), InvalidRequest);
    let unknown = NewTopic { overrides: overrides(&[("no.such", "1")]), ..cluster.topic("t") };
    assert_eq!(refused(cluster.create(unknown)), InvalidSetting);
    assert_eq!(cluster.image, before);
}

#[test]
fn a_name_collides_only_with_one_that_differs_in_nothing_but_dots_and_underscores() {
    let mut cluster = Cluster::new(1);
    for name in ["a.b_c", "a.b", "a_b.cd", "a_b.c.", "a-b.c", "._"] {
        succeeded(cluster.place(name, 1, 1));
    }
    for name in ["a.b.c", "a_b_c", "a_b", "a.b_cd", "a.b.c_", "__"] {
        assert_eq!(refused(cluster.place(name, 1, 1)), RequestErrorKind::InvalidTopic, "{name}");
    }
}

#[test]
fn placement_and_the_partition_limit_follow_deletions_and_moves_but_not_validations() {
    let mut cluster = Cluster::configured(2, &[("max.partitions", "4")]);
    let on_first = NewTopic { id: TOPIC, assignment: vec![ids(&[1])], ..cluster.topic("moved") };
    let deleted = NewTopic { assignment: vec![ids(&[1]); 3], ..cluster.topic("deleted") };
    succeeded(cluster.create(on_first));
    let request = AdminRequest::CreateTopics(vec![deleted.clone()]);
    succeeded(cluster.ask(Request::Admin { request, validate_only: true }));
    succeeded(cluster.create(deleted.clone()));
    assert_eq!(refused(cluster.place("fifth", 1, 1)), RequestErrorKind::InvalidPartitions);

    succeeded(cluster.admin(AdminRequest::DeleteTopics(vec![deleted.id])));
    succeeded(cluster.admin(AdminRequest::Reassign(vec![(PARTITION, Some(ids(&[2])))])));
    cluster.alter_isr(&[2], &[]);
    let leaders = ["a", "b", "c"].map(|name| {
        succeeded(cluster.place(name, 1, 1));
        cluster.image.topic_named(name).unwrap().partitions[0].replicas[0].0
    });
    assert_eq!(leaders, [1, 1, 2]);
}

#[test]
fn a_repeated_creation_succeeds_and_a_validation_creates_nothing() {
    let mut cluster = Cluster::new(1);
    let topic = cluster.topic("t");
    let created = Reply::Created(vec![Ok(CreatedTopic { id: topic.id, partitions: 1, replication_factor: 1 })]);
    let request = AdminRequest::CreateTopics(vec![topic.clone()]);
    assert_eq!(cluster.ask(Request::Admin { request, validate_only: true }), created);
    assert!(cluster.image.topics.is_empty());
    assert_eq!([cluster.create(topic.clone()), cluster.create(topic)], [created.clone(), created]);
}

#[test]
fn partitions_can_be_added_but_not_removed() {
    let mut cluster = Cluster::with_partition(&[1, 2], 2);
    let mut grow = |total, assignment| {
        cluster.admin(AdminRequest::CreatePartitions(vec![NewPartitions { topic: TOPIC, total, assignment }]))
    };
    assert_eq!(refused(grow(1, None)), RequestErrorKind::InvalidPartitions);
    assert_eq!(refused(grow(3, Some(vec![ids(&[1, 2])]))), RequestErrorKind::InvalidAssignment);
    assert_eq!(refused(grow(2, Some(vec![ids(&[1])]))), RequestErrorKind::InvalidAssignment);
    succeeded(grow(4, None));
    assert_eq!(cluster.image.partitions().filter(|(_, it)| it.isr.len() == 2 && it.min_isr == 2).count(), 4);
    assert_eq!(cluster.imbalance()[0], 0);
}

#[test]
fn deleting_a_topic_frees_its_name_unless_deletion_is_turned_off() {
    let mut cluster = Cluster::with_partition(&[1], 1);
    succeeded(cluster.admin(AdminRequest::DeleteTopics(vec![TOPIC])));
    assert_eq!(
        refused(cluster.admin(AdminRequest::DeleteTopics(vec![TOPIC]))),
        RequestErrorKind::UnknownTopicOrPartition
    );
    succeeded(cluster.place("t", 1, 1));
    let mut locked = Cluster::configured(1, &[("delete.topic.enable", "false")]);
    assert_eq!(refused(locked.admin(AdminRequest::DeleteTopics(vec![TOPIC]))), RequestErrorKind::DeletionDisabled);
}

#[test]
fn the_offsets_topic_starts_with_the_brokers_there_are_and_grows() {
    let mut cluster = Cluster::new(1);
    let topic = NewTopic { id: TOPIC, automatic: true, ..cluster.topic(OFFSETS_TOPIC) };
    succeeded(cluster.create(topic));
    assert_eq!(cluster.image.topics[&TOPIC].overrides["cleanup.policy"], "compact");
    for (id, replicas) in [(2, 2), (3, 3), (4, 3)] {
        cluster.start(id, Start::Wiped);
        assert_eq!(cluster.image.partitions().filter(|(_, it)| it.replicas.len() == replicas).count(), 50);
    }
    let preferred = |id| cluster.image.partitions().filter(|(_, it)| it.replicas[0] == NodeId(id)).count();
    assert!((1..=3).all(|id| (16..=18).contains(&preferred(id))));
    let more = AdminRequest::CreatePartitions(vec![NewPartitions { topic: TOPIC, total: 51, assignment: None }]);
    assert_eq!(refused(cluster.admin(more)), RequestErrorKind::InvalidRequest);
    cluster.alter_isr(&[2, 3], &[]);
    assert_eq!(cluster.partition().reassignment, None);
}
