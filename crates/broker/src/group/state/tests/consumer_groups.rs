//! The rules of groups of the consumer protocol that the [simulation](super::simulation) does not pin down.

use highwater_metadata::{FeatureLevel, PartitionId};

use super::*;

/// Returns a rig in which "a" has 6 partitions and "b" has 2.
pub fn rig(settings: &[(&str, &str)]) -> Rig {
    let session = SESSION.to_string();
    let timeouts = ["group.consumer.session.timeout.ms", "group.consumer.min.session.timeout.ms"];
    let mut rig = Rig::new(&[&timeouts.map(|name| (name, &*session)), settings].concat());
    Arc::make_mut(&mut rig.image).feature_level = FeatureLevel::LATEST;
    resize(&mut rig, "a", topic_id(1), 6);
    resize(&mut rig, "b", topic_id(2), 2);
    rig
}

pub fn topic_id(number: u128) -> TopicId {
    TopicId(Uuid::from_u128(number))
}

/// Creates a topic or changes its number of partitions. With none, it is deleted.
pub fn resize(rig: &mut Rig, name: &str, id: TopicId, count: usize) {
    let image = Arc::make_mut(&mut rig.image);
    if count == 0 {
        image.topics.remove(&id);
        image.deleted_topics.insert(id);
    } else {
        let partitions = vec![Arc::default(); count];
        let topic = Topic { id, name: name.into(), created: Default::default(), overrides: Arc::default(), partitions };
        image.topics.insert(id, Arc::new(topic));
    }
    image.topic_ids = image.topics.values().map(|topic| (topic.name.clone(), topic.id)).collect();
    rig.manager.handle_metadata(rig.image.clone());
    rig.run();
}

/// Returns a heartbeat in which everything is unchanged.
pub fn heartbeat_fields(member: MemberIdentity, epoch: i32) -> ConsumerHeartbeat {
    ConsumerHeartbeat {
        member,
        epoch,
        connection: ConnectionId(0),
        client: ClientIdentity { id: "client".into(), host: "/127.0.0.1".into(), principal: "User:app".into() },
        rack: None,
        rebalance_timeout: None,
        topics: None,
        pattern: None,
        assignor: None,
        owned: None,
    }
}

#[derive(Clone)]
struct Consumer {
    identity: MemberIdentity,
    epoch: i32,
    connection: u64,
    topics: Vec<&'static str>,
    pattern: Option<&'static str>,
    owned: Vec<PartitionId>,
    assigned: Vec<PartitionId>,
}

impl Consumer {
    fn new(id: &str) -> Self {
        let identity = MemberIdentity { id: id.into(), instance: None };
        Self {
            identity,
            epoch: 0,
            connection: 0,
            topics: vec!["a"],
            pattern: None,
            owned: Vec::new(),
            assigned: Vec::new(),
        }
    }

    fn request(&self) -> GroupRequest {
        GroupRequest::ConsumerHeartbeat(Box::new(ConsumerHeartbeat {
            rebalance_timeout: Some(Duration::from_millis(REBALANCE)),
            topics: Some(self.topics.iter().map(|&topic| topic.into()).collect()),
            pattern: self.pattern.map(Arc::from),
            owned: Some(self.owned.clone()),
            connection: ConnectionId(self.connection),
            ..heartbeat_fields(self.identity.clone(), self.epoch)
        }))
    }

    /// Sends a complete heartbeat. What it is given goes to `assigned`, and not yet to `owned`.
    #[track_caller]
    fn beat(&mut self, rig: &mut Rig) -> Result<(), ResponseError> {
        let GroupResponse::ConsumerHeartbeat(answer) = rig.ask(self.request())? else { panic!("it was refused") };
        self.epoch = answer.epoch;
        self.assigned = answer.assignment.expect("a complete heartbeat gets the assignment");
        Ok(())
    }

    fn leave(&self, rig: &mut Rig, epoch: i32) {
        rig.ask(Self { epoch, ..self.clone() }.request()).unwrap();
    }

