//! Simulated consumers, which behave as the stock clients do.

use std::collections::BTreeSet;

use bytes::BufMut;
use highwater_metadata::PartitionId;

use super::super::consumer_groups::heartbeat_fields;
use super::super::*;
use crate::coordinator::codec::{Reader, put_string};

/// A process gives up everything if it has not revoked within this time. With the time in which it may not have heard
/// of the revocation, and in which the coordinator may not have heard of its end, that is within the rebalance timeout.
const REVOCATION_LIMIT: u64 = REBALANCE - 2 * SESSION;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Consumer,
    Eager,
    Cooperative,
}

#[derive(Debug)]
pub struct Process {
    pub kind: Kind,
    pub owned: BTreeSet<PartitionId>,
    identity: MemberIdentity,
    epoch: i32,
    topics: Vec<&'static str>,
    pattern: &'static str,
    assignor: Option<Assignor>,
    /// The partitions that it was told to give up and still has, and since when.
    revoking: Option<(BTreeSet<PartitionId>, u64)>,
    /// When it sent the last request that showed it to be a member. It owns nothing from a session later.
    confirmed_at: u64,
    /// The request that it waits for, and when it sent that.
    waiting: Option<(RequestId, u64)>,
    next: Next,
    /// What its heartbeats have said that it owns.
    reported: BTreeSet<PartitionId>,
    /// Whether a classic member has a reason of its own to join again.
    wants_rebalance: bool,
}

#[derive(Debug)]
enum Next {
    /// For a member of the consumer protocol, this is a heartbeat with every field.
    Join,
    Sync(Joined),
    Heartbeat,
}

impl Process {
    pub fn new(kind: Kind, instance: Option<Arc<str>>, rng: &mut fastrand::Rng) -> Self {
        let id = if kind == Kind::Consumer { format!("member-{}", rng.u32(..)) } else { String::new() };
        let mut process = Self {
            kind,
            owned: BTreeSet::new(),
            identity: MemberIdentity { id: id.into(), instance },
            epoch: 0,
            topics: Vec::new(),
            pattern: "",
            assignor: [None, None, Some(Assignor::Range)][rng.usize(..3)],
            revoking: None,
            confirmed_at: 0,
            waiting: None,
            next: Next::Join,
            reported: BTreeSet::new(),
            wants_rebalance: false,
        };
        process.resubscribe(rng);
        process
    }

    pub fn resubscribe(&mut self, rng: &mut fastrand::Rng) {
        self.topics = [&["a"][..], &["a"], &["a", "b"], &["b"]][rng.usize(..4)].to_vec();
        if self.kind == Kind::Consumer {
            self.topics.extend(rng.bool().then_some("c"));
            self.pattern = ["", "", "[bc]"][rng.usize(..3)];
        }
        self.wants_rebalance = true;
    }

    /// A classic leader notices new partitions by itself.
    pub fn refresh_metadata(&mut self) {
        self.wants_rebalance = true;
    }

    pub fn wanted(&self, image: &MetadataImage) -> BTreeSet<PartitionId> {
        let topics =
            image.topics.values().filter(|it| self.topics.contains(&&*it.name) || self.pattern.contains(&*it.name));
        topics.flat_map(|topic| topic.identified_partitions()).map(|(id, _)| id).collect()
    }

    /// Takes an answer, gives up partitions, or sends a request.
    pub fn step(&mut self, rig: &mut Rig, rng: &mut fastrand::Rng, has_faults: bool) {
        if let Some((request_id, sent_at)) = self.waiting {
            let is_lost = has_faults && rng.u8(..10) == 0;
            match rig.replies.remove(&request_id) {
                _ if is_lost => self.take_answer(Err(NetworkException), sent_at, rig),
                Some(answer) => self.take_answer(answer, sent_at, rig),
                None => {}
            }
        } else if let Some((revoked, _)) = self.revoking.take_if(|_| !has_faults || rng.u8(..3) == 0) {
            self.owned.retain(|partition| !revoked.contains(partition));
            self.wants_rebalance |= self.kind != Kind::Consumer;
        } else {
            let request = if self.kind == Kind::Consumer { self.heartbeat() } else { self.classic_request(rig) };
            self.waiting = Some((rig.send(request), rig.millis));
        }
    }

