//! Members with a `group.instance.id`.

use super::*;

#[test]
fn a_restarted_member_gets_its_assignment_back_without_a_rebalance_and_fences_its_old_self() {
    let mut rig = Rig::new(&[]);
    let [leader, old] = rig.form([Client::instance("one"), Client::instance("two")]);
    let mut new = Client::instance("two");
    rig.set_replicas(Replicas::Stalled);
    let join = rig.send(GroupRequest::Join(Join { takes_id_first: true, ..new.join_fields() }));
    assert!(rig.waits(join), "the new id is stored first");
    rig.set_replicas(Replicas::InStep);
    assert_eq!(rig.joined(&mut new, join).generation, old.generation);

    for _ in ["before", "after"] {
        assert_eq!(rig.ask(new.sync(&[])), old.assigned());
        assert_eq!(rig.heartbeat(&leader), Ok(GroupResponse::Done));
        assert_eq!(rig.heartbeat(&old), Err(FencedInstanceId));
        assert_eq!(rig.commit(&old, "a", 1), Err(FencedInstanceId));
        assert_eq!(rig.ask(old.join()), Err(FencedInstanceId));
        assert_eq!(rig.ask(old.sync(&[])), Err(FencedInstanceId));
        assert_eq!(rig.ask(old.leave()), each([Err(FencedInstanceId)]));
        rig.fail_over();
    }
    assert_eq!(rig.causes, []);
}

#[test]
fn a_restarted_leader_is_kept_from_assigning() {
    let mut rig = Rig::new(&[]);
    let [first] = rig.form([Client::instance("one")]);
    let mut second = Client::instance("one");
    let join = rig.send(second.join());
    let joined = rig.joined(&mut second, join);
    assert_eq!((joined.leader, joined.members.len(), joined.skip_assignment), (first.identity.id, 0, false));

    let mut third = Client::instance("one");
    let join = rig.send(GroupRequest::Join(Join { can_skip_assignment: true, ..third.join_fields() }));
    let joined = rig.joined(&mut third, join);
    assert_eq!((joined.leader, joined.members.len(), joined.skip_assignment), (third.identity.id, 1, true));
}

#[test]
fn a_restart_that_changes_the_protocol_rebalances() {
    let mut rig = Rig::new(&[]);
    let knows = |protocols: &[&'static str]| Client { protocols: protocols.into(), ..Client::instance("one") };
    rig.form([knows(&["range", "fair"])]);
    let join = rig.send(knows(&["fair"]).join());
    let joined = rig.joined(&mut Client::new(), join);
    assert_eq!((joined.generation, &*joined.protocol), (2, "fair"));
}

#[test]
fn a_restart_rebalances_if_the_topics_change_but_not_for_the_rest_of_the_subscription() {
    let mut rig = Rig::new(&[]);
    rig.form([Client::instance("one")]);
    rig.fail_over();
    let mut same_topic = Client::instance("one").join_fields();
    same_topic.config.protocols[0].1 = [&same_topic.config.protocols[0].1, &b"owned"[..]].concat().into();
    let join = rig.send(GroupRequest::Join(same_topic));
    assert_eq!(rig.joined(&mut Client::new(), join).generation, 1);

    let join = rig.send(Client { topic: "b", ..Client::instance("one") }.join());
    let joined = rig.joined(&mut Client::new(), join);
    assert_eq!((joined.generation, joined.members.len()), (2, 1));
}

#[test]
fn a_restart_in_a_rebalance_fences_the_request_that_was_waiting() {
    let mut rig = Rig::new(&[]);
    let [leader, follower] = rig.form([Client::instance("one"), Client::instance("two")]);
    let old = rig.send(leader.join());
    let new = rig.send(Client::instance("one").join());
    assert_eq!(rig.reply(old), Err(FencedInstanceId));
    rig.send(follower.join());
    assert_eq!(rig.joined(&mut Client::new(), new).members.len(), 2);
}

#[test]
fn a_static_member_that_misses_a_rebalance_keeps_its_place_but_does_not_lead() {
    let mut rig = Rig::new(&[]);
    let [away, mut present] = rig.form([Client::instance("one"), Client::instance("two")]);
    present.topic = "b";
    let join = rig.send(present.join());
    rig.pass_with(REBALANCE, &[&away]);
    let joined = rig.joined(&mut present, join);
    assert_eq!((joined.members.len(), &joined.leader), (2, &present.identity.id));
    assert_eq!(rig.heartbeat(&away), Err(IllegalGeneration));
}

#[test]
fn an_operator_removes_a_member_by_its_instance() {
    let mut rig = Rig::new(&[("group.max.size", "1")]);
    rig.form([Client::instance("one")]);
    let join = rig.send(Client::instance("one").join());
    assert_eq!(rig.joined(&mut Client::new(), join).generation, 1, "a full group has room for a successor");
    assert_eq!(rig.ask(Client::instance("two").leave()), each([Err(UnknownMemberId)]));
    assert_eq!(rig.ask(Client::instance("one").leave()), each([Ok(())]));
    assert_eq!(rig.standing(), ("Empty", 0));
}
