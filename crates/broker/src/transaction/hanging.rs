//! Ends the transactions in a leader's partitions that no coordinator would end, and those that an operator wants ended.
//!
//! A log knows only producer ids, so the leader asks every coordinator. It aborts a transaction by itself only when all
//! have disowned it. Otherwise the transaction could be aborted here and committed elsewhere.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_log::OpenTransaction;
use highwater_metadata::{FeatureLevel, PartitionId, Reason, TRANSACTIONS_TOPIC};
use kafka_protocol::ResponseError;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::TransactionCoordinator;
use super::calls::Call;
use super::state::Inquiry;
use crate::error::PartitionError;
use crate::replica::transactions::{ProducerIdAndEpoch, Verification};
use crate::replication::Partition;

/// These bound the interval between checks, which is otherwise a tenth of `transaction.max.timeout.ms`.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// The limit for asking the coordinators and having the marker committed.
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

impl TransactionCoordinator {
    /// Aborts what `producer` has open in a partition, for an operator. If a coordinator owns the transaction, that
    /// aborts it in all its partitions. `coordinator_epoch` must be at least that of the producer's last marker.
    pub async fn abort_for_operator(
        &self,
        partition: &Arc<Partition>,
        producer: ProducerIdAndEpoch,
        coordinator_epoch: i32,
    ) -> Result<(), ResponseError> {
        let (asked, known) = partition.inspect(|state| (state.verification(), state.log.producer(producer.id)));
        let asked = asked.map_err(|error| error.response_error())?;
        if known.and_then(|known| known.last_marker).is_some_and(|marker| coordinator_epoch < marker.coordinator_epoch)
        {
            return Err(ResponseError::TransactionCoordinatorFenced);
        }
        let open = known.and_then(|known| known.transaction);
        let abort = async {
            let is_owned = self.inquire(Inquiry { producer, partition: partition.id, abort: true }).await?;
            let ended = match open {
                None => return Ok(()),
                Some(open) if is_owned => wait_for_marker(partition, open, asked).await,
                Some(open) if open.producer_epoch != producer.epoch => return Err(ResponseError::InvalidProducerEpoch),
                Some(open) => match partition.abort_disowned(open, asked, Reason::Operator) {
                    Ok(Some(mut marker)) => marker.confirmed().await,
                    Ok(None) => return Err(ResponseError::ConcurrentTransactions),
                    Err(error) => Err(error),
                },
            };
            ended.map_err(|error| error.response_error())
        };
        timeout(ABORT_TIMEOUT, abort).await.unwrap_or(Err(ResponseError::RequestTimedOut))
    }

    /// Looks for transactions that have been open for longer than any producer may ask for.
    pub(super) async fn abort_hanging_transactions(self: Arc<Self>) {
        let max_timeout = self.shared.config.max_timeout;
        loop {
            sleep((max_timeout / 10).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
            let snapshot = self.snapshots.current();
            if snapshot.image.feature_level < FeatureLevel::TRANSACTIONS {
                continue;
            }
            let now = self.env.wall_clock();
            let node_id = self.node_id;
            let overdue = move |partition: &Arc<Partition>| {
                partition.inspect(|state| {
                    let asked = state.verification().ok().filter(|_| state.log.check_transactions_known().is_ok())?;
                    let overdue = state.log.open_transactions().filter(|open| open.began + max_timeout < now);
                    Some(overdue.map(|open| (partition.clone(), open, asked)).collect::<Vec<_>>())
                })
            };
            let find = move || snapshot.replicas_led_by(node_id).filter_map(overdue).flatten().collect::<Vec<_>>();
            for (partition, open, asked) in self.env.blocking(find).await {
                let producer = ProducerIdAndEpoch { id: open.producer_id, epoch: open.producer_epoch };
                match timeout(ABORT_TIMEOUT, self.inquire(Inquiry { producer, partition: partition.id, abort: false }))
                    .await
                {
                    Ok(Ok(true)) => {}
                    Ok(Ok(false)) => _ = partition.abort_disowned(open, asked, Reason::TransactionDisowned),
                    unanswered => {
                        debug!("cannot ask every coordinator about the overdue transactions: {unanswered:?}");
                        break;
                    }
                }
            }
        }
    }

    /// Returns whether a coordinator will end the transaction. It is false only if every one has said that it will not.
    async fn inquire(&self, inquiry: Inquiry) -> Result<bool, ResponseError> {
        let image = self.snapshots.current().image.clone();
        let coordinators = image.topic_named(TRANSACTIONS_TOPIC).into_iter().flat_map(|it| it.identified_partitions());
        let ask =
            |(id, _): (PartitionId, _)| self.call_leader(id, move |_| Call::Inquire { coordinator: id.index, inquiry });
        let results = join_all(coordinators.map(ask)).await;
        if results.contains(&Ok(vec![true])) {
            Ok(true)
        } else if results.contains(&Err(ResponseError::InvalidTxnState)) {
            Err(ResponseError::InvalidTxnState)
        } else if results.iter().all(Result::is_ok) {
            Ok(false)
        } else {
            Err(ResponseError::CoordinatorNotAvailable)
        }
    }
}

/// Waits until a marker that came after `asked` has ended `open`, and is committed.
async fn wait_for_marker(
    partition: &Partition,
    open: OpenTransaction,
    asked: Verification,
) -> Result<(), PartitionError> {
    let moved = Arc::new(Notify::new());
    loop {
        let high_watermark = partition.high_watermark(asked.leader_epoch, Some(&moved))?;
        let marker = partition.inspect(|state| state.log.producer(open.producer_id)?.last_marker);
        if marker.is_some_and(|marker| (asked.log_end..high_watermark).contains(&marker.offset)) {
            return Ok(());
        }
        moved.notified().await;
    }
}
