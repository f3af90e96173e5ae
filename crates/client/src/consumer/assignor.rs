//! The partition assignors that a group's leader runs.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::group_protocol::Subscription;
use crate::partition::TopicPartition;

/// A way to share partitions. Each goes by Kafka's name for it, so a group can mix clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Assignor {
    /// Gives each member a run of each topic, so equal partition numbers of equally large topics stay together.
    Range,
    /// Deals out the partitions of all topics in turn.
    RoundRobin,
    /// Balances with few moves. If it is a consumer's only assignor, partitions that stay are read throughout.
    CooperativeSticky,
}

/// The number of partitions of each topic.
pub(super) type PartitionCounts = BTreeMap<Arc<str>, i32>;

/// A topic, and the members that subscribe to it, by index.
struct TopicSubscribers<'a> {
    topic: &'a Arc<str>,
    partitions: i32,
    members: Vec<usize>,
}

/// Each member's partitions, by the index of their topic's [`TopicSubscribers`].
struct Assignments {
    held: Vec<BTreeMap<usize, Vec<i32>>>,
    loads: Vec<usize>,
}

impl Assignor {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::RoundRobin => "roundrobin",
            Self::CooperativeSticky => "cooperative-sticky",
        }
    }

    /// Returns the partitions of each member. The members must be in order of id.
    pub(super) fn assign(self, members: &[Subscription], counts: &PartitionCounts) -> Vec<Vec<TopicPartition>> {
        let subscribers = counts.iter().map(|(topic, &partitions)| {
            let members = (0..members.len()).filter(|member| members[*member].topics.contains(topic)).collect();
            TopicSubscribers { topic, partitions, members }
        });
        let subscribers: Vec<_> = subscribers.filter(|demand| !demand.members.is_empty()).collect();
        let placed = match self {
            Self::Range => range(&subscribers),
            Self::RoundRobin => round_robin(&subscribers),
            Self::CooperativeSticky => cooperative_sticky(&subscribers, members),
        };
        let mut assignment = vec![Vec::new(); members.len()];
        placed.into_iter().for_each(|(member, partition)| assignment[member].push(partition));
        assignment
    }
}

impl TopicSubscribers<'_> {
    fn partition(&self, index: i32) -> TopicPartition {
        TopicPartition::new(self.topic.clone(), index)
    }
}

impl Assignments {
    fn give(&mut self, member: usize, topic: usize, partition: i32) {
        self.held[member].entry(topic).or_default().push(partition);
        self.loads[member] += 1;
    }

    fn least_loaded(&self, demand: &TopicSubscribers<'_>) -> usize {
        *demand.members.iter().min_by_key(|member| self.loads[**member]).expect("a demand has a member")
    }

