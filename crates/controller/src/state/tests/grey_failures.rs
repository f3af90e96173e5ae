//! Brokers that send heartbeats but cannot serve. The simulator covers the timing, and faults that come together.

use super::*;

const ME: NodeId = NodeId(100);
const LAG_LIMIT_MS: u64 = 5000;

/// A cluster whose heartbeats report health, and the trouble of each broker with its start.
struct Grey {
    cluster: Cluster,
    troubles: Vec<(i32, Trouble, MonotonicTime)>,
    lag_limit_ms: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    HungFile,
    /// The file is of another partition.
    OtherHungFile,
    HungDisk,
    /// The probe has no result.
    UntriedDisk,
    CutFrom(i32),
    Deaf,
    /// It stays at this position, and creates logs or not.
    Behind(MetadataOffset, bool),
}

impl Grey {
    /// Four brokers, and `t/0` on the first three.
    fn new(min_isr: u16) -> Self {
        let mut cluster = Cluster::with_partition(&[1, 2, 3], min_isr);
        cluster.controller_state.voter_supports(OTHER_VOTER, FeatureLevel::LATEST);
        let mut grey = Self { cluster, troubles: Vec::new(), lag_limit_ms: LAG_LIMIT_MS };
        grey.wait(4000);
        grey
    }

    fn begin(&mut self, id: i32, trouble: Trouble) {
        self.troubles.push((id, trouble, self.cluster.now));
    }

    fn cut(&mut self, one: i32, other: i32) {
        self.begin(one, Trouble::CutFrom(other));
        self.begin(other, Trouble::CutFrom(one));
    }

    fn heartbeat(&self, process: &RegistrationRequest) -> Heartbeat {
        let now = self.cluster.now;
        let mut heartbeat = Heartbeat {
            id: process.id,
            incarnation: process.incarnation,
            applied: self.cluster.image.position,
            feature_level: FeatureLevel::LATEST,
            ..Heartbeat::default()
        };
        let health = heartbeat.health.insert(BrokerHealth {
            lag_limit_ms: self.lag_limit_ms,
            runtime_progress: millis(now.0),
            disk_probe_ms: Some(1),
            ..BrokerHealth::default()
        });
        for &(_, trouble, since) in self.troubles.iter().filter(|(id, ..)| *id == process.id.0) {
            let millis = millis(now - since);
            match trouble {
                Trouble::HungFile | Trouble::HungDisk => {
                    let partition = (trouble == Trouble::HungFile).then_some(PARTITION);
                    health.disk_waits.push(DiskWait { partition, operation: DiskOperation::Write, millis });
                    health.longest_disk_wait_ms = millis;
                }
                Trouble::OtherHungFile => {
                    let partition = Some(PartitionId { index: 1, ..PARTITION });
                    health.disk_waits.push(DiskWait { partition, operation: DiskOperation::Write, millis });
                }
                Trouble::UntriedDisk => health.disk_probe_ms = None,
                Trouble::CutFrom(peer) => health
                    .silent_peers
                    .extend((millis >= self.lag_limit_ms.min(4000) / 2).then_some((NodeId(peer), millis))),
                Trouble::Deaf => heartbeat.silent_voters.push(ME),
                Trouble::Behind(position, is_creating) => {
                    heartbeat.applied = position;
                    health.metadata_progress = if is_creating { millis } else { 0 };
                }
            }
        }
        heartbeat
    }

    fn wait(&mut self, millis: u64) {
        for _ in 0..millis / 250 {
            self.cluster.now = self.cluster.now + Duration::from_millis(250);
            for (process, _) in self.cluster.processes.values().filter(|(_, beats)| *beats) {
                let heartbeat = self.heartbeat(process);
                self.cluster.controller_state.handle_heartbeat(&heartbeat, self.cluster.now);
            }
            self.cluster.poll();
        }
    }

    fn suspicions(&self) -> Vec<String> {
        let suspicions = self.cluster.controller_state.suspicions(&self.cluster.image, self.cluster.now);
        suspicions.into_iter().map(|suspicion| suspicion.text).collect()
    }

    fn why_it_leads(&self) -> String {
        self.cluster.partition().leadership().unwrap().cause.reason.to_string()
    }

    fn assert_nothing_is_decided(&mut self, millis: u64) {
        let before = self.cluster.image.position;
        self.wait(millis);
        assert_eq!(self.cluster.image.position, before, "{}", self.cluster.last_event());
    }

    /// Hangs the log of broker 1 until it is replaced, and lets it rejoin.
    fn stall_and_recover(&mut self) {
        self.begin(1, Trouble::HungFile);
        self.wait(5000);
        self.troubles.clear();
        self.wait(250);
        self.cluster.alter_isr(&[1], &[]);
        assert_eq!(self.cluster.standing(), "leader 2, isr 123");
    }

    fn rebalance(&mut self) {
        let Cluster { controller_state, image, now, .. } = &mut self.cluster;
        let work = |builder: &mut super::super::DecisionBuilder<'_>, _: &mut _, _: &mut _| {
            super::super::admin::restore_preferred_leaders(builder);
        };
        let (records, ()) = controller_state.build_decision(image, *now, Timestamp(7), work).unwrap();
        self.cluster.commit(records);
    }
}

