//! Compares the plans of drains and rebalances, in small random clusters, with a search of every layout.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

type Layout = Vec<Vec<NodeId>>;

/// Returns the lowest sum of squared loads, and the fewest changes with that, over every way to choose one option for
/// each partition. An option costs one for each broker that is not in the partition's `before`.
fn optimum(brokers: usize, options: &[Layout], before: &Layout) -> (usize, usize) {
    let mut cheapest = BTreeMap::from([(vec![0; brokers], 0)]);
    for (options, before) in options.iter().zip(before) {
        let mut next = BTreeMap::new();
        for ((loads, cost), option) in cheapest.iter().flat_map(|known| options.iter().map(move |it| (known, it))) {
            let mut loads = loads.clone();
            option.iter().for_each(|id| loads[id.0 as usize - 1] += 1);
            let cost = cost + option.iter().filter(|id| !before.contains(id)).count();
            next.entry(loads).and_modify(|known: &mut usize| *known = cost.min(*known)).or_insert(cost);
        }
        cheapest = next;
    }
    cheapest.into_iter().map(|(loads, cost)| (loads.iter().map(|load: &usize| load * load).sum(), cost)).min().unwrap()
}

fn score(brokers: usize, layout: &Layout, before: &Layout) -> (usize, usize) {
    optimum(brokers, &layout.iter().map(|replicas| vec![replicas.clone()]).collect::<Vec<_>>(), before)
}

/// Returns the sets of `size` brokers that are `allowed` and, among those, crowd the racks least.
fn best_spread(racks: &[Option<String>], size: usize, allowed: impl Fn(&[NodeId]) -> bool) -> Layout {
    let members =
        |bits: u32| (0..racks.len() as i32).filter(|bit| bits >> bit & 1 == 1).map(|bit| NodeId(bit + 1)).collect();
    let sets: Layout =
        (0..1 << racks.len()).map(members).filter(|set: &Vec<_>| set.len() == size && allowed(set)).collect();
    let rack = |id: &NodeId| racks[id.0 as usize - 1].as_ref();
    let crowding = |set: &Vec<NodeId>| {
        let pairs = set.iter().flat_map(|one| set.iter().map(move |other| (one, other)));
        pairs.filter(|(one, other)| one != other && rack(one).is_some() && rack(one) == rack(other)).count()
    };
    let least = sets.iter().map(crowding).min();
    sets.into_iter().filter(|set| Some(crowding(set)) == least).collect()
}

fn random_cluster(rng: &mut Rng) -> (Cluster, Vec<Option<String>>) {
    let rack_count = rng.usize(0..=3);
    let rack = |rng: &mut Rng| (rack_count > 0 && rng.u32(0..8) > 0).then(|| rng.usize(..rack_count).to_string());
    let racks: Vec<_> = (0..rng.usize(3..=5)).map(|_| rack(rng)).collect();
    let mut cluster = Cluster::for_moves(&racks);
    for topic in 0..rng.usize(1..=3) {
        let factor = rng.usize(1..racks.len());
        let mut used: Vec<_> = (1..).map(NodeId).take(rng.usize(factor..=racks.len())).collect();
        let assignment = (0..rng.usize(1..=2)).map(|_| {
            rng.shuffle(&mut used);
            used[..factor].to_vec()
        });
        let topic = NewTopic { assignment: assignment.collect(), ..cluster.topic(&format!("t{topic}")) };
        succeeded(cluster.create(topic));
    }
    (cluster, racks)
}

fn layout(cluster: &Cluster) -> Layout {
    cluster.image.partitions().map(|(_, partition)| partition.replicas.clone()).collect()
}

fn assert_optimal(seed: u64, brokers: usize, options: &[Layout], before: &Layout, after: &Layout) {
    for (options, replicas) in options.iter().zip(after) {
        let is_same = |option: &Vec<NodeId>| BTreeSet::from_iter(option) == BTreeSet::from_iter(replicas);
        assert!(options.iter().any(is_same), "seed {seed}: {replicas:?} is none of {options:?}");
    }
    assert_eq!(
        score(brokers, after, before),
        optimum(brokers, options, before),
        "seed {seed}: {before:?} to {after:?}"
    );
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PLAN_SEEDS").map_or(200, |seeds| seeds.parse().unwrap())
}

#[test]
fn a_rebalance_is_as_even_as_the_racks_allow_with_the_fewest_copies_and_new_leaders() {
    for seed in seeds() {
        let (mut cluster, racks) = random_cluster(&mut Rng::with_seed(seed));
        let before = layout(&cluster);
        succeeded(cluster.begin(MoveGoal::Rebalance));
        cluster.settle();
        assert_eq!(cluster.operation(MoveGoal::Rebalance).state, MoveState::Done, "seed {seed}");
        let after = layout(&cluster);
        let options: Vec<_> = before.iter().map(|replicas| best_spread(&racks, replicas.len(), |_| true)).collect();
        assert_optimal(seed, racks.len(), &options, &before, &after);

        let options: Vec<Layout> = after.iter().map(|replicas| replicas.iter().map(|id| vec![*id]).collect()).collect();
        let preferred = before.iter().map(|replicas| vec![replicas[0]]).collect();
        let leaders = cluster.image.partitions().map(|(_, partition)| vec![partition.leader.unwrap()]).collect();
        assert_optimal(seed, racks.len(), &options, &preferred, &leaders);
        assert_eq!(cluster.act(MoveGoal::Rebalance, MoveAction::Plan), Reply::Planned(Vec::new()), "seed {seed}");
    }
}

#[test]
fn a_drain_moves_only_the_drained_replicas_and_spreads_them_as_evenly_as_the_racks_allow() {
    for seed in seeds() {
        let (mut cluster, racks) = random_cluster(&mut Rng::with_seed(seed));
        let before = layout(&cluster);
        let broker = NodeId(1);
        succeeded(cluster.begin(MoveGoal::Drain { broker }));
        cluster.settle();
        let keeps_others = |replicas: &[NodeId], set: &[NodeId]| {
            !set.contains(&broker) && replicas.iter().all(|id| *id == broker || set.contains(id))
        };
        let options =
            before.iter().map(|replicas| best_spread(&racks, replicas.len(), |set| keeps_others(replicas, set)));
        assert_optimal(seed, racks.len(), &Vec::from_iter(options), &before, &layout(&cluster));
    }
}