    fn client(&self) -> Client {
        Client { identity: self.identity.clone(), generation: self.epoch, ..Client::new() }
    }
}

fn settle<const N: usize>(rig: &mut Rig, mut members: [Consumer; N]) -> [Consumer; N] {
    for at in (0..N).cycle().take(4 * N) {
        members[at].beat(rig).unwrap();
        members[at].owned = members[at].assigned.clone();
    }
    members
}

fn describe(rig: &mut Rig) -> ConsumerGroupDescription {
    let Ok(GroupResponse::ConsumerGroupDescribed(group)) = rig.ask(GroupRequest::Describe) else { panic!("classic") };
    group
}

#[test]
fn an_unchanged_heartbeat_writes_nothing_and_gets_no_assignment() {
    let mut rig = rig(&[]);
    let [member] = settle(&mut rig, [Consumer::new("one")]);
    let length = rig.log.len();
    let answer = rig.ask(GroupRequest::ConsumerHeartbeat(Box::new(heartbeat_fields(member.identity, member.epoch))));
    assert!(matches!(answer, Ok(GroupResponse::ConsumerHeartbeat(ConsumerHeartbeatAnswer { assignment: None, .. }))));
    assert_eq!((rig.log.len(), describe(&mut rig).state), (length, "Stable"));
}

#[test]
fn each_epoch_is_reported_with_its_cause() {
    let mut rig = rig(&[]);
    let fixed =
        Consumer { identity: MemberIdentity { id: "fixed".into(), instance: Some("i".into()) }, ..Consumer::new("") };
    let [mut slow] = settle(&mut rig, [Consumer::new("slow")]);
    let mut other = Consumer::new("other");
    for _ in 0..REBALANCE / 1000 {
        other.beat(&mut rig).unwrap();
        slow.beat(&mut rig).unwrap();
        assert_eq!((other.assigned.len(), describe(&mut rig).state), (0, "Reconciling"));
        rig.pass(1000);
    }
    assert_eq!(slow.beat(&mut rig), Err(UnknownMemberId));
    other.topics = vec!["a", "b"];
    other.beat(&mut rig).unwrap();
    resize(&mut rig, "b", topic_id(2), 3);
    resize(&mut rig, "unread", topic_id(9), 1);
    other.leave(&mut rig, -1);
    settle(&mut rig, [Consumer::new("silent")]);
    rig.pass(SESSION);
    settle(&mut rig, [fixed])[0].leave(&mut rig, STATIC_LEAVE_EPOCH);
    rig.pass(SESSION);
    assert_eq!(
        rig.causes.iter().map(Reason::to_string).collect::<Vec<_>>(),
        [
            "member slow joined",
            "member other joined",
            "member slow took longer than 30.0 s to poll and give up partitions",
            "member other changed its subscription",
            "its topics or their partitions changed",
            "member other left",
            "member silent joined",
            "member silent was silent for 10.0 s",
            "member fixed joined",
            "static member fixed left and was not back after 10.0 s",
        ]
    );
    assert_eq!((describe(&mut rig).epoch, describe(&mut rig).state), (10, "Empty"));
}

#[test]
fn a_classic_member_that_polls_too_late_is_named() {
    let mut rig = rig(&[]);
    let [first, slow] = rig.form([Client::new(), Client::new()]);
    rig.send(first.join());
    rig.pass_with(REBALANCE, &[&slow]);
    assert_eq!(rig.causes[1..], [Reason::MemberDidNotRejoin { member: slow.name(), millis: REBALANCE }]);
    rig.send(GroupRequest::Leave(vec![Leaver { poll_timed_out: true, ..first.leaver() }]));
    assert_eq!(rig.causes[2..], [Reason::MemberDidNotPoll { member: first.name(), millis: REBALANCE }]);
}

