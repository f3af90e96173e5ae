//! The `range` assignor.

use super::{GroupSpec, Partition};

pub fn assign(spec: &GroupSpec) -> Vec<Vec<Partition>> {
    // Static members go first and by their instance ids, so that a restart does not change the order.
    let mut order: Vec<_> = (0..spec.members.len()).collect();
    order.sort_by_key(|&member| (spec.members[member].instance.is_none(), &spec.members[member].instance));
    let mut ranks = vec![Vec::new(); spec.subscriptions.len()];
    order.iter().enumerate().for_each(|(rank, &member)| ranks[spec.members[member].subscription].push(rank));

    let mut targets = vec![Vec::new(); spec.members.len()];
    for (topic, subscriptions) in spec.subscriptions_by_topic().into_iter().enumerate() {
        let count = spec.partition_counts[topic];
        // Members beyond the number of partitions get none.
        let mut readers: Vec<_> = subscriptions.iter().flat_map(|&it| ranks[it].iter().take(count)).collect();
        readers.sort_unstable();
        let mut partitions = (0..count as i32).map(|index| (topic, index));
        for (place, &&rank) in readers.iter().enumerate() {
            let share = count / readers.len() + usize::from(place < count % readers.len());
            targets[order[rank]].extend(partitions.by_ref().take(share));
        }
    }
    targets
}
