//! A leader's shell around its rules for transactions: it verifies and appends batches, appends markers, and aborts
//! what nobody else would end.

use std::time::Duration;

use highwater_broker::replica::transactions::{
    Admission, MarkerRequest, ProducerIdAndEpoch, Verification, begins_transaction, check_batch, check_marker,
    may_abort_disowned, open_since_before_election,
};
use highwater_broker::transaction_state::{Inquiry, PartitionToVerify};
use highwater_log::OpenTransaction;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::{Marker, ValidBatch};
use kafka_protocol::ResponseError;

use super::calls::Call;
use super::cluster::{BROKERS, Partition};
use super::replicas::ReplicaId;
use super::world::{Then, World};

/// Who writes in a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Writer {
    /// The number of its transactional id.
    pub id: usize,
    pub producer: ProducerIdAndEpoch,
    /// Whether its write adds the partition to the transaction.
    pub adds: bool,
}

impl World {
    /// Asks the coordinator whether a write may begin a transaction, and asks once more if the answer is void already.
    /// The result is `None` if the transaction is open in the partition.
    pub fn verify(&mut self, at: ReplicaId, writer: Writer, then: Then<Option<Verification>>) {
        let check = move |world: &mut Self, result: Result<Option<Verification>, _>| {
            let known = world.partitions[at].log.producer(writer.producer.id);
            if matches!(result, Ok(Some(asked)) if !asked.holds(known.as_ref(), asked.leader_epoch)) {
                world.count("verifications voided by a marker");
                world.verify_once(at, writer, then);
            } else {
                then(world, result);
            }
        };
        self.verify_once(at, writer, Box::new(check));
    }

    /// Appends a batch, which must pass the rules if it is part of a transaction.
    pub fn append_checked(
        &mut self,
        at: ReplicaId,
        batch: ValidBatch,
        verification: Option<Verification>,
    ) -> Result<Offset, ResponseError> {
        let leader_epoch = self.partitions[at].leads().ok_or(ResponseError::NotLeaderOrFollower)?;
        if let Some(producer) = ProducerIdAndEpoch::of_transaction(&batch) {
            let known = self.partitions[at].log.producer(producer.id);
            match check_batch(known.as_ref(), producer.epoch, verification, leader_epoch) {
                Ok(Admission::AbortEarlierFirst(open)) => self.abort_hanging(at, open),
                Ok(_) => {}
                Err(_) => return Err(ResponseError::NotEnoughReplicas),
            }
        }
        self.append(at, batch)
    }

    pub fn append_marker(
        &mut self,
        at: ReplicaId,
        leader_epoch: LeaderEpoch,
        request: &MarkerRequest,
    ) -> Result<Offset, ResponseError> {
        if self.partitions[at].leads() != Some(leader_epoch) {
            self.count("markers refused for their leader epoch");
            return Err(ResponseError::NotLeaderOrFollower);
        }
        match check_marker(self.partitions[at].log.producer(request.producer.id).as_ref(), request) {
            Ok(Admission::Append) => {}
            Ok(Admission::AbortEarlierFirst(open)) => self.abort_hanging(at, open),
            Ok(Admission::Obsolete) => {
                self.count("markers ignored for their producer epoch");
                return Ok(self.partitions[at].log.end());
            }
            Err(_) => {
                self.count("markers refused for their coordinator epoch");
                return Err(ResponseError::TransactionCoordinatorFenced);
            }
        }
        let MarkerRequest { producer, committed, coordinator_epoch, .. } = *request;
        let end = self.write_marker(at, producer, committed, coordinator_epoch.0, Self::append)?;
        self.ambush(at.partition);
        Ok(end)
    }

    pub fn abort_after_unclean_election(&mut self, at: ReplicaId) {
        let Some(unclean_epoch) = self.unclean_epoch(at) else { return };
        for open in open_since_before_election(&self.partitions[at].log, unclean_epoch) {
            self.count("aborts by a leader after an unclean election");
            self.abort(at, open);
        }
    }

    /// Has every leader ask the coordinators about the transactions that have been open for too long.
    pub fn abort_hanging_transactions(&mut self) {
        let now = self.now().wall;
        for broker in 0..BROKERS {
            for at in self.partitions.on(broker) {
                let Ok(asked) = self.present_moment(at) else { continue };
                let open = self.partitions[at].log.open_transactions();
                let overdue: Vec<_> = open.filter(|open| open.began + self.plan.transaction_timeout < now).collect();
                overdue.into_iter().for_each(|open| self.inquire(at, open, asked, &Partition::STATE));
            }
        }
        self.after(Duration::from_millis(500), Self::abort_hanging_transactions);
    }

