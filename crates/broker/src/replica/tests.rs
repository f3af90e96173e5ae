//! The replica rules, one case at a time. The simulator runs them together.

use highwater_metadata::protocol::Lag;
use highwater_metadata::{PartitionEpoch, TopicId};

use super::messages::{Mismatch, Subscribe, SubscriptionId};
use super::*;

const LAG: Duration = Duration::from_secs(5);
const REGISTRATION: BrokerEpoch = BrokerEpoch(7);

/// The leader epoch of each record.
#[derive(Default)]
struct Log {
    epochs: Vec<i32>,
    start: i64,
    purged_below: i64,
    compacted: bool,
}

impl Log {
    fn of(epochs: &[i32]) -> Self {
        Self { epochs: epochs.to_vec(), ..Self::default() }
    }

    fn end_of_first(&self, records: usize) -> LogEnd {
        LogEnd { epoch: self.epochs[..records].last().copied().map(LeaderEpoch), offset: Offset(records as i64) }
    }
}

impl LogView for Log {
    fn start(&self) -> Offset {
        Offset(self.start)
    }

    fn log_end(&self) -> LogEnd {
        self.end_of_first(self.epochs.len())
    }

    fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd {
        self.end_of_first(self.epochs.partition_point(|found| *found <= epoch.0))
    }

    fn restart_point(&self) -> LogEnd {
        self.end_of_first(self.start as usize)
    }

    fn purged_below(&self) -> Offset {
        Offset(self.purged_below)
    }

    fn is_compacted(&self) -> bool {
        self.compacted
    }
}

fn at(millis: u64) -> MonotonicTime {
    MonotonicTime::from_millis(millis)
}

fn written(offset: i64) -> ReplicaOffsets {
    ReplicaOffsets { written: Offset(offset), ..ReplicaOffsets::default() }
}

fn subscription(number: u64) -> SubscriptionId {
    SubscriptionId { broker_epoch: REGISTRATION, number }
}

/// One of three replicas of a partition that broker 1 leads in epoch 5, with a minimum ISR of two.
struct Fixture {
    replica: ReplicaState,
    log: Log,
}

impl Fixture {
    fn new(me: i32, log: Log, isr: &[i32]) -> Self {
        let id = PartitionId { topic: TopicId::default(), index: 0 };
        let replica = ReplicaState::new(NodeId(me), id, LAG, LogEnd::default(), written(log.epochs.len() as i64), &log);
        let mut fixture = Self { replica, log };
        fixture.commit_isr(isr, 0);
        fixture
    }

    /// Returns a leader with an empty log, to which the other members of `isr` have subscribed.
    fn leader(isr: &[i32]) -> Self {
        let mut leader = Self::new(1, Log::default(), isr);
        for &follower in &isr[1..] {
            assert_eq!(leader.subscribe(follower, 1, &Log::default(), 0), SubscribeResult::Accepted);
        }
        leader
    }

    fn commit_isr(&mut self, isr: &[i32], now: u64) {
        let state = PartitionRegistration {
            replicas: [1, 2, 3].map(NodeId).into(),
            leader: Some(NodeId(1)),
            leader_epoch: LeaderEpoch(5),
            epoch: PartitionEpoch(self.replica.state().epoch.0 + 1),
            isr: isr.iter().copied().map(NodeId).collect(),
            min_isr: 2,
            ..PartitionRegistration::default()
        };
        self.replica.on_metadata(Arc::new(state), |_| Some(REGISTRATION), &self.log, at(now));
    }

    fn subscribe(&mut self, follower: i32, number: u64, log: &Log, now: u64) -> SubscribeResult {
        let end = log.log_end();
        let progress = written(log.epochs.len() as i64);
        let subscribe = Subscribe { id: subscription(number), leader_epoch: LeaderEpoch(5), end, progress };
        self.replica.on_subscribe(NodeId(follower), &subscribe, &self.log, at(now))
    }