#[test]
fn an_overtaken_heartbeat_releases_nothing() {
    let mut rig = rig(&[]);
    let [mut first, second] = settle(&mut rig, [Consumer::new("one"), Consumer::new("two")]);
    let delayed = first.request();
    second.leave(&mut rig, -1);
    [first] = settle(&mut rig, [first]);
    let mut third = Consumer::new("three");
    third.beat(&mut rig).unwrap();
    rig.ask(delayed).unwrap();
    third.beat(&mut rig).unwrap();
    assert_eq!((first.owned.len(), third.assigned.len()), (6, 0));
}

#[test]
fn a_heartbeat_on_an_abandoned_connection_releases_nothing() {
    let mut rig = rig(&[]);
    let [first] = settle(&mut rig, [Consumer { connection: 2, ..Consumer::new("one") }]);
    let mut second = Consumer::new("two");
    second.beat(&mut rig).unwrap();
    for epoch in [JOIN_EPOCH, -1, first.epoch] {
        let delayed = Consumer { epoch, connection: 1, owned: Vec::new(), ..first.clone() };
        assert_eq!(rig.ask(delayed.request()), Ok(GroupResponse::AbandonedConnection));
        second.beat(&mut rig).unwrap();
        assert_eq!(second.assigned, []);
    }
    let members = settle(&mut rig, [Consumer { connection: 3, ..first }, second]);
    assert_eq!(members.map(|member| member.owned.len()), [3, 3]);
}

#[test]
fn a_failover_just_after_a_downgrade_keeps_the_members_epochs_valid() {
    let mut rig = rig(&[]);
    let [modern] = settle(&mut rig, [Consumer::new("one")]);
    let mut classic = Client::new();
    let join = rig.send(classic.join());
    rig.joined(&mut classic, join);
    let [modern] = settle(&mut rig, [Consumer { topics: vec!["b"], ..modern }]);
    assert!(classic.generation < modern.epoch);
    modern.leave(&mut rig, -1);
    rig.fail_over();
    assert_eq!((rig.manager.list()[0].group_type, rig.commit(&classic, "a", 1)), ("classic", Ok(())));
    let earlier = classic.clone();
    let join = rig.send(classic.join());
    rig.joined(&mut classic, join);
    assert_eq!(rig.commit(&earlier, "a", 2), Err(IllegalGeneration));
}

/// Creates topics with two partitions each, in one image.
fn add_topics(rig: &mut Rig, numbers: std::ops::Range<u128>) {
    let image = Arc::make_mut(&mut rig.image);
    for number in numbers {
        let name = format!("{}-with-a-long-name-{number}", ["even", "odd"][number as usize % 2]);
        let topic = Topic { id: topic_id(number), name: name.into(), ..Topic::clone(&image.topics[&topic_id(2)]) };
        image.topics.insert(topic.id, Arc::new(topic));
    }
    resize(rig, "a", topic_id(1), 6);
}

#[test]
fn a_rescan_does_not_hold_up_the_partitions_of_a_member_that_left() {
    let mut rig = rig(&[]);
    let member = |id| Consumer { topics: vec![], pattern: Some("a|odd-.*-999"), ..Consumer::new(id) };
    let [first, second] = settle(&mut rig, [member("one"), member("two")]);
    add_topics(&mut rig, 10..1000);
    second.leave(&mut rig, -1);
    rig.pass(2);
    let [first] = settle(&mut rig, [first]);
    assert_eq!(first.owned.len(), 6);
    for number in 100..130 {
        add_topics(&mut rig, number * 10..number * 10 + 10);
        rig.pass(2);
    }
    assert_eq!(settle(&mut rig, [first])[0].owned.len(), 8);
}

#[test]
fn the_groups_of_a_shard_share_one_step_of_matching_in_each_poll() {
    let mut rig = rig(&[]);
    for group in 0..10 {
        rig.group = group.to_string().into();
        settle(&mut rig, [Consumer { topics: vec![], pattern: Some("odd-.*"), ..Consumer::new("one") }]);
    }
    rig.causes.clear();
    // One step is enough for one group, and not for two.
    add_topics(&mut rig, 10..110);
    assert!((1..10).contains(&rig.causes.len()), "{:?}", rig.causes);
    rig.pass(100);
    assert_eq!(rig.causes.len(), 10);
}

