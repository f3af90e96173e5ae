//! Finds where a partition's records end, if markers and aborted records follow them. No consumer is given those, so they
//! are no lag.
//!
//! The search goes backwards from the high watermark, a batch at a time. Until it meets an abort, it asks for no more bytes
//! than a marker has, and one request covers all of a broker's partitions.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_wire::batch::{self, MAX_MARKER_BYTES, Marker};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Admin;
use crate::cluster::{Cluster, Topics};
use crate::connection::Target;
use crate::error::{Error, ErrorCode};
use crate::offsets::IsolationLevel;
use crate::partition::{TopicPartition, by_topic};

/// Followers serve later versions too. One that trails its leader would seem to have no batch at the end.
const LAST_FETCH_FOR_LEADERS: i16 = 10;
const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// Beyond this many partitions, the searches of those that are no longer asked about are forgotten.
const REMEMBERED_PARTITIONS: usize = 100_000;

/// The searches so far. A partition is read again only when it has grown, and a search that ran out of time goes on where
/// it stopped. This is for Highwater's own tools, and may change in any release.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct RecordEnds(Arc<Mutex<HashMap<TopicPartition, Search>>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Search {
    high_watermark: i64,
    /// From here to the high watermark, there are only markers and aborted records.
    records_end: i64,
    has_met_abort: bool,
    is_done: bool,
}

impl RecordEnds {
    /// Returns, for each partition, an offset after which there are only markers and aborted records. Each range goes
    /// from the lowest offset of interest to the high watermark.
    ///
    /// A search that fails, or takes longer than `limit`, gives an offset that is too high.
    pub async fn find(
        &self,
        admin: &Admin,
        ranges: &BTreeMap<TopicPartition, Range<i64>>,
        limit: Duration,
    ) -> BTreeMap<TopicPartition, i64> {
        self.start(ranges);
        let _ = timeout(limit, self.search(&admin.cluster, ranges)).await;
        let searches = self.0.lock();
        let found = ranges.iter().map(|(partition, range)| {
            let search = searches.get(partition).filter(|search| search.high_watermark == range.end);
            (partition.clone(), search.map_or(range.end, |search| search.records_end))
        });
        found.collect()
    }

    fn start(&self, ranges: &BTreeMap<TopicPartition, Range<i64>>) {
        let mut searches = self.0.lock();
        if searches.len() > REMEMBERED_PARTITIONS {
            searches.retain(|partition, _| ranges.contains_key(partition));
        }
        for (partition, range) in ranges {
            if searches.get(partition).is_none_or(|search| search.high_watermark != range.end) {
                searches.insert(partition.clone(), Search::new(range.end));
            }
        }
    }

