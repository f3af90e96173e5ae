use std::collections::BTreeSet;

use super::*;

fn spec(partition_counts: &[usize], subscriptions: &[&[usize]], members: &[usize]) -> GroupSpec {
    GroupSpec {
        partition_counts: partition_counts.to_vec(),
        subscriptions: subscriptions.iter().map(|topics| topics.to_vec()).collect(),
        members: members.iter().map(|&subscription| newcomer(subscription)).collect(),
    }
}

fn newcomer(subscription: usize) -> MemberSpec {
    MemberSpec { instance: None, subscription, previous: Vec::new() }
}

/// Assigns, checks that each partition has one member that reads its topic, and returns how many were taken away.
fn reassign(assignor: Assignor, spec: &mut GroupSpec) -> usize {
    let targets = assignor.assign(spec);
    let read: BTreeSet<_> = spec.members.iter().flat_map(|it| &spec.subscriptions[it.subscription]).collect();
    let all = read.into_iter().flat_map(|&topic| (0..spec.partition_counts[topic] as i32).map(move |it| (topic, it)));
    let mut assigned = targets.concat();
    assigned.sort_unstable();
    assert_eq!(assigned, all.collect::<Vec<_>>());
    let mut moved = 0;
    for (member, target) in spec.members.iter_mut().zip(targets) {
        assert!(target.is_sorted());
        assert!(target.iter().all(|(topic, _)| spec.subscriptions[member.subscription].contains(topic)));
        moved += member.previous.iter().filter(|partition| target.binary_search(partition).is_err()).count();
        member.previous = target;
    }
    moved
}

fn counts(spec: &GroupSpec) -> Vec<usize> {
    spec.members.iter().map(|member| member.previous.len()).collect()
}

#[test]
fn one_more_among_a_thousand_members_moves_only_what_it_gets() {
    let topics: Vec<_> = (0..100).collect();
    let mut spec = spec(&[100; 100], &[&topics], &[0; 1000]);
    reassign(Assignor::Uniform, &mut spec);
    assert_eq!(counts(&spec), [10; 1000]);
    spec.members.insert(500, newcomer(0));
    assert_eq!(reassign(Assignor::Uniform, &mut spec), 9);
    assert!(counts(&spec).iter().all(|count| (9..=10).contains(count)));
    spec.members.remove(3);
    assert_eq!(reassign(Assignor::Uniform, &mut spec), 0);
    assert_eq!(counts(&spec), [10; 1000]);
}

#[test]
fn a_newcomer_gets_a_part_of_each_topic() {
    let mut spec = spec(&[4, 4], &[&[0, 1]], &[0]);
    reassign(Assignor::Uniform, &mut spec);
    spec.members.push(newcomer(0));
    reassign(Assignor::Uniform, &mut spec);
    assert_eq!(spec.members[1].previous, [(0, 2), (0, 3), (1, 2), (1, 3)]);
}

#[test]
fn partitions_pass_along_a_chain_of_different_subscriptions() {
    let mut spec = spec(&[3, 3], &[&[0], &[0, 1], &[1]], &[0, 1, 2]);
    spec.members[0].previous = vec![(0, 0), (0, 1), (0, 2)];
    spec.members[1].previous = vec![(1, 0), (1, 1)];
    spec.members[2].previous = vec![(1, 2)];
    assert_eq!((reassign(Assignor::Uniform, &mut spec), counts(&spec)), (2, vec![2, 2, 2]));
}

#[test]
fn range_keeps_equal_partition_numbers_together_and_static_members_in_order() {
    let mut spec = spec(&[5, 5, 1], &[&[0, 1, 2]], &[0, 0, 0]);
    spec.members[1].instance = Some("b".into());
    spec.members[2].instance = Some("a".into());
    reassign(Assignor::Range, &mut spec);
    assert_eq!(spec.members[2].previous, [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]);
    assert_eq!(spec.members[1].previous, [(0, 2), (0, 3), (1, 2), (1, 3)]);
    assert_eq!(spec.members[0].previous, [(0, 4), (1, 4)]);
}

/// Returns the least sum of the squares of the members' counts, by trying every assignment.
fn most_even(spec: &GroupSpec, partitions: &[Partition], counts: &mut [usize]) -> usize {
    let Some(((topic, _), rest)) = partitions.split_first() else { return counts.iter().map(|it| it * it).sum() };
    let mut best = usize::MAX;
    for (at, member) in spec.members.iter().enumerate() {
        if spec.subscriptions[member.subscription].contains(topic) {
            counts[at] += 1;
            best = best.min(most_even(spec, rest, counts));
            counts[at] -= 1;
        }
    }
    best
}

#[test]
fn any_previous_target_gives_a_complete_result_that_is_as_even_as_possible_and_then_stays() {
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut spec = spec(&[rng.usize(1..4), rng.usize(1..4), rng.usize(1..3)], &[], &[]);
        spec.subscriptions = (0..rng.usize(1..4)).map(|_| (0..3).filter(|_| rng.u8(..3) > 0).collect()).collect();
        for _ in 0..rng.usize(1..5) {
            let previous: BTreeSet<_> = (0..rng.usize(..9)).map(|_| (rng.usize(..3), rng.i32(0..4))).collect();
            let subscription = rng.usize(..spec.subscriptions.len());
            spec.members.push(MemberSpec { previous: previous.into_iter().collect(), ..newcomer(subscription) });
        }
        let mut ranged = spec.clone();
        reassign(Assignor::Range, &mut ranged);
        assert_eq!(reassign(Assignor::Range, &mut ranged), 0, "seed {seed}");

        reassign(Assignor::Uniform, &mut spec);
        let partitions: Vec<_> = spec.members.iter().flat_map(|member| member.previous.clone()).collect();
        let squares: usize = counts(&spec).iter().map(|count| count * count).sum();
        assert_eq!(squares, most_even(&spec, &partitions, &mut vec![0; spec.members.len()]), "seed {seed}");
        assert_eq!(reassign(Assignor::Uniform, &mut spec), 0, "seed {seed}");
    }
}

#[test]
fn with_equal_subscriptions_no_balanced_result_moves_fewer() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut spec = spec(&[rng.usize(1..30), rng.usize(1..30)], &[&[0, 1]], &vec![0; rng.usize(1..9)]);
        for (topic, count) in spec.partition_counts.clone().into_iter().enumerate() {
            for index in 0..count as i32 {
                let member = rng.usize(..10).min(rng.usize(..10));
                spec.members.get_mut(member).into_iter().for_each(|member| member.previous.push((topic, index)));
            }
        }
        let total: usize = spec.partition_counts.iter().sum();
        let mut before = counts(&spec);
        before.sort_unstable_by(|a, b| b.cmp(a));
        let quota = |place| total / before.len() + usize::from(place < total % before.len());
        let least: usize = before.iter().enumerate().map(|(place, count)| count.saturating_sub(quota(place))).sum();
        assert_eq!(reassign(Assignor::Uniform, &mut spec), least, "seed {seed}");
    }
}
