//! Reads a topic back: its records from each leader, as a consumer would, and its batches from each replica's files.

use std::path::Path;
use std::time::Duration;

use highwater_client::TopicPartition;
use highwater_log::inspect::{Item, inspect};
use highwater_metadata::explain::Evidence;
use highwater_wire::batch::{Batch, DEFAULT_MAX_DECOMPRESSED_BYTES, Record, records};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::ledger::Ledger;
use super::verdict::{Divergence, Finding, Verdict};
use crate::fault::replica_directory;
use crate::{Cluster, Error, probe};

const WAIT_LIMIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const FETCH_VERSION: i16 = 11;
const FETCH_BYTES: i32 = 4 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// A batch's first offset, and unless it is damaged its leader epoch and checksum.
type Fingerprint = (i64, Option<(i32, u32)>);

impl Ledger {
    pub(crate) async fn audit(&self, cluster: &Cluster) -> Result<Verdict, Error> {
        Ok(self.audit_with_records(cluster).await?.0)
    }

    /// Audits the topic, and also returns the ledger's records that the log holds, in log order.
    ///
    /// This waits until each partition's whole log is committed, because a record above the high watermark is neither
    /// readable nor lost.
    pub(super) async fn audit_with_records(&self, cluster: &Cluster) -> Result<(Verdict, Vec<Finding>), Error> {
        let writes = self.writes();
        let deadline = Instant::now() + WAIT_LIMIT;
        let mut stored = Vec::new();
        let mut diverged = Vec::new();
        for index in 0..=writes.iter().map(|write| write.partition).max().unwrap_or(-1) {
            let partition = TopicPartition::new(self.topic.as_str(), index);
            loop {
                let evidence = cluster.evidence(&partition).await?;
                if let Some(evidence) = evidence.as_ref().filter(|evidence| is_settled(evidence))
                    && let Some(found) = self.read_back(cluster, evidence).await
                {
                    stored.extend(found);
                    diverged.extend(compare_replicas(cluster, &partition, evidence).await?);
                    break;
                }
                if Instant::now() > deadline {
                    let state = evidence.map_or("No broker answers.".to_owned(), |evidence| evidence.explain().summary);
                    return Err(Error::Unavailable(format!("cannot read {partition} to its end. {state}")));
                }
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok((Verdict::judge(&writes, &stored, diverged), stored))
    }

    async fn read_back(&self, cluster: &Cluster, evidence: &Evidence) -> Option<Vec<Finding>> {
        let mut found = Vec::new();
        let partition = evidence.report.index;
        read(cluster, evidence, 0, |record| {
            let headers = record.headers.iter().map(|header| (&header.key[..], header.value.as_deref()));
            found.extend(self.recognize(headers, record.value.as_deref()).map(|write| Finding {
                write,
                partition,
                offset: Some(record.offset),
            }));
        })
        .await?;
        Some(found)
    }
}

/// Calls `visit` for every record from `start` on that the leader serves. Returns `None` if the log cannot be read to
/// the end.
pub(crate) async fn read(
    cluster: &Cluster,
    evidence: &Evidence,
    start: i64,
    mut visit: impl FnMut(Record),
) -> Option<()> {
    let report = &evidence.report;
    let leader = evidence.report.state.leader?;
    let port = cluster.node(leader.0).ok()?.port();
    let replica = evidence.replicas.get(&leader)?;
    let mut next = replica.log_start.0.max(start);
    loop {
        let wanted = FetchPartition::default()
            .with_partition(report.index)
            .with_current_leader_epoch(report.state.leader_epoch.0)
            .with_fetch_offset(next)
            .with_partition_max_bytes(FETCH_BYTES);
        let topic = FetchTopic::default().with_topic(probe::topic_name(&report.topic)).with_partitions(vec![wanted]);
        let request = FetchRequest::default().with_topics(vec![topic]);
        let mut response = timeout(FETCH_TIMEOUT, probe::call(port, FETCH_VERSION, &request)).await.ok()??;
        let answer = response.responses.pop()?.partitions.pop().filter(|answer| answer.error_code == 0)?;
        let mut bytes = answer.records.unwrap_or_default();
        let from = next;
        while let Ok(batch) = Batch::parse(&bytes) {
            batch.verify_crc().ok()?;
            let size = batch.bytes().len();
            let after = batch.header().next_offset();
            for record in records(&bytes.split_to(size), DEFAULT_MAX_DECOMPRESSED_BYTES).ok()? {
                record.map(|record| (record.offset >= next).then(|| visit(record))).ok()?;
            }
            next = after;
        }
        // Another producer may keep writing for ever.
        if next == from || next > replica.log_end.offset.0 {
            return (next >= replica.high_watermark.0).then_some(());
        }
    }
}

/// Returns whether the leader has committed its whole log, and every in-sync replica has answered.
fn is_settled(evidence: &Evidence) -> bool {
    let state = &evidence.report.state;
    let end = evidence.explain().high_watermark;
    let leader = state.leader.and_then(|id| evidence.replicas.get(&id));
    leader.is_some_and(|leader| Some(leader.log_end.offset) == end)
        && state.isr.iter().all(|id| evidence.replicas.contains_key(id))
}

async fn compare_replicas(
    cluster: &Cluster,
    partition: &TopicPartition,
    evidence: &Evidence,
) -> Result<Vec<Divergence>, Error> {
    let state = &evidence.report.state;
    let replicas = || state.isr.iter().filter_map(|id| evidence.replicas.get(id));
    let start = replicas().map(|replica| replica.log_start.0).max().unwrap_or(0);
    let end = evidence.explain().high_watermark.unwrap_or_default().0;
    let mut leaders = None;
    let mut diverged = Vec::new();
    for id in state.leader.iter().chain(state.isr.iter().filter(|&&id| Some(id) != state.leader)) {
        let directory = replica_directory(cluster.node(id.0)?, partition);
        let read = spawn_blocking(move || fingerprints(&directory)).await.unwrap_or_else(|error| Err(error.into()));
        let mut own = read.map_err(Error::io(format!("read {partition} on broker {id}")))?;
        own.retain(|(offset, _)| (start..end).contains(offset));
        let leaders = leaders.get_or_insert_with(|| own.clone());
        let differs = (0..own.len().max(leaders.len())).find(|&index| own.get(index) != leaders.get(index));
        let offset = differs.and_then(|index| leaders.get(index).or(own.get(index))).map(|&(offset, _)| offset);
        diverged.extend(offset.map(|offset| Divergence { partition: partition.partition(), broker: id.0, offset }));
    }
    Ok(diverged)
}

fn fingerprints(directory: &Path) -> std::io::Result<Vec<Fingerprint>> {
    let mut found = Vec::new();
    inspect(directory, &mut |item| {
        match item {
            Item::Batch { batch, .. } => {
                let header = batch.header();
                found.push((header.base_offset(), Some((header.leader_epoch(), header.crc()))));
            }
            Item::Damage { from, .. } => found.push((from.0, None)),
            _ => {}
        }
        Ok(())
    })?;
    Ok(found)
}
