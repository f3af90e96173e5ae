//! Both ends of the replication streams, as a broker's shell drives them.

use highwater_broker::replica::messages::{LeaderOffsets, Mismatch, Subscribe, SubscriptionId};
use highwater_broker::replica::{LogAction, LogView, RecordsAction, SubscribeResult};
use highwater_metadata::protocol::{Report, Truncation};
use highwater_metadata::{MonotonicTime, NodeId, Offset, TruncationCause};

use super::Checked;
use super::agenda::{Chore, Event};
use super::broker::Broker;
use super::log::Batch;
use super::network::{End, Host, Message, StreamId};
use super::world::{PARTITION, World};

/// The open streams of one process.
#[derive(Default)]
pub struct Streams {
    /// The stream on which its replica has subscribed.
    pub leader_stream: Option<StreamId>,
    open: Vec<Connection>,
    subscriptions: u64,
}

struct Connection {
    stream: StreamId,
    end: End,
    peer: NodeId,
    last_heard: MonotonicTime,
    /// A subscription that is ahead of the leader's metadata.
    deferred: Option<Subscribe>,
    cursor: Option<FollowerCursor>,
}

struct FollowerCursor {
    subscription: SubscriptionId,
    /// The follower's log end once it has what was sent.
    next: Offset,
    sent: Option<LeaderOffsets>,
    /// Whether it waits for its turn to read from the disk.
    behind: bool,
}

impl Streams {
    pub fn ends(&self) -> impl Iterator<Item = (StreamId, End)> {
        self.open.iter().map(|connection| (connection.stream, connection.end))
    }

    pub fn end_epoch(&mut self) {
        self.leader_stream = None;
        self.open.iter_mut().for_each(|connection| connection.cursor = None);
    }

    fn find(&mut self, stream: StreamId) -> Option<&mut Connection> {
        self.open.iter_mut().find(|connection| connection.stream == stream)
    }

    fn add(&mut self, stream: StreamId, end: End, peer: NodeId, last_heard: MonotonicTime) {
        self.open.push(Connection { stream, end, peer, last_heard, deferred: None, cursor: None });
    }
}

