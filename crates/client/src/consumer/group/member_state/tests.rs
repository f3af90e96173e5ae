use kafka_protocol::messages::consumer_group_heartbeat_response::{self, Assignment};

use super::*;

const TOPIC: Uuid = Uuid::from_u128(1);
const INTERVAL: Duration = Duration::from_secs(5);
const BACKOFF: Duration = Duration::from_millis(100);

/// A member, and the time.
struct Fixture {
    member: MemberState,
    now: Instant,
}

impl Fixture {
    fn new(instance_id: Option<&str>) -> Self {
        let config = MemberConfig {
            group: GroupId("g".into()),
            instance_id: instance_id.map(str::to_owned),
            rack: Some("east".to_owned()),
            assignor: Some("range".to_owned()),
            rebalance_timeout: Duration::from_secs(300),
            retry_backoff: BACKOFF,
        };
        let now = Instant::now();
        Self { member: MemberState::new(config, "m".to_owned(), Subscribed::topics(["t"]).unwrap(), now), now }
    }

    /// Returns a member at epoch 1, whose caller has these partitions.
    fn owning(indexes: &[i32]) -> Self {
        let mut fixture = Self::new(None);
        fixture.beat(Ok(answer(1, Some(indexes))));
        assert_eq!(fixture.event(), Some(assigned(TOPIC, indexes)));
        assert_eq!(fixture.event(), None);
        fixture
    }

    fn send(&mut self) -> ConsumerGroupHeartbeatRequest {
        self.now = self.now.max(self.member.poll_timeout());
        self.member.poll_heartbeat(self.now).unwrap()
    }

    /// Sends the next heartbeat when it is due, and returns it. The membership must survive its outcome.
    fn beat(&mut self, outcome: Result<ConsumerGroupHeartbeatResponse, Error>) -> ConsumerGroupHeartbeatRequest {
        let request = self.send();
        self.member.handle_response(outcome, self.now).unwrap();
        request
    }

    fn refuse(&mut self, code: ErrorCode) -> MembershipLost {
        self.send();
        self.member.handle_response(Err(Error::refused(code, "g")), self.now).unwrap_err()
    }

    fn event(&mut self) -> Option<RebalanceEvent> {
        self.member.poll_event(|_| Some("t".into()), self.now)
    }

    fn is_due(&self) -> bool {
        self.member.poll_timeout() <= self.now
    }
}

fn answer_for(topic: Uuid, epoch: i32, indexes: Option<&[i32]>) -> ConsumerGroupHeartbeatResponse {
    let assignment = indexes.map(|indexes| {
        let topic = consumer_group_heartbeat_response::TopicPartitions::default().with_topic_id(topic);
        Assignment::default().with_topic_partitions(vec![topic.with_partitions(indexes.to_vec())])
    });
    ConsumerGroupHeartbeatResponse::default()
        .with_member_epoch(epoch)
        .with_heartbeat_interval_ms(wire_milliseconds(INTERVAL))
        .with_assignment(assignment)
}

fn answer(epoch: i32, indexes: Option<&[i32]>) -> ConsumerGroupHeartbeatResponse {
    answer_for(TOPIC, epoch, indexes)
}

fn no_answer() -> Result<ConsumerGroupHeartbeatResponse, Error> {
    Err(Error::Disconnected { address: "a:1".to_owned(), cause: "reset".to_owned() })
}

fn partitions(indexes: &[i32]) -> Vec<TopicPartition> {
    indexes.iter().map(|index| TopicPartition::new("t", *index)).collect()
}

fn assigned(topic: Uuid, indexes: &[i32]) -> RebalanceEvent {
    RebalanceEvent::Assigned(partitions(indexes).into_iter().map(|partition| (partition, Some(topic))).collect())
}

fn claim(request: &ConsumerGroupHeartbeatRequest) -> Vec<i32> {
    request.topic_partitions.as_ref().unwrap().iter().flat_map(|topic| topic.partitions.clone()).collect()
}

