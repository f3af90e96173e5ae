//! A broker's shell: its process, its disk, and its dealings with the controller.

use std::time::Duration;

use highwater_broker::replica::messages::ReplicaOffsets;
use highwater_broker::replica::{LogView, ReplicaState};
use highwater_metadata::protocol::{BrokerRequest, RegistrationRequest, Report, Request};
use highwater_metadata::{
    BrokerEpoch, BrokerInfo, BrokerState, Fault, FeatureLevel, IncarnationId, LeaderEpoch, LogEnd, MonotonicTime,
    NodeId, Offset, PartitionEpoch, StorageId,
};
use uuid::Uuid;

use super::Checked;
use super::agenda::{Chore, Event};
use super::health::{Hang, Monitor};
use super::log::Log;
use super::network::{End, Host, Message};
use super::replication::Streams;
use super::world::{PARTITION, World};

/// The pace of heartbeats, repeated requests and pings.
pub const TICK: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Broker {
    pub id: NodeId,
    pub disk: Disk,
    pub process: Option<Process>,
    /// How many processes it has had.
    pub incarnations: u64,
    /// The first process that can tell the controller of what the disk has lost, until one has.
    pub loss_known_to: Option<u64>,
    /// No metadata reaches it until then.
    pub lagging_until: Duration,
    /// Its requests are lost until then.
    pub muted_until: Duration,
    pub hang: Hang,
    /// How often its disk has hung.
    pub hangs: u32,
}

#[derive(Default)]
pub struct Disk {
    /// How often it has been replaced.
    pub generation: u64,
    pub log: Log,
    pub saved_watermark: LogEnd,
    pub clean_stop: Option<BrokerEpoch>,
    pub unreported: Vec<Report>,
}

#[derive(Default)]
pub struct Process {
    pub incarnation: u64,
    /// Its registration, once it has applied that.
    pub epoch: Option<BrokerEpoch>,
    pub replica: Option<ReplicaState>,
    pub fault: Option<Fault>,
    pub streams: Streams,
    /// The writes with acks=all that wait for their outcome.
    pub waiters: Vec<(LeaderEpoch, LogEnd)>,
    pub stopping: bool,
    pub pause: Option<Pause>,
    pub applied: usize,
    pub monitor: Monitor,
    stopped_cleanly: Option<BrokerEpoch>,
    /// The time that its clock has missed.
    frozen: Duration,
    flushing: bool,
    timer: Option<MonotonicTime>,
    proposed: Option<PartitionEpoch>,
}

pub struct Pause {
    pub since: Duration,
    pub backlog: Vec<Chore>,
    /// Whether only the data runtime stalls, so that heartbeats go on.
    pub keeps_beating: bool,
}

impl Broker {
    pub fn new(id: NodeId) -> Self {
        Self { id, ..Self::default() }
    }

    /// Its process, unless that is paused.
    pub fn running(&self) -> Option<&Process> {
        self.process.as_ref().filter(|process| process.pause.is_none())
    }

    /// The controller may then keep leadership from it for a long time.
    pub fn has_hung_repeatedly(&self) -> bool {
        self.hangs > 1
    }

    pub fn replica(&self) -> Option<&ReplicaState> {
        self.running()?.replica.as_ref()
    }
}

impl Process {
    pub fn clock(&self, now: Duration) -> MonotonicTime {
        MonotonicTime(self.pause.as_ref().map_or(now, |pause| now.min(pause.since + TICK)) - self.frozen)
    }

    pub fn incarnation_id(&self) -> IncarnationId {
        IncarnationId(Uuid::from_u128(self.incarnation.into()))
    }

    pub fn can_write(&self) -> bool {
        matches!(self.fault, None | Some(Fault::Damaged { .. }))
    }
}

impl World {
    pub fn start(&mut self, id: NodeId) {
        let broker = &mut self.brokers[id];
        if broker.process.is_none() {
            broker.incarnations += 1;
            let (incarnation, stopped_cleanly) = (broker.incarnations, broker.disk.clean_stop.take());
            broker.process = Some(Process { incarnation, stopped_cleanly, ..Process::default() });
            trace!(self, "broker {id} starts with its log {}", broker.disk.log.log_end());
            self.plan_chore(id, Duration::ZERO, Chore::Tick);
        }
    }

    /// The process is no more. With `hangs_up`, its machine lives on to close its connections.
    pub fn end_process(&mut self, id: NodeId, hangs_up: bool, downtime: Duration) {
        let broker = &mut self.brokers[id];
        let Some(process) = broker.process.take() else { return };
        broker.disk.log.crash(broker.disk.log.end());
        broker.hang = Hang::default();
        self.agenda.after(downtime, Event::Start(id));
        if hangs_up {
            process.streams.ends().for_each(|(stream, end)| self.network.close(stream, end.other(), &mut self.agenda));
            let is_gone = self.agenda.chance(50);
            self.hang_up(id, process.incarnation_id(), is_gone);
        }
    }