#[test]
fn only_subscriptions_that_resolve_to_other_topics_count_towards_the_limit_of_an_assignment() {
    let is_cut = |named: fn(usize) -> String| {
        let mut rig = rig(&[
            ("group.memory.max.bytes", "800000"),
            ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
            ("super.users", "User:app"),
        ]);
        add_topics(&mut rig, 10..210);
        for number in 0..30 {
            let GroupRequest::ConsumerHeartbeat(mut join) = Consumer::new(&number.to_string()).request() else {
                unreachable!()
            };
            join.client.host = format!("/127.0.0.{number}").into();
            join.pattern = Some("odd-.*".into());
            join.topics = Some([named(number).into()].into());
            rig.ask(GroupRequest::ConsumerHeartbeat(join)).unwrap();
        }
        rig.pass(1000);
        let members = describe(&mut rig).members;
        assert!(members.iter().map(|member| member.target.len()).sum::<usize>() >= 200);
        !rig.manager.take_limits_exceeded().is_empty()
    };
    assert!(!is_cut(|number| format!("missing-{number}")));
    assert!(is_cut(|number| format!("even-with-a-long-name-{}", 10 + 2 * number)));
}

#[test]
fn commits_and_fetches_check_the_member_epoch() {
    let mut rig = rig(&[]);
    let [member] = settle(&mut rig, [Consumer::new("one")]);
    let earlier = member.client();
    let [member] = settle(&mut rig, [Consumer { topics: vec!["a", "b"], ..member }]);
    assert_eq!([rig.commit(&earlier, "a", 1), rig.commit(&earlier, "b", 1)], [Ok(()), Err(StaleMemberEpoch)]);
    assert_eq!(rig.commit(&Client { generation: 9, ..member.client() }, "a", 1), Err(StaleMemberEpoch));
    assert_eq!(rig.commit(&Client::new(), "a", 1), Err(UnknownMemberId));
    let old_version = Commit { knows_member_epochs: false, ..member.client().commit_fields("a", 1) };
    assert_eq!(rig.ask(GroupRequest::Commit(old_version)), Err(UnsupportedVersion));

    let producer = ProducerIdAndEpoch { id: highwater_metadata::ProducerId(7), epoch: 0 };
    let transaction = Some(CommitTransaction { producer, connection: ConnectionId(1), verification: None });
    let mut in_transaction = |client: &Client, topic| {
        rig.ask(GroupRequest::Commit(Commit {
            transaction,
            knows_member_epochs: false,
            ..client.commit_fields(topic, 2)
        }))
    };
    assert_eq!([in_transaction(&earlier, "a"), in_transaction(&Client::new(), "b")], [each([Ok(())]), each([Ok(())])]);
    assert_eq!(in_transaction(&earlier, "b"), Err(IllegalGeneration));

    let mut fetch = |id: &str, epoch| {
        rig.ask(GroupRequest::Fetch { topics: None, stable: false, member: Some((id.into(), epoch)) }).err()
    };
    assert_eq!(
        [fetch("one", 2), fetch("one", 1), fetch("who", 2)],
        [None, Some(StaleMemberEpoch), Some(UnknownMemberId)]
    );
}

#[test]
fn offsets_outlive_a_change_of_protocol_and_expire_from_the_last_members_leaving() {
    let mut rig = rig(&[]);
    rig.commit(&Client::new(), "a", 5).unwrap();
    let [mut member] = settle(&mut rig, [Consumer::new("one")]);
    for _ in 0..200 {
        rig.pass(5000);
        member.beat(&mut rig).unwrap();
    }
    assert_eq!(rig.ask(GroupRequest::Delete), Err(NonEmptyGroup));
    assert_eq!(rig.ask(GroupRequest::DeleteOffsets(vec![("a".into(), vec![0])])), each([Err(GroupSubscribedToTopic)]));
    member.leave(&mut rig, -1);
    rig.fail_over();
    rig.pass(9 * MINUTE);
    assert_eq!((rig.offset("a"), rig.manager.list()[0].group_type), (Some(5), "consumer"));
    let [classic] = rig.form([Client::new()]);
    assert_eq!((rig.offset("a"), rig.manager.list()[0].group_type, classic.generation), (Some(5), "classic", 3));
}

