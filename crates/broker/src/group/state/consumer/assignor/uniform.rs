//! The `uniform` assignor.
//!
//! Members keep what they may, and the free partitions go to those with the fewest. Then partitions move, one at a
//! time, from the member with the most to one that has at least two fewer. If subscriptions differ, a move may need a
//! chain of members, each of which passes a partition to the next. The result is as even as the subscriptions allow.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};

use super::{GroupSpec, Partition};

/// Balancing ends after this many steps, which only very large groups with many different subscriptions reach. The
/// result is then complete but not as even as it could be.
const MAX_STEPS: usize = 20_000_000;

/// A mark in [`Search`] for what no chain can usefully pass through.
const EXHAUSTED: usize = usize::MAX;

/// A member's number of partitions, and the member.
type Load = (usize, usize);

struct Assignment<'a> {
    spec: &'a GroupSpec,
    subscriptions_by_topic: Vec<Vec<usize>>,
    members: Vec<Share>,
    /// The members of each subscription.
    loads: Vec<BTreeSet<Load>>,
}

#[derive(Default)]
struct Share {
    /// The indexes in each topic. The newest are last and are passed on first, since that moves nothing twice.
    partitions: BTreeMap<usize, Vec<i32>>,
    count: usize,
    /// The topic to give from next. Taking turns leaves every member with a part of each topic.
    next_topic: usize,
}

/// A breadth-first search for a chain. The marks hold the number of the search that last reached each item.
struct Search {
    number: usize,
    steps: usize,
    topic_marks: Vec<usize>,
    subscription_marks: Vec<usize>,
    /// For each subscription that was reached: the member that would give to it, and from which topic.
    givers: Vec<(usize, usize)>,
}

pub fn assign(spec: &GroupSpec) -> Vec<Vec<Partition>> {
    let mut assignment = Assignment {
        spec,
        subscriptions_by_topic: spec.subscriptions_by_topic(),
        members: spec.members.iter().map(|_| Share::default()).collect(),
        loads: vec![BTreeSet::new(); spec.subscriptions.len()],
    };
    let is_taken = assignment.keep_previous();
    assignment.hand_out_free(is_taken);
    assignment.balance();
    assignment.members.into_iter().map(Share::into_sorted).collect()
}

impl Assignment<'_> {
    /// Returns which partitions of each topic have a member now.
    fn keep_previous(&mut self) -> Vec<Vec<bool>> {
        let mut is_taken: Vec<_> = self.spec.partition_counts.iter().map(|&count| vec![false; count]).collect();
        for (at, (member, share)) in self.spec.members.iter().zip(&mut self.members).enumerate() {
            for &(topic, index) in &member.previous {
                if self.spec.subscriptions[member.subscription].binary_search(&topic).is_ok()
                    && let Some(is_taken @ false) = is_taken[topic].get_mut(index as usize)
                {
                    *is_taken = true;
                    share.partitions.entry(topic).or_default().push(index);
                    share.count += 1;
                }
            }
            self.loads[member.subscription].insert((share.count, at));
        }
        is_taken
    }

    fn hand_out_free(&mut self, is_taken: Vec<Vec<bool>>) {
        // The topics with the fewest readers go first, while those readers still have room.
        let mut topics: Vec<_> = (0..is_taken.len()).filter(|&topic| is_taken[topic].contains(&false)).collect();
        topics.sort_by_cached_key(|&topic| {
            self.subscriptions_by_topic[topic].iter().map(|&it| self.loads[it].len()).sum::<usize>()
        });
        for topic in topics {
            let readers = self.subscriptions_by_topic[topic].iter().filter_map(|&it| self.loads[it].first());
            let mut lightest: BinaryHeap<_> = readers.copied().map(Reverse).collect();
            for (index, _) in (0..).zip(&is_taken[topic]).filter(|(_, is_taken)| !**is_taken) {
                let Some(Reverse((_, member))) = lightest.pop() else { break };
                self.give(member, (topic, index));
                lightest.extend(self.loads[self.spec.members[member].subscription].first().copied().map(Reverse));
            }
        }
    }

    fn balance(&mut self) {
        let mut search = Search {
            number: 0,
            steps: 0,
            topic_marks: vec![0; self.spec.partition_counts.len()],
            subscription_marks: vec![0; self.loads.len()],
            givers: vec![(0, 0); self.loads.len()],
        };
        let mut heaviest: BinaryHeap<Load> = self.loads.iter().flatten().copied().collect();
        while let Some((count, giver)) = heaviest.pop().filter(|(count, _)| *count > 1 && search.steps < MAX_STEPS) {
            // A member that has gained since this entry was made has a newer one.
            if count != self.members[giver].count {
                continue;
            }
            let Some(receiver) = search.find_receiver(self, giver) else { continue };
            let mut to = receiver;
            while to != giver {
                let (from, topic) = search.givers[self.spec.members[to].subscription];
                let index = self.take(from, topic);
                self.give(to, (topic, index));
                to = from;
            }
            heaviest.extend([giver, receiver].map(|member| (self.members[member].count, member)));
        }
    }

    fn give(&mut self, member: usize, (topic, index): Partition) {
        self.members[member].partitions.entry(topic).or_default().push(index);
        self.set_count(member, self.members[member].count + 1);
    }

    fn take(&mut self, member: usize, topic: usize) -> i32 {
        let share = &mut self.members[member];
        let indexes = share.partitions.get_mut(&topic).expect("a chain names topics that its givers have");
        let index = indexes.pop().expect("a topic without partitions is removed");
        if indexes.is_empty() {
            share.partitions.remove(&topic);
        }
        share.next_topic = topic + 1;
        self.set_count(member, self.members[member].count - 1);
        index
    }

    fn set_count(&mut self, member: usize, count: usize) {
        let loads = &mut self.loads[self.spec.members[member].subscription];
        loads.remove(&(std::mem::replace(&mut self.members[member].count, count), member));
        loads.insert((count, member));
    }
}

