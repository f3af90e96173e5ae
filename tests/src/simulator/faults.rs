//! What goes wrong. Every fault ends by itself after a while.

use std::time::Duration;

use highwater_broker::replica::LogView;
use highwater_metadata::protocol::{AdminRequest, Edit, ElectionKind, SettingsChange};
use highwater_metadata::{Fault, NodeId, Offset};

use super::Checked;
use super::agenda::{Chore, Event};
use super::broker::{Disk, Pause};
use super::controller::VOTERS;
use super::health::Hang;
use super::network::Host;
use super::world::{PARTITION, World};

#[derive(Clone, Copy, Debug)]
pub enum FaultKind {
    Kill,
    PowerCut,
    Wipe,
    Stop,
    Pause,
    /// Several brokers lose power together, and perhaps the controllers.
    Blackout,
    /// Messages stop between a broker and others, in one direction or both.
    Partition,
    BrokenStreams,
    LaggingMetadata,
    LostCalls,
    DiskTrouble,
    /// Writes and fsyncs hang on one broker, or on all.
    HungDisk,
    /// One broker, or all, do nothing but send heartbeats.
    StalledRuntime,
    /// A broker can send, and receives nothing.
    Deafness,
    /// No broker reaches the active controller.
    UnreachableController,
    Failover,
    Reassignment,
    Drain,
    Rebalance,
    Removal,
    SettingChange,
    Election,
}

impl FaultKind {
    /// Each kind, the share of seeds that have it, and its greatest weight in them.
    pub const MIX: &[(Self, u32, usize)] = &[
        (Self::Kill, 40, 4),
        (Self::PowerCut, 65, 6),
        (Self::Wipe, 30, 2),
        (Self::Stop, 35, 4),
        (Self::Pause, 40, 4),
        (Self::Blackout, 30, 2),
        (Self::Partition, 55, 6),
        (Self::BrokenStreams, 30, 3),
        (Self::LaggingMetadata, 45, 4),
        (Self::LostCalls, 20, 2),
        (Self::DiskTrouble, 20, 3),
        (Self::HungDisk, 30, 4),
        (Self::StalledRuntime, 15, 2),
        (Self::Deafness, 20, 3),
        (Self::UnreachableController, 15, 2),
        (Self::Failover, 40, 3),
        (Self::Reassignment, 30, 3),
        (Self::Drain, 35, 4),
        (Self::Rebalance, 30, 3),
        (Self::Removal, 20, 2),
        (Self::SettingChange, 25, 2),
        (Self::Election, 25, 3),
    ];
}

impl World {
    /// Something delicate has just begun at this broker, so this is a good time for faults. Returns whether they come.
    pub fn consider_ambush(&mut self, id: NodeId) -> bool {
        // Faults cause such moments, so without a limit they would feed on each other.
        let comes = self.calm_since.is_none() && self.plan.ambush_limit > 0 && self.agenda.chance(self.plan.ambushes);
        if comes {
            self.plan.ambush_limit -= 1;
            self.agenda.within(0, 4 * self.plan.latency_millis, Event::Ambush(id));
        }
        comes
    }

    pub fn ambush(&mut self, id: NodeId) -> Checked {
        if self.agenda.chance(80) {
            self.inflict_fault(id)?;
        }
        if self.agenda.chance(50) {
            let victim = self.victim();
            self.inflict_fault(victim)?;
        }
        Ok(())
    }

