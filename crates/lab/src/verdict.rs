//! The verdict on the user's own traffic: reads the logs, and waits for what is still open. `traffic` does the judging.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, StreamExt};
use highwater_client::TopicPartition;
use highwater_metadata::explain::Evidence;
use highwater_metadata::query::{QueryError, ReplicaReport};
use highwater_wire::batch::batches;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::traffic::{self, AppliedFault, LogState, PartitionLog, TrafficVerdict, WantedLog};
use crate::{Cluster, probe};

/// How long a verdict waits for leaders, for commits, and for clients that may retry.
const WAIT_LIMIT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The logs are read again after at most this long, while something is open.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const CONCURRENT_READS: usize = 8;
/// How many batches of all logs are kept besides the observed ones.
const MAX_OTHER_BATCHES: usize = 500_000;
const FETCH_VERSION: i16 = 11;
const FETCH_BYTES: i32 = 4 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

impl Cluster {
    /// Judges the traffic of every client but the lab's own, since the cluster started. It finds records that were
    /// acknowledged and lost, duplicated or reordered by a retry, or refused and never sent again, and offsets that were
    /// committed past records which were never fetched.
    ///
    /// This heals no fault. It waits for up to 15 seconds for partitions to be readable and for clients to finish their
    /// retries. What it cannot judge by then is among the verdict's gaps.
    pub fn verdict(&self) -> BoxFuture<'_, TrafficVerdict> {
        Box::pin(async move {
            let asked_at = Instant::now();
            let deadline = asked_at + WAIT_LIMIT;
            loop {
                // The observations come first, so that the logs have all that was acknowledged in them.
                let now = Instant::now();
                let observations = self.shared.recorder.observations();
                let faults = self.applied_faults();
                let logs = self.read_logs(observations.wanted_logs(), deadline).await;
                let judging = spawn_blocking(move || {
                    let evidence =
                        traffic::Evidence { observations: &observations, logs: &logs, faults: &faults, asked_at, now };
                    traffic::judge(&evidence)
                });
                let judgement = judging.await.expect("judging neither panics nor is cancelled");
                match judgement.decidable_at.filter(|&at| at.max(Instant::now()) < deadline) {
                    Some(at) => sleep((at - now).clamp(POLL_INTERVAL, LONGEST_PAUSE)).await,
                    None => return judgement.verdict,
                }
            }
        })
    }

    /// Returns the faults of nodes and links. That of a request or of a client's link is named by the exchanges that it
    /// touched.
    fn applied_faults(&self) -> Vec<AppliedFault> {
        let applied = self.fault_history().into_iter().filter(|it| {
            it.fault == "heal" || (it.client.is_none() && !it.nodes.is_empty() && !it.fault.contains(" client:"))
        });
        applied.map(|it| AppliedFault { at: it.at, fault: it.fault, message: it.message, nodes: it.nodes }).collect()
    }

    async fn read_logs(
        &self,
        wanted: BTreeMap<TopicPartition, WantedLog>,
        deadline: Instant,
    ) -> BTreeMap<TopicPartition, LogState> {
        let others = MAX_OTHER_BATCHES / wanted.len().max(1);
        let reads = wanted.into_iter().map(|(partition, wanted)| async move {
            // Each transaction adds a marker to the batches that were observed.
            let log = self.read_log(&partition, wanted.from, 2 * wanted.batches + others, deadline).await;
            (partition, log)
        });
        stream::iter(Vec::from_iter(reads)).buffer_unordered(CONCURRENT_READS).collect().await
    }

    /// Reads a log up to the end that its leader has now, once that is committed.
    async fn read_log(&self, partition: &TopicPartition, from: i64, max_batches: usize, deadline: Instant) -> LogState {
        let mut target = None;
        loop {
            let is_last_try = Instant::now() > deadline;
            let mut reports = Vec::new();
            let mut is_unknown = false;
            for report in self.reports(partition).await {
                match report {
                    Ok(report) => reports.push(report),
                    Err(QueryError::UnknownTopic { .. } | QueryError::UnknownPartition { .. }) => is_unknown = true,
                    Err(_) => {}
                }
            }
            let mut evidence = reports.pop().map(Evidence::new);
            if let Some(evidence) = &mut evidence {
                reports.into_iter().for_each(|report| evidence.add(report));
            } else if is_unknown {
                return LogState::Missing;
            }
            if let Some(evidence) = &evidence
                && let Some(leader) = confirmed_leader(evidence)
            {
                let epoch = evidence.report.state.leader_epoch;
                let (_, end) =
                    *target.insert(target.filter(|(it, _)| *it == epoch).unwrap_or((epoch, leader.log_end.offset.0)));
                if (leader.high_watermark.0 >= end || is_last_try)
                    && let Some(log) =
                        self.fetch_log(evidence, from.max(leader.log_start.0).min(end), end, max_batches).await
                {
                    return LogState::Read(log);
                }
            }
            if is_last_try {
                return LogState::Unreadable(
                    evidence.map_or("No broker answers.".to_owned(), |it| it.explain().summary),
                );
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Fetches the committed batches from `from` up to `end`. Returns `None` if the leader does not serve them.
    async fn fetch_log(&self, evidence: &Evidence, from: i64, end: i64, max_batches: usize) -> Option<PartitionLog> {
        let report = &evidence.report;
        let leader = report.state.leader?.0;
        let port = self.node(leader).ok()?.port();
        let mut log = PartitionLog::new(leader, from..end, max_batches);
        while log.next_offset() < end {
            let offset = log.next_offset();
            let wanted = FetchPartition::default()
                .with_partition(report.index)
                .with_current_leader_epoch(report.state.leader_epoch.0)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(FETCH_BYTES);
            let topic =
                FetchTopic::default().with_topic(probe::topic_name(&report.topic)).with_partitions(vec![wanted]);
            let request = FetchRequest::default().with_topics(vec![topic]);
            let mut response = timeout(FETCH_TIMEOUT, probe::call(port, FETCH_VERSION, &request)).await.ok()??;
            let answer = response.responses.pop()?.partitions.pop().filter(|answer| answer.error_code == 0)?;
            for batch in batches(answer.records.as_deref().unwrap_or_default()) {
                log.push(batch.ok()?);
            }
            if log.next_offset() == offset {
                log.skip_to(answer.high_watermark.min(end));
                break;
            }
        }
        Some(log)
    }
}

/// Returns the leader's replica, if every in-sync replica has answered. One of those would know of a newer leader.
fn confirmed_leader(evidence: &Evidence) -> Option<&ReplicaReport> {
    let state = &evidence.report.state;
    let leader = evidence.replicas.get(&state.leader?)?;
    let is_leading = leader.leading.as_ref().is_some_and(|leading| leading.epoch == state.leader_epoch);
    (is_leading && state.isr.iter().all(|id| evidence.replicas.contains_key(id))).then_some(leader)
}