fn is_complete(request: &ConsumerGroupHeartbeatRequest) -> bool {
    request.rebalance_timeout_ms > 0 && request.subscribed_topic_names.is_some() && request.server_assignor.is_some()
}

#[test]
fn only_a_join_and_a_heartbeat_after_a_failure_have_every_field() {
    let mut fixture = Fixture::new(None);
    let join = fixture.beat(Ok(answer(1, Some(&[]))));
    assert!(is_complete(&join) && claim(&join).is_empty());
    assert_eq!((join.member_epoch, join.rack_id.as_deref(), join.member_id.as_str()), (0, Some("east"), "m"));
    assert_eq!(fixture.member.poll_timeout(), fixture.now + INTERVAL);
    assert!(!is_complete(&fixture.beat(no_answer())));
    assert_eq!(fixture.member.poll_timeout(), fixture.now + BACKOFF);
    assert!(is_complete(&fixture.beat(Ok(answer(1, Some(&[]))))));
    assert!(!is_complete(&fixture.send()));
}

#[test]
fn a_partition_is_claimed_until_the_caller_has_given_it_up() {
    let mut fixture = Fixture::owning(&[0, 1]);
    fixture.beat(Ok(answer(1, Some(&[0]))));
    assert_eq!(claim(&fixture.beat(Ok(answer(1, None)))), [0, 1]);
    assert_eq!(fixture.event(), Some(RebalanceEvent::Revoked(partitions(&[1]))));
    assert_eq!(claim(&fixture.beat(Ok(answer(1, None)))), [0, 1]);
    assert_eq!(fixture.event(), Some(assigned(TOPIC, &[])));
    assert!(fixture.is_due());
    assert_eq!(claim(&fixture.beat(Ok(answer(2, None)))), [0]);
    assert_eq!((fixture.member.membership().generation, fixture.event()), (2, None));
}

#[test]
fn a_partition_is_claimed_before_the_caller_has_it_and_released_without_a_revocation() {
    let mut fixture = Fixture::owning(&[0]);
    fixture.beat(Ok(answer(2, Some(&[0, 1]))));
    assert_eq!(claim(&fixture.beat(no_answer())), [0, 1]);
    assert_eq!(claim(&fixture.beat(Ok(answer(2, Some(&[0]))))), [0, 1]);
    assert!(fixture.is_due());
    assert_eq!(claim(&fixture.beat(Ok(answer(3, None)))), [0]);
    assert_eq!(fixture.event(), Some(assigned(TOPIC, &[])));
}

#[test]
fn a_partition_waits_for_its_topics_name() {
    let mut fixture = Fixture::new(None);
    fixture.beat(Ok(answer(1, Some(&[0]))));
    assert_eq!(fixture.member.poll_event(|_| None, fixture.now), None);
    assert!(fixture.member.has_partitions_to_assign());
    assert_eq!(fixture.event(), Some(assigned(TOPIC, &[0])));
    assert!(!fixture.member.has_partitions_to_assign());
}

#[test]
fn a_topic_that_was_created_again_is_revoked_and_then_assigned() {
    let mut fixture = Fixture::owning(&[0]);
    fixture.beat(Ok(answer_for(Uuid::from_u128(2), 2, Some(&[0]))));
    assert_eq!(fixture.event(), Some(RebalanceEvent::Revoked(partitions(&[0]))));
    assert_eq!(fixture.event(), Some(assigned(Uuid::from_u128(2), &[0])));
}