    fn append(&mut self, now: u64) -> i64 {
        self.log.epochs.push(5);
        let end = self.log.log_end().offset;
        self.replica.on_append(end, at(now));
        self.replica.on_progress(written(end.0), at(now));
        end.0
    }

    fn acknowledge(&mut self, follower: i32, offset: i64, now: u64) {
        self.replica.on_acknowledged(NodeId(follower), subscription(1), written(offset), at(now));
    }

    fn committed(&self) -> i64 {
        self.replica.high_watermark().0
    }

    fn joiners(&self) -> Vec<i32> {
        self.replica.proposal().iter().flat_map(|proposal| &proposal.add).map(|joiner| joiner.id.0).collect()
    }
}

#[test]
fn a_write_is_acknowledged_when_every_member_has_it() {
    let mut leader = Fixture::leader(&[1, 2, 3]);
    leader.append(0);
    leader.acknowledge(2, 1, 1);
    assert_eq!(leader.replica.ack_result(LeaderEpoch(5), Offset(1), false), Some(AckResult::Acknowledged));
    assert_eq!(leader.replica.ack_result(LeaderEpoch(5), Offset(1), true), None);
    leader.acknowledge(3, 1, 2);
    assert_eq!(leader.replica.ack_result(LeaderEpoch(5), Offset(1), true), Some(AckResult::Acknowledged));
    assert_eq!(leader.replica.ack_result(LeaderEpoch(4), Offset(1), true), Some(AckResult::LeadershipLost));
    assert_eq!(leader.replica.deadline(), None, "an idle partition needs no timer");
}

#[test]
fn a_follower_gets_as_long_as_the_leaders_own_disk_took_on_top_of_the_limit() {
    let mut leader = Fixture::leader(&[1, 2, 3]);
    leader.log.epochs.push(5);
    leader.replica.on_append(Offset(1), at(1000));
    assert_eq!(leader.replica.deadline(), None);
    leader.replica.on_progress(written(1), at(8000));
    assert_eq!(leader.replica.deadline(), Some(at(20_000)));
}

#[test]
fn a_late_follower_is_evicted_at_the_limit_and_counts_until_that_is_committed() {
    let mut leader = Fixture::leader(&[1, 2, 3]);
    leader.append(1000);
    leader.acknowledge(2, 1, 1001);
    assert_eq!(leader.replica.deadline(), Some(at(6000)));
    leader.replica.on_timer(at(5999));
    assert_eq!(leader.replica.proposal(), None);
    leader.replica.on_timer(at(6000));
    assert_eq!(leader.replica.proposal().unwrap().remove, [(NodeId(3), Lag::Behind { records: 1, millis: 5000 })]);
    assert_eq!(leader.committed(), 0);
    leader.commit_isr(&[1, 2], 6010);
    assert_eq!(leader.committed(), 1);
}

#[test]
fn a_follower_that_steadily_trails_stays_in() {
    let mut leader = Fixture::leader(&[1, 2]);
    for second in 0..60 {
        let end = leader.append(second * 1000);
        leader.acknowledge(2, (end - 4).max(0), second * 1000);
        assert_eq!(leader.replica.proposal(), None);
    }
}

#[test]
fn silence_counts_from_the_last_word() {
    let mut leader = Fixture::leader(&[1, 2, 3]);
    leader.replica.on_unsubscribed(NodeId(3), subscription(1), at(100), at(5100));
    assert_eq!(leader.replica.proposal().unwrap().remove, [(NodeId(3), Lag::Silent { millis: 5000 })]);
}

#[test]
fn below_the_minimum_nothing_is_committed_and_a_stuck_follower_stays_out() {
    let mut leader = Fixture::leader(&[1, 2]);
    leader.append(0);
    leader.replica.on_timer(at(5000));
    leader.commit_isr(&[1], 5010);
    assert_eq!(leader.replica.check_append(true), Err(AppendError::NotEnoughReplicas));
    assert_eq!(leader.replica.ack_result(LeaderEpoch(5), Offset(1), true), Some(AckResult::NotEnoughReplicas));
    assert_eq!((leader.committed(), leader.joiners()), (0, vec![]));
    leader.acknowledge(2, 1, 6000);
    assert_eq!((leader.committed(), leader.joiners()), (0, vec![2]));
    leader.commit_isr(&[1, 2], 6010);
    assert_eq!(leader.committed(), 1);
}