    /// Gives up everything if the coordinator may have removed the member by `then`.
    pub fn expire(&mut self, then: u64) {
        let is_stuck = self.revoking.as_ref().is_some_and(|(_, since)| since + REVOCATION_LIMIT <= then);
        let is_late = self.waiting.is_some_and(|(_, sent_at)| sent_at + SESSION <= then);
        let was_silent = self.confirmed_at + SESSION <= then && !self.owned.is_empty();
        if is_stuck || was_silent || (is_late && !matches!(self.next, Next::Join if self.kind != Kind::Consumer)) {
            self.waiting = None;
            self.start_over();
        }
    }

    pub fn lose_connection(&mut self, rig: &Rig) {
        if self.waiting.is_some_and(|(request_id, _)| rig.waits(request_id)) {
            self.take_answer(Err(NotCoordinator), 0, rig);
        }
    }

    pub fn close(self, rig: &mut Rig) {
        if self.kind == Kind::Consumer {
            let epoch = if self.identity.instance.is_some() { STATIC_LEAVE_EPOCH } else { -1 };
            rig.send(GroupRequest::ConsumerHeartbeat(Box::new(heartbeat_fields(self.identity, epoch))));
        } else if self.identity.instance.is_none() {
            rig.send(GroupRequest::Leave(vec![Leaver { member: self.identity, poll_timed_out: false }]));
        }
    }

    /// Returns a commit of all that a member of the consumer protocol owns.
    pub fn commit(&self, rig: &Rig) -> Option<GroupRequest> {
        let topics = self
            .owned
            .iter()
            .filter_map(|it| Some((rig.image.topics.get(&it.topic)?.name.clone(), vec![(it.index, position(1, ""))])));
        let client = Client { identity: self.identity.clone(), generation: self.epoch, ..Client::new() };
        let commit = Commit { topics: topics.collect(), ..client.commit_fields("a", 0) };
        (self.kind == Kind::Consumer && !self.owned.is_empty()).then_some(GroupRequest::Commit(commit))
    }

    fn heartbeat(&mut self) -> GroupRequest {
        let mut heartbeat = heartbeat_fields(self.identity.clone(), self.epoch);
        let is_full = matches!(self.next, Next::Join);
        if is_full {
            heartbeat.rebalance_timeout = Some(Duration::from_millis(REBALANCE));
            heartbeat.assignor = self.assignor;
        }
        if std::mem::take(&mut self.wants_rebalance) || is_full {
            heartbeat.topics = Some(self.topics.iter().map(|&topic| topic.into()).collect());
            heartbeat.pattern = Some(self.pattern.into());
        }
        if is_full || self.reported != self.owned {
            heartbeat.owned = Some(self.owned.iter().copied().collect());
            self.reported = self.owned.clone();
        }
        GroupRequest::ConsumerHeartbeat(Box::new(heartbeat))
    }

    fn classic_request(&mut self, rig: &Rig) -> GroupRequest {
        let client = Client { identity: self.identity.clone(), generation: self.epoch, ..Client::new() };
        match &self.next {
            Next::Heartbeat if !self.wants_rebalance => {
                GroupRequest::Heartbeat { member: client.identity, generation: self.epoch }
            }
            Next::Sync(joined) => {
                GroupRequest::Sync(Sync { assignments: assign(joined, &rig.image), ..client.sync_fields(&[]) })
            }
            Next::Join | Next::Heartbeat => {
                self.next = Next::Join;
                self.wants_rebalance = false;
                self.owned.retain(|_| self.kind == Kind::Cooperative);
                let mut join = Join { takes_id_first: true, can_skip_assignment: true, ..client.join_fields() };
                join.config.protocols = vec![("range".into(), subscription(&self.topics, &self.owned, &rig.image))];
                GroupRequest::Join(join)
            }
        }
    }

