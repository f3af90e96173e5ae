//! Consumers of committed records and offsets. They read from any broker that takes itself for the leader.

use std::collections::{BTreeMap, BTreeSet};

use highwater_log::CommittedRead;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::{Marker, batches};

use super::cluster::Partition;
use super::ledger::{Outcome, Record};
use super::replicas::ReplicaId;
use super::world::World;
use crate::simulator::Checked;

/// What the consumers of one partition have been told, since its last unclean election.
#[derive(Default)]
pub struct ReadHistory {
    records: BTreeMap<Offset, Record>,
    /// Every offset below this has been read or skipped.
    end: Offset,
    /// The latest stable offset, after the epoch of the leader that gave it.
    stable: (LeaderEpoch, Offset),
}

impl World {
    /// Looks at a leader whose log or high watermark has changed, and perhaps reads from it.
    pub fn consume(&mut self, at: ReplicaId) {
        let checked = self.check_stable_offset(at).and_then(|()| match at.partition {
            _ if !self.agenda.chance(40) => Ok(()),
            Partition::OFFSETS => {
                let input = self.agenda.rng.usize(..self.plan.inputs());
                let stable = self.agenda.chance(70);
                self.read_offset(at, input, stable).map(drop)
            }
            partition if partition.is_data() => {
                let end = self.reads[partition.0].end;
                let from = if self.agenda.chance(70) { end } else { Offset(self.agenda.rng.i64(0..=end.0)) };
                let max_bytes = self.agenda.rng.usize(1..600);
                self.fetch(at, from, max_bytes).map(drop)
            }
            _ => Ok(()),
        });
        self.require(checked);
    }

    /// Call this when both replicas are in sync again. After an unclean election, the consumers start afresh.
    pub fn handle_replicas_agree(&mut self, partition: Partition) {
        if self.ledger.is_losing(partition) {
            self.ledger.end_loss(partition);
            self.reads[partition.0] = ReadHistory::default();
        }
    }

    /// Reads everything from every replica, once all transactions have ended, and checks that each is whole or absent.
    pub fn check_outcomes(&mut self) -> Checked {
        let data = (0..self.plan.data_partitions).map(Partition::data);
        for at in data.clone().flat_map(|partition| [0, 1].map(|slot| ReplicaId { partition, slot })) {
            let mut from = Offset(0);
            while from < self.partitions[at].log.end() {
                from = self.fetch(at, from, 1 << 20)?.ok_or_else(|| format!("{at} serves nothing at offset {from}"))?;
            }
        }
        let coordinator = self.current_leader(Partition::OFFSETS);
        for input in 0..self.plan.inputs() {
            if !self.read_offset(coordinator, input, true)? {
                return Err(format!("the group's offset for input-{input} never becomes stable"));
            }
        }
        data.into_iter().try_for_each(|partition| {
            let found: Vec<_> = self.reads[partition.0].records.values().copied().collect();
            self.ledger.check_contents(partition, &found)
        })
    }

    /// A leader tells its stable offset to clients that ask for the latest one, once it has committed its epoch's start.
    fn check_stable_offset(&mut self, at: ReplicaId) -> Checked {
        let replica = &self.partitions[at];
        let (told_in, told) = self.reads[at.partition.0].stable;
        let Some(epoch) = replica.leads().filter(|epoch| *epoch >= told_in) else { return Ok(()) };
        if !replica.has_committed_its_start() || self.ledger.is_losing(at.partition) {
            return Ok(());
        }
        let stable = replica.log.stable_offset(replica.high_watermark);
        self.reads[at.partition.0].stable = (epoch, stable);
        if stable < told { Err(format!("the stable offset of {at} went back from {told} to {stable}")) } else { Ok(()) }
    }

    /// Fetches once, checks what a consumer gets, and returns the consumer's next offset if it has moved.
    fn fetch(&mut self, at: ReplicaId, from: Offset, max_bytes: usize) -> Result<Option<Offset>, String> {
        let replica = &self.partitions[at];
        let read = replica.log.read_committed(from, replica.high_watermark, max_bytes, true);
        let Some(read) = read.map_err(|error| format!("{at} cannot be read: {error}"))? else { return Ok(None) };
        let next = read.records.next_offset();
        let found = committed_records(read);
        trace!(self, "a consumer reads {at} from {from} up to {next}, and gets {found:?}");
        self.count("fetches");
        found.values().try_for_each(|record| self.ledger.conclude(record.transaction, Outcome::Committed))?;
        if self.ledger.is_losing(at.partition) {
            return Ok(Some(next));
        }
        let history = &mut self.reads[at.partition.0];
        let reread = from..next.min(history.end);
        if !found.range(reread.clone()).eq(history.records.range(reread)) {
            return Err(format!("two consumers of {} got different records from {from} up to {next}", at.partition));
        }
        history.records.extend(found);
        history.end = history.end.max(next);
        Ok(Some(next))
    }

    /// Checks the group's offset for a partition of the input topic, and returns whether it got an answer.
    fn read_offset(&mut self, at: ReplicaId, input: usize, stable: bool) -> Result<bool, String> {
        let Ok(found) = self.fetch_offset(at, input, stable) else { return Ok(false) };
        trace!(self, "a consumer gets the offset {found:?} for input-{input} from {at}");
        if let Some(transaction) = found {
            self.count("offsets read");
            self.ledger.conclude(transaction, Outcome::Committed)?;
        }
        if stable && self.is_current(at) {
            self.ledger.check_stable_offset(input, found)?;
        }
        Ok(true)
    }
}

/// Filters a response as Kafka's consumer does. A producer's batches are skipped from the first offset of one of its
/// aborted transactions until its next abort marker.
fn committed_records(CommittedRead { records, mut aborted }: CommittedRead) -> BTreeMap<Offset, Record> {
    let mut skipped_producers = BTreeSet::new();
    let mut found = BTreeMap::new();
    for batch in batches(&records.read().expect("the disk works")) {
        let batch = batch.expect("the log is intact");
        let begun = aborted.extract_if(.., |it| it.first_offset.0 <= batch.last_offset());
        skipped_producers.extend(begun.map(|it| it.producer_id.0));
        if let Some(marker) = Marker::parse(batch) {
            if !marker.committed {
                skipped_producers.remove(&marker.producer_id);
            }
        } else if !skipped_producers.contains(&batch.producer_id()) {
            for record in batch.payload(usize::MAX).expect("the log is intact").records() {
                let record = record.expect("the log is intact");
                found.insert(Offset(record.offset), Record::decode(record.value.expect("every record has a value")));
            }
        }
    }
    found
}