    async fn search(&self, cluster: &Cluster, ranges: &BTreeMap<TopicPartition, Range<i64>>) -> Result<(), Error> {
        let unfinished: Vec<_> =
            ranges.iter().filter(|(partition, range)| self.unfinished(partition, range.start).is_some()).collect();
        if unfinished.is_empty() {
            return Ok(());
        }
        let metadata = cluster.refresh(Topics::existing(&[TRANSACTIONS_TOPIC.into()])).await?;
        // A cluster that has never had a transaction has no markers.
        if metadata
            .topic(TRANSACTIONS_TOPIC)
            .is_err_and(|error| error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION))
        {
            return Ok(());
        }
        let mut by_leader = BTreeMap::<i32, Vec<_>>::new();
        for (partition, range) in unfinished {
            if let Ok(leader) = metadata.leader(partition) {
                by_leader.entry(leader.id).or_default().push((partition, range.start));
            }
        }
        let mut searching = Vec::new();
        for (leader, partitions) in by_leader {
            searching.push(self.search_at(cluster, metadata.target(leader)?, partitions));
        }
        join_all(searching).await.into_iter().collect()
    }

    async fn search_at(
        &self,
        cluster: &Cluster,
        leader: Target,
        mut partitions: Vec<(&TopicPartition, i64)>,
    ) -> Result<(), Error> {
        let mut after_abort = Vec::new();
        while !partitions.is_empty() {
            let mut asked = Vec::new();
            for (partition, floor) in std::mem::take(&mut partitions) {
                match self.unfinished(partition, floor) {
                    Some(search) if search.has_met_abort => after_abort.push((partition, floor)),
                    Some(search) => asked.push((partition, floor, search)),
                    None => {}
                }
            }
            partitions = self.step(cluster, &leader, asked, IsolationLevel::ReadUncommitted).await?;
        }
        // A broker sends a batch that exceeds the limit only for the first partition of a request.
        for (partition, floor) in after_abort {
            while let Some(search) = self.unfinished(partition, floor) {
                let asked = vec![(partition, floor, search)];
                if self.step(cluster, &leader, asked, IsolationLevel::ReadCommitted).await?.is_empty() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Looks at one more batch of each partition. Returns the partitions that were answered without an error.
    async fn step<'a>(
        &self,
        cluster: &Cluster,
        leader: &Target,
        asked: Vec<(&'a TopicPartition, i64, Search)>,
        isolation: IsolationLevel,
    ) -> Result<Vec<(&'a TopicPartition, i64)>, Error> {
        if asked.is_empty() {
            return Ok(Vec::new());
        }
        let entries = asked.iter().map(|(partition, _, search)| {
            let entry =
                FetchPartition::default().with_partition(partition.partition).with_fetch_offset(search.records_end - 1);
            (*partition, entry.with_partition_max_bytes(MAX_MARKER_BYTES as i32))
        });
        let topics = by_topic(entries, |name, each| FetchTopic::default().with_topic(name).with_partitions(each));
        let request = FetchRequest::default().with_isolation_level(isolation as i8).with_topics(topics);
        let connection = cluster.shared(leader).await?;
        let version = connection.version_among(ApiKey::Fetch as i16, 0..=LAST_FETCH_FOR_LEADERS)?;
        let response = connection.call_waiting(&request, version, Duration::ZERO).await?;

        let mut results = HashMap::new();
        for topic in &response.responses {
            let answered = topic.partitions.iter().filter(|each| each.error_code == 0);
            results.extend(answered.map(|each| ((topic.topic.as_str(), each.partition_index), each)));
        }
        let mut searches = self.0.lock();
        let mut answered = Vec::new();
        for (partition, floor, before) in asked {
            let Some(result) = results.get(&(partition.topic(), partition.partition)) else { continue };
            // Another call may have moved the search meanwhile.
            if let Some(search) = searches.get_mut(partition).filter(|search| **search == before) {
                search.apply(result);
            }
            answered.push((partition, floor));
        }
        Ok(answered)
    }

    fn unfinished(&self, partition: &TopicPartition, floor: i64) -> Option<Search> {
        self.0.lock().get(partition).copied().filter(|search| !search.is_done && search.records_end > floor.max(0))
    }
}

impl Search {
    fn new(high_watermark: i64) -> Self {
        Self { high_watermark, records_end: high_watermark, has_met_abort: false, is_done: false }
    }

    /// Takes the response to a fetch of the offset before `records_end`.
    fn apply(&mut self, fetched: &PartitionData) {
        // Without a batch, that offset is in one that is larger than a marker, or past the last stable offset.
        let Some(Ok(batch)) = batch::batches(fetched.records.as_deref().unwrap_or_default()).next() else {
            self.is_done = true;
            return;
        };
        let is_aborted = batch.is_transactional()
            && fetched.aborted_transactions.iter().flatten().any(|aborted| {
                aborted.producer_id.0 == batch.producer_id() && aborted.first_offset <= batch.last_offset()
            });
        // Compaction may have removed the offset, or emptied its batch.
        let is_gap = batch.base_offset() >= self.records_end || batch.record_count() == 0;
        if batch.is_control() || is_aborted || is_gap {
            self.has_met_abort |= Marker::parse(batch).is_some_and(|marker| !marker.committed);
            self.records_end = batch.base_offset().min(self.records_end - 1);
        } else {
            self.is_done = true;
        }
    }
}