    fn take_answer(&mut self, answer: GroupResult, sent_at: u64, rig: &Rig) {
        self.waiting = None;
        self.next = match answer {
            Ok(GroupResponse::ConsumerHeartbeat(answer)) => {
                self.epoch = answer.epoch;
                self.confirmed_at = sent_at;
                answer.assignment.into_iter().for_each(|it| self.take_assignment(it.into_iter().collect(), rig.millis));
                Next::Heartbeat
            }
            Ok(GroupResponse::MemberIdRequired(id)) => {
                self.identity.id = id;
                Next::Join
            }
            Ok(GroupResponse::Joined(joined)) => {
                self.identity.id = joined.member.clone();
                self.epoch = joined.generation;
                Next::Sync(joined)
            }
            Ok(GroupResponse::Synced(synced)) => {
                self.confirmed_at = sent_at;
                let assignment = synced.assignment.get(2..).map(|it| read_partitions(&mut Reader(it), &rig.image));
                self.take_assignment(assignment.unwrap_or_default(), rig.millis);
                Next::Heartbeat
            }
            Ok(GroupResponse::Done) => {
                self.confirmed_at = sent_at;
                Next::Heartbeat
            }
            Err(error @ (UnknownMemberId | FencedMemberEpoch | FencedInstanceId | IllegalGeneration)) => {
                let is_owner = self.kind == Kind::Consumer && !self.owned.is_empty();
                assert!(!is_owner, "{error:?} for a member that did nothing wrong: {self:?}");
                if self.kind != Kind::Consumer && error != IllegalGeneration {
                    self.identity.id = MemberId::default();
                }
                return self.start_over();
            }
            Err(NetworkException | NotCoordinator)
                if self.kind != Kind::Consumer && matches!(self.next, Next::Heartbeat) =>
            {
                Next::Heartbeat
            }
            Err(
                NetworkException
                | NotCoordinator
                | CoordinatorNotAvailable
                | RebalanceInProgress
                | UnreleasedInstanceId,
            ) => Next::Join,
            other => panic!("{other:?} for {self:?}"),
        };
    }

    fn take_assignment(&mut self, assignment: BTreeSet<PartitionId>, now: u64) {
        let lost: BTreeSet<_> = self.owned.difference(&assignment).copied().collect();
        let since = self.revoking.take().map_or(now, |(_, since)| since);
        self.revoking = (!lost.is_empty()).then_some((lost, since));
        self.owned.extend(assignment);
    }

    fn start_over(&mut self) {
        self.owned.clear();
        self.revoking = None;
        self.epoch = 0;
        self.next = Next::Join;
    }
}

/// Deals the partitions out in turn. As a cooperative assignor does, it withholds those that another member still has.
fn assign(joined: &Joined, image: &MetadataImage) -> BTreeMap<MemberId, Bytes> {
    let members = joined.members.iter().map(|(who, subscription)| {
        let mut reader = Reader(&subscription[2..]);
        let topics: Vec<_> = (0..reader.i32().unwrap()).map(|_| reader.string().unwrap()).collect();
        reader.bytes();
        (who.id.clone(), topics, read_partitions(&mut reader, image))
    });
    let members: Vec<_> = members.collect();
    let mut shares = BTreeMap::<_, BTreeSet<_>>::new();
    for topic in image.topics.values() {
        let readers = members.iter().filter(|(_, topics, _)| topics.contains(&topic.name));
        for ((partition, _), (id, ..)) in topic.identified_partitions().zip(readers.cycle()) {
            if !members.iter().any(|(other, _, owned)| other != id && owned.contains(&partition)) {
                shares.entry(id.clone()).or_default().insert(partition);
            }
        }
    }
    shares.into_iter().map(|(id, share)| (id, [&[0, 0][..], &partitions(&share, image)].concat().into())).collect()
}

fn subscription(topics: &[&str], owned: &BTreeSet<PartitionId>, image: &MetadataImage) -> Bytes {
    let mut out = vec![0, 1];
    out.put_i32(topics.len() as i32);
    topics.iter().for_each(|topic| put_string(&mut out, Some(topic)));
    out.put_i32(0);
    out.extend(partitions(owned, image));
    out.into()
}

fn partitions(partitions: &BTreeSet<PartitionId>, image: &MetadataImage) -> Vec<u8> {
    let mut out = (partitions.len() as i32).to_be_bytes().to_vec();
    for partition in partitions {
        put_string(&mut out, Some(&image.topics[&partition.topic].name));
        out.put_i32(1);
        out.put_i32(partition.index);
    }
    out
}

fn read_partitions(reader: &mut Reader<'_>, image: &MetadataImage) -> BTreeSet<PartitionId> {
    let mut partitions = BTreeSet::new();
    for _ in 0..reader.i32().unwrap() {
        let topic = image.topic_ids[&reader.string().unwrap()];
        for _ in 0..reader.i32().unwrap() {
            partitions.insert(PartitionId { topic, index: reader.i32().unwrap() });
        }
    }
    partitions
}
