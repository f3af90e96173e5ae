//! Connects the group state machine to the coordinator runtime, and to the clients that wait for it.

use std::sync::Arc;

use highwater_env::Random;
use highwater_log::SequenceError;
use highwater_metadata::query::GroupStep;
use highwater_metadata::{MetadataImage, MonotonicTime, OFFSETS_TOPIC, Offset};
use highwater_wire::batch::{Marker, Producer, RecordRef};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::limits::{MemoryShare, SharedLimits};
use super::reports::Reports;
use super::state::{
    GroupConfig, GroupId, GroupMetadataManager, GroupRequest, GroupResponse, Listing, Loader, OffsetSample,
    SubscriptionCount,
};
use super::steps::RebalanceSteps;
use crate::coordinator::{ConnectionIds, Now, PendingReplies, Reply, Shard, ShardBatch, ShardHandle};
use crate::error::PartitionError;
use crate::replica::transactions::TransactionError;

pub enum Command {
    Request { group: GroupId, request: GroupRequest, reply: Reply<GroupResponse> },
    List(Reply<Vec<Listing>>),
    Offsets(SubscriptionCount, Reply<OffsetSample>),
    Steps(GroupId, Reply<Option<Vec<GroupStep>>>),
}

/// What all the group shards of one broker share.
pub struct GroupShared {
    pub config: GroupConfig,
    pub connections: Arc<ConnectionIds>,
    pub limits: Arc<SharedLimits>,
    pub random: Arc<dyn Random>,
    pub reports: Mutex<Reports>,
    pub reported: Notify,
}

pub struct GroupShard {
    shared: Arc<GroupShared>,
    manager: GroupMetadataManager,
    memory: MemoryShare,
    replies: PendingReplies<GroupResponse>,
    steps: RebalanceSteps,
}

impl Shard for GroupShard {
    const TOPIC: &str = OFFSETS_TOPIC;
    const CONTENTS: &str = "consumer groups";

    type Shared = GroupShared;
    type Loader = Loader;
    type Command = Command;

    fn replay(loader: &mut Loader, record: &RecordRef<'_>, transaction: Option<Producer>) -> bool {
        loader.replay(record, transaction)
    }

    fn replay_marker(loader: &mut Loader, marker: &Marker) {
        loader.replay_marker(marker);
    }

    fn start(
        loader: Loader,
        shared: Arc<GroupShared>,
        _: ShardHandle<Self>,
        image: Arc<MetadataImage>,
        now: Now,
    ) -> Self {
        let manager = loader.finish(shared.config.clone(), image, shared.random.u64(), shared.connections.next(), now);
        let memory = MemoryShare::new(shared.limits.clone());
        Self { shared, manager, memory, replies: PendingReplies::new(), steps: RebalanceSteps::default() }
    }

    fn reject(command: Command, error: ResponseError) {
        match command {
            Command::Request { reply, .. } => _ = reply.send(Err(error)),
            Command::List(reply) => _ = reply.send(Err(error)),
            Command::Offsets(_, reply) => _ = reply.send(Err(error)),
            Command::Steps(_, reply) => _ = reply.send(Err(error)),
        }
    }

    fn handle_command(&mut self, command: Command, now: Now) {
        match command {
            Command::Request { group, request, reply } => {
                self.memory.synchronize(&mut self.manager);
                self.manager.handle(self.replies.register(reply), &group, request, now);
                self.steps.on_request(&group, &self.manager, now);
            }
            _ if !self.manager.is_confirmed() => Self::reject(command, ResponseError::CoordinatorLoadInProgress),
            Command::List(reply) => _ = reply.send(Ok(self.manager.list())),
            Command::Offsets(room, reply) => _ = reply.send(Ok(self.manager.offsets(room))),
            Command::Steps(group, reply) => _ = reply.send(Ok(self.steps.watch(&group, &self.manager, now))),
        }
    }

    fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now) {
        self.manager.handle_high_watermark(high_watermark, now);
    }

    fn handle_marker(&mut self, marker: &Marker) {
        self.manager.handle_marker(marker);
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
        let had_timers = self.manager.poll_timeout().is_some_and(|due| due <= now.moment);
        self.manager.poll(now);
        self.steps.on_poll(&self.manager, had_timers, now);
        self.memory.synchronize(&mut self.manager);
        while let Some(batch) = self.manager.poll_batch() {
            match append(batch) {
                Ok(end) => self.manager.handle_appended(end),
                Err(PartitionError::Sequence(SequenceError::OldEpoch { .. })) => {
                    self.manager.handle_append_rejected(ResponseError::InvalidProducerEpoch);
                }
                Err(PartitionError::Transaction(TransactionError::Unverified)) => {
                    self.manager.handle_append_rejected(ResponseError::CoordinatorNotAvailable);
                }
                Err(_) => self.manager.handle_append_failed(),
            }
        }
        self.memory.synchronize(&mut self.manager);
        self.replies.send(self.manager.take_replies());
        for report in self.manager.take_reports() {
            self.shared.reports.lock().push(report);
            self.shared.reported.notify_one();
        }
    }

    fn poll_timeout(&self) -> Option<MonotonicTime> {
        self.manager.poll_timeout()
    }
}
