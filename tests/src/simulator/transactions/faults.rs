//! The faults of brokers, partitions and producers. Each ends by itself.

use highwater_metadata::Offset;

use super::cluster::{BROKERS, Partition};
use super::world::World;

#[derive(Clone, Copy, Debug)]
pub enum FaultKind {
    /// A transaction coordinator moves.
    Failover,
    LeaderChange,
    /// A broker is killed, and recovers its logs.
    Restart,
    /// A partition takes writes and commits none.
    Stall,
    /// A partition refuses writes.
    TooFewReplicas,
    /// No metadata reaches a broker.
    MetadataLag,
    /// A data partition's follower falls behind, and is then elected.
    UncleanElection,
    /// A producer dies, and may be replaced.
    Crash,
    /// A producer is paused and replaced, and then goes on.
    Zombie,
    /// A producer is paused, perhaps for longer than its transaction may last.
    Pause,
}

impl FaultKind {
    /// Each kind, and how many in a hundred seeds have it.
    pub const MIX: &[(Self, u32)] = &[
        (Self::Failover, 60),
        (Self::LeaderChange, 60),
        (Self::Restart, 25),
        (Self::Stall, 35),
        (Self::TooFewReplicas, 35),
        (Self::MetadataLag, 30),
        (Self::UncleanElection, 20),
        (Self::Crash, 30),
        (Self::Zombie, 30),
        (Self::Pause, 20),
    ];
}

impl World {
    /// Inflicts the next fault of the steady series.
    pub fn inflict_fault(&mut self) {
        let Some(&kind) = self.agenda.rng.choice(&self.plan.faults).filter(|_| !self.is_calm) else { return };
        self.within(50, self.plan.respite_millis, Self::inflict_fault);
        let partition = Partition(self.agenda.rng.usize(..self.cluster.partition_count));
        let broker = self.agenda.rng.usize(..BROKERS);
        let until = self.agenda.now() + self.outage();
        match kind {
            FaultKind::Failover => self.change_leader(Partition::coordinator_of(partition.0)),
            FaultKind::LeaderChange => self.change_leader(partition),
            FaultKind::Restart => self.restart(broker),
            FaultKind::Stall => {
                trace!(self, "FAULT {partition} commits nothing until {until:.3?}");
                self.partitions[partition].stalled_until = until;
            }
            FaultKind::TooFewReplicas => {
                trace!(self, "FAULT {partition} refuses writes until {until:.3?}");
                self.partitions[partition].refuses_until = until;
            }
            FaultKind::MetadataLag => {
                trace!(self, "FAULT broker {broker} gets no metadata until {until:.3?}");
                self.cluster.brokers[broker].cut_off_until = until;
            }
            FaultKind::UncleanElection => {
                self.elect_uncleanly(Partition::data(partition.0 % self.plan.data_partitions))
            }
            FaultKind::Crash | FaultKind::Zombie | FaultKind::Pause => self.disturb_producer(kind),
        }
    }

    /// Sometimes changes a partition's leader while something is under way there, which may or may not survive.
    pub fn ambush(&mut self, partition: Partition) {
        if !self.mishap(self.plan.ambushes) {
            return;
        }
        let delay = self.latency() * 2;
        if self.agenda.chance(50) {
            self.partitions[partition].stalled_until = self.agenda.now() + delay + self.latency() * 4;
        }
        self.after(delay, move |world| world.change_leader(partition));
    }

    fn change_leader(&mut self, partition: Partition) {
        if !self.partitions[partition].is_in_sync() {
            return;
        }
        let leader = self.current_leader(partition);
        trace!(self, "FAULT {leader} loses its epoch");
        self.count("leader changes");
        match self.agenda.rng.u32(0..10) {
            0 => _ = self.elect(leader, false),
            1..5 => _ = self.elect(leader.other(), false),
            _ => {
                // The leader drops out of the ISR, and is the last to hear of it.
                self.cluster.brokers[leader.broker()].cut_off_until = self.agenda.now() + self.outage();
                let epoch = self.elect(leader.other(), false);
                self.partitions[partition].lone_epochs.push(epoch);
            }
        }
    }

    fn elect_uncleanly(&mut self, partition: Partition) {
        let leader = self.current_leader(partition);
        let Some(epoch) = self.partitions[leader].leads() else { return };
        if !self.is_current(leader) || !self.partitions[partition].is_in_sync() {
            return;
        }
        trace!(self, "FAULT {leader} goes on alone");
        self.ledger.begin_loss(partition);
        self.partitions[partition].lone_epochs.push(epoch);
        self.partitions[partition].is_follower_cut_off = true;
        self.plan_copy(partition);
        self.within(50, 1000, move |world| {
            world.count("unclean elections");
            if world.agenda.chance(50) {
                world.cluster.brokers[leader.broker()].cut_off_until = world.agenda.now() + world.outage();
            }
            let epoch = world.elect(leader.other(), true);
            world.partitions[partition].lone_epochs.push(epoch);
            world.partitions[partition].is_follower_cut_off = false;
        });
    }

    fn restart(&mut self, broker: usize) {
        if !self.partitions.on(broker).all(|at| self.partitions[at.partition].is_in_sync()) {
            return;
        }
        trace!(self, "FAULT broker {broker} restarts");
        self.count("restarts");
        self.cluster.brokers[broker].epoch.0 += 1;
        self.drop_streams(broker);
        let disk = self.cluster.brokers[broker].open_disk();
        let directories = disk.discover().expect("the disk works");
        for at in self.partitions.on(broker) {
            self.end_epoch(at);
            let directory = directories.iter().find(|it| it.topic == at.partition.name()).expect("no log is deleted");
            let log = disk.open(directory, self.cluster.settings.clone(), self.now().wall).expect("the disk works");
            let replica = &mut self.partitions[at];
            replica.log = log;
            replica.epoch = None;
            // The checkpoint of the high watermark lags.
            replica.high_watermark = Offset(self.agenda.rng.i64(0..=replica.high_watermark.0));
            if self.current_leader(at.partition) == at {
                self.elect(at.other(), false);
            }
        }
        self.apply_metadata(broker, self.cluster.image.clone());
    }

    fn disturb_producer(&mut self, kind: FaultKind) {
        let id = self.agenda.rng.usize(..self.plan.transactional_ids);
        let Some(index) = self.producers.iter().rposition(|it| it.id == id && it.is_running()) else { return };
        trace!(self, "FAULT {kind:?} of producer {index}");
        match kind {
            FaultKind::Crash => self.producers[index].stop(),
            _ => self.producers[index].paused_until = self.agenda.now() + self.outage(),
        }
        if !matches!(kind, FaultKind::Pause) {
            self.within(10, 3000, move |world| {
                if !world.is_calm {
                    world.start_producer(id);
                }
            });
        }
    }
}