#[test]
fn a_classic_group_refuses_to_convert_if_that_is_forbidden_or_would_lose_something() {
    let refusal = |policy, protocol_type: &str, assignment: &'static [u8]| {
        let mut rig = rig(&[("group.consumer.migration.policy", policy)]);
        let mut classic = Client::new();
        let join = rig.send(GroupRequest::Join(Join { protocol_type: protocol_type.into(), ..classic.join_fields() }));
        rig.joined(&mut classic, join);
        let assignments = [(classic.identity.id.clone(), Bytes::from(assignment))].into();
        rig.ask(GroupRequest::Sync(Sync { assignments, ..classic.sync_fields(&[]) })).unwrap();
        let GroupResponse::CannotUpgrade(why) = rig.ask(Consumer::new("new").request()).unwrap() else { return "" };
        assert_eq!((rig.heartbeat(&classic), rig.standing()), (Ok(GroupResponse::Done), ("Stable", 1)));
        why
    };
    let plain = b"\0\0\0\0\0\0\xff\xff\xff\xff";
    assert_eq!(refusal("upgrade", "consumer", plain), "");
    assert!(refusal("downgrade", "consumer", plain).contains("policy"));
    assert!(refusal("bidirectional", "connect", plain).contains("not a group of consumers"));
    assert!(refusal("bidirectional", "consumer", b"\0\0\0\0\0\0\0\0\0\x01x").contains("data of its own"));
    assert!(refusal("bidirectional", "consumer", b"\0\0\0").contains("malformed"));
}

#[test]
fn a_pattern_is_tried_on_many_topics_in_steps_and_keeps_its_matches_through_a_failover() {
    let mut rig = rig(&[]);
    add_topics(&mut rig, 10..410);
    let [member] = settle(&mut rig, [Consumer { topics: vec![], pattern: Some("odd-.*"), ..Consumer::new("one") }]);
    assert!(member.owned.len() < 400);
    rig.pass(100);
    let [member] = settle(&mut rig, [member]);
    assert_eq!(member.owned.len(), 400);
    rig.fail_over();
    rig.pass(100);
    let [same] = settle(&mut rig, [member.clone()]);
    assert_eq!((same.epoch, same.owned), (member.epoch, member.owned));
}

#[test]
fn the_size_and_memory_limits_refuse_growth_and_keep_the_members_served() {
    let mut rig = rig(&[("group.consumer.max.size", "2"), ("group.memory.max.bytes", "200000")]);
    resize(&mut rig, "wide", topic_id(3), 1000);
    let mut greedy = Consumer { topics: vec!["wide"], ..Consumer::new("greedy") };
    assert_eq!((greedy.beat(&mut rig), rig.manager.usage()), (Err(GroupMaxSizeReached), MemoryUsage::default()));
    let members = settle(&mut rig, [Consumer::new("one"), Consumer::new("two")]);
    assert_eq!(Consumer::new("three").beat(&mut rig), Err(GroupMaxSizeReached));
    let limits: Vec<_> = rig.manager.take_limits_exceeded().into_keys().collect();
    assert_eq!(limits, ["group.consumer.max.size", "group.memory.max.bytes"]);

    resize(&mut rig, "a", topic_id(1), 1000);
    let [first, second] = settle(&mut rig, members);
    let assigned = first.owned.len() + second.owned.len();
    assert!(assigned >= 6 && rig.manager.usage().members <= 50_000, "{assigned} {:?}", rig.manager.usage());
    second.leave(&mut rig, -1);
    assert!(settle(&mut rig, [first])[0].owned.len() >= assigned);
}

