//! Delivers the markers of prepared transactions. Each partition is tried by itself, so one that is offline delays no
//! other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::{PartitionId, TRANSACTIONS_TOPIC};
use highwater_rpc::backoff::Backoff;
use tokio::time::timeout;
use tracing::debug;

use super::TransactionCoordinator;
use super::calls::Call;
use super::shard::{Command, TransactionShard};
use super::state::MarkerDelivery;
use crate::coordinator::ShardHandle;
use crate::replica::transactions::MarkerRequest;

const RETRY_BACKOFF: Backoff = Backoff::doubling(Duration::from_millis(5), Duration::from_secs(1));

impl TransactionCoordinator {
    pub(super) async fn deliver_markers(self: Arc<Self>) {
        loop {
            self.shared.delivery_added.notified().await;
            for (delivery, shard) in std::mem::take(&mut *self.shared.deliveries.lock()) {
                self.env.spawn(self.clone().deliver(delivery, shard));
            }
        }
    }

    /// Ends early if the shard's epoch ends. The next coordinator then sends all the markers again.
    async fn deliver(self: Arc<Self>, delivery: MarkerDelivery, shard: ShardHandle<TransactionShard>) {
        let written =
            join_all(delivery.partitions.iter().map(|&partition| self.write_marker(partition, delivery.request)));
        tokio::select! {
            biased;
            () = shard.closed() => {}
            _ = written => shard.send(Command::MarkersWritten(delivery.id.clone())).await,
        }
    }

    /// Returns once the partition has committed the marker, or its topic is gone.
    async fn write_marker(&self, partition: PartitionId, request: MarkerRequest) {
        let mut backoff = RETRY_BACKOFF;
        loop {
            let image = self.snapshots.current().image.clone();
            let state = image.partition(partition).cloned();
            // A coordinator has applied all the metadata that its predecessors acted on. The exception is a stopping
            // broker, whose image is empty.
            if state.is_none() && image.topic_named(TRANSACTIONS_TOPIC).is_some() {
                return;
            }
            drop(image);
            match self
                .call_leader(partition, |leader_epoch| Call::WriteMarker { partition, leader_epoch, request })
                .await
            {
                Ok(_) => return,
                Err(error) => {
                    debug!("the marker of {:?} for {partition:?} will be sent again: {error}", request.producer)
                }
            }
            let changed = self.snapshots.wait_for(|snapshot| snapshot.image.partition(partition) != state.as_ref());
            _ = timeout(backoff.next_delay(), changed).await;
        }
    }
}
