//! `group.memory.max.bytes`: the estimate against the allocator, and what works at the limit.

use super::*;

const SETTING: &str = "group.memory.max.bytes";
const LIMIT: usize = 4 << 20;

fn limited() -> Rig {
    Rig::new(&[(SETTING, &LIMIT.to_string())])
}

fn commit_of(partitions: std::ops::Range<i32>, metadata: usize) -> GroupRequest {
    let positions = partitions.map(|partition| (partition, position(1, &"m".repeat(metadata))));
    GroupRequest::Commit(Commit {
        topics: vec![("a".into(), positions.collect())],
        ..Client::new().commit_fields("a", 0)
    })
}

fn join_of(client: &Client, subscription: usize) -> Join {
    let mut join = client.join_fields();
    join.config.protocols[0].1 = vec![0; subscription].into();
    join
}

/// Sends a request for one new group after another, and returns the first refusal.
fn flood(rig: &mut Rig, name: &str, request: impl Fn() -> GroupRequest) -> ResponseError {
    let own = rig.group.clone();
    let refusal = (0..10_000).find_map(|number| {
        rig.group = format!("{name}-{number}").into();
        match rig.ask(request()) {
            Ok(GroupResponse::Each(results)) => results.into_iter().find_map(Result::err),
            outcome => outcome.err(),
        }
    });
    rig.group = own;
    refusal.expect("there is a limit")
}

#[test]
fn the_estimate_is_no_less_than_what_is_allocated_and_not_far_above() {
    let invitation = || GroupRequest::Join(Join { takes_id_first: true, ..Client::new().join_fields() });
    let consumer = |round: usize, topic: &str, pattern: String| {
        let member = MemberIdentity { id: format!("{round:036}").into(), instance: None };
        GroupRequest::ConsumerHeartbeat(Box::new(ConsumerHeartbeat {
            topics: Some([topic.into()].into()),
            pattern: Some(pattern.into()),
            owned: Some(Vec::new()),
            rebalance_timeout: Some(Duration::from_millis(REBALANCE)),
            ..consumer_groups::heartbeat_fields(member, JOIN_EPOCH)
        }))
    };
    /// How many groups, how many requests for each, and the request.
    type Shape<'a> = (usize, usize, &'a dyn Fn(usize) -> GroupRequest);
    let shapes: [Shape<'_>; 13] = [
        (300, 1, &|_| commit_of(0..1, 0)),
        (30, 1, &|_| commit_of(0..100, 0)),
        (30, 3, &|round| commit_of(0..20, 1000 * (round + 1))),
        (300, 1, &|_| Client::new().join()),
        (1, 300, &|_| Client::new().join()),
        (1, 300, &|round| Client::instance(&format!("{round:01000}")).join()),
        (10, 10, &|_| GroupRequest::Join(join_of(&Client::new(), 20_000))),
        (300, 1, &|_| invitation()),
        (1, 300, &|_| invitation()),
        (100, 1, &|round| consumer(round, "absent", String::new())),
        (30, 1, &|round| consumer(round, "a", String::new())),
        (1, 100, &|round| consumer(round, "a", String::new())),
        (3, 10, &|round| consumer(round, "a", format!("b|{round}"))),
    ];
    for (index, (groups, rounds, request)) in shapes.into_iter().enumerate() {
        let mut rig = Rig::new(&[]);
        let allocated = allocation_counter::measure(|| {
            for (group, round) in (0..groups).flat_map(|group| (0..rounds).map(move |round| (group, round))) {
                rig.group = format!("group-{group}").into();
                rig.send(request(round));
            }
            (rig.log, rig.replies, rig.causes) = Default::default();
        });
        // The allocator keeps about sixteen bytes for each block.
        let real = (allocated.bytes_current + 16 * allocated.count_current) as usize;
        let MemoryUsage { offsets, members, .. } = rig.manager.usage();
        assert!((real..3 * real).contains(&(offsets + members)), "shape {index}: {offsets} + {members} for {real}");
    }
}

#[test]
fn the_default_holds_200_000_used_groups_in_little_memory() {
    const SAMPLE: usize = 1000;
    let mut rig = Rig::new(&[]);
    let allocated = allocation_counter::measure(|| {
        for number in 0..SAMPLE {
            rig.group = format!("{number:036}").into();
            let [member] = rig.form([Client::new()]);
            let topics = vec![("a".into(), (0..4).map(|partition| (partition, position(1, ""))).collect())];
            assert_eq!(
                rig.ask(GroupRequest::Commit(Commit { topics, ..member.commit_fields("a", 0) })),
                each([Ok(()); 4])
            );
            rig.send(member.leave());
        }
        (rig.log, rig.replies, rig.causes) = Default::default();
    });
    let real = (allocated.bytes_current + 16 * allocated.count_current) as usize;
    assert!(real / SAMPLE < 1200, "a group takes {} bytes", real / SAMPLE);

    let MemoryUsage { offsets, members, .. } = rig.manager.usage();
    let scale = 200_000 / SAMPLE;
    rig.manager.set_usage_elsewhere(MemoryUsage { offsets: offsets * scale, members: members * scale, writes: 0 });
    rig.group = "one more".into();
    let [member] = rig.form([Client::new()]);
    assert_eq!(rig.commit(&member, "a", 1), Ok(()));
}