#[test]
fn a_stalled_leader_is_suspect_first_and_stays_out_until_its_disk_works() {
    let mut grey = Grey::new(2);
    grey.begin(1, Trouble::HungFile);
    grey.assert_nothing_is_decided(4750);
    assert_eq!(grey.suspicions(), ["on broker 1, a write to its disk has waited for 4.7 s"]);
    grey.wait(250);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 23");
    assert_eq!(grey.why_it_leads(), "on broker 1, a write to its disk has waited for 5.0 s");

    grey.cluster.fault(1, None);
    grey.cluster.alter_isr(&[1], &[]);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 23");
    grey.troubles.clear();
    grey.cluster.controller_state.activate(2, Reason::Started, grey.cluster.now);
    grey.wait(250);
    assert!(grey.cluster.partition().faults.is_empty(), "a new controller clears the mark too");
}

#[test]
fn a_stalled_leader_stays_unless_another_disk_is_shown_to_be_better() {
    for trouble in [Trouble::HungDisk, Trouble::UntriedDisk] {
        let mut grey = Grey::new(2);
        grey.begin(1, Trouble::HungFile);
        grey.begin(2, trouble);
        grey.begin(3, trouble);
        grey.assert_nothing_is_decided(30_000);
    }
}

#[test]
fn a_stalled_follower_leaves_the_isr_only_if_the_minimum_can_do_without_it() {
    for (min_isr, standing) in [(2, "leader 1, isr 12"), (3, "leader 1, isr 123")] {
        let mut grey = Grey::new(min_isr);
        grey.begin(3, Trouble::HungDisk);
        grey.wait(6000);
        assert_eq!(grey.cluster.standing(), standing);
    }
}

#[test]
fn a_wait_that_the_controller_has_not_watched_moves_nothing() {
    let mut grey = Grey::new(2);
    grey.troubles.push((1, Trouble::HungFile, MonotonicTime::default()));
    grey.assert_nothing_is_decided(1750);
}

#[test]
fn a_disk_that_stalls_again_gets_its_leaderships_back_later() {
    let mut grey = Grey::new(2);
    grey.stall_and_recover();
    grey.rebalance();
    assert_eq!(grey.cluster.standing(), "leader 1, isr 123");
    grey.stall_and_recover();
    grey.wait(19_000);
    grey.rebalance();
    assert_eq!(grey.cluster.standing(), "leader 2, isr 123");
    grey.wait(1000);
    grey.rebalance();
    assert_eq!(grey.cluster.standing(), "leader 1, isr 123");
}

#[test]
fn a_cut_off_leader_gives_way_to_the_replica_that_is_still_eligible() {
    let mut grey = Grey::new(2);
    grey.cut(1, 2);
    grey.cut(1, 3);
    grey.wait(4750);
    grey.cluster.alter_isr(&[], &[2]);
    grey.cluster.alter_isr(&[], &[3]);
    grey.wait(250);
    assert_eq!(grey.cluster.standing(), "leader 3, isr 3, eligible 1");
    assert_eq!(
        grey.why_it_leads(),
        "brokers 3 and 2 reach each other but not broker 1, which has not heard them for 5.0 s"
    );
}

#[test]
fn a_cut_off_leader_that_meets_its_minimum_stays() {
    let mut grey = Grey::new(1);
    grey.cut(1, 2);
    grey.cut(1, 3);
    grey.assert_nothing_is_decided(30_000);
}

#[test]
fn a_preferred_leader_that_is_cut_from_a_member_is_not_restored() {
    let mut grey = Grey::new(3);
    grey.cut(1, 3);
    grey.cluster.alter_isr(&[], &[3]);
    grey.wait(5000);
    assert_eq!(refused(grey.cluster.elect(ElectionKind::Preferred)), RequestErrorKind::PreferredLeaderNotAvailable);
    grey.cluster.alter_isr(&[3], &[]);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 123");
    assert_eq!(
        grey.why_it_leads(),
        "broker 2 reaches brokers 1 and 3, while broker 1 has not reached broker 3 for 5.0 s"
    );
    assert_eq!(refused(grey.cluster.elect(ElectionKind::Preferred)), RequestErrorKind::PreferredLeaderNotAvailable);
    grey.troubles.clear();
    grey.wait(250);
    succeeded(grey.cluster.elect(ElectionKind::Preferred));
}

#[test]
fn the_silence_of_a_dead_process_does_not_count_against_the_broker_that_reported_it() {
    let mut grey = Grey::new(2);
    grey.cluster.kill(&[3]);
    grey.begin(2, Trouble::CutFrom(3));
    grey.wait(2 * LAG_LIMIT_MS);
    grey.cluster.start(3, Start::Crashed);
    grey.cluster.alter_isr(&[3], &[]);
    // Broker 2 has yet to hear the new process.
    grey.wait(250);
    grey.cluster.kill(&[1]);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 23");
}