impl Search {
    /// Returns the end of a shortest chain from `giver` to a member with at least two partitions fewer.
    fn find_receiver(&mut self, assignment: &Assignment<'_>, giver: usize) -> Option<usize> {
        self.number += 1;
        let wanted = assignment.members[giver].count - 2;
        let mut topics = Vec::new();
        let mut subscriptions = Vec::new();
        let mut expanded = 0;
        let mut members = VecDeque::from([giver]);
        loop {
            while let Some(member) = members.pop_front() {
                for topic in assignment.members[member].topics_in_turn() {
                    self.steps += 1;
                    if !mark(&mut self.topic_marks[topic], self.number) {
                        continue;
                    }
                    topics.push(topic);
                    let first_new = subscriptions.len();
                    for &subscription in &assignment.subscriptions_by_topic[topic] {
                        self.steps += 1;
                        if mark(&mut self.subscription_marks[subscription], self.number) {
                            self.givers[subscription] = (member, topic);
                            subscriptions.push(subscription);
                        }
                    }
                    let lightest =
                        subscriptions[first_new..].iter().filter_map(|&it| assignment.loads[it].first()).min();
                    if let Some(&(_, receiver)) = lightest.filter(|(count, _)| *count <= wanted) {
                        return Some(receiver);
                    }
                }
            }
            let Some(&subscription) = subscriptions.get(expanded) else { break };
            expanded += 1;
            self.steps += assignment.loads[subscription].len();
            members.extend(assignment.loads[subscription].iter().map(|(_, member)| *member));
        }
        // No chain leads out of what was reached, and later givers have no more partitions than this one.
        topics.into_iter().for_each(|topic| self.topic_marks[topic] = EXHAUSTED);
        subscriptions.into_iter().for_each(|subscription| self.subscription_marks[subscription] = EXHAUSTED);
        None
    }
}

/// Marks an item as reached, and returns false if it was already.
fn mark(mark: &mut usize, search: usize) -> bool {
    let is_new = *mark < search;
    *mark = search.max(*mark);
    is_new
}

impl Share {
    fn topics_in_turn(&self) -> impl Iterator<Item = usize> {
        let topics = self.partitions.range(self.next_topic..).chain(self.partitions.range(..self.next_topic));
        topics.map(|(topic, _)| *topic)
    }

    fn into_sorted(self) -> Vec<Partition> {
        let partitions =
            self.partitions.into_iter().flat_map(|(topic, all)| all.into_iter().map(move |it| (topic, it)));
        let mut partitions: Vec<_> = partitions.collect();
        partitions.sort_unstable();
        partitions
    }
}