    pub fn inflict_fault(&mut self, id: NodeId) -> Checked {
        if self.agenda.chance(50) {
            self.plan.broker_ids().try_for_each(|id| self.write_to(id))?;
        }
        let kind = self.plan.faults[self.agenda.rng.usize(..self.plan.faults.len())];
        let lasting = self.agenda.span(50, self.plan.outage_millis);
        match kind {
            FaultKind::Kill => {
                trace!(self, "FAULT: broker {id} is killed");
                self.end_process(id, true, lasting);
            }
            FaultKind::PowerCut => self.cut_power(id, lasting),
            FaultKind::Wipe => self.wipe(id, lasting),
            FaultKind::Stop => self.stop(id),
            FaultKind::Pause => self.pause(id, false, lasting),
            FaultKind::Blackout => self.black_out(lasting)?,
            FaultKind::Partition => self.isolate(id, lasting * 2),
            FaultKind::BrokenStreams => self.break_streams(id),
            FaultKind::LaggingMetadata => {
                trace!(self, "FAULT: broker {id} gets no metadata for {lasting:?}");
                self.brokers[id].lagging_until = self.agenda.now() + lasting;
            }
            FaultKind::LostCalls => self.mute(id),
            FaultKind::DiskTrouble => self.trouble_disk(id, lasting),
            FaultKind::HungDisk => {
                let is_whole_disk = self.agenda.chance(50);
                self.one_or_all(id).into_iter().for_each(|id| self.hang_disk(id, is_whole_disk, lasting * 2));
            }
            FaultKind::StalledRuntime => {
                self.one_or_all(id).into_iter().for_each(|id| self.stall_runtime(id, lasting * 2))
            }
            FaultKind::Deafness => {
                trace!(self, "FAULT: broker {id} receives nothing for {:?}", lasting * 2);
                let brokers = self.plan.broker_ids().filter(|other| *other != id).map(Host::Broker);
                for from in brokers.chain((0..VOTERS).map(Host::Voter)) {
                    self.network.cut(from, Host::Broker(id), lasting * 2, &mut self.agenda);
                }
            }
            FaultKind::UnreachableController => {
                let voter = Host::Voter(self.quorum.active.unwrap_or(0));
                trace!(self, "FAULT: no broker reaches {voter} for {:?}", lasting * 2);
                for id in self.plan.broker_ids() {
                    self.network.cut(Host::Broker(id), voter, lasting * 2, &mut self.agenda);
                }
            }
            FaultKind::Failover => {
                trace!(self, "FAULT: the active controller is deposed");
                let restarted = self.quorum.active.filter(|_| self.agenda.chance(50));
                self.depose(restarted.into_iter(), lasting / 4)?;
            }
            FaultKind::Reassignment => self.reassign(),
            FaultKind::Drain => self.drain(id),
            FaultKind::Rebalance => self.rebalance(),
            FaultKind::Removal => self.remove_brokers(),
            FaultKind::SettingChange => self.change_setting(),
            FaultKind::Election => {
                let kind = if self.agenda.chance(25) { ElectionKind::Unclean } else { ElectionKind::Preferred };
                self.administer(AdminRequest::Elect { kind, partitions: vec![PARTITION] });
            }
        }
        Ok(())
    }

    /// More often than not, a broker that the partition depends on.
    pub fn victim(&mut self) -> NodeId {
        let anybody = self.any_broker();
        let Some(partition) = self.quorum.image().partition(PARTITION) else { return anybody };
        let candidates = [&partition.isr[..], &partition.eligible, &partition.unverified].concat();
        match self.agenda.rng.u32(0..10) {
            0..3 => partition.leader,
            3..6 => self.agenda.rng.choice(candidates),
            _ => None,
        }
        .unwrap_or(anybody)
    }

    pub fn mute(&mut self, id: NodeId) {
        let lasting = self.agenda.span(300, 4000);
        trace!(self, "FAULT: the requests of broker {id} are lost for {lasting:?}, but not its heartbeats");
        self.brokers[id].muted_until = self.agenda.now() + lasting;
    }

    pub fn hang_disk(&mut self, id: NodeId, is_whole_disk: bool, lasting: Duration) {
        trace!(
            self,
            "FAULT: on broker {id}, {} hangs for {lasting:?}",
            if is_whole_disk { "the disk" } else { "the log" }
        );
        let broker = &mut self.brokers[id];
        if broker.process.is_some() {
            broker.hangs += 1;
            broker.hang = Hang { until: broker.hang.until.max(self.agenda.now() + lasting), is_whole_disk };
            // The agenda counts in whole microseconds, and the chore must not come before the end.
            self.plan_chore(id, lasting + Duration::from_micros(1), Chore::EndHang);
        }
    }

    pub fn stall_runtime(&mut self, id: NodeId, lasting: Duration) {
        self.pause(id, true, lasting);
    }

    fn one_or_all(&mut self, id: NodeId) -> Vec<NodeId> {
        if self.agenda.chance(25) { self.plan.broker_ids().collect() } else { vec![id] }
    }

    fn cut_power(&mut self, id: NodeId, downtime: Duration) {
        let hangs_up = self.agenda.chance(50);
        self.end_process(id, hangs_up, downtime);
        let log = &mut self.brokers[id].disk.log;
        let before = log.log_end();
        let lost = if self.agenda.chance(50) { 6 } else { before.offset.0 };
        log.crash(before.offset + -self.agenda.rng.i64(0..=lost));
        let after = log.end();
        trace!(self, "FAULT: broker {id} loses power, and its log goes from {} to {after}", before.offset);
        if after < before.offset {
            self.ledger.lose(id, after, before);
            self.brokers[id].loss_known_to = Some(self.brokers[id].incarnations + 1);
        }
    }

    fn wipe(&mut self, id: NodeId, downtime: Duration) {
        trace!(self, "FAULT: broker {id} loses its disk");
        let hangs_up = self.agenda.chance(70);
        self.end_process(id, hangs_up, downtime);
        let broker = &mut self.brokers[id];
        self.ledger.lose(id, Offset(0), broker.disk.log.log_end());
        broker.disk = Disk { generation: broker.disk.generation + 1, ..Disk::default() };
        broker.loss_known_to = Some(broker.incarnations + 1);
    }

