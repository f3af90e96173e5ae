//! Random requests, faults and pauses, with the promises checked after each.

use super::*;

#[test]
fn every_request_is_answered_once_and_memory_agrees_with_the_log() {
    for seed in 0..200 {
        println!("seed {seed}");
        wander(&mut fastrand::Rng::with_seed(seed));
    }
}

fn wander(rng: &mut fastrand::Rng) {
    let delay = ["0", "3000"][rng.usize(..2)];
    let mut rig = Rig::new(&[("group.initial.rebalance.delay.ms", delay), ("group.max.size", "4")]);
    let fresh = |slot: usize| if slot < 3 { Client::new() } else { Client::instance(["x", "y"][slot % 2]) };
    let mut clients: Vec<_> = (0..6).map(fresh).collect();
    let mut open = BTreeMap::new();
    let mut generation = 0;
    for step in 0..200 {
        let slot = rng.usize(..clients.len());
        let client = clients[slot].clone();
        let request = match rng.u8(..24) {
            0..=5 => Some(GroupRequest::Join(Join { takes_id_first: slot == 0, ..client.join_fields() })),
            6..=10 => Some(client.sync(&clients.iter().collect::<Vec<_>>())),
            11..=13 => Some(client.commit(["a", "b"][rng.usize(..2)], step)),
            14 => Some(client.leave()),
            15 => Some(GroupRequest::Delete),
            16 => Some(GroupRequest::DeleteOffsets(vec![("b".into(), vec![0])])),
            other => {
                match other {
                    17 => clients[slot] = fresh(slot),
                    18 => rig.set_replicas([Replicas::Stalled, Replicas::TooFew][rng.usize(..2)]),
                    19 | 20 => rig.set_replicas(Replicas::InStep),
                    21 if rng.u8(..4) == 0 => rig.manager.require_leadership_check(at(rig.millis)),
                    _ => rig.pass(rng.u64(..SESSION)),
                }
                None
            }
        };
        open.extend(request.map(|request| (rig.send(request), slot)));
        let counted = rig.manager.usage();
        rig.manager.each_group(|_, _| {});
        assert_eq!(rig.manager.usage(), counted, "a change of memory was not counted");
        open.retain(|request_id, slot| {
            let client = &mut clients[*slot];
            match rig.replies.get(request_id) {
                None => return true,
                Some(Ok(GroupResponse::MemberIdRequired(id))) => client.identity.id = id.clone(),
                Some(Ok(GroupResponse::Joined(joined))) => {
                    assert!(joined.members.len() <= 4);
                    client.identity.id = joined.member.clone();
                    client.generation = joined.generation;
                    generation = generation.max(joined.generation);
                }
                Some(Err(UnknownMemberId | FencedInstanceId)) => *client = fresh(*slot),
                Some(_) => {}
            }
            false
        });
    }
    assert!(generation > 0, "the run never formed a group");

    rig.set_replicas(Replicas::InStep);
    rig.pass(3 * REBALANCE);
    assert!(open.keys().all(|request_id| !rig.waits(*request_id)), "a request was never answered");
    assert_eq!(rig.standing().1, 0, "a silent member stayed");
    let before = (rig.all_offsets(), rig.manager.usage().offsets);
    rig.fail_over();
    assert_eq!((rig.all_offsets(), rig.manager.usage().offsets), before);
}