    pub fn resume(&mut self, id: NodeId) {
        let Some(process) = &mut self.brokers[id].process else { return };
        let Some(Pause { since, backlog, .. }) = process.pause.take() else { return };
        process.frozen += (self.agenda.now() - since).saturating_sub(TICK);
        trace!(self, "broker {id} resumes");
        for chore in backlog {
            let delay = self.agenda.span(0, 20);
            self.plan_chore(id, delay, chore);
        }
        self.network.redeliver(id, &mut self.agenda);
    }

    pub fn plan_chore(&mut self, id: NodeId, delay: Duration, chore: Chore) {
        if let Some(process) = &self.brokers[id].process {
            self.agenda.after(delay, Event::Process(id, process.incarnation, chore));
        }
    }

    pub fn send_metadata(&mut self, id: NodeId) {
        let delay = self.network.delay(&mut self.agenda);
        self.plan_chore(id, delay, Chore::Metadata(self.quorum.position()));
    }

    pub fn do_chore(&mut self, id: NodeId, incarnation: u64, chore: Chore) -> Checked {
        let broker = &mut self.brokers[id];
        let Some(process) = broker.process.as_mut().filter(|it| it.incarnation == incarnation) else { return Ok(()) };
        if let Some(pause) = &mut process.pause {
            if pause.keeps_beating && matches!(chore, Chore::Tick) {
                self.plan_chore(id, TICK, Chore::Tick);
                self.send_heartbeat(id);
            } else {
                pause.backlog.push(chore);
            }
            return Ok(());
        }
        match chore {
            Chore::Tick => self.tick(id),
            Chore::Timer => {
                let now = process.clock(self.agenda.now());
                process.timer.take_if(|timer| *timer <= now);
                process.replica.iter_mut().for_each(|replica| replica.on_timer(now));
            }
            Chore::Metadata(position) => self.apply_metadata(id, position),
            Chore::Flush => {
                process.flushing = false;
                if self.agenda.now() >= broker.hang.until {
                    broker.disk.log.flush();
                }
            }
            Chore::EndHang => {}
            Chore::Follow => self.follow(id),
            Chore::Turn(stream) => self.serve_lagging_follower(id, stream),
            Chore::Exit => self.exit(id),
            Chore::MendDisk => {
                process.fault = None;
                trace!(self, "the disk of broker {id} is in order again");
                self.follow(id);
            }
        }
        self.run_effects(id)
    }

    /// Carries out whatever follows from a change to a broker's replica.
    pub fn run_effects(&mut self, id: NodeId) -> Checked {
        let Broker { process: Some(process), disk: Disk { log, .. }, hang, .. } = &mut self.brokers[id] else {
            return Ok(());
        };
        let is_hung = self.agenda.now() < hang.until;
        let now = process.clock(self.agenda.now());
        let waited_since = process.monitor.replica_waits_since.take();
        let Some(replica) = &mut process.replica else { return Ok(()) };
        let chore = |chore| Event::Process(id, process.incarnation, chore);

        let must_flush = self.plan.flush_each && log.flushed() < log.end();
        let written = if must_flush || is_hung {
            replica.progress().written.max(log.flushed()).min(log.end())
        } else {
            log.end()
        };
        let progress = ReplicaOffsets { written, flushed: log.flushed(), start: log.durable_start() };
        // A call that hangs stays under way, even if its records are no longer wanted.
        process.monitor.replica_waits_since = waited_since.or((written < log.end()).then_some(now)).filter(|_| is_hung);
        if (must_flush || log.flush_wanted()) && !is_hung && !std::mem::replace(&mut process.flushing, true) {
            self.agenda.within(1, self.plan.disk_millis, chore(Chore::Flush));
        }
        if progress != replica.progress() {
            replica.on_progress(progress, now);
            if let (Some(stream), Some(subscription)) = (process.streams.leader_stream, replica.subscription()) {
                self.network.send(stream, End::Leader, Message::Acknowledge(subscription, progress), &mut self.agenda);
            }
        }
        if let Some(deadline) = replica.deadline().filter(|deadline| process.timer.is_none_or(|it| *deadline < it)) {
            process.timer = Some(deadline);
            self.agenda.after((deadline - now).max(Duration::from_micros(1)), chore(Chore::Timer));
        }
        let proposed = replica.proposal().map(|proposal| proposal.partition_epoch);
        if std::mem::replace(&mut process.proposed, proposed) != proposed
            && let Some(proposal) = replica.proposal()
        {
            trace!(self, "broker {id} proposes to add {:?} and to remove {:?}", proposal.add, proposal.remove);
            let subject = proposal.add.first().map_or(id, |joiner| joiner.id);
            if self.consider_ambush(subject) && self.agenda.chance(50) {
                self.mute(id);
            }
            self.send_reports(id);
        }
        self.send_to_followers(id);
        self.check_replica(id)
    }

