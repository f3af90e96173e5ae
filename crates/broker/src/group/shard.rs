//! Connects the group state machine to the coordinator runtime, and to the clients that wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::BytesMut;
use highwater_env::Random;
use highwater_metadata::{MetadataImage, MonotonicTime, OFFSETS_TOPIC, Offset};
use highwater_wire::batch::RecordRef;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::limits::{MemoryShare, SharedLimits};
use super::reports::Reports;
use super::state::{
    GroupConfig, GroupId, GroupMetadataManager, GroupRequest, GroupResponse, Listing, Loader, OffsetSample, RequestId,
    SubscriptionCount,
};
use crate::coordinator::{Now, Reply, Shard};

pub enum Command {
    Request { group: GroupId, request: GroupRequest, reply: Reply<GroupResponse> },
    List(Reply<Vec<Listing>>),
    Offsets(SubscriptionCount, Reply<OffsetSample>),
}

/// What all the group shards of one broker share.
pub struct GroupShared {
    pub config: GroupConfig,
    pub limits: Arc<SharedLimits>,
    pub random: Arc<dyn Random>,
    pub reports: Mutex<Reports>,
    pub reported: Notify,
}

pub struct GroupShard {
    shared: Arc<GroupShared>,
    manager: GroupMetadataManager,
    memory: MemoryShare,
    last_request_id: u64,
    waiting: BTreeMap<RequestId, Reply<GroupResponse>>,
}

impl Shard for GroupShard {
    const TOPIC: &str = OFFSETS_TOPIC;
    const CONTENTS: &str = "consumer groups";

    type Shared = GroupShared;
    type Loader = Loader;
    type Command = Command;

    fn replay(loader: &mut Loader, record: &RecordRef<'_>) -> bool {
        loader.replay(record)
    }

    fn start(loader: Loader, shared: Arc<GroupShared>, image: Arc<MetadataImage>, now: Now) -> Self {
        let manager = loader.finish(shared.config.clone(), image, shared.random.u64(), now);
        let memory = MemoryShare::new(shared.limits.clone());
        Self { shared, manager, memory, last_request_id: 0, waiting: BTreeMap::new() }
    }

    fn reject(command: Command, error: ResponseError) {
        match command {
            Command::Request { reply, .. } => _ = reply.send(Err(error)),
            Command::List(reply) => _ = reply.send(Err(error)),
            Command::Offsets(_, reply) => _ = reply.send(Err(error)),
        }
    }

    fn handle_command(&mut self, command: Command, now: Now) {
        match command {
            Command::Request { group, request, reply } => {
                self.memory.synchronize(&mut self.manager);
                self.last_request_id += 1;
                self.waiting.insert(RequestId(self.last_request_id), reply);
                self.manager.handle(RequestId(self.last_request_id), &group, request, now);
            }
            _ if !self.manager.is_confirmed() => Self::reject(command, ResponseError::CoordinatorLoadInProgress),
            Command::List(reply) => _ = reply.send(Ok(self.manager.list())),
            Command::Offsets(room, reply) => _ = reply.send(Ok(self.manager.offsets(room))),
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

    fn poll(&mut self, now: Now, mut append: impl FnMut(BytesMut) -> Option<Offset>) {
        self.manager.poll(now);
        self.memory.synchronize(&mut self.manager);
        while let Some(batch) = self.manager.poll_batch() {
            match append(batch) {
                Some(end) => self.manager.handle_appended(end),
                None => self.manager.handle_append_failed(),
            }
        }
        self.memory.synchronize(&mut self.manager);
        for (request_id, outcome) in self.manager.take_replies() {
            _ = self.waiting.remove(&request_id).expect("a request is answered once").send(outcome);
        }
        for report in self.manager.take_reports() {
            self.shared.reports.lock().push(report);
            self.shared.reported.notify_one();
        }
    }

    fn poll_timeout(&self) -> Option<MonotonicTime> {
        self.manager.poll_timeout()
    }
}