#[test]
fn a_fenced_member_joins_again_with_its_id_and_no_partitions() {
    for code in [ErrorCode::FENCED_MEMBER_EPOCH, ErrorCode::UNKNOWN_MEMBER_ID, ErrorCode::GROUP_ID_NOT_FOUND] {
        let mut fixture = Fixture::owning(&[0]);
        assert!(matches!(fixture.refuse(code), MembershipLost::Fenced));
        fixture.member.handle_loss(fixture.now);
        assert_eq!((fixture.member.membership(), fixture.event()), (Membership::NONE, None));
        let join = fixture.beat(no_answer());
        assert!(is_complete(&join) && claim(&join).is_empty());
        assert_eq!((join.member_id.as_str(), join.member_epoch), ("m", 0));
        // The same answer to a join goes to the caller, or the member would join in a tight loop.
        assert!(matches!(fixture.refuse(code), MembershipLost::Refused(_)));
    }
}

#[test]
fn a_member_that_hears_nothing_for_a_session_loses_its_partitions() {
    let mut fixture = Fixture::owning(&[0]);
    let start = fixture.now;
    let lost = loop {
        fixture.send();
        if let Err(lost) = fixture.member.handle_response(no_answer(), fixture.now) {
            break lost;
        }
    };
    assert!(matches!(lost, MembershipLost::SessionExpired));
    assert_eq!(fixture.now - start, ASSUMED_SESSION_TIMEOUT);
}

#[test]
fn a_lost_answer_may_have_started_a_revocation_so_the_rebalance_timeout_ends_the_session() {
    let timeout = Duration::from_secs(10);
    let mut fixture = Fixture::owning(&[0]);
    fixture.member.config.rebalance_timeout = timeout;
    fixture.beat(no_answer());
    fixture.beat(Ok(answer(1, Some(&[0]))));
    assert_eq!(fixture.member.session_end(), Some(fixture.now + ASSUMED_SESSION_TIMEOUT));
    fixture.beat(no_answer());
    let start = fixture.now;
    while fixture.now + BACKOFF < start + timeout {
        fixture.beat(no_answer());
    }
    fixture.send();
    assert!(matches!(fixture.member.handle_response(no_answer(), fixture.now), Err(MembershipLost::SessionExpired)));
    assert_eq!(fixture.now - start, timeout);
}

#[test]
fn each_revocation_must_be_confirmed_within_the_rebalance_timeout() {
    let timeout = Duration::from_secs(10);
    let mut fixture = Fixture::owning(&[0, 1]);
    fixture.member.config.rebalance_timeout = timeout;
    fixture.beat(no_answer());
    let start = fixture.now;
    fixture.beat(Ok(answer(1, Some(&[0]))));
    assert_eq!(fixture.event(), Some(RebalanceEvent::Revoked(partitions(&[1]))));
    fixture.beat(Ok(answer(1, None)));
    assert_eq!(fixture.member.session_end(), Some(start + timeout));
    fixture.event();
    fixture.beat(Ok(answer(1, Some(&[]))));
    assert_eq!(fixture.member.session_end(), Some(fixture.now + timeout));
    assert_eq!(fixture.event(), Some(RebalanceEvent::Revoked(partitions(&[0]))));
    fixture.event();
    fixture.beat(Ok(answer(2, None)));
    assert_eq!(fixture.member.session_end(), Some(fixture.now + ASSUMED_SESSION_TIMEOUT));
}

#[test]
fn a_new_subscription_is_sent_at_once_and_removes_a_pattern() {
    let mut fixture = Fixture::owning(&[0]);
    assert!(!fixture.member.handle_subscription(&Subscribed::topics(["t"]).unwrap(), fixture.now));
    assert!(!fixture.is_due());
    assert!(fixture.member.handle_subscription(&Subscribed::pattern("t.*").unwrap(), fixture.now));
    assert!(fixture.is_due());
    let request = fixture.beat(no_answer());
    assert_eq!(request.subscribed_topic_regex.as_deref(), Some("t.*"));
    assert_eq!(request.subscribed_topic_names, Some(Vec::new()));
    fixture.member.handle_subscription(&Subscribed::topics(["u"]).unwrap(), fixture.now);
    assert_eq!(fixture.send().subscribed_topic_regex.as_deref(), Some(""));
}

