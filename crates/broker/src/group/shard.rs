//! Connects the group state machine to the coordinator runtime, and to the clients that wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::BytesMut;
use highwater_metadata::{Image, Moment, OFFSETS_TOPIC, Offset};
use highwater_wire::batch::RecordRef;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::limits::{Account, Limits};
use super::reports::Reports;
use super::state::{
    Answer, Config, Coordinator, GroupId, Listing, Loader, OffsetSample, Request, SubscriptionCount, Ticket,
};
use crate::coordinator::{Now, Reply, Shard};

pub enum Command {
    Request { group: GroupId, request: Request, reply: Reply<Answer> },
    List(Reply<Vec<Listing>>),
    Offsets(SubscriptionCount, Reply<OffsetSample>),
}

/// What all the group shards of one broker share.
pub struct GroupShared {
    pub config: Config,
    pub limits: Arc<Limits>,
    pub reports: Mutex<Reports>,
    pub reported: Notify,
}

pub struct GroupShard {
    shared: Arc<GroupShared>,
    coordinator: Coordinator,
    account: Account,
    last_request_id: u64,
    waiting: BTreeMap<Ticket, Reply<Answer>>,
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

    fn start(loader: Loader, shared: Arc<GroupShared>, image: Arc<Image>, now: Now) -> Self {
        let coordinator = loader.finish(shared.config.clone(), image, fastrand::u64(..), now);
        let account = Account::new(shared.limits.clone());
        Self { shared, coordinator, account, last_request_id: 0, waiting: BTreeMap::new() }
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
                self.account.settle(&mut self.coordinator);
                self.last_request_id += 1;
                self.waiting.insert(Ticket(self.last_request_id), reply);
                self.coordinator.handle(Ticket(self.last_request_id), &group, request, now);
            }
            _ if !self.coordinator.is_sure() => Self::reject(command, ResponseError::CoordinatorLoadInProgress),
            Command::List(reply) => _ = reply.send(Ok(self.coordinator.list())),
            Command::Offsets(room, reply) => _ = reply.send(Ok(self.coordinator.offsets(room))),
        }
    }

    fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now) {
        self.coordinator.committed(high_watermark, now);
    }

    fn handle_metadata(&mut self, image: Arc<Image>) {
        self.coordinator.set_image(image);
    }

    fn require_leadership_check(&mut self, now: Now) {
        self.coordinator.doubt(now);
    }

    fn is_confirmed(&self) -> bool {
        self.coordinator.is_sure()
    }

    fn poll(&mut self, now: Now, mut append: impl FnMut(BytesMut) -> Option<Offset>) {
        self.coordinator.poll(now);
        self.account.settle(&mut self.coordinator);
        while let Some(batch) = self.coordinator.poll_batch() {
            match append(batch) {
                Some(end) => self.coordinator.appended(end),
                None => self.coordinator.refused(),
            }
        }
        self.account.settle(&mut self.coordinator);
        for (ticket, outcome) in self.coordinator.take_replies() {
            _ = self.waiting.remove(&ticket).expect("a request is answered once").send(outcome);
        }
        for report in self.coordinator.take_reports() {
            self.shared.reports.lock().push(report);
            self.shared.reported.notify_one();
        }
    }

    fn poll_timeout(&self) -> Option<Moment> {
        self.coordinator.deadline()
    }
}
