//! Reassignment and settings.

use super::*;

impl Cluster {
    fn reassign(&mut self, target: Option<&[i32]>) -> Reply {
        self.admin(AdminRequest::Reassign(vec![(PARTITION, target.map(ids))]))
    }
}

#[test]
fn a_reassignment_completes_only_with_every_target_in_sync() {
    let mut cluster = Cluster::with_partition(&[1, 2], 2);
    succeeded(cluster.reassign(Some(&[3, 4])));
    assert_eq!(cluster.partition().adding().collect::<Vec<_>>(), ids(&[3, 4]));
    assert_eq!(cluster.partition().removing().collect::<Vec<_>>(), ids(&[1, 2]));
    cluster.alter_isr(&[4], &[]);
    assert_eq!(cluster.standing(), "leader 1, isr 124");
    cluster.alter_isr(&[3], &[]);
    assert_eq!(cluster.standing(), "leader 3, isr 34");
    assert_eq!((&cluster.partition().replicas, &cluster.partition().reassignment), (&ids(&[3, 4]), &None));
}

#[test]
fn removing_a_follower_raises_the_leader_epoch_and_a_new_order_does_not() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 3);
    cluster.kill(&[3]);
    succeeded(cluster.reassign(Some(&[3, 2, 1])));
    assert_eq!((&cluster.partition().replicas, &cluster.partition().reassignment), (&ids(&[3, 2, 1]), &None));
    assert_eq!(cluster.partition().leader_epoch, LeaderEpoch(0));
    succeeded(cluster.reassign(Some(&[1, 2])));
    assert_eq!((cluster.standing().as_str(), cluster.partition().leader_epoch), ("leader 1, isr 12", LeaderEpoch(1)));
}

#[test]
fn new_replicas_raise_the_minimum_only_once_they_are_in_sync() {
    let mut cluster = Cluster::with_partition(&[1], 2);
    succeeded(cluster.reassign(Some(&[1, 2, 3])));
    assert!(cluster.partition().has_min_isr());
    cluster.alter_isr(&[2, 3], &[]);
    assert_eq!(cluster.partition().min_isr, 2);
}

#[test]
fn cancelling_goes_back_to_the_replicas_before_the_first_reassignment() {
    let mut cluster = Cluster::with_partition(&[1, 2], 2);
    assert_eq!(refused(cluster.reassign(None)), RequestErrorKind::NoReassignment);
    succeeded(cluster.reassign(Some(&[3])));
    succeeded(cluster.reassign(Some(&[4, 3])));
    cluster.alter_isr(&[3], &[]);
    succeeded(cluster.reassign(None));
    assert_eq!((cluster.standing().as_str(), &cluster.partition().replicas), ("leader 1, isr 12", &ids(&[1, 2])));
}

#[test]
fn cancelling_is_refused_while_committed_records_depend_on_a_new_replica() {
    let mut cluster = Cluster::with_partition(&[1, 2], 2);
    succeeded(cluster.reassign(Some(&[3, 4])));
    cluster.alter_isr(&[3], &[2]);
    assert_eq!(refused(cluster.reassign(None)), RequestErrorKind::InvalidAssignment);
}

#[test]
fn a_target_has_distinct_registered_brokers() {
    let mut cluster = Cluster::with_partition(&[1], 1);
    for target in [&[][..], &[1, 1], &[1, 9], &[-1]] {
        assert_eq!(refused(cluster.reassign(Some(target))), RequestErrorKind::InvalidAssignment);
    }
    let unknown = AdminRequest::Reassign(vec![(PartitionId { index: -1, ..PARTITION }, Some(ids(&[1])))]);
    assert_eq!(refused(cluster.admin(unknown)), RequestErrorKind::UnknownTopicOrPartition);
}

#[test]
fn an_invalid_setting_changes_nothing() {
    let mut cluster = Cluster::with_partition(&[1], 1);
    let before = cluster.image.clone();
    assert_eq!(refused(cluster.set(Some(TOPIC), "min.insync.replicas", "0")), RequestErrorKind::InvalidSetting);
    assert_eq!(refused(cluster.set(None, "node.id", "3")), RequestErrorKind::InvalidSetting);
    assert_eq!(cluster.image, before);
}

#[test]
fn replacing_settings_returns_the_rest_to_their_defaults() {
    let mut cluster = Cluster::with_partition(&[1, 2], 2);
    let edits = vec![("retention.ms".to_owned(), Edit::Set("5".to_owned()))];
    succeeded(cluster.admin(AdminRequest::AlterSettings(vec![SettingsChange {
        topic: Some(TOPIC),
        replace: true,
        edits,
    }])));
    assert_eq!(*cluster.image.topics[&TOPIC].overrides, overrides(&[("retention.ms", "5")]));
    assert_eq!(cluster.partition().min_isr, 1);
}

#[test]
fn an_image_survives_a_snapshot_with_its_history() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    succeeded(cluster.reassign(Some(&[4, 1])));
    cluster.kill_in_turn(&[3, 2, 1]);
    cluster.start(1, Start::Crashed);
    let json = serde_json::to_vec(&cluster.image).unwrap();
    assert_eq!(serde_json::from_slice::<MetadataImage>(&json).unwrap(), cluster.image);
}

#[test]
fn a_flapping_group_pushes_only_itself_out_of_the_history() {
    let mut cluster = Cluster::with_partition(&[1], 1);
    let earlier = cluster.image.history.since(0).len();
    let rebalance = |group: &str, generation| {
        let reason = Reason::MemberLeft { member: "m\n".into() };
        BrokerRequest::Report(vec![Report::Rebalanced { group: group.into(), generation, members: 1, reason }])
    };
    succeeded(cluster.tell(1, rebalance("quiet", 1)));
    (1..=2100).for_each(|generation| succeeded(cluster.tell(1, rebalance("busy", generation))));
    let events = cluster.image.history.since(0);
    assert!(events.len() < 2048);
    assert_eq!(
        events[earlier].to_string(),
        "group quiet: rebalanced to generation 1 with 1 member, because member m\\n left"
    );
    assert_eq!(cluster.image.history.since(cluster.image.history.latest() - 700).len(), 700);
}
