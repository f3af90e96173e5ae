//! Joining, syncing, leaving and falling silent.

use super::*;

#[test]
fn a_newcomer_makes_everybody_join_again_and_only_the_leader_sees_the_members() {
    let mut rig = Rig::new(&[]);
    let [mut leader] = rig.form([Client::new()]);
    let mut newcomer = Client { topic: "b", ..Client::new() };
    let second = rig.send(newcomer.join());
    assert!(rig.waits(second));
    assert_eq!(rig.heartbeat(&leader), Err(RebalanceInProgress));
    assert_eq!(rig.ask(leader.sync(&[])), Err(RebalanceInProgress));

    let first = rig.send(leader.join());
    let led = rig.joined(&mut leader, first);
    let followed = rig.joined(&mut newcomer, second);
    assert_eq!((led.generation, &followed.leader, followed.members.len()), (2, &leader.identity.id, 0));
    assert!(led.members.len() == 2 && led.members.contains(&(newcomer.identity.clone(), newcomer.subscription())));
    assert_eq!(rig.causes, [Reason::MemberJoined { member: newcomer.name() }]);

    let waiting = rig.send(newcomer.sync(&[]));
    assert!(rig.waits(waiting));
    assert_eq!(rig.heartbeat(&leader), Ok(GroupResponse::Done));
    assert_eq!(rig.ask(leader.sync(&[&leader, &newcomer])), leader.assigned());
    assert_eq!(rig.reply(waiting), newcomer.assigned());
}

#[test]
fn an_id_is_handed_out_first_and_holds_up_a_rebalance_until_it_lapses() {
    let mut rig = Rig::new(&[]);
    let [mut leader] = rig.form([Client::new()]);
    let add_pending_member = |rig: &mut Rig| match rig
        .ask(GroupRequest::Join(Join { takes_id_first: true, ..Client::new().join_fields() }))
    {
        Ok(GroupResponse::MemberIdRequired(id)) => {
            Client { identity: MemberIdentity { id, instance: None }, ..Client::new() }
        }
        other => panic!("{other:?}"),
    };
    let comes = add_pending_member(&mut rig);
    let stays_away = add_pending_member(&mut rig);
    assert_eq!(rig.standing(), ("Stable", 1));

    rig.send(comes.join());
    let join = rig.send(leader.join());
    rig.pass(SESSION - 1);
    assert!(rig.waits(join));
    rig.pass(1);
    assert_eq!(rig.joined(&mut leader, join).members.len(), 2);
    assert_eq!(rig.ask(stays_away.join()), Err(UnknownMemberId));
}

#[test]
fn an_empty_group_waits_for_more_members_but_not_beyond_the_rebalance_timeout() {
    let mut rig = Rig::new(&[("group.initial.rebalance.delay.ms", "3000")]);
    let first = rig.send(Client::new().join());
    rig.pass(2000);
    rig.send(Client::new().join());
    rig.pass(2999);
    assert!(rig.waits(first));
    rig.pass(1);
    assert_eq!(rig.joined(&mut Client::new(), first).members.len(), 2);

    rig.group = "crowd".into();
    let first = rig.send(Client::new().join());
    for _ in 0..REBALANCE / 2000 {
        assert!(rig.waits(first));
        rig.send(Client::new().join());
        rig.pass(2000);
    }
    assert_eq!(rig.joined(&mut Client::new(), first).generation, 1);
}

