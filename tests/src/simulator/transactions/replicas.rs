//! Each partition's two replicas, with real logs.
//!
//! A follower copies from a leader of its own epoch, and the leader commits what the follower has acknowledged. So a
//! deposed leader goes on appending, and commits nothing that its successor lacks.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Index, IndexMut, Range};
use std::time::Duration;

use bytes::Bytes;
use highwater_log::Log;
use highwater_metadata::{LeaderEpoch, Offset, TruncationCause};
use highwater_wire::batch::{Marker, ValidBatch};
use kafka_protocol::ResponseError;

use super::cluster::{BROKERS, Broker, Cluster, Partition};
use super::coordinator::TransactionShard;
use super::groups::GroupShard;
use super::world::{Then, World};

/// A leader notices within this time that its follower has another leader.
const LONGEST_SILENCE_MILLIS: u64 = 400;

#[derive(Clone, Copy, PartialEq)]
pub struct ReplicaId {
    pub partition: Partition,
    pub slot: usize,
}

pub struct Partitions(Vec<Replication>);

pub struct Replication {
    replicas: [Replica; 2],
    /// The epochs whose leader is alone in the ISR, until the other replica has caught up with the latest one.
    pub lone_epochs: Vec<LeaderEpoch>,
    /// Whether the follower is kept from copying, ahead of its unclean election.
    pub is_follower_cut_off: bool,
    /// Nothing is copied or committed before this time.
    pub stalled_until: Duration,
    /// Writes with acks=all are refused before this time.
    pub refuses_until: Duration,
    is_copy_planned: bool,
}

pub struct Replica {
    pub log: Log,
    pub high_watermark: Offset,
    /// This is `None` until the broker has applied metadata.
    pub epoch: Option<LeaderEpoch>,
    /// Where the log ended when the epoch began, if the replica leads.
    pub epoch_start: Option<Offset>,
    /// Whether the leader has noticed that its follower no longer answers.
    pub is_unfollowed: bool,
    pub transactions: Option<Box<TransactionShard>>,
    pub groups: Option<Box<GroupShard>>,
    /// The markers that the group coordinator has yet to apply.
    pub markers: VecDeque<(Offset, Marker)>,
    /// The writes that wait for the high watermark to reach an offset.
    waiting: Vec<(Offset, Then<()>)>,
}

impl ReplicaId {
    pub fn on(broker: usize, partition: Partition) -> Option<Self> {
        (0..2).map(|slot| Self { partition, slot }).find(|at| at.broker() == broker)
    }

    pub fn broker(self) -> usize {
        (self.partition.0 + self.slot) % BROKERS
    }

    pub fn other(self) -> Self {
        Self { slot: 1 - self.slot, ..self }
    }
}

impl Partitions {
    pub fn new(cluster: &Cluster) -> Self {
        let disks: Vec<_> = cluster.brokers.iter().map(Broker::open_disk).collect();
        let replica = |at: ReplicaId| {
            let log = disks[at.broker()].create(at.partition.name(), at.partition.id(), cluster.settings.clone());
            Replica {
                log: log.expect("the disk works"),
                high_watermark: Offset(0),
                epoch: None,
                epoch_start: None,
                is_unfollowed: false,
                transactions: None,
                groups: None,
                markers: VecDeque::new(),
                waiting: Vec::new(),
            }
        };
        let replication = |partition| Replication {
            replicas: [0, 1].map(|slot| replica(ReplicaId { partition, slot })),
            lone_epochs: Vec::new(),
            is_follower_cut_off: false,
            stalled_until: Duration::ZERO,
            refuses_until: Duration::ZERO,
            is_copy_planned: false,
        };
        Self((0..cluster.partition_count).map(Partition).map(replication).collect())
    }

    pub fn all(&self) -> impl Iterator<Item = Partition> + use<> {
        (0..self.0.len()).map(Partition)
    }

    pub fn on(&self, broker: usize) -> impl Iterator<Item = ReplicaId> + use<> {
        self.all().filter_map(move |partition| ReplicaId::on(broker, partition))
    }
}

impl Replication {
    pub fn is_in_sync(&self) -> bool {
        self.lone_epochs.is_empty()
    }
}

impl Replica {
    pub fn leads(&self) -> Option<LeaderEpoch> {
        self.epoch_start.and(self.epoch)
    }