#[test]
fn a_proposed_member_counts_until_the_partition_epoch_moves() {
    let mut leader = Fixture::leader(&[1, 2]);
    leader.subscribe(3, 1, &Log::default(), 0);
    assert_eq!(leader.joiners(), [3]);
    leader.replica.on_unsubscribed(NodeId(3), subscription(1), at(1), at(1));
    leader.append(2);
    leader.acknowledge(2, 1, 60_000);
    assert_eq!(leader.committed(), 0);
    leader.commit_isr(&[1, 2], 60_001);
    assert_eq!(leader.committed(), 1);
}

#[test]
fn a_new_leader_hides_its_end_and_admits_nobody_before_the_start_of_its_epoch() {
    let mut leader = Fixture::new(1, Log::of(&[4, 4]), &[1, 2]);
    leader.subscribe(3, 1, &Log::of(&[4]), 0);
    assert_eq!((leader.replica.latest_offset(), leader.joiners()), (None, vec![]));
    leader.subscribe(2, 1, &Log::of(&[4, 4]), 0);
    assert_eq!(leader.replica.latest_offset(), Some(Offset(2)));
}

#[test]
fn a_follower_joins_only_once_it_has_given_up_the_deleted_records() {
    let mut leader = Fixture::leader(&[1, 2]);
    leader.append(0);
    leader.acknowledge(2, 1, 0);
    let deleted = ReplicaOffsets { start: Offset(1), ..written(1) };
    leader.replica.on_progress(deleted, at(0));
    leader.subscribe(3, 1, &Log::of(&[5]), 0);
    assert_eq!(leader.replica.proposal(), None);
    leader.replica.on_acknowledged(NodeId(3), subscription(1), deleted, at(1));
    assert_eq!(leader.joiners(), [3]);
}

#[test]
fn an_old_registration_does_not_join() {
    let mut leader = Fixture::leader(&[1, 2]);
    let id = SubscriptionId { broker_epoch: BrokerEpoch(6), number: 1 };
    let subscribe = Subscribe { id, leader_epoch: LeaderEpoch(5), end: LogEnd::default(), progress: written(0) };
    assert_eq!(leader.replica.on_subscribe(NodeId(3), &subscribe, &leader.log, at(0)), SubscribeResult::Accepted);
    assert_eq!(leader.replica.proposal(), None);
}

#[test]
fn a_member_that_has_registered_again_commits_nothing_until_the_leader_knows_of_that() {
    let mut leader = Fixture::leader(&[1, 2]);
    leader.append(0);
    let id = SubscriptionId { broker_epoch: BrokerEpoch(8), number: 1 };
    let subscribe = Subscribe { id, leader_epoch: LeaderEpoch(5), end: leader.log.log_end(), progress: written(1) };
    assert_eq!(leader.replica.on_subscribe(NodeId(2), &subscribe, &leader.log, at(0)), SubscribeResult::Deferred);
    assert_eq!(leader.committed(), 0);
}

#[test]
fn the_watermark_waits_briefly_for_a_follower_that_has_nearly_caught_up() {
    for arrives in [true, false] {
        let mut leader = Fixture::leader(&[1, 2]);
        let write = |leader: &mut Fixture, now| {
            let end = leader.append(now);
            leader.acknowledge(2, end, now);
        };
        write(&mut leader, 0);
        leader.subscribe(3, 1, &Log::default(), 0);
        write(&mut leader, 10);
        leader.acknowledge(3, 1, 20);
        write(&mut leader, 30);
        assert_eq!((leader.committed(), leader.joiners()), (2, vec![]));
        if arrives {
            leader.acknowledge(3, 2, 40);
            assert_eq!(leader.joiners(), [3]);
        } else {
            leader.replica.on_timer(leader.replica.deadline().unwrap());
            assert_eq!((leader.committed(), leader.joiners()), (3, vec![]));
        }
    }
}

