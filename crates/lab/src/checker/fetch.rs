//! Fetches straight from a partition's leader. It shares no code with the client, so that each checks the other.

use std::collections::BTreeSet;
use std::time::Duration;

use highwater_client::IsolationLevel;
use highwater_metadata::explain::Evidence;
use highwater_wire::batch::{Batch, DEFAULT_MAX_DECOMPRESSED_BYTES, Marker, Record, records};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{AbortedTransaction, PartitionData};
use tokio::time::timeout;

use crate::{Cluster, probe};

const FETCH_VERSION: i16 = 11;
const FETCH_BYTES: i32 = 4 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Which records to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum View {
    /// Those that an application gets.
    Consumer(IsolationLevel),
    /// Every record below the high watermark, markers included.
    Log,
}

/// Tells which batches of one response a consumer leaves out.
struct BatchFilter {
    /// The aborted transactions that no batch has reached yet, with the earliest last.
    ahead: Vec<AbortedTransaction>,
    /// The producers whose aborted transaction has begun, and has not had its marker.
    aborting: BTreeSet<i64>,
}

/// Calls `visit` for every record from `start` on that the leader serves in this view. Returns `None` if the log cannot
/// be read to the end, which for `read_committed` is the last stable offset.
pub(crate) async fn read(
    cluster: &Cluster,
    evidence: &Evidence,
    start: i64,
    view: View,
    mut visit: impl FnMut(Record),
) -> Option<()> {
    let isolation = match view {
        View::Consumer(isolation) => isolation,
        View::Log => IsolationLevel::ReadUncommitted,
    };
    let replica = evidence.replicas.get(&evidence.report.state.leader?)?;
    let mut next = replica.log_start.0.max(start);
    loop {
        let answer = fetch(cluster, evidence, next, isolation).await?;
        let mut filter = BatchFilter::new(answer.aborted_transactions.unwrap_or_default());
        let mut bytes = answer.records.unwrap_or_default();
        let from = next;
        while let Ok(batch) = Batch::parse(&bytes) {
            batch.verify_crc().ok()?;
            let is_shown = view == View::Log || filter.shows(batch);
            let after = batch.header().next_offset();
            let batch = bytes.split_to(batch.bytes().len());
            if is_shown {
                for record in records(&batch, DEFAULT_MAX_DECOMPRESSED_BYTES).ok()? {
                    record.map(|record| (record.offset >= next).then(|| visit(record))).ok()?;
                }
            }
            next = after;
        }
        // Another producer may keep writing for ever.
        if next == from || next > replica.log_end.offset.0 {
            let is_held_back = isolation == IsolationLevel::ReadCommitted && next >= answer.last_stable_offset;
            return (is_held_back || next >= replica.high_watermark.0).then_some(());
        }
    }
}

/// Returns the last stable offset that the leader gives to consumers.
pub(crate) async fn stable_offset(cluster: &Cluster, evidence: &Evidence) -> Option<i64> {
    let end = evidence.explain().high_watermark?.0;
    Some(fetch(cluster, evidence, end, IsolationLevel::ReadCommitted).await?.last_stable_offset)
}

async fn fetch(
    cluster: &Cluster,
    evidence: &Evidence,
    offset: i64,
    isolation: IsolationLevel,
) -> Option<PartitionData> {
    let report = &evidence.report;
    let port = cluster.node(report.state.leader?.0).ok()?.port();
    let wanted = FetchPartition::default()
        .with_partition(report.index)
        .with_current_leader_epoch(report.state.leader_epoch.0)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(FETCH_BYTES);
    let topic = FetchTopic::default().with_topic(probe::topic_name(&report.topic)).with_partitions(vec![wanted]);
    let request = FetchRequest::default()
        .with_isolation_level((isolation == IsolationLevel::ReadCommitted).into())
        .with_topics(vec![topic]);
    let mut response = timeout(FETCH_TIMEOUT, probe::call(port, FETCH_VERSION, &request)).await.ok()??;
    response.responses.pop()?.partitions.pop().filter(|answer| answer.error_code == 0)
}

impl BatchFilter {
    fn new(mut aborted: Vec<AbortedTransaction>) -> Self {
        aborted.sort_by_key(|transaction| std::cmp::Reverse(transaction.first_offset));
        Self { ahead: aborted, aborting: BTreeSet::new() }
    }

    /// Call this for every batch, in order.
    fn shows(&mut self, batch: Batch<'_>) -> bool {
        let header = batch.header();
        while let Some(begun) = self.ahead.pop_if(|transaction| transaction.first_offset <= header.last_offset()) {
            self.aborting.insert(begun.producer_id.0);
        }
        if Marker::parse(batch).is_some_and(|marker| !marker.committed) {
            self.aborting.remove(&header.producer_id());
        }
        let is_aborted = header.is_transactional() && self.aborting.contains(&header.producer_id());
        !header.is_control() && !is_aborted
    }
}