#[test]
fn the_first_link_to_heal_does_not_draw_the_leadership() {
    let mut grey = Grey::new(2);
    for (one, other) in [(1, 2), (1, 3), (2, 3)] {
        grey.cut(one, other);
    }
    grey.assert_nothing_is_decided(10_000);
    grey.troubles.truncate(4);
    grey.assert_nothing_is_decided(4000);
    grey.wait(1000);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 23");
}

#[test]
fn a_deaf_broker_is_passed_over_and_then_fenced() {
    let mut grey = Grey::new(2);
    grey.begin(2, Trouble::Deaf);
    grey.wait(250);
    grey.cluster.kill(&[1]);
    assert_eq!(grey.cluster.standing(), "leader 3, isr 23");
    grey.wait(3000);
    assert_eq!(grey.cluster.broker(2).cause.reason, Reason::Deaf { broker: NodeId(2), millis: 3000 });
    grey.assert_nothing_is_decided(10_000);
}

#[test]
fn a_deaf_leader_cannot_make_itself_the_only_candidate() {
    let mut grey = Grey::new(1);
    grey.begin(1, Trouble::Deaf);
    grey.wait(1000);
    grey.cluster.alter_isr(&[], &[2, 3]);
    grey.wait(3000);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 23");
}

#[test]
fn a_broker_behind_the_metadata_is_fenced_unless_it_creates_logs_or_most_are_behind() {
    for (behind, is_creating, state) in
        [(1, false, BrokerState::Fenced), (1, true, BrokerState::Active), (3, false, BrokerState::Active)]
    {
        let mut grey = Grey::new(2);
        let trouble = Trouble::Behind(grey.cluster.image.position, is_creating);
        (1..=behind).for_each(|id| grey.begin(id, trouble));
        grey.assert_nothing_is_decided(10_000);
        succeeded(grey.cluster.set(Some(TOPIC), "retention.ms", "1000"));
        grey.assert_nothing_is_decided(5000);
        grey.wait(1000);
        assert_eq!(grey.cluster.broker(1).state, state);
    }
}

#[test]
fn the_controller_gives_way_only_to_a_voter_that_more_brokers_reach() {
    for (deaf, reaching, gives_way) in [(1, 3, false), (1, 4, true), (2, 2, false), (3, 3, true)] {
        let mut grey = Grey::new(2);
        (1..=deaf).for_each(|id| grey.begin(id, Trouble::Deaf));
        grey.wait(2000);
        let Cluster { controller_state, image, now, .. } = &mut grey.cluster;
        let first = |count| (1..=count).map(NodeId).collect();
        let reach = super::super::VoterReach { cut_off: first(deaf), reaching: first(reaching) };
        controller_state.voter_reached_by(OTHER_VOTER, reach, *now);
        assert_eq!(controller_state.successor(image, *now).map(|(voter, _)| voter), gives_way.then_some(OTHER_VOTER));
    }
}

#[test]
fn a_broker_gets_longer_to_reconnect_over_a_slow_link_or_while_its_port_is_open() {
    for (connect_ms, is_port_open, grace_ms) in [(0, false, 100), (150, false, 400), (0, true, 2000)] {
        let mut grey = Grey::new(2);
        let heartbeat = Heartbeat { connect_ms, ..grey.heartbeat(&grey.cluster.processes[&1].0) };
        let Cluster { controller_state, now, .. } = &mut grey.cluster;
        let closed = *now;
        controller_state.handle_heartbeat(&heartbeat, closed);
        controller_state.connection_closed(heartbeat.id, heartbeat.incarnation, closed);
        controller_state.port_probed(heartbeat.id, heartbeat.incarnation, is_port_open, closed);
        grey.cluster.poll();
        assert_eq!(grey.cluster.controller_state.deadline(), Some(closed + Duration::from_millis(grace_ms)));
    }
}

#[test]
fn followers_that_are_frozen_together_do_not_get_the_partition() {
    let mut grey = Grey::new(2);
    grey.lag_limit_ms = 1500;
    grey.wait(1000);
    for follower in [2, 3] {
        grey.begin(1, Trouble::CutFrom(follower));
        grey.cluster.processes.get_mut(&follower).unwrap().1 = false;
    }
    grey.assert_nothing_is_decided(2500);
}

#[test]
fn a_hung_file_of_another_partition_does_not_keep_a_cut_off_leader() {
    let mut grey = Grey::new(2);
    grey.begin(2, Trouble::OtherHungFile);
    grey.cut(1, 2);
    grey.cut(1, 3);
    grey.wait(5250);
    assert_eq!(grey.cluster.standing(), "leader 2, isr 23");
}

#[test]
fn a_controller_that_loses_every_connection_at_once_waits_for_the_sessions() {
    let mut grey = Grey::new(2);
    for (process, beats) in grey.cluster.processes.values_mut() {
        *beats = false;
        grey.cluster.controller_state.connection_closed(process.id, process.incarnation, grey.cluster.now);
    }
    grey.assert_nothing_is_decided(2750);
}