#[test]
fn truncation_repeats_until_the_logs_agree_on_an_epoch() {
    let mut leader = Fixture::new(1, Log::of(&[0, 0, 2, 2, 2]), &[1, 2]);
    let mut follower = Fixture::new(2, Log::of(&[0, 0, 0, 1, 3, 3]), &[1, 2]);
    let mut cuts = Vec::new();
    for number in 1.. {
        let subscribe = follower.replica.subscribe(subscription(number), &follower.log).unwrap();
        let SubscribeResult::Mismatch(mismatch) =
            leader.replica.on_subscribe(NodeId(2), &subscribe, &leader.log, at(0))
        else {
            break;
        };
        assert_eq!(leader.committed(), 0, "a diverged log is not progress");
        let Some(LogAction::Truncate { to, .. }) = follower.replica.on_mismatch(subscribe.id, mismatch, &follower.log)
        else {
            panic!("expected a truncation");
        };
        cuts.push(to.0);
        follower.log.epochs.truncate(to.0 as usize);
        follower.replica.on_progress(written(to.0), at(0));
    }
    assert_eq!((cuts, leader.committed()), (vec![4, 2], 2));
}

#[test]
fn leftovers_of_an_earlier_subscription_are_ignored_on_both_sides() {
    let mut leader = Fixture::leader(&[1, 2]);
    leader.subscribe(2, 3, &Log::default(), 0);
    assert_eq!(leader.subscribe(2, 2, &Log::default(), 0), SubscribeResult::Stale);
    leader.append(0);
    leader.acknowledge(2, 1, 0);
    assert_eq!(leader.committed(), 0);

    let Fixture { mut replica, log } = Fixture::new(2, Log::default(), &[1, 2]);
    replica.subscribe(subscription(2), &log);
    assert_eq!(replica.on_records(subscription(1), Offset(0), log.log_end().offset), RecordsAction::Drop);
    assert_eq!(replica.on_records(subscription(2), Offset(3), log.log_end().offset), RecordsAction::Resubscribe);
    assert_eq!(replica.on_records(subscription(2), Offset(0), log.log_end().offset), RecordsAction::Append);
}

#[test]
fn a_follower_behind_the_log_start_or_a_removed_tombstone_starts_again() {
    let mut leader = Fixture::new(1, Log { epochs: vec![4; 9], start: 2, purged_below: 6, compacted: true }, &[1, 2]);
    leader.subscribe(2, 1, &Log::of(&[4; 9]), 0);
    let restart = SubscribeResult::Mismatch(Mismatch::BelowLogStart(leader.log.restart_point()));
    for (number, (records, result)) in
        (1..).zip([(1, restart), (2, SubscribeResult::Accepted), (5, restart), (6, SubscribeResult::Accepted)])
    {
        assert_eq!(leader.subscribe(3, number, &Log::of(&vec![4; records]), 0), result, "{records} records");
    }
}

#[test]
fn a_removed_tombstone_counts_while_a_new_leaders_watermark_still_trails_it() {
    let mut leader = Fixture::new(1, Log { epochs: vec![4; 9], start: 0, purged_below: 6, compacted: true }, &[1]);
    let restart = SubscribeResult::Mismatch(Mismatch::BelowLogStart(LogEnd::default()));
    assert_eq!((leader.committed(), leader.subscribe(3, 1, &Log::of(&[4; 5]), 0)), (0, restart));
}

#[test]
fn a_saved_watermark_does_not_vouch_for_records_that_replaced_lost_ones() {
    let saved = LogEnd { epoch: Some(LeaderEpoch(1)), offset: Offset(4) };
    let id = PartitionId { topic: TopicId::default(), index: 0 };
    let replica = ReplicaState::new(NodeId(1), id, LAG, saved, written(5), &Log::of(&[1, 1, 2, 2, 2]));
    assert_eq!(replica.high_watermark(), Offset(2));
}

