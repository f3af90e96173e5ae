//! Reads a topic back: its records from each leader, as a consumer would, and its batches from each replica's files.

use std::path::Path;
use std::time::Duration;

use highwater_client::{IsolationLevel, TopicPartition};
use highwater_log::inspect::{Item, inspect};
use highwater_metadata::explain::Evidence;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::fetch::{View, read};
use super::ledger::Ledger;
use super::verdict::{Divergence, Finding, Verdict};
use crate::fault::replica_directory;
use crate::{Cluster, Error};

const WAIT_LIMIT: Duration = Duration::from_secs(60);
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A batch's first offset, and unless it is damaged its leader epoch and checksum.
type Fingerprint = (i64, Option<(i32, u32)>);

impl Ledger {
    pub(crate) async fn audit(&self, cluster: &Cluster) -> Result<Verdict, Error> {
        Ok(self.audit_with_records(cluster).await?.0)
    }

    /// Audits the topic, and also returns the ledger's records that the log holds, in log order.
    pub(super) async fn audit_with_records(&self, cluster: &Cluster) -> Result<(Verdict, Vec<Finding>), Error> {
        let writes = self.writes();
        let mut stored = Vec::new();
        let mut diverged = Vec::new();
        for index in 0..=writes.iter().map(|write| write.partition).max().unwrap_or(-1) {
            let partition = TopicPartition::new(self.topic.as_str(), index);
            let (records, replicas) =
                self.audit_partition(cluster, &partition, IsolationLevel::ReadUncommitted).await?;
            stored.extend(records);
            diverged.extend(replicas);
        }
        Ok((Verdict::judge(&writes, &stored, diverged), stored))
    }

    /// Returns the ledger's records in a partition, and the in-sync replicas that differ from its leader.
    pub(super) async fn audit_partition(
        &self,
        cluster: &Cluster,
        partition: &TopicPartition,
        isolation: IsolationLevel,
    ) -> Result<(Vec<Finding>, Vec<Divergence>), Error> {
        let read = |evidence| async move { Some((self.read_back(cluster, &evidence, isolation).await?, evidence)) };
        let (records, evidence) = when_settled(cluster, partition, read).await?;
        Ok((records, compare_replicas(cluster, partition, &evidence).await?))
    }

    async fn read_back(
        &self,
        cluster: &Cluster,
        evidence: &Evidence,
        isolation: IsolationLevel,
    ) -> Option<Vec<Finding>> {
        let mut found = Vec::new();
        let partition = evidence.report.index;
        read(cluster, evidence, 0, View::Consumer(isolation), |record| {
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

/// Calls `attempt` until it succeeds. Each call waits until the partition's whole log is committed, because a record
/// above the high watermark is neither readable nor lost.
pub(super) async fn when_settled<T, F: Future<Output = Option<T>>>(
    cluster: &Cluster,
    partition: &TopicPartition,
    attempt: impl Fn(Evidence) -> F,
) -> Result<T, Error> {
    let deadline = Instant::now() + WAIT_LIMIT;
    loop {
        let evidence = cluster.evidence(partition).await?;
        let state = evidence.as_ref().map_or("No broker answers.".to_owned(), |evidence| evidence.explain().summary);
        if let Some(evidence) = evidence.filter(is_settled)
            && let Some(result) = attempt(evidence).await
        {
            return Ok(result);
        }
        if Instant::now() > deadline {
            return Err(Error::Unavailable(format!("cannot read {partition} to its end. {state}")));
        }
        sleep(POLL_INTERVAL).await;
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
