//! The shell of a transaction coordinator: it loads the state, writes its records and delivers its markers.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::LazyLock;

use bytes::BufMut;
use highwater_broker::RequestId;
use highwater_broker::replica::transactions::MarkerRequest;
use highwater_broker::transaction_state::{
    Inquiry, Loader, MarkerDelivery, TransactionConfig, TransactionRequest, TransactionResponse, TransactionState,
    TransactionStateManager, TransactionalId,
};
use highwater_metadata::protocol::Report;
use highwater_metadata::settings::Settings;
use highwater_metadata::{LeaderEpoch, MonotonicTime, Offset, Reason};
use highwater_wire::batch::{BatchBuilder, Producer, batches};
use kafka_protocol::ResponseError;

use super::calls::Call;
use super::cluster::Partition;
use super::replicas::ReplicaId;
use super::world::{Then, World};

pub static DEFAULT_SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::default);

#[derive(Debug)]
pub enum Command {
    /// A request about the transactional id of this number.
    Request(usize, TransactionRequest),
    Inquire(Inquiry),
}

pub struct TransactionShard {
    manager: TransactionStateManager,
    replies: BTreeMap<RequestId, Then<TransactionResponse>>,
    /// When the shard is next woken.
    timer: Option<MonotonicTime>,
}

/// The markers of one transaction, while they are being delivered.
struct Delivery {
    coordinator: ReplicaId,
    id: TransactionalId,
    request: MarkerRequest,
    unwritten: Cell<usize>,
}

impl TransactionShard {
    /// Returns an id whose transaction has begun and is not complete.
    pub fn active_id(&self) -> Option<TransactionalId> {
        self.manager.list().into_iter().find(|listing| listing.state.is_active()).map(|listing| listing.id)
    }
}

impl World {
    pub fn command(&mut self, at: ReplicaId, command: Command, then: Then<TransactionResponse>) {
        let now = self.now();
        let request_id = RequestId(self.next_number());
        let must_check = self.must_check_leadership(at);
        let replica = &mut self.partitions[at];
        let Some(shard) = &mut replica.transactions else {
            let error =
                replica.leads().map_or(ResponseError::NotCoordinator, |_| ResponseError::CoordinatorLoadInProgress);
            return self.resolve(then, Err(error));
        };
        if must_check && shard.manager.is_confirmed() {
            shard.manager.require_leadership_check(now);
        }
        shard.replies.insert(request_id, then);
        let is_end = matches!(command, Command::Request(_, TransactionRequest::End(_)));
        match command {
            Command::Request(id, request) => shard.manager.handle(request_id, &name_of(id), request, now),
            Command::Inquire(inquiry) => shard.manager.handle_inquiry(request_id, inquiry, now),
        }
        if !self.is_current(at) {
            self.count("requests to a deposed coordinator");
        }
        self.run_transaction_shard(at);
        if is_end {
            self.ambush(at.partition);
        }
    }

    /// Returns whether a coordinator finds that its follower does not answer.
    pub fn must_check_leadership(&mut self, at: ReplicaId) -> bool {
        let is_stalled = self.agenda.now() < self.partitions[at.partition].stalled_until;
        self.partitions[at].is_unfollowed || (is_stalled && self.agenda.chance(20))
    }

    /// Does what the coordinator on this replica has to do, if there is one. Call this after every event.
    pub fn run_transaction_shard(&mut self, at: ReplicaId) {
        if !Partition::STATE.contains(&at.partition) || !self.partitions[at].has_committed_its_start() {
            return;
        }
        let mut shard = self.partitions[at].transactions.take().unwrap_or_else(|| self.load_transactions(at));
        let now = self.now();
        shard.manager.handle_high_watermark(self.partitions[at].high_watermark, now);
        shard.manager.handle_metadata(self.cluster.brokers[at.broker()].image.clone());
        shard.manager.poll(now);
        while let Some(batch) = shard.manager.poll_batch() {
            match self.append(at, batch) {
                Ok(end) => {
                    trace!(self, "{at} appends up to {end}");
                    shard.manager.handle_appended(end);
                }
                Err(_) => shard.manager.handle_append_failed(),
            }
        }
        for (request_id, result) in shard.manager.take_replies() {
            self.resolve(shard.replies.remove(&request_id).expect("a request is answered once"), result);
        }
        shard.manager.take_reports().iter().for_each(|report| self.count_abort(report));
        if let Some(due) = shard.manager.poll_timeout().filter(|due| shard.timer.is_none_or(|timer| *due < timer)) {
            shard.timer = Some(due);
            self.after(due - now.moment, move |world| {
                let timer = world.partitions[at].transactions.as_mut().map(|shard| &mut shard.timer);
                if timer.is_some_and(|timer| timer.take_if(|timer| *timer == due).is_some()) {
                    world.run_transaction_shard(at);
                }
            });
        }
        let deliveries = shard.manager.take_deliveries();
        self.partitions[at].transactions = Some(shard);
        deliveries.into_iter().for_each(|delivery| self.deliver(at, delivery));
    }

