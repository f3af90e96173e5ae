//! ISR changes, and the sets that replicas leave it for.

use super::*;

#[test]
fn a_removal_carries_the_leaders_evidence() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.alter_isr(&[], &[3]);
    assert_eq!(cluster.last_event(), "t/0: ISR [1, 2, 3] -> [1, 2], because broker 3 was 412 records behind for 5.0 s");
    cluster.alter_isr(&[3], &[]);
    assert_eq!((cluster.partition().leader_epoch, &cluster.partition().story), (LeaderEpoch(0), &None));
}

#[test]
fn a_proposal_counts_only_from_the_leader_with_both_epochs_current() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 1);
    let proposal = cluster.proposal(&[], &[3]);
    cluster.propose(AlterPartition { leader_epoch: LeaderEpoch(1), ..proposal.clone() });
    succeeded(cluster.tell(2, BrokerRequest::AlterIsr(vec![proposal.clone()])));
    assert_eq!(cluster.standing(), "leader 1, isr 123");
    cluster.propose(proposal.clone());
    cluster.alter_isr(&[3], &[]);
    cluster.propose(proposal);
    assert_eq!(cluster.standing(), "leader 1, isr 123");
}

#[test]
fn a_joiner_that_is_fenced_stopping_restarted_or_faulty_is_turned_down_and_the_epoch_still_moves() {
    let mishaps: [fn(&mut Cluster); 4] = [
        |cluster| cluster.kill(&[2]),
        |cluster| succeeded(cluster.tell(2, BrokerRequest::Stop)),
        |cluster| cluster.start(2, Start::Crashed),
        |cluster| cluster.fault(2, Some(Fault::DiskFull)),
    ];
    for mishap in mishaps {
        let mut cluster = Cluster::with_partition(&[1, 2], 1);
        cluster.alter_isr(&[], &[2]);
        let proposal = cluster.proposal(&[2], &[]);
        mishap(&mut cluster);
        let partition_epoch = cluster.partition().epoch;
        cluster.propose(AlterPartition { partition_epoch, ..proposal });
        assert_eq!(
            (cluster.standing().as_str(), cluster.partition().epoch),
            ("leader 1, isr 1", partition_epoch.next())
        );
    }
}

#[test]
fn replicas_stay_eligible_only_while_the_isr_is_too_small() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.alter_isr(&[], &[3]);
    assert_eq!(cluster.standing(), "leader 1, isr 12");
    cluster.alter_isr(&[], &[2]);
    assert_eq!(cluster.standing(), "leader 1, isr 1, eligible 2");
    cluster.alter_isr(&[3], &[]);
    assert_eq!(cluster.standing(), "leader 1, isr 13");
}

#[test]
fn an_unclean_restart_makes_a_candidate_unverified_and_new_storage_makes_it_nothing() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 3);
    cluster.kill_in_turn(&[3]);
    cluster.start(3, Start::Clean);
    assert_eq!(cluster.standing(), "leader 1, isr 12, eligible 3");
    cluster.start(3, Start::Crashed);
    cluster.start(2, Start::Crashed);
    assert_eq!(cluster.standing(), "leader 1, isr 1, unverified 23");
    cluster.kill(&[2]);
    cluster.start(2, Start::Wiped);
    assert_eq!(cluster.standing(), "leader 1, isr 1, unverified 3");
}

#[test]
fn a_marker_for_an_earlier_registration_is_no_clean_stop() {
    let mut cluster = Cluster::with_partition(&[1], 1);
    let restored_from_backup = cluster.process(1, Start::Clean);
    cluster.start(1, Start::Clean);
    cluster.register(restored_from_backup);
    assert_eq!(cluster.standing(), "offline, unverified 1");
}

#[test]
fn the_minimum_follows_the_setting_at_once_and_is_capped_at_the_replica_count() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 5);
    assert_eq!(cluster.partition().min_isr, 3);
    cluster.alter_isr(&[], &[3]);
    succeeded(cluster.set(Some(TOPIC), "min.insync.replicas", "2"));
    assert_eq!(
        cluster.last_event(),
        "t/0: eligible [3] -> [], minimum ISR 3 -> 2, because min.insync.replicas is now 2"
    );
}

#[test]
fn a_default_comes_from_the_run_time_setting_or_else_the_safest_configuration() {
    let mut cluster = Cluster::configured(3, &[("min.insync.replicas", "2")]);
    let topic = NewTopic { id: TOPIC, replication_factor: Some(3), ..cluster.topic("t") };
    succeeded(cluster.create(topic));
    for (id, value, effective) in [(4, "1", 2), (5, "3", 3)] {
        let overrides = overrides(&[("min.insync.replicas", value)]);
        cluster.start_with(id, Start::Wiped, BrokerInfo { overrides, ..BrokerInfo::default() });
        assert_eq!(cluster.partition().min_isr, effective);
    }
    succeeded(cluster.set(None, "min.insync.replicas", "1"));
    assert_eq!(cluster.partition().min_isr, 1);
}

#[test]
fn a_faulty_leader_hands_over_and_only_a_full_disk_stays_eligible() {
    let damaged = Fault::Damaged { from: Offset(1), to: Offset(2) };
    let failed = Fault::DiskFailed { error: "I/O error".into() };
    for (fault, set) in [(Fault::DiskFull, "eligible"), (damaged, "unverified"), (failed, "unverified")] {
        let mut cluster = Cluster::with_partition(&[1, 2], 2);
        cluster.fault(1, Some(fault.clone()));
        assert_eq!(cluster.standing(), format!("leader 2, isr 2, {set} 1"));
        let position = cluster.image.position;
        cluster.fault(1, Some(fault));
        assert_eq!(cluster.image.position, position);
        cluster.fault(1, None);
        cluster.alter_isr(&[1], &[]);
        assert_eq!(cluster.standing(), "leader 2, isr 12");
    }
}

#[test]
fn the_only_copy_keeps_serving_until_a_healthy_replica_can_take_over() {
    let mut cluster = Cluster::with_partition(&[1, 2], 1);
    cluster.alter_isr(&[], &[2]);
    cluster.fault(1, Some(Fault::Damaged { from: Offset(1), to: Offset(2) }));
    assert_eq!(cluster.standing(), "leader 1, isr 1");
    cluster.start(1, Start::Clean);
    assert_eq!(cluster.standing(), "offline, unverified 1");
    cluster.answer(1, 0, 9);
    cluster.alter_isr(&[2], &[]);
    assert_eq!(cluster.standing(), "leader 2, isr 2");
}