    /// Aborts a transaction if each of these coordinators disowns it.
    fn inquire(
        &mut self,
        at: ReplicaId,
        open: OpenTransaction,
        asked: Verification,
        coordinators: &'static [Partition],
    ) {
        let Some((&coordinator, others)) = coordinators.split_first() else {
            let replica = &self.partitions[at];
            let known = replica.log.producer(open.producer_id);
            if replica.leads() == Some(asked.leader_epoch) && may_abort_disowned(known.as_ref(), open, asked) {
                self.abort_hanging(at, open);
            }
            return;
        };
        let producer = ProducerIdAndEpoch { id: open.producer_id, epoch: open.producer_epoch };
        let inquiry = Inquiry { producer, partition: at.partition.id(), abort: false };
        let then = move |world: &mut Self, is_owned| match is_owned {
            Ok(false) => world.inquire(at, open, asked, others),
            Ok(true) => world.count("overdue transactions that a coordinator owned"),
            Err(_) => {}
        };
        self.call_leader(at.broker(), coordinator, Call::Inquire(inquiry), Box::new(then));
    }

    fn verify_once(&mut self, at: ReplicaId, writer: Writer, then: Then<Option<Verification>>) {
        let Writer { id, producer, adds } = writer;
        let asked = match self.present_moment(at) {
            Ok(asked) => asked,
            Err(error) => return then(self, Err(error)),
        };
        if !begins_transaction(self.partitions[at].log.producer(producer.id).as_ref(), producer.epoch) {
            return then(self, Ok(None));
        }
        let partition = PartitionToVerify { id: at.partition.id(), unclean_epoch: self.unclean_epoch(at) };
        let answer = move |world: &mut Self, included| {
            let result = match included {
                Ok(true) => Ok(Some(asked)),
                Ok(false) => {
                    world.count("writes refused outside a transaction");
                    Err(ResponseError::TransactionAbortable)
                }
                Err(ResponseError::ProducerFenced) => Err(ResponseError::InvalidProducerEpoch),
                Err(error @ ResponseError::InvalidProducerIdMapping) => Err(error),
                Err(_) => Err(ResponseError::NotEnoughReplicas),
            };
            then(world, result);
        };
        let call = Call::Verify { id, producer, partition, add: adds };
        self.call_leader(at.broker(), Partition::coordinator_of(id), call, Box::new(answer));
    }

    fn present_moment(&self, at: ReplicaId) -> Result<Verification, ResponseError> {
        let replica = &self.partitions[at];
        let leader_epoch = replica.leads().ok_or(ResponseError::NotLeaderOrFollower)?;
        Ok(Verification { leader_epoch, log_end: replica.log.end() })
    }

    fn unclean_epoch(&self, at: ReplicaId) -> Option<LeaderEpoch> {
        at.partition.state_in(&self.cluster.brokers[at.broker()].image).unclean_epoch()
    }

    fn abort_hanging(&mut self, at: ReplicaId, open: OpenTransaction) {
        self.count("aborts by a leader of a hanging transaction");
        // A deposed leader has missed the markers that went to its successor, and its own are never committed.
        if self.is_current(at) {
            self.require(self.ledger.check_hanging(at.partition, open));
        }
        self.abort(at, open);
    }

    fn abort(&mut self, at: ReplicaId, open: OpenTransaction) {
        trace!(self, "{at} aborts {open:?} by itself");
        let known = self.partitions[at].log.producer(open.producer_id).expect("an open transaction has a producer");
        let producer = ProducerIdAndEpoch { id: known.id, epoch: known.epoch };
        let coordinator_epoch = known.last_marker.map_or(-1, |marker| marker.coordinator_epoch);
        let written = self.write_marker(at, producer, false, coordinator_epoch, Self::append_unconditionally);
        written.expect("a leader's own marker is never refused");
    }

    fn write_marker(
        &mut self,
        at: ReplicaId,
        producer: ProducerIdAndEpoch,
        committed: bool,
        coordinator_epoch: i32,
        append: fn(&mut Self, ReplicaId, ValidBatch) -> Result<Offset, ResponseError>,
    ) -> Result<Offset, ResponseError> {
        let now = self.now().wall;
        let batch = self.partitions[at].log.marker(producer.id, producer.epoch, committed, coordinator_epoch, now);
        let marker = Marker::parse(batch.batch()).expect("the log has made a marker");
        let end = append(self, at, batch)?;
        trace!(self, "{at} appends at offset {}: {marker:?}", end + -1);
        if at.partition == Partition::OFFSETS && marker.first_offset.is_some() {
            self.partitions[at].markers.push_back((end + -1, marker));
        }
        self.consume(at);
        Ok(end)
    }
}