    /// Returns whether the replica leads, and has committed all that it had when it was elected.
    pub fn has_committed_its_start(&self) -> bool {
        self.epoch_start.is_some_and(|start| start <= self.high_watermark)
    }

    /// Returns the batches in a range of offsets.
    pub fn chunks(&self, mut range: Range<Offset>) -> Vec<Bytes> {
        let mut chunks = Vec::new();
        while let Some(slice) = self.log.read(range.start, range.end, 1 << 20, true).expect("the log is intact") {
            range.start = slice.next_offset();
            chunks.push(slice.read().expect("the disk works"));
        }
        chunks
    }

    fn raise_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = self.high_watermark.max(offset);
        self.log.on_high_watermark(self.high_watermark);
    }
}

impl World {
    pub fn begin_epoch(&mut self, at: ReplicaId, epoch: LeaderEpoch, leads: bool) {
        trace!(self, "{at} {} in epoch {epoch}", if leads { "leads" } else { "follows" });
        self.end_epoch(at);
        let replica = &mut self.partitions[at];
        replica.epoch = Some(epoch);
        replica.epoch_start = leads.then(|| replica.log.end());
        if leads {
            self.abort_after_unclean_election(at);
            self.commit(at, Offset(0));
        }
        if let Some(outdated) = self.partitions[at.other()].leads().filter(|other| *other < epoch) {
            self.within(50, LONGEST_SILENCE_MILLIS, move |world| {
                let deposed = &mut world.partitions[at.other()];
                deposed.is_unfollowed |= deposed.leads() == Some(outdated);
            });
        }
        self.plan_copy(at.partition);
    }

    pub fn end_epoch(&mut self, at: ReplicaId) {
        self.drop_transaction_shard(at);
        self.drop_group_shard(at);
        let replica = &mut self.partitions[at];
        replica.epoch_start = None;
        replica.is_unfollowed = false;
        replica.markers.clear();
        for (_, then) in std::mem::take(&mut replica.waiting) {
            self.resolve(then, Err(ResponseError::NotLeaderOrFollower));
        }
    }

    /// Appends with acks=all, and returns the offset that the high watermark has to reach.
    pub fn append(&mut self, at: ReplicaId, batch: ValidBatch) -> Result<Offset, ResponseError> {
        if self.agenda.now() < self.partitions[at.partition].refuses_until {
            self.count("writes refused for too few replicas");
            return Err(ResponseError::NotEnoughReplicas);
        }
        self.append_unconditionally(at, batch)
    }

    /// Appends however few replicas are in sync.
    pub fn append_unconditionally(&mut self, at: ReplicaId, batch: ValidBatch) -> Result<Offset, ResponseError> {
        let now = self.now().wall;
        let replica = &mut self.partitions[at];
        let epoch = replica.leads().ok_or(ResponseError::NotLeaderOrFollower)?;
        let mut results = Vec::new();
        replica.log.append_as_leader([batch], epoch, now, &mut results).expect("the disk works");
        let appended = results.remove(0).map_err(|error| error.code())?;
        if appended.is_duplicate {
            self.count("duplicate batches");
        }
        self.plan_copy(at.partition);
        Ok(appended.end)
    }

    pub fn when_committed(&mut self, at: ReplicaId, appended: Result<Offset, ResponseError>, then: Then<()>) {
        let replica = &mut self.partitions[at];
        match appended {
            Ok(end) if end > replica.high_watermark => replica.waiting.push((end, then)),
            result => self.resolve(then, result.map(drop)),
        }
    }

    pub fn plan_copy(&mut self, partition: Partition) {
        if !std::mem::replace(&mut self.partitions[partition].is_copy_planned, true) {
            let delay = self.partitions[partition].stalled_until.saturating_sub(self.agenda.now()) + self.latency();
            self.after(delay, move |world| world.replicate(partition));
        }
    }

    fn replicate(&mut self, partition: Partition) {
        self.partitions[partition].is_copy_planned = false;
        if self.agenda.now() < self.partitions[partition].stalled_until {
            return self.plan_copy(partition);
        }
        for at in (0..2).map(|slot| ReplicaId { partition, slot }) {
            let Some(epoch) = self.partitions[at].leads() else { continue };
            let replication = &self.partitions[partition];
            let is_alone = replication.lone_epochs.contains(&epoch);
            let may_copy = !replication.is_follower_cut_off && (replication.is_in_sync() || self.is_current(at));
            if may_copy && self.partitions[at.other()].epoch == Some(epoch) {
                self.copy(at, epoch);
            } else if is_alone {
                self.commit(at, self.partitions[at].log.end());
            }
        }
    }