#[test]
fn after_an_unclean_election_a_compacted_log_is_copied_from_the_start_once() {
    for compacted in [false, true] {
        let mut leader = Fixture::new(1, Log { epochs: vec![4; 9], compacted, ..Log::default() }, &[1]);
        let state =
            PartitionRegistration { stale: vec![NodeId(3)], ..PartitionRegistration::clone(leader.replica.state()) };
        leader.replica.on_metadata(Arc::new(state), |_| Some(REGISTRATION), &leader.log, at(0));
        let restart = SubscribeResult::Mismatch(Mismatch::BelowLogStart(LogEnd::default()));
        assert_eq!(leader.subscribe(2, 1, &Log::of(&[4; 5]), 0), SubscribeResult::Accepted);
        assert_eq!(
            leader.subscribe(3, 1, &Log::of(&[4; 5]), 0),
            if compacted { restart } else { SubscribeResult::Accepted }
        );
        assert_eq!(leader.subscribe(3, 2, &Log::default(), 0), SubscribeResult::Accepted);
        assert_eq!(leader.subscribe(3, 3, &Log::of(&[4; 5]), 0), SubscribeResult::Accepted);
    }
}

#[test]
fn a_log_that_is_ahead_of_the_metadata_takes_no_role_and_tells_its_end() {
    for me in [1, 2] {
        let Fixture { replica, log } = Fixture::new(me, Log::of(&[4, 6]), &[1, 2]);
        assert_eq!((replica.leads(), replica.follows()), (None, None));
        assert_eq!(replica.log_end_answer(&log).map(|answer| answer.end), Some(log.log_end()));
    }
}

#[test]
fn a_consumer_is_sent_to_the_most_advanced_member_of_the_isr_that_holds_its_offset() {
    let mut leader = Fixture::leader(&[1, 2, 3]);
    let preferred = |leader: &Fixture, offset, brokers: &[i32]| {
        let brokers: Vec<_> = brokers.iter().copied().map(NodeId).collect();
        leader.replica.preferred_read_replica(Offset(offset), &brokers).map(|id| id.0)
    };
    (0..3).for_each(|_| _ = leader.append(0));
    leader.acknowledge(2, 2, 0);
    leader.acknowledge(3, 1, 0);
    assert_eq!([&[2, 3][..], &[3], &[4], &[]].map(|it| preferred(&leader, 1, it)), [Some(2), Some(3), None, None]);
    assert_eq!(preferred(&leader, 2, &[3]), None, "it lacks the offset");
    leader.replica.on_unsubscribed(NodeId(2), subscription(1), at(0), at(0));
    assert_eq!(preferred(&leader, 1, &[2, 3]), Some(3), "the other has no stream");
    leader.commit_isr(&[1, 2], 0);
    assert_eq!(preferred(&leader, 1, &[2, 3]), None);
}

#[test]
fn a_follower_serves_consumers_only_in_the_isr_and_while_its_leader_sends_to_it() {
    let mut follower = Fixture::new(2, Log::of(&[4, 4]), &[1, 2]);
    let stream = |Fixture { replica, log }: &mut Fixture, number| {
        replica.subscribe(subscription(number), log);
        replica.on_leader_offsets(subscription(number - 1), LeaderOffsets::default(), log);
        assert!(!replica.serves_as_follower(), "the leader has yet to accept its log");
        replica.on_leader_offsets(subscription(number), LeaderOffsets::default(), log);
        assert!(replica.serves_as_follower());
    };
    stream(&mut follower, 1);
    follower.replica.on_leader_lost(NodeId(3));
    assert!(follower.replica.serves_as_follower());
    follower.replica.on_leader_lost(NodeId(1));
    assert!(!follower.replica.serves_as_follower());
    stream(&mut follower, 2);
    follower.replica.on_mismatch(subscription(2), Mismatch::Diverged(LogEnd::default()), &follower.log);
    assert!(!follower.replica.serves_as_follower());
    stream(&mut follower, 3);
    follower.commit_isr(&[1, 3], 0);
    assert!(!follower.replica.serves_as_follower());
}