    pub fn drop_transaction_shard(&mut self, at: ReplicaId) {
        for then in self.partitions[at].transactions.take().into_iter().flat_map(|shard| shard.replies.into_values()) {
            self.resolve(then, Err(ResponseError::NotCoordinator));
        }
    }

    /// Stores an idle transactional id, in Kafka's format, that has used up nearly all its epochs.
    pub fn store_late_epoch(&mut self, id: usize) {
        let now = self.now().wall;
        let name = name_of(id);
        let mut key = Vec::new();
        key.put_i16(0);
        key.put_i16(name.len() as i16);
        key.put_slice(name.as_bytes());
        let mut value = Vec::new();
        value.put_i16(0);
        value.put_i64(self.unused_producer_id().0);
        value.put_i16(i16::MAX - self.agenda.rng.i16(1..6));
        value.put_i32(self.plan.transaction_timeout.as_millis() as i32);
        value.put_i8(TransactionState::Empty as i8);
        // It has no partitions, was updated now, and has begun no transaction.
        value.put_i32(0);
        value.put_i64(now.0);
        value.put_i64(-1);
        let mut batch = BatchBuilder::new();
        batch.append(now.0, Some(&key), Some(&value), []);
        let leader = self.current_leader(Partition::coordinator_of(id));
        let log = &mut self.partitions[leader].log;
        let appended = log.append_as_leader([batch.finish_valid(Producer::NONE)], LeaderEpoch(0), now, &mut Vec::new());
        appended.expect("the disk works");
    }

    fn load_transactions(&mut self, at: ReplicaId) -> Box<TransactionShard> {
        let replica = &self.partitions[at];
        let epoch = replica.leads().expect("only a leader loads");
        let mut loader = Loader::default();
        for batch in replica.chunks(Offset(0)..replica.log.end()).iter().flat_map(|chunk| batches(chunk)) {
            let payload = batch.and_then(|batch| batch.payload(usize::MAX)).expect("the log is intact");
            for record in payload.records() {
                assert!(loader.replay(&record.expect("the log is intact")), "a coordinator cannot read its own record");
            }
        }
        let max_timeout = self.plan.transaction_timeout;
        let config = TransactionConfig { max_timeout, ..TransactionConfig::new(&DEFAULT_SETTINGS) };
        let image = self.cluster.brokers[at.broker()].image.clone();
        let manager = loader.finish(config, epoch, image, self.next_connection(), self.now());
        trace!(self, "{at} has loaded {:?}", manager.list());
        if manager.list().iter().any(|listing| listing.state.is_prepared()) {
            self.count("failovers with a prepared transaction");
        }
        Box::new(TransactionShard { manager, replies: BTreeMap::new(), timer: None })
    }

    fn deliver(&mut self, coordinator: ReplicaId, MarkerDelivery { id, request, partitions }: MarkerDelivery) {
        let delivery = Rc::new(Delivery { coordinator, id, request, unwritten: Cell::new(partitions.len()) });
        if partitions.is_empty() {
            self.finish_delivery(&delivery);
        }
        for partition in partitions {
            self.send_marker(delivery.clone(), Partition::with_id(partition));
        }
        self.ambush(coordinator.partition);
    }

    /// Sends a marker until the partition has committed it, or the coordinator's epoch has ended.
    fn send_marker(&mut self, delivery: Rc<Delivery>, partition: Partition) {
        let Delivery { coordinator, request, .. } = *delivery;
        if self.partitions[coordinator].leads() != Some(request.coordinator_epoch) {
            return;
        }
        let then = move |world: &mut Self, result: Result<bool, _>| {
            if result.is_err() {
                return world.within(5, 500, move |world| world.send_marker(delivery, partition));
            }
            delivery.unwritten.update(|unwritten| unwritten - 1);
            if delivery.unwritten.get() == 0 {
                world.finish_delivery(&delivery);
            }
        };
        self.call_leader(coordinator.broker(), partition, Call::WriteMarker(request), Box::new(then));
    }

    fn finish_delivery(&mut self, delivery: &Delivery) {
        let now = self.now();
        let replica = &mut self.partitions[delivery.coordinator];
        if replica.leads() == Some(delivery.request.coordinator_epoch) {
            let shard = replica.transactions.as_mut().expect("a shard lasts as long as its epoch");
            shard.manager.handle_markers_written(&delivery.id, now);
            self.run_transaction_shard(delivery.coordinator);
        }
    }

    fn count_abort(&mut self, report: &Report) {
        trace!(self, "{report:?}");
        self.count(match report {
            Report::TransactionAborted { reason: Reason::TransactionTimedOut { .. }, .. } => "aborts after a timeout",
            Report::TransactionAborted { reason: Reason::ProducerReplaced, .. } => "aborts for a new producer",
            Report::TransactionAborted { reason: Reason::UncleanElection { .. }, .. } => {
                "aborts by a coordinator after an unclean election"
            }
            other => panic!("a coordinator has no cause to report {other:?}"),
        });
    }
}

fn name_of(id: usize) -> TransactionalId {
    format!("id-{id}").into()
}
