//! Connects the transaction state machine to the coordinator runtime, and to the tasks that work for it.

use std::sync::Arc;

use highwater_env::LogRateLimiter;
use highwater_metadata::display::Excerpt;
use highwater_metadata::query::Owner;
use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataImage, MonotonicTime, Offset, PartitionId, TRANSACTIONS_TOPIC};
use highwater_wire::batch::{Producer, RecordRef};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::state::{
    Inquiry, Limit, Listing, Loader, MAX_PARTITIONS, MarkerDelivery, TransactionConfig, TransactionRequest,
    TransactionResponse, TransactionStateManager, TransactionalId,
};
use crate::coordinator::{ConnectionIds, Now, PendingReplies, Reply, Shard, ShardBatch, ShardHandle};
use crate::error::PartitionError;
use crate::replica::transactions::ProducerIdAndEpoch;
use crate::replication::AbortReports;

pub enum Command {
    Request { id: TransactionalId, request: TransactionRequest, reply: Reply<TransactionResponse> },
    Inquire(Inquiry, Reply<TransactionResponse>),
    List(Reply<Vec<Listing>>),
    FindOwner(ProducerIdAndEpoch, PartitionId, Reply<Option<Owner>>),
    MarkersWritten(TransactionalId),
}

/// What all the transaction shards of one broker share.
pub struct TransactionShared {
    pub config: TransactionConfig,
    /// The markers that no task has taken up yet, each with the shard that waits for them.
    pub deliveries: Mutex<Vec<(MarkerDelivery, ShardHandle<TransactionShard>)>>,
    pub delivery_added: Notify,
    connections: Arc<ConnectionIds>,
    aborts: Arc<AbortReports>,
    /// The memory of all the shards, in bytes.
    usage: Mutex<usize>,
    refusals: LogRateLimiter,
}

pub struct TransactionShard {
    shared: Arc<TransactionShared>,
    handle: ShardHandle<Self>,
    manager: TransactionStateManager,
    replies: PendingReplies<TransactionResponse>,
    /// This shard's part of the shared usage.
    usage: usize,
}

impl TransactionShared {
    pub fn new(config: TransactionConfig, connections: Arc<ConnectionIds>, aborts: Arc<AbortReports>) -> Self {
        Self {
            config,
            deliveries: Mutex::default(),
            delivery_added: Notify::new(),
            connections,
            aborts,
            usage: Mutex::default(),
            refusals: LogRateLimiter::new(),
        }
    }
}

impl Shard for TransactionShard {
    const TOPIC: &str = TRANSACTIONS_TOPIC;
    const CONTENTS: &str = "transactional ids";

    type Shared = TransactionShared;
    type Loader = Loader;
    type Command = Command;

    fn replay(loader: &mut Loader, record: &RecordRef<'_>, _: Option<Producer>) -> bool {
        loader.replay(record)
    }

    fn start(
        loader: Loader,
        shared: Arc<TransactionShared>,
        handle: ShardHandle<Self>,
        image: Arc<MetadataImage>,
        now: Now,
    ) -> Self {
        let manager = loader.finish(shared.config.clone(), handle.epoch, image, shared.connections.next(), now);
        Self { shared, handle, manager, replies: PendingReplies::new(), usage: 0 }
    }

    fn reject(command: Command, error: ResponseError) {
        match command {
            Command::Request { reply, .. } | Command::Inquire(_, reply) => _ = reply.send(Err(error)),
            Command::List(reply) => _ = reply.send(Err(error)),
            Command::FindOwner(.., reply) => _ = reply.send(Err(error)),
            Command::MarkersWritten(id) => unreachable!("a shard that is loading has sent no markers for {id:?}"),
        }
    }

    fn handle_command(&mut self, command: Command, now: Now) {
        match command {
            Command::Request { id, request, reply } => {
                self.share_usage();
                self.manager.handle(self.replies.register(reply), &id, request, now);
            }
            Command::Inquire(inquiry, reply) => self.manager.handle_inquiry(self.replies.register(reply), inquiry, now),
            Command::MarkersWritten(id) => self.manager.handle_markers_written(&id, now),
            Command::List(reply) if self.manager.is_confirmed() => _ = reply.send(Ok(self.manager.list())),
            Command::FindOwner(producer, partition, reply) if self.manager.is_confirmed() => {
                _ = reply.send(Ok(self.manager.owner(producer, partition)));
            }
            Command::List(_) | Command::FindOwner(..) => {
                Self::reject(command, ResponseError::CoordinatorLoadInProgress)
            }
        }
    }

    fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now) {
        self.manager.handle_high_watermark(high_watermark, now);
    }

    fn handle_metadata(&mut self, image: Arc<MetadataImage>) {
        self.manager.handle_metadata(image);
    }

    fn require_leadership_check(&mut self, now: Now) {
        self.manager.require_leadership_check(now);
    }

    fn is_confirmed(&self) -> bool {
        self.manager.is_confirmed()
    }

    fn poll(&mut self, now: Now, mut append: impl FnMut(ShardBatch) -> Result<Offset, PartitionError>) {
        self.manager.poll(now);
        while let Some(batch) = self.manager.poll_batch() {
            match append(ShardBatch { batch, verification: None }) {
                Ok(end) => self.manager.handle_appended(end),
                Err(_) => self.manager.handle_append_failed(),
            }
        }
        self.share_usage();
        for delivery in self.manager.take_deliveries() {
            self.shared.deliveries.lock().push((delivery, self.handle.clone()));
            self.shared.delivery_added.notify_one();
        }
        self.replies.send(self.manager.take_replies());
        self.manager.take_reports().into_iter().for_each(|report| self.shared.aborts.push(report));
        if let Some((limit, id)) = self.manager.take_limit_exceeded()
            && let Some(left_out) = self.shared.refusals.allow()
        {
            let limit = match limit {
                Limit::Memory => keys::TRANSACTION_MEMORY_MAX_BYTES.name().to_owned(),
                Limit::Partitions => format!("{MAX_PARTITIONS} partitions in one transaction"),
            };
            warn!("refused a request of the transactional id {}: it would exceed {limit}{left_out}", Excerpt(&id));
        }
    }

    fn poll_timeout(&self) -> Option<MonotonicTime> {
        self.manager.poll_timeout()
    }
}

impl TransactionShard {
    /// Adds this shard's usage to the total, and tells the shard what the others use.
    fn share_usage(&mut self) {
        let mut total = self.shared.usage.lock();
        let elsewhere = *total - std::mem::replace(&mut self.usage, self.manager.usage());
        *total = elsewhere + self.usage;
        self.manager.set_usage_elsewhere(elsewhere);
    }
}

impl Drop for TransactionShard {
    fn drop(&mut self) {
        *self.shared.usage.lock() -= self.usage;
    }
}