impl World {
    /// Subscribes anew, if the replica follows somebody. That takes a stream to the leader.
    pub fn follow(&mut self, id: NodeId) {
        let Some(process) = self.brokers[id].running().filter(|process| process.can_write()) else { return };
        let Some(leader) = process.replica.as_ref().and_then(|replica| replica.follows()) else { return };
        let existing = process.streams.open.iter().find(|it| it.end == End::Follower && it.peer == leader);
        let (existing, follower) = (existing.map(|it| it.stream), (id, process.incarnation));
        let Some(stream) = existing.or_else(|| self.dial(leader, follower)) else { return };
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return };
        let (Some(replica), Some(broker_epoch)) = (&mut process.replica, process.epoch) else { return };
        process.streams.subscriptions += 1;
        let subscription = SubscriptionId { broker_epoch, number: process.streams.subscriptions };
        if let Some(subscribe) = replica.subscribe(subscription, &disk.log) {
            process.streams.leader_stream = Some(stream);
            self.network.send(stream, End::Leader, Message::Subscribe(subscribe), &mut self.agenda);
        }
    }

    /// Stands in for pings: a stream on which one would arrive counts as heard, and one that is silent for too long
    /// ends.
    pub fn tend_streams(&mut self, id: NodeId) {
        let Some(process) = self.brokers[id].running() else { return };
        let now = process.clock(self.agenda.now());
        for index in (0..process.streams.open.len()).rev() {
            let Some(process) = self.brokers[id].running() else { return };
            let Connection { stream, end, peer, last_heard, .. } = process.streams.open[index];
            let is_answered = self.brokers[peer].running().is_some_and(|it| it.streams.ends().any(|it| it.0 == stream));
            // A follower speaks only when it is pinged.
            let is_pinged = self.network.flows(stream, End::Follower);
            if is_answered && is_pinged && self.network.flows(stream, end) {
                self.brokers[id].process.iter_mut().for_each(|it| it.streams.open[index].last_heard = now);
            } else if now - last_heard >= self.plan.lag_limit {
                self.network.close(stream, end.other(), &mut self.agenda);
                self.drop_stream(id, stream);
            }
        }
        if self.brokers[id].running().is_some_and(|process| process.streams.leader_stream.is_none()) {
            self.follow(id);
        }
    }

    pub fn deliver(&mut self, stream: StreamId, end: End) -> Checked {
        let (id, incarnation) = (self.network.socket(stream, end).broker, self.network.socket(stream, end).incarnation);
        let process = self.brokers[id].process.as_mut().filter(|process| process.incarnation == incarnation);
        if !self.network.flows(stream, end) || process.as_ref().is_some_and(|process| process.pause.is_some()) {
            return Ok(());
        }
        let (Some(message), Some(process)) = (self.network.inbox(stream, end).pop_front(), process) else {
            return Ok(());
        };
        let now = process.clock(self.agenda.now());
        let Some(connection) = process.streams.find(stream) else { return Ok(()) };
        if !matches!(message, Message::Closed) {
            connection.last_heard = now;
        }
        match message {
            Message::Subscribe(subscribe) => self.on_subscribe(id, stream, subscribe),
            Message::Acknowledge(subscription, progress) => {
                if let Some(deferred) = connection.deferred.as_mut().filter(|deferred| deferred.id == subscription) {
                    deferred.progress = progress;
                } else if let (peer, Some(replica)) = (connection.peer, &mut process.replica) {
                    replica.on_acknowledged(peer, subscription, progress, now);
                }
            }
            Message::Records { subscription, from, batches, leader_offsets } => {
                self.on_records(id, subscription, from, &batches, leader_offsets)?;
            }
            Message::Mismatch(subscription, mismatch) => self.on_mismatch(id, subscription, mismatch)?,
            Message::Closed => self.drop_stream(id, stream),
        }
        self.run_effects(id)
    }

    pub fn retry_deferred_subscriptions(&mut self, id: NodeId) {
        let Some(process) = &mut self.brokers[id].process else { return };
        let deferred = process.streams.open.iter_mut().filter_map(|it| Some((it.stream, it.deferred.take()?)));
        for (stream, subscribe) in deferred.collect::<Vec<_>>() {
            self.on_subscribe(id, stream, subscribe);
        }
    }

    /// Sends new records and offsets to the followers that have caught up, unless a full window makes them lag.
    pub fn send_to_followers(&mut self, id: NodeId) {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return };
        let Some(replica) = process.replica.as_ref().filter(|replica| replica.leads().is_some()) else { return };
        let leader_offsets = replica.leader_offsets(&disk.log);
        for Connection { stream, cursor, .. } in &mut process.streams.open {
            let Some(cursor) = cursor.as_mut().filter(|cursor| !cursor.behind) else { continue };
            if cursor.next < disk.log.end() && self.agenda.chance(self.network.mishaps) {
                cursor.behind = true;
                self.agenda.within(1, 300, Event::Process(id, process.incarnation, Chore::Turn(*stream)));
            } else if cursor.next < disk.log.end() || cursor.sent != Some(leader_offsets) {
                let message = cursor.send(disk.log.from(cursor.next), leader_offsets);
                self.network.send(*stream, End::Follower, message, &mut self.agenda);
            }
        }
    }

    pub fn serve_lagging_follower(&mut self, id: NodeId, stream: StreamId) {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return };
        let (log, now) = (&disk.log, process.clock(self.agenda.now()));
        let (Some(replica), Some(connection)) = (&mut process.replica, process.streams.find(stream)) else { return };
        let Some(cursor) = connection.cursor.as_mut().filter(|cursor| cursor.behind) else { return };
        let message = if cursor.next < log.start() && cursor.next != log.restart_point().offset {
            let subscription = cursor.subscription;
            connection.cursor = None;
            replica.on_unsubscribed(connection.peer, subscription, now, now);
            Message::Mismatch(subscription, Mismatch::BelowLogStart(log.restart_point()))
        } else {
            let rest = log.from(cursor.next);
            let count = self.agenda.rng.usize(1..=2 + rest.len() / 2).min(rest.len());
            cursor.behind = count < rest.len();
            if cursor.behind {
                self.agenda.within(
                    1,
                    self.plan.disk_millis,
                    Event::Process(id, process.incarnation, Chore::Turn(stream)),
                );
            }
            cursor.send(&rest[..count], replica.leader_offsets(log))
        };
        self.network.send(stream, End::Follower, message, &mut self.agenda);
    }

    fn dial(&mut self, leader: NodeId, follower: (NodeId, u64)) -> Option<StreamId> {
        let (near, far) = (Host::Broker(follower.0), Host::Broker(leader));
        if !self.network.reaches(near, far) || !self.network.reaches(far, near) {
            return None;
        }
        let incarnation = self.brokers[leader].running().filter(|process| process.epoch.is_some())?.incarnation;
        let stream = self.network.open((leader, incarnation), follower);
        for (id, end, peer) in [(leader, End::Leader, follower.0), (follower.0, End::Follower, leader)] {
            let process = self.brokers[id].process.as_mut()?;
            process.streams.add(stream, end, peer, process.clock(self.agenda.now()));
        }
        Some(stream)
    }

    fn drop_stream(&mut self, id: NodeId, stream: StreamId) {
        let Some(process) = &mut self.brokers[id].process else { return };
        let now = process.clock(self.agenda.now());
        let Some(connection) = process.streams.open.extract_if(.., |it| it.stream == stream).next() else { return };
        if let (Some(cursor), Some(replica)) = (connection.cursor, &mut process.replica) {
            replica.on_unsubscribed(connection.peer, cursor.subscription, connection.last_heard, now);
        }
        if process.streams.leader_stream.take_if(|leader_stream| *leader_stream == stream).is_some() {
            self.agenda.within(1, 100, Event::Process(id, process.incarnation, Chore::Follow));
        }
    }

    fn on_subscribe(&mut self, id: NodeId, stream: StreamId, subscribe: Subscribe) {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return };
        let (peer, now) = (self.network.socket(stream, End::Follower).broker, process.clock(self.agenda.now()));
        let result = process.replica.as_mut().map(|replica| replica.on_subscribe(peer, &subscribe, &disk.log, now));
        let result = result.unwrap_or(SubscribeResult::Deferred);
        trace!(self, "broker {peer} subscribes to {id} with its log {}: {result:?}", subscribe.end);
        for connection in process.streams.open.iter_mut().filter(|connection| connection.peer == peer) {
            if let SubscribeResult::Accepted | SubscribeResult::Mismatch(_) = result {
                connection.cursor = None;
            }
            if connection.stream == stream {
                connection.deferred = (result == SubscribeResult::Deferred).then_some(subscribe);
                if result == SubscribeResult::Accepted {
                    let next = subscribe.end.offset;
                    connection.cursor =
                        Some(FollowerCursor { subscription: subscribe.id, next, sent: None, behind: true });
                    self.agenda.within(
                        0,
                        self.plan.disk_millis,
                        Event::Process(id, process.incarnation, Chore::Turn(stream)),
                    );
                }
            }
        }
        if let SubscribeResult::Mismatch(mismatch) = result {
            self.network.send(stream, End::Follower, Message::Mismatch(subscribe.id, mismatch), &mut self.agenda);
        }
    }

    fn on_records(
        &mut self,
        id: NodeId,
        subscription: SubscriptionId,
        from: Offset,
        batches: &[Batch],
        leader_offsets: LeaderOffsets,
    ) -> Checked {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return Ok(()) };
        let Some(replica) = &mut process.replica else { return Ok(()) };
        let before = disk.log.log_end();
        match replica.on_records(subscription, from, disk.log.log_end().offset) {
            RecordsAction::Drop => return Ok(()),
            RecordsAction::Append if batches.first().is_none_or(|first| first.base >= before.offset) => {}
            RecordsAction::Append | RecordsAction::Resubscribe => {
                return Err(format!("broker {id} is sent {:?}, which does not fit its log {before}", batches.first()));
            }
        }
        batches.iter().for_each(|batch| disk.log.append(*batch));
        if let Some(leader_offsets) = replica.on_leader_offsets(subscription, leader_offsets, &disk.log) {
            disk.log.advance_start(leader_offsets.log_start);
            disk.log.raise_purged_below(leader_offsets.purged_below);
        }
        if batches.is_empty() {
            return Ok(());
        }
        trace!(self, "broker {id} copies from offset {from}; its log is {}", disk.log.log_end());
        // It is part of the way through records that others may have cleaned up already.
        if self.plan.compact && disk.log.end() < leader_offsets.high_watermark {
            let leader = replica.follows().filter(|_| self.agenda.chance(70));
            self.consider_ambush(leader.unwrap_or(id));
        }
        self.check_copy(id, before, batches)
    }

    fn on_mismatch(&mut self, id: NodeId, subscription: SubscriptionId, mismatch: Mismatch) -> Checked {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return Ok(()) };
        let Some(replica) = &mut process.replica else { return Ok(()) };
        let Some(action) = replica.on_mismatch(subscription, mismatch, &disk.log) else { return Ok(()) };
        let (start, before) = (disk.log.start(), disk.log.log_end());
        match action {
            LogAction::Truncate { to, committed } => {
                disk.log.truncate(to);
                disk.unreported.push(Report::Truncated(Truncation {
                    partition: PARTITION,
                    from: disk.log.end(),
                    to: before.offset,
                    epoch: before.epoch,
                    leader_epoch: replica.state().leader_epoch,
                    committed: (committed - disk.log.end()).max(0),
                    kept_at: None,
                    cause: TruncationCause::NotInLeader,
                }));
            }
            LogAction::TruncateFullyAndStartAt(point) => disk.log.restart_at(point),
        }
        replica.on_log_truncated(&disk.log);
        trace!(self, "broker {id} adjusts its log, which was {before}: {action:?}");
        self.check_log_action(id, start, before, action)?;
        self.run_effects(id)?;
        self.follow(id);
        let leader = self.brokers[id].replica().and_then(|replica| replica.follows());
        let subject = leader.filter(|_| self.agenda.chance(50)).unwrap_or(id);
        self.consider_ambush(subject);
        Ok(())
    }
}

impl FollowerCursor {
    fn send(&mut self, batches: &[Batch], leader_offsets: LeaderOffsets) -> Message {
        let from = self.next;
        (self.next, self.sent) = (batches.last().map_or(from, |last| last.end), Some(leader_offsets));
        Message::Records { subscription: self.subscription, from, batches: batches.to_vec(), leader_offsets }
    }
}