#[test]
fn a_flood_of_new_groups_is_refused_and_leaves_room_for_those_in_use() {
    let mut rig = limited();
    let [mut first] = rig.form([Client::new()]);
    assert_eq!(flood(&mut rig, "members", || GroupRequest::Join(join_of(&Client::new(), 5000))), GroupMaxSizeReached);
    assert_eq!(flood(&mut rig, "offsets", || commit_of(0..5, 4000)), InvalidCommitOffsetSize);
    assert_eq!(rig.manager.take_limits_exceeded().into_keys().collect::<Vec<_>>(), [SETTING]);
    let MemoryUsage { offsets, members, .. } = rig.manager.usage();
    assert!((LIMIT / 2..LIMIT).contains(&(offsets + members)));

    assert_eq!(rig.commit(&first, "b", 7), Ok(()));
    let mut second = Client::new();
    let last_request_id = [rig.send(second.join()), rig.send(first.join())];
    rig.joined(&mut second, last_request_id[0]);
    assert_eq!(rig.joined(&mut first, last_request_id[1]).members.len(), 2);
}

#[test]
fn with_no_memory_left_groups_load_whole_and_do_all_but_grow() {
    let mut rig = limited();
    let [mut member, mut fixed] = rig.form([Client::new(), Client::instance("x")]);
    rig.commit(&member, "a", 1).unwrap();
    rig.config.memory = MemoryUsage::shares_of(1);
    rig.fail_over();
    assert_eq!((rig.standing(), rig.offset("a")), (("Stable", 2), Some(1)));
    assert_eq!(rig.heartbeat(&member), Ok(GroupResponse::Done));

    let positions = vec![(0, position(2, "a longer note")), (1, position(2, "")), (0, position(3, &"m".repeat(999)))];
    let commit = Commit { topics: vec![("a".into(), positions)], ..member.commit_fields("a", 0) };
    assert_eq!(
        rig.ask(GroupRequest::Commit(commit)),
        each([Ok(()), Err(InvalidCommitOffsetSize), Err(InvalidCommitOffsetSize)])
    );
    assert_eq!(rig.offset("a"), Some(2));
    assert_eq!(rig.ask(Client::new().join()), Err(GroupMaxSizeReached));
    assert_eq!(rig.ask(GroupRequest::Join(join_of(&member, 5000))), Err(GroupMaxSizeReached));

    // The static member restarts, and both subscribe to another topic.
    member.topic = "other";
    fixed.topic = "other";
    fixed.identity.id = "".into();
    for assignment in [5000, 100] {
        let last_request_id = [rig.send(member.join()), rig.send(fixed.join())];
        rig.joined(&mut member, last_request_id[0]);
        rig.joined(&mut fixed, last_request_id[1]);
        let assignments = [(member.identity.id.clone(), vec![0; assignment].into())].into();
        let outcome = rig.ask(GroupRequest::Sync(Sync { assignments, ..member.sync_fields(&[]) }));
        assert_eq!(outcome.err(), (assignment == 5000).then_some(GroupMaxSizeReached));
    }
    assert_eq!(rig.standing(), ("Stable", 2));
}

#[test]
fn offsets_never_keep_a_member_out_of_its_group() {
    let mut rig = limited();
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.manager.set_usage_elsewhere(MemoryUsage { offsets: 2 * LIMIT, ..MemoryUsage::default() });
    assert_eq!(rig.commit(&Client::new(), "b", 1), Err(InvalidCommitOffsetSize));
    rig.form([Client::new(), Client::new()]);
}

#[test]
fn offsets_count_before_they_commit_and_everything_is_given_back() {
    let mut rig = limited();
    rig.set_replicas(Replicas::Stalled);
    let waiting = rig.send(commit_of(0..100, 4000));
    assert!(rig.manager.usage().offsets > 400_000);
    // An overwrite needs no room to stay, but it does while it waits.
    let second = rig.send(commit_of(0..100, 4000));
    assert_eq!(rig.reply(second), Err(CoordinatorNotAvailable));
    rig.set_replicas(Replicas::InStep);
    assert_eq!(rig.reply(waiting), each([Ok(()); 100]));

    flood(&mut rig, "members", || GroupRequest::Join(join_of(&Client::new(), 5000)));
    flood(&mut rig, "offsets", || commit_of(0..5, 4000));
    rig.pass(12 * MINUTE);
    assert_eq!(rig.manager.usage(), MemoryUsage::default());
}

#[test]
fn ids_that_were_handed_out_count_as_members_until_they_lapse() {
    let mut rig = Rig::new(&[("group.max.size", "3")]);
    let [member] = rig.form([Client::new()]);
    let ask_for_id =
        |rig: &mut Rig| rig.ask(GroupRequest::Join(Join { takes_id_first: true, ..Client::new().join_fields() }));
    assert!(ask_for_id(&mut rig).is_ok() && ask_for_id(&mut rig).is_ok());
    assert_eq!(ask_for_id(&mut rig), Err(CoordinatorLoadInProgress));
    assert_eq!(rig.ask(Client::instance("x").join()), Err(CoordinatorLoadInProgress));
    assert_eq!(rig.manager.take_limits_exceeded().into_keys().collect::<Vec<_>>(), ["group.max.size"]);
    rig.pass_with(SESSION, &[&member]);
    assert!(ask_for_id(&mut rig).is_ok());
}
