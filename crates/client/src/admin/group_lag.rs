//! The committed offsets of groups, and their lag.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use kafka_protocol::messages::OffsetFetchRequest;

use super::{Admin, GroupListing};
use crate::coordinator::{Coordinator, Position};
use crate::error::Error;
use crate::offsets::OffsetSpec;
use crate::partition::TopicPartition;

/// The longest search for the aborted records that are no part of a group's lag.
const RECORD_END_SEARCH: Duration = Duration::from_secs(5);
/// How many groups are asked for their offsets at a time.
const CONCURRENT_GROUPS: usize = 32;

type Committed = BTreeMap<TopicPartition, Position>;

/// A group's progress in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupOffset {
    /// The partition.
    pub partition: TopicPartition,
    /// The next offset that the group will read, if it has committed one.
    pub committed: Option<i64>,
    /// The partition's high watermark, if its leader could be asked.
    pub end: Option<i64>,
    /// Where the markers and aborted records before `end` begin.
    records_end: Option<i64>,
}

/// Where partitions end, for those whose leader could be asked.
struct Ends {
    high_watermarks: BTreeMap<TopicPartition, i64>,
    record_ends: BTreeMap<TopicPartition, i64>,
}

impl GroupOffset {
    /// Returns how many offsets the group has yet to read, up to the last record that is neither a transaction marker nor
    /// aborted. So it is 0 once the group has committed the offset after that record.
    pub fn lag(&self) -> Option<i64> {
        Some(self.records_end?.saturating_sub(self.committed?).max(0))
    }
}

impl Ends {
    fn progress(&self, partition: &TopicPartition, committed: &Committed) -> GroupOffset {
        GroupOffset {
            partition: partition.clone(),
            committed: committed.get(partition).map(|position| position.offset),
            end: self.high_watermarks.get(partition).copied(),
            records_end: self.record_ends.get(partition).copied(),
        }
    }
}

impl Admin {
    /// Returns the committed offsets of groups from [`list_groups`](Self::list_groups), with their lag, by group id. It
    /// asks about each partition's end once, however many groups read it.
    pub async fn list_group_offsets(
        &self,
        groups: &[GroupListing],
    ) -> BTreeMap<String, Result<Vec<GroupOffset>, Error>> {
        let asking: Vec<_> = groups.iter().map(|group| self.committed_by(group)).collect();
        let committed: Vec<_> = stream::iter(asking).buffered(CONCURRENT_GROUPS).collect().await;
        let ends = self.ends(&Vec::from_iter(committed.iter().flatten()), BTreeSet::new()).await;
        let progress = |committed: Committed| committed.keys().map(|it| ends.progress(it, &committed)).collect();
        groups.iter().zip(committed).map(|(group, committed)| (group.id.clone(), committed.map(progress))).collect()
    }

    /// Returns one group's progress in the partitions that it is assigned or has committed.
    pub(super) async fn group_offsets(
        &self,
        committed: &Committed,
        mut assigned: BTreeSet<TopicPartition>,
    ) -> Vec<GroupOffset> {
        let ends = self.ends(&[committed], assigned.clone()).await;
        assigned.extend(committed.keys().cloned());
        assigned.iter().map(|partition| ends.progress(partition, committed)).collect()
    }

    async fn committed_by(&self, group: &GroupListing) -> Result<Committed, Error> {
        let coordinator = Coordinator::new(self.cluster.clone(), &group.id);
        // The shared connection comes first, so that a thousand groups do not need a thousand logins.
        let listed = async {
            let target = self.cluster.metadata().target(group.coordinator)?;
            let request = OffsetFetchRequest::default().with_group_id(coordinator.group()).with_topics(None);
            coordinator.read_committed(&self.cluster.call(&target, &request).await?)
        };
        match listed.await {
            Err(error) if error.is_retriable() => {
                self.cluster.retry("reading a group's offsets", || coordinator.committed(None, false)).await
            }
            result => result,
        }
    }

    /// Looks up the ends of `partitions`, and of those that the groups have committed.
    async fn ends(&self, groups: &[&Committed], mut partitions: BTreeSet<TopicPartition>) -> Ends {
        partitions.extend(groups.iter().flat_map(|committed| committed.keys()).cloned());
        let found = self.list_offsets(&Vec::from_iter(partitions), OffsetSpec::Latest).await;
        let high_watermarks: BTreeMap<_, _> =
            found.into_iter().filter_map(|(partition, end)| Some((partition, end.ok()?))).collect();
        let mut unread = BTreeMap::<_, Range<i64>>::new();
        for (partition, position) in groups.iter().copied().flatten() {
            if let Some(&end) = high_watermarks.get(partition) {
                let range = unread.entry(partition.clone()).or_insert(end..end);
                range.start = range.start.min(position.offset);
            }
        }
        let limit = RECORD_END_SEARCH.min(self.cluster.config.api_timeout / 4);
        Ends { record_ends: self.record_ends.find(self, &unread, limit).await, high_watermarks }
    }
}