    /// Moves one partition from a member to another that has at least two fewer. Each move lowers the sum of the
    /// squares of the loads, so the balancing terminates.
    fn improve(&mut self, subscribers: &[TopicSubscribers<'_>]) -> bool {
        let mut by_load: Vec<_> = (0..self.loads.len()).collect();
        by_load.sort_by_key(|member| Reverse(self.loads[*member]));
        let found = by_load.into_iter().find_map(|from| {
            let topics = self.held[from].iter().filter(|(_, partitions)| !partitions.is_empty());
            let moves = topics.map(|(topic, _)| (from, *topic, self.least_loaded(&subscribers[*topic])));
            moves.filter(|(.., to)| self.loads[*to] + 1 < self.loads[from]).min_by_key(|(.., to)| self.loads[*to])
        });
        let Some((from, topic, to)) = found else { return false };
        // The last partition is the one that was assigned most recently, so the member may not have been reading it.
        let partition = self.held[from].get_mut(&topic).and_then(Vec::pop).expect("the member holds the topic");
        self.loads[from] -= 1;
        self.give(to, topic, partition);
        true
    }
}

fn range(subscribers: &[TopicSubscribers<'_>]) -> Vec<(usize, TopicPartition)> {
    let mut placed = Vec::new();
    for demand in subscribers {
        let total = demand.partitions as usize;
        let members = demand.members.len();
        let mut indexes = 0..demand.partitions;
        for (rank, member) in demand.members.iter().enumerate() {
            let share = total / members + usize::from(rank < total % members);
            placed.extend(indexes.by_ref().take(share).map(|index| (*member, demand.partition(index))));
        }
    }
    placed
}

fn round_robin(subscribers: &[TopicSubscribers<'_>]) -> Vec<(usize, TopicPartition)> {
    let mut placed = Vec::new();
    let mut turn = 0;
    for demand in subscribers {
        for index in 0..demand.partitions {
            let next = demand.members.partition_point(|member| *member < turn);
            let member = demand.members[next % demand.members.len()];
            placed.push((member, demand.partition(index)));
            turn = member + 1;
        }
    }
    placed
}

/// Runs the cooperative sticky assignor. A partition that must move is unassigned in this generation. Its owner revokes
/// it and rejoins, and the next generation assigns it.
fn cooperative_sticky(subscribers: &[TopicSubscribers<'_>], members: &[Subscription]) -> Vec<(usize, TopicPartition)> {
    let owners = owners(members);
    let mut holdings = Assignments { held: vec![BTreeMap::new(); members.len()], loads: vec![0; members.len()] };
    let mut free = Vec::new();
    for (topic, demand) in subscribers.iter().enumerate() {
        for index in 0..demand.partitions {
            match owners.get(&demand.partition(index)) {
                Some((_, Some(owner))) if demand.members.contains(owner) => holdings.give(*owner, topic, index),
                _ => free.push((topic, index)),
            }
        }
    }
    // The partitions with the fewest possible owners are assigned first.
    free.sort_by_key(|(topic, _)| subscribers[*topic].members.len());
    for (topic, index) in free {
        holdings.give(holdings.least_loaded(&subscribers[topic]), topic, index);
    }
    while holdings.improve(subscribers) {}

    let mut placed = Vec::new();
    for (member, held) in holdings.held.into_iter().enumerate() {
        for (topic, indexes) in held {
            placed.extend(indexes.into_iter().map(|index| (member, subscribers[topic].partition(index))));
        }
    }
    placed.retain(|(member, partition)| owners.get(partition).is_none_or(|(_, owner)| *owner == Some(*member)));
    placed
}

/// Returns the generation and owner of each owned partition. If two members claim one, the later generation wins, and
/// in a tie neither does.
fn owners(members: &[Subscription]) -> BTreeMap<&TopicPartition, (i32, Option<usize>)> {
    let mut owners = BTreeMap::new();
    for (member, subscription) in members.iter().enumerate() {
        let claim = (subscription.generation, Some(member));
        for partition in &subscription.owned {
            let owner = owners.entry(partition).or_insert(claim);
            match claim.0.cmp(&owner.0) {
                Ordering::Greater => *owner = claim,
                Ordering::Equal if *owner != claim => owner.1 = None,
                _ => {}
            }
        }
    }
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(topics: &[&str]) -> Subscription {
        Subscription { topics: topics.iter().map(|topic| (*topic).into()).collect(), owned: Vec::new(), generation: -1 }
    }

    fn shares(assignor: Assignor, members: &[Subscription]) -> Vec<String> {
        let assignment = assignor.assign(members, &[("a".into(), 3), ("b".into(), 3)].into());
        assignment.iter().map(|share| share.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")).collect()
    }

    /// Rebalances until nobody has to give anything up. Returns how many partitions were given up.
    fn settle(members: &mut [Subscription], counts: &PartitionCounts) -> usize {
        let mut moved = 0;
        for _ in 0..10 {
            let assignment = Assignor::CooperativeSticky.assign(members, counts);
            for (index, share) in assignment.iter().enumerate() {
                let mut others = members.iter().enumerate().filter(|(other, _)| *other != index);
                assert!(others.all(|(_, other)| share.iter().all(|each| !other.owned.contains(each))), "two readers");
            }
            let before = moved;
            for (member, share) in members.iter_mut().zip(assignment) {
                moved += member.owned.iter().filter(|each| !share.contains(each)).count();
                member.owned = share;
            }
            if moved == before {
                return moved;
            }
        }
        panic!("the group does not settle");
    }

    #[test]
    fn range_gives_runs_and_the_first_members_the_remainder() {
        let members = [member(&["a", "b"]), member(&["a", "b"])];
        assert_eq!(shares(Assignor::Range, &members), ["a/0 a/1 b/0 b/1", "a/2 b/2"]);
    }

    #[test]
    fn round_robin_deals_across_topics_and_skips_who_does_not_subscribe() {
        let members = [member(&["a", "b"]), member(&["a", "b"]), member(&["gone"])];
        assert_eq!(shares(Assignor::RoundRobin, &members), ["a/0 a/2 b/1", "a/1 b/0 b/2", ""]);
    }

    #[test]
    fn sticky_moves_only_what_a_newcomer_needs() {
        let counts = [("a".into(), 12)].into();
        let mut members = vec![member(&["a"]); 3];
        settle(&mut members, &counts);
        members.push(member(&["a"]));
        assert_eq!(settle(&mut members, &counts), 3);
        assert!(members.iter().all(|member| member.owned.len() == 3));
        members.remove(0);
        assert_eq!(settle(&mut members, &counts), 0);
    }

    #[test]
    fn of_two_claims_the_later_wins_and_a_tie_frees_the_partition() {
        let claim =
            |generation| Subscription { owned: vec![TopicPartition::new("a", 0)], generation, ..member(&["a"]) };
        assert!(shares(Assignor::CooperativeSticky, &[claim(1), claim(2)])[1].contains("a/0"));
        assert!(!shares(Assignor::CooperativeSticky, &[claim(2), claim(2)]).concat().contains("a/0"));
    }

    #[test]
    fn sticky_settles_complete_and_balanced_whatever_the_subscriptions() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let counts: PartitionCounts = ["a", "b", "c"].map(|topic| (topic.into(), random.i32(0..12))).into();
            let mut members = Vec::new();
            for _ in 0..12 {
                if members.len() > 1 && random.u8(..3) == 0 {
                    members.remove(random.usize(..members.len()));
                } else {
                    members.push(member(&["a", "b", "c"][random.usize(..2)..random.usize(2..=3)]));
                }
                settle(&mut members, &counts);
                let wanted = counts.iter().filter(|(topic, _)| members.iter().any(|each| each.topics.contains(topic)));
                let owned: usize = members.iter().map(|member| member.owned.len()).sum();
                assert_eq!(owned as i32, wanted.map(|(_, count)| count).sum::<i32>(), "seed {seed}");
                for (rich, poor) in members.iter().flat_map(|rich| members.iter().map(move |poor| (rich, poor))) {
                    let could_give = rich.owned.iter().any(|partition| poor.topics.contains(&partition.topic));
                    assert!(!could_give || rich.owned.len() <= poor.owned.len() + 1, "seed {seed}");
                }
            }
        }
    }
}