#[test]
fn a_member_leaves_only_if_the_coordinator_may_know_it() {
    for (instance_id, epoch) in [(None, -1), (Some("one"), -2)] {
        let mut fixture = Fixture::new(instance_id);
        assert!(matches!(fixture.refuse(ErrorCode::UNSUPPORTED_ASSIGNOR), MembershipLost::Refused(_)));
        assert_eq!(fixture.member.leave(fixture.now), None);
        fixture.send();
        let request = fixture.member.leave(fixture.now).unwrap();
        assert_eq!((request.member_epoch, request.instance_id.as_deref()), (epoch, instance_id));
        assert_eq!(fixture.member.leave(fixture.now), None);
    }
}

#[test]
fn a_static_member_releases_its_own_registration_once_and_then_reports_a_rival() {
    let mut fixture = Fixture::new(Some("one"));
    fixture.beat(no_answer());
    assert!(matches!(fixture.refuse(ErrorCode::UNRELEASED_INSTANCE_ID), MembershipLost::MustRelease));
    assert!(fixture.member.leave(fixture.now).is_some());
    assert!(matches!(fixture.refuse(ErrorCode::UNRELEASED_INSTANCE_ID), MembershipLost::Refused(_)));
    fixture.beat(Ok(answer(1, Some(&[0]))));
    assert!(matches!(fixture.refuse(ErrorCode::FENCED_INSTANCE_ID), MembershipLost::Replaced(_)));
    assert_eq!(fixture.member.leave(fixture.now), None);
}

/// The coordinator's side for one member. It takes a partition back only when a heartbeat no longer claims it.
#[derive(Default)]
struct Coordinator {
    assigned: BTreeSet<i32>,
    revoking: BTreeSet<i32>,
}

impl Coordinator {
    fn handle(&mut self, request: &ConsumerGroupHeartbeatRequest, target: &BTreeSet<i32>) -> Option<Vec<i32>> {
        let before = self.assigned.clone();
        if !claim(request).iter().any(|index| self.revoking.contains(index)) {
            self.revoking = &self.assigned - target;
            self.assigned = if self.revoking.is_empty() { target.clone() } else { &self.assigned & target };
        }
        (is_complete(request) || self.assigned != before).then(|| self.assigned.iter().copied().collect())
    }
}

#[test]
fn the_caller_never_has_a_released_partition_whatever_is_lost_or_late() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fixture = Fixture::new(None);
        let mut coordinator = Coordinator::default();
        let mut target = BTreeSet::new();
        let mut reading = BTreeSet::new();
        let mut unhandled = None;
        for step in 0..400 {
            let is_calm = step >= 300;
            match random.u8(0..4) {
                0 if !is_calm => target = (0..4).filter(|_| random.bool()).collect(),
                1 => {
                    let request = fixture.send();
                    let assignment = coordinator.handle(&request, &target);
                    let is_lost = !is_calm && random.bool();
                    let outcome = if is_lost { no_answer() } else { Ok(answer(1, assignment.as_deref())) };
                    fixture.member.handle_response(outcome, fixture.now).unwrap();
                }
                2 if unhandled.is_none() => {
                    let is_known = is_calm || random.bool();
                    unhandled = fixture.member.poll_event(|_| is_known.then(|| "t".into()), fixture.now);
                }
                _ => match unhandled.take() {
                    Some(RebalanceEvent::Assigned(added)) => reading.extend(added.keys().map(|it| it.partition)),
                    Some(RebalanceEvent::Revoked(gone)) => reading.retain(|it| !gone.contains(&partitions(&[*it])[0])),
                    _ => {}
                },
            }
            assert!(reading.is_subset(&(&coordinator.assigned | &coordinator.revoking)), "seed {seed}, step {step}");
        }
        assert_eq!((reading, coordinator.revoking.len()), (target, 0), "seed {seed}");
    }
}