#[test]
fn a_bad_join_is_refused_and_leaves_no_group_behind() {
    let mut rig = Rig::new(&[]);
    let mut refusal = |change: &dyn Fn(&mut Join)| {
        let mut join = Client::new().join_fields();
        change(&mut join);
        rig.ask(GroupRequest::Join(join)).unwrap_err()
    };
    assert_eq!(refusal(&|join| join.config.session_timeout = Duration::from_millis(5999)), InvalidSessionTimeout);
    assert_eq!(refusal(&|join| join.config.session_timeout = Duration::from_secs(1801)), InvalidSessionTimeout);
    assert_eq!(refusal(&|join| join.config.protocols.clear()), InconsistentGroupProtocol);
    assert_eq!(refusal(&|join| join.protocol_type = "".into()), InconsistentGroupProtocol);
    assert_eq!(refusal(&|join| join.member.id = "made-up".into()), UnknownMemberId);
    assert_eq!(refusal(&|join| join.config.protocols = vec![("x".into(), Bytes::new()); 65]), InvalidRequest);
    assert_eq!(refusal(&|join| join.config.protocols[0].1 = vec![0; 9 << 20].into()), MessageTooLarge);
    rig.group = "".into();
    assert_eq!(rig.ask(Client::new().join()), Err(InvalidGroupId));
    assert_eq!(rig.manager.list(), []);
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_know() {
    let mut rig = Rig::new(&[("group.initial.rebalance.delay.ms", "1000")]);
    let knows = |protocols: &[&'static str]| Client { protocols: protocols.into(), ..Client::new() };
    let first = rig.send(knows(&["sticky", "range", "fair"]).join());
    rig.send(knows(&["sticky", "fair", "range"]).join());
    rig.send(knows(&["fair", "range"]).join());
    assert_eq!(rig.ask(knows(&["sticky"]).join()), Err(InconsistentGroupProtocol));
    let connect = Join { protocol_type: "connect".into(), ..Client::new().join_fields() };
    assert_eq!(rig.ask(GroupRequest::Join(connect)), Err(InconsistentGroupProtocol));
    rig.pass(1000);
    let mut leader = Client::new();
    assert_eq!(&*rig.joined(&mut leader, first).protocol, "fair");
    let sync = Sync { protocol: Some("range".into()), ..leader.sync_fields(&[]) };
    assert_eq!(rig.ask(GroupRequest::Sync(sync)), Err(InconsistentGroupProtocol));
}

#[test]
fn only_a_leader_or_a_changed_subscription_rebalances_a_stable_group() {
    let mut rig = Rig::new(&[]);
    let [leader, mut follower] = rig.form([Client::new(), Client::new()]);
    let again = rig.send(follower.join());
    assert_eq!(rig.joined(&mut follower, again).generation, leader.generation);
    assert_eq!(rig.standing(), ("Stable", 2));

    follower.topic = "b";
    rig.send(GroupRequest::Join(Join { reason: Some("new topics".into()), ..follower.join_fields() }));
    rig.send(leader.join());
    assert_eq!(rig.causes, [Reason::MemberRejoined { member: follower.name(), detail: Some("new topics".into()) }]);

    rig.group = "other".into();
    let [leader, _] = rig.form([Client::new(), Client::new()]);
    let first = rig.send(leader.join());
    let repeated = rig.send(leader.join());
    assert_eq!(rig.reply(first), Err(RebalanceInProgress), "a repeated request replaces the first");
    assert!(rig.waits(repeated));
}

#[test]
fn a_silent_member_is_dropped_when_its_session_ends() {
    let mut rig = Rig::new(&[]);
    let [silent, mut alive] = rig.form([Client::new(), Client::new()]);
    rig.pass_with(SESSION - 1000, &[&alive]);
    rig.pass(999);
    assert_eq!(rig.heartbeat(&alive), Ok(GroupResponse::Done));
    rig.pass(1);
    assert_eq!(rig.heartbeat(&alive), Err(RebalanceInProgress));
    assert_eq!(rig.heartbeat(&silent), Err(UnknownMemberId));
    let join = rig.send(alive.join());
    assert_eq!(rig.joined(&mut alive, join).leader, alive.identity.id);
    assert_eq!(rig.causes, [Reason::MemberSilent { member: silent.name(), millis: SESSION }]);
}

#[test]
fn a_member_that_does_not_join_in_time_is_dropped_and_one_that_waits_is_not() {
    let mut rig = Rig::new(&[]);
    let [mut leader, busy] = rig.form([Client::new(), Client::new()]);
    let join = rig.send(leader.join());
    rig.pass_with(REBALANCE - 1000, &[&busy]);
    assert!(rig.waits(join));
    rig.pass(1000);
    assert_eq!(rig.joined(&mut leader, join).members.len(), 1);
    assert_eq!(rig.heartbeat(&busy), Err(UnknownMemberId));
}

#[test]
fn a_leader_that_never_assigns_is_dropped() {
    let mut rig = Rig::new(&[]);
    let [mut leader, mut follower] = rig.form([Client::new(), Client::new()]);
    let joins = [rig.send(leader.join()), rig.send(follower.join())];
    rig.joined(&mut leader, joins[0]);
    rig.joined(&mut follower, joins[1]);
    let sync = rig.send(follower.sync(&[]));
    rig.pass_with(REBALANCE, &[&leader]);
    assert_eq!(rig.reply(sync), Err(RebalanceInProgress));
    rig.send(follower.join());
    assert_eq!(rig.causes[1], Reason::MemberDidNotSync { member: leader.name(), millis: REBALANCE });
}

#[test]
fn leaving_rebalances_at_once_and_the_last_one_empties_the_group() {
    let mut rig = Rig::new(&[]);
    let [first, second] = rig.form([Client::new(), Client::new()]);
    let both = GroupRequest::Leave(vec![first.leaver(), first.leaver()]);
    assert_eq!(rig.ask(both), each([Ok(()), Err(UnknownMemberId)]));
    assert_eq!(rig.standing(), ("PreparingRebalance", 1));
    assert_eq!(rig.ask(second.leave()), each([Ok(())]));
    assert_eq!(rig.standing(), ("Empty", 0));
    assert_eq!(rig.causes, [Reason::MemberLeft { member: first.name() }]);
}

#[test]
fn a_full_group_refuses_newcomers_and_shrinks_to_a_lowered_limit() {
    let mut rig = Rig::new(&[("group.max.size", "2")]);
    let [mut first, second] = rig.form([Client::new(), Client::new()]);
    assert_eq!(rig.ask(Client::new().join()), Err(GroupMaxSizeReached));
    assert_eq!(rig.standing(), ("Stable", 2));

    rig.config.max_members = 1;
    rig.fail_over();
    let join = rig.send(first.join());
    assert_eq!(rig.ask(second.join()), Err(GroupMaxSizeReached));
    assert_eq!(rig.joined(&mut first, join).members.len(), 1);
}

#[test]
fn only_a_stable_group_shows_its_protocol_and_assignments() {
    let mut rig = Rig::new(&[]);
    assert_eq!(rig.standing(), ("Dead", 0));
    let [member] = rig.form([Client::new()]);
    let group_metadata = rig.describe().group_metadata;
    assert_eq!(group_metadata.protocol.as_deref(), Some("range"));
    assert_eq!(
        (&group_metadata.members[0].subscription, &group_metadata.members[0].assignment),
        (&member.subscription(), &member.name().into())
    );
    rig.send(member.join());
    let Description { state, group_metadata } = rig.describe();
    assert_eq!(
        (state, group_metadata.protocol, group_metadata.members[0].assignment.len()),
        ("CompletingRebalance", None, 0)
    );
}