    /// Has the follower copy some of what it lacks. A follower outside the ISR copies all of it, and joins.
    fn copy(&mut self, at: ReplicaId, epoch: LeaderEpoch) {
        self.truncate_follower(at, epoch);
        let joins = !self.partitions[at.partition].is_in_sync();
        let from = self.partitions[at.other()].log.end();
        let leader_end = self.partitions[at].log.end();
        let below = if !joins && self.mishap(20) { leader_end.min(from + 1) } else { leader_end };
        let chunks = self.partitions[at].chunks(from..below);
        let high_watermark = self.partitions[at].high_watermark;
        let now = self.now().wall;
        let follower = &mut self.partitions[at.other()];
        follower.log.append_as_follower(&chunks, now).expect("the batches continue the log");
        let end = follower.log.end();
        follower.raise_high_watermark(high_watermark.min(end));
        if joins {
            self.partitions[at.partition].lone_epochs.clear();
            self.handle_replicas_agree(at.partition);
        }
        if end < leader_end {
            self.plan_copy(at.partition);
        }
        if end > high_watermark {
            let delay = self.latency();
            self.after(delay, move |world| {
                if world.partitions[at].leads() == Some(epoch) {
                    world.commit(at, end);
                }
            });
        }
    }

    fn truncate_follower(&mut self, at: ReplicaId, epoch: LeaderEpoch) {
        let leader = &self.partitions[at].log;
        let follower = &self.partitions[at.other()].log;
        let mut common = leader.end().min(follower.end());
        while common > Offset(0) && leader.epoch_at(common + -1) != follower.epoch_at(common + -1) {
            common = common + -1;
        }
        if common == follower.end() {
            return;
        }
        trace!(self, "{} truncates from {} to {common}", at.other(), follower.end());
        let follower = &mut self.partitions[at.other()];
        let began_earlier = |log: &Log| log.open_transactions().filter(|open| open.first_offset < common).count();
        let open_before = began_earlier(&follower.log);
        let truncated = follower.log.truncate(common, follower.high_watermark, epoch, TruncationCause::NotInLeader);
        truncated.expect("the disk works");
        follower.high_watermark = follower.high_watermark.min(common);
        if began_earlier(&follower.log) > open_before {
            self.count("transactions reopened by a truncation");
        }
        self.count("truncations");
    }

    /// Raises a leader's high watermark, and tells all who wait for that.
    fn commit(&mut self, at: ReplicaId, offset: Offset) {
        let replica = &mut self.partitions[at];
        let has_moved = offset > replica.high_watermark;
        replica.raise_high_watermark(offset);
        let committed: Vec<_> = replica.waiting.extract_if(.., |(end, _)| *end <= offset).collect();
        committed.into_iter().for_each(|(_, then)| self.resolve(then, Ok(())));
        if has_moved {
            trace!(self, "{at} commits up to {offset}");
            // A follower hears of the high watermark with the next records, or else later.
            if self.is_calm || self.agenda.chance(20) {
                self.plan_copy(at.partition);
            }
        }
        self.run_transaction_shard(at);
        self.run_group_shard(at);
        self.consume(at);
    }
}

impl Index<Partition> for Partitions {
    type Output = Replication;

    fn index(&self, partition: Partition) -> &Replication {
        &self.0[partition.0]
    }
}

impl IndexMut<Partition> for Partitions {
    fn index_mut(&mut self, partition: Partition) -> &mut Replication {
        &mut self.0[partition.0]
    }
}

impl Index<ReplicaId> for Partitions {
    type Output = Replica;

    fn index(&self, at: ReplicaId) -> &Replica {
        &self[at.partition].replicas[at.slot]
    }
}

impl IndexMut<ReplicaId> for Partitions {
    fn index_mut(&mut self, at: ReplicaId) -> &mut Replica {
        &mut self[at.partition].replicas[at.slot]
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on broker {}", self.partition, self.broker())
    }
}
