//! Reads a topic back as a `read_committed` consumer would, once its transactions have had the time to end.

use std::time::Duration;

use futures_util::future::try_join_all;
use highwater_client::{IsolationLevel, TopicPartition};
use tokio::time::{Instant, sleep};

use super::history::{FinalRead, PartitionEnd};
use super::producer::TRANSACTION_TIMEOUT;
use crate::checker::audit::{POLL_INTERVAL, when_settled};
use crate::checker::fetch::stable_offset;
use crate::checker::ledger::Ledger;
use crate::{Cluster, Error};

/// A stable offset that stands still below the high watermark for this long is stuck.
const STUCK_AFTER: Duration = TRANSACTION_TIMEOUT.saturating_mul(4);

/// Reads the ledger's records from a topic to which no client of the checker writes any more.
pub(super) async fn final_read(
    cluster: &Cluster,
    ledger: &Ledger,
    topic: &str,
    partitions: i32,
) -> Result<FinalRead, Error> {
    let partitions: Vec<_> = (0..partitions).map(|index| TopicPartition::new(topic, index)).collect();
    let waits: Vec<_> = partitions.iter().map(|partition| wait_until_stable(cluster, partition)).collect();
    let mut read = FinalRead { topic: topic.to_owned(), ends: try_join_all(waits).await?, ..FinalRead::default() };
    for partition in &partitions {
        let (records, diverged) = ledger.audit_partition(cluster, partition, IsolationLevel::ReadCommitted).await?;
        read.records.extend(records);
        read.diverged.extend(diverged);
    }
    Ok(read)
}

/// Waits until every transaction that is open in the partition now has ended, or the stable offset is stuck.
async fn wait_until_stable(cluster: &Cluster, partition: &TopicPartition) -> Result<PartitionEnd, Error> {
    let mut end = measure(cluster, partition).await?;
    let mut deadline = Instant::now() + STUCK_AFTER;
    while end.is_stuck() && Instant::now() < deadline {
        sleep(4 * POLL_INTERVAL).await;
        let stable_offset = measure(cluster, partition).await?.stable_offset;
        if stable_offset > end.stable_offset {
            end.stable_offset = stable_offset;
            deadline = Instant::now() + STUCK_AFTER;
        }
    }
    Ok(end)
}

async fn measure(cluster: &Cluster, partition: &TopicPartition) -> Result<PartitionEnd, Error> {
    when_settled(cluster, partition, |evidence| async move {
        let high_watermark = evidence.explain().high_watermark?.0;
        Some(PartitionEnd { high_watermark, stable_offset: stable_offset(cluster, &evidence).await? })
    })
    .await
}