    fn stop(&mut self, id: NodeId) {
        let Some(process) = self.brokers[id].process.as_mut().filter(|it| it.pause.is_none()) else { return };
        trace!(self, "FAULT: broker {id} is told to stop");
        process.stopping = true;
        self.send_reports(id);
        let patience = self.agenda.span(10, 2000);
        self.plan_chore(id, patience, Chore::Exit);
    }

    fn pause(&mut self, id: NodeId, keeps_beating: bool, lasting: Duration) {
        if let Some(process) = &mut self.brokers[id].process {
            trace!(self, "FAULT: broker {id} is paused{}", if keeps_beating { ", but for its heartbeats" } else { "" });
            process.pause.get_or_insert(Pause { since: self.agenda.now(), backlog: Vec::new(), keeps_beating });
            self.agenda.after(lasting, Event::Resume(id));
        }
    }

    fn black_out(&mut self, lasting: Duration) -> Checked {
        if self.agenda.chance(60) {
            trace!(self, "FAULT: the controllers lose power");
            self.depose(0..VOTERS, lasting / 2)?;
        }
        // Some disks come through whole, so that the losses often stay within what is promised.
        for id in self.plan.broker_ids() {
            let downtime = self.agenda.span(50, self.plan.outage_millis);
            if self.agenda.chance(35) {
                self.cut_power(id, downtime);
            } else if self.agenda.chance(85) {
                trace!(self, "FAULT: broker {id} loses power, but no data");
                self.end_process(id, false, downtime);
            }
        }
        Ok(())
    }

    fn isolate(&mut self, id: NodeId, lasting: Duration) {
        let brokers = self.plan.broker_ids().filter(|other| *other != id).map(Host::Broker);
        let others: Vec<_> = match self.agenda.rng.u32(0..4) {
            0 => brokers.collect(),
            1 => (0..VOTERS).map(Host::Voter).collect(),
            2 => brokers.chain((0..VOTERS).map(Host::Voter)).collect(),
            _ => brokers.chain((0..VOTERS).map(Host::Voter)).filter(|_| self.agenda.chance(40)).collect(),
        };
        let directions = self.agenda.rng.u32(1..=3);
        for other in others {
            for (direction, from, to) in [(1, Host::Broker(id), other), (2, other, Host::Broker(id))] {
                if directions & direction != 0 {
                    trace!(self, "FAULT: nothing gets from {from} to {to} for {lasting:?}");
                    self.network.cut(from, to, lasting, &mut self.agenda);
                }
            }
        }
    }

    fn break_streams(&mut self, id: NodeId) {
        let Some(process) = &self.brokers[id].process else { return };
        trace!(self, "FAULT: the connections of broker {id} break");
        for (stream, end) in process.streams.ends() {
            [end, end.other()].into_iter().for_each(|end| self.network.close(stream, end, &mut self.agenda));
        }
        if self.agenda.chance(50) {
            self.hang_up(id, process.incarnation_id(), false);
        }
    }

    /// The replica reports a fault. Unless that is damage, it takes no records for as long.
    fn trouble_disk(&mut self, id: NodeId, lasting: Duration) {
        let Some(process) = self.brokers[id].process.as_mut().filter(|it| it.pause.is_none()) else { return };
        let fault = match self.agenda.rng.u32(0..3) {
            0 => Fault::DiskFull,
            1 => Fault::DiskFailed { error: "I/O error".to_owned() },
            _ => Fault::Damaged { from: Offset(0), to: Offset(1) },
        };
        trace!(self, "FAULT: on broker {id}, {fault}");
        process.fault = Some(fault);
        if !process.can_write() {
            process.replica.iter_mut().for_each(|replica| replica.unsubscribe());
            process.streams.leader_stream = None;
        }
        self.send_reports(id);
        self.plan_chore(id, lasting, Chore::MendDisk);
    }

    fn reassign(&mut self) {
        let mut target: Vec<_> = self.plan.broker_ids().collect();
        self.agenda.rng.shuffle(&mut target);
        target.truncate(self.agenda.rng.usize(1..=4).max(self.plan.replication_factor - 1));
        let target = self.agenda.chance(70).then_some(target);
        self.administer(AdminRequest::Reassign(vec![(PARTITION, target)]));
    }

    fn change_setting(&mut self) {
        let (name, value) = if self.agenda.chance(70) {
            ("min.insync.replicas", self.agenda.rng.u32(1..=3).to_string())
        } else {
            ("unclean.leader.election.enable", self.agenda.chance(40).to_string())
        };
        let edits = vec![(name.to_owned(), Edit::Set(value))];
        let change = SettingsChange { topic: Some(PARTITION.topic), replace: false, edits };
        self.administer(AdminRequest::AlterSettings(vec![change]));
    }
}