#[test]
fn a_thousand_members_share_few_assignments_and_one_more_moves_nine_partitions() {
    let mut rig = rig(&[]);
    resize(&mut rig, "a", topic_id(1), 10_000);
    let mut members: Vec<_> = (0..1000).map(|number| Consumer::new(&number.to_string())).collect();
    members.iter_mut().for_each(|member| member.beat(&mut rig).unwrap());
    assert_eq!((describe(&mut rig).state, describe(&mut rig).target_epoch), ("Assigning", 1));
    rig.pass(1000);
    for _ in 0..2 {
        members.iter_mut().for_each(|member| member.beat(&mut rig).unwrap());
    }
    assert_eq!(describe(&mut rig).state, "Stable");
    members.iter_mut().for_each(|member| member.owned = member.assigned.clone());

    let mut newcomer = Consumer::new("newcomer");
    newcomer.beat(&mut rig).unwrap();
    let mut moved = 0;
    for member in &mut members {
        member.beat(&mut rig).unwrap();
        moved += member.owned.iter().filter(|partition| !member.assigned.contains(partition)).count();
        if member.owned != member.assigned {
            member.owned = member.assigned.clone();
            member.beat(&mut rig).unwrap();
        }
    }
    newcomer.beat(&mut rig).unwrap();
    assert_eq!((moved, newcomer.assigned.len(), describe(&mut rig).state), (9, 9, "Stable"));
}

#[test]
fn a_change_that_takes_many_batches_is_heard_of_after_the_last_and_survives_each_cut() {
    let mut rig = rig(&[]);
    rig.group = "g".repeat(30_000).into();
    resize(&mut rig, "a", topic_id(1), 60);
    let members = settle(&mut rig, std::array::from_fn::<_, 20, _>(|number| Consumer::new(&number.to_string())));
    let committed = rig.log.len();
    rig.set_replicas(Replicas::Stalled);
    resize(&mut rig, "a", topic_id(1), 80);
    assert!(rig.log.len() > committed + 1);
    let heartbeat = rig.send(members[0].request());
    let log = rig.log.clone();
    rig.manager.handle_high_watermark(Offset(committed as i64 + 1), at(rig.millis));
    rig.run();
    assert!(rig.waits(heartbeat));
    rig.replicas = Replicas::InStep;
    for cut in committed..=log.len() {
        rig.log = log[..cut].to_vec();
        rig.fail_over();
        let after = settle(&mut rig, members.clone());
        assert!(after.iter().all(|member| (member.owned.len(), member.epoch) == (4, members[0].epoch + 1)), "{cut}");
    }
}

#[test]
fn records_are_in_kafkas_formats() {
    let mut rig = rig(&[]);
    rig.group = "g".into();
    Consumer { topics: vec!["b"], ..Consumer::new("m") }.beat(&mut rig).unwrap();
    let records = highwater_wire::batch::records(&rig.log[0], usize::MAX).unwrap().map(Result::unwrap);
    let latest: BTreeMap<_, _> = records.map(|it| (it.key.unwrap().to_vec(), it.value.unwrap().to_vec())).collect();
    let partitions = [&b"\x02"[..], &2_u128.to_be_bytes(), b"\x03\0\0\0\0\0\0\0\x01"].concat();
    let expected: [(&[u8], &[&[u8]]); 5] = [
        (b"\0\x03\0\x01g", &[b"\0\0\0\0\0\x01\0"]),
        (b"\0\x05\0\x01g\0\x01m", &[b"\0\0\0\0\x07client\x0b/127.0.0.1\x02\x02b\x01\0\0\x75\x30\0\0"]),
        (b"\0\x06\0\x01g", &[b"\0\0\0\0\0\x01\x01\0\x08", &1_000_000_i64.to_be_bytes()]),
        (b"\0\x07\0\x01g\0\x01m", &[b"\0\0", &partitions, b"\0\0"]),
        (
            b"\0\x08\0\x01g\0\x01m",
            &[b"\0\0\0\0\0\x01\0\0\0\0\0", &partitions, b"\x01\0\x09\x03\0\0\0\x01\0\0\0\x01\x01\0"],
        ),
    ];
    assert_eq!(latest, expected.iter().map(|(key, value)| (key.to_vec(), value.concat())).collect());
}