    /// Tells the controller whatever the metadata does not show yet.
    pub fn send_reports(&mut self, id: NodeId) {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return };
        let Some(epoch) = process.epoch else { return };
        let image = &self.quorum.images[process.applied];
        let mut requests = Vec::new();
        if let Some(replica) = &process.replica {
            if replica.state().reported_fault(id) != process.fault.as_ref() {
                requests.push(BrokerRequest::Faults(vec![(PARTITION, process.fault.clone())]));
            }
            requests.extend(replica.log_end_answer(&disk.log).map(|answer| BrokerRequest::LogEnds(vec![answer])));
            requests.extend(replica.proposal().map(|proposal| BrokerRequest::AlterIsr(vec![proposal.clone()])));
        }
        disk.unreported.retain(|report| image.is_new_report(id, report));
        requests.extend((!disk.unreported.is_empty()).then(|| BrokerRequest::Report(disk.unreported.clone())));
        requests.extend(process.stopping.then_some(BrokerRequest::Stop));
        requests.into_iter().for_each(|request| self.call(id, Request::Broker { id, epoch, request }));
    }

    fn tick(&mut self, id: NodeId) {
        self.plan_chore(id, TICK, Chore::Tick);
        self.send_heartbeat(id);
        let Broker { process: Some(process), disk, hang, .. } = &mut self.brokers[id] else { return };
        if let Some(replica) = &process.replica {
            disk.saved_watermark = disk.log.prefix(replica.high_watermark());
        }
        // The system writes dirty pages back in its own time.
        if self.agenda.chance(if self.plan.compact { 30 } else { 4 }) && self.agenda.now() >= hang.until {
            disk.log.flush();
        }
        let is_behind = process.applied < self.quorum.position();
        if process.epoch.is_none() {
            let registration = RegistrationRequest {
                feature_level: FeatureLevel::LATEST,
                id,
                cluster_id: None,
                incarnation: process.incarnation_id(),
                storage: StorageId(Uuid::from_u128(disk.generation.into())),
                profile: BrokerInfo { rack: self.plan.rack(id).map(|rack| rack.to_string()), ..BrokerInfo::default() },
                stopped_cleanly: process.stopped_cleanly,
            };
            self.call(id, Request::Register(registration));
        }
        if is_behind {
            self.send_metadata(id);
        }
        self.send_reports(id);
        self.tend_streams(id);
    }

    /// Images may be skipped, as they are when a broker takes a snapshot.
    fn apply_metadata(&mut self, id: NodeId, position: usize) {
        let Broker { process: Some(process), disk, lagging_until, .. } = &mut self.brokers[id] else { return };
        let reachable =
            self.quorum.active.is_some_and(|from| self.network.reaches(Host::Voter(from), Host::Broker(id)));
        if position <= process.applied || !reachable || self.agenda.now() < *lagging_until {
            return;
        }
        process.applied = position;
        let image = &self.quorum.images[position];
        let Some(me) = image.brokers.get(&id).filter(|me| me.incarnation == process.incarnation_id()) else {
            // A late request of an earlier process may have taken its registration away.
            return process.epoch.into_iter().for_each(|_| self.exit(id));
        };
        process.epoch = Some(me.epoch);
        let state = me.state;
        let mut new_epoch = false;
        if let Some(partition) = image.partition(PARTITION).filter(|partition| partition.replicas.contains(&id)) {
            disk.log.compacted = self.plan.compact;
            let (log, now) = (&disk.log, process.clock(self.agenda.now()));
            let replica = process.replica.get_or_insert_with(|| {
                let progress =
                    ReplicaOffsets { written: log.end(), flushed: log.flushed(), start: log.durable_start() };
                ReplicaState::new(id, PARTITION, self.plan.lag_limit, disk.saved_watermark, progress, log)
            });
            new_epoch = replica.on_metadata(partition.clone(), |id| image.active_epoch(id), log, now);
        } else if process.replica.take().is_some() || disk.log.end() > Offset(0) {
            trace!(self, "broker {id} deletes its replica");
            (disk.log, disk.saved_watermark, process.fault) = (Log::default(), LogEnd::default(), None);
            process.waiters.clear();
            process.streams.end_epoch();
        }
        if process.stopping && state == BrokerState::Stopping {
            self.agenda.within(0, 50, Event::Process(id, process.incarnation, Chore::Exit));
        }
        if new_epoch {
            trace!(self, "broker {id} applies entry {position}, with its log {}", disk.log.log_end());
            process.streams.end_epoch();
            self.follow(id);
            self.send_reports(id);
        }
        self.retry_deferred_subscriptions(id);
        if state == BrokerState::Fenced {
            self.send_heartbeat(id);
        }
    }

    /// Ends the process in good order.
    fn exit(&mut self, id: NodeId) {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return };
        trace!(self, "broker {id} exits");
        disk.log.flush();
        disk.clean_stop = process.epoch;
        let downtime = self.agenda.span(10, self.plan.outage_millis);
        self.end_process(id, true, downtime);
    }
}
