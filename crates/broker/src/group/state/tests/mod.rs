//! The coordinator on a log in memory, whose commits, refusals and failovers each test controls.

mod consumer_groups;
mod durability;
mod membership;
mod memory;
mod offsets;
mod random;
mod simulation;
mod static_members;
mod transactions;

use std::collections::BTreeMap;

use bytes::Bytes;
use highwater_metadata::{Reason, Timestamp, Topic, TopicId};
use highwater_wire::batch::batches;
use kafka_protocol::ResponseError::*;
use uuid::Uuid;

use super::*;

const SESSION: u64 = 10_000;
const REBALANCE: u64 = 30_000;
const MINUTE: u64 = 60_000;
/// The first connection that is accepted after a failover.
const AFTER_FAILOVER: ConnectionId = ConnectionId(100);

struct Rig {
    manager: GroupMetadataManager,
    config: GroupConfig,
    image: Arc<MetadataImage>,
    group: GroupId,
    millis: u64,
    /// One batch for each offset.
    log: Vec<Bytes>,
    replicas: Replicas,
    last_request_id: u64,
    replies: BTreeMap<RequestId, GroupResult>,
    causes: Vec<Reason>,
}

#[derive(Clone, Copy, PartialEq)]
enum Replicas {
    InStep,
    /// Appends succeed, and nothing commits.
    Stalled,
    TooFew,
}

impl Rig {
    /// Returns a rig with the topics "a" and "b", and no initial delay unless `settings` has one.
    fn new(settings: &[(&str, &str)]) -> Self {
        let mut all = BTreeMap::from([
            ("group.initial.rebalance.delay.ms", "0"),
            ("offsets.retention.minutes", "10"),
            ("offsets.retention.check.interval.ms", "60000"),
        ]);
        all.extend(settings.iter().copied());
        let config = GroupConfig::new(&Settings::new(all).unwrap());
        let image = image(&[("a", 1), ("b", 2)]);
        let mut rig = Self {
            manager: Loader::default().finish(config.clone(), image.clone(), 0, ConnectionId(0), at(0)),
            config,
            image,
            group: "group".into(),
            millis: 0,
            log: Vec::new(),
            replicas: Replicas::InStep,
            last_request_id: 0,
            replies: BTreeMap::new(),
            causes: Vec::new(),
        };
        rig.run();
        rig
    }

    /// Does what the shell does after every event.
    fn run(&mut self) {
        loop {
            let length = self.log.len();
            if self.replicas == Replicas::InStep {
                self.manager.handle_high_watermark(Offset(length as i64), at(self.millis));
            }
            self.manager.poll(at(self.millis));
            while let Some(batch) = self.manager.poll_batch() {
                if self.replicas == Replicas::TooFew {
                    self.manager.handle_append_failed();
                } else {
                    self.log.push(batch.batch.stamp(0, 0));
                    self.manager.handle_appended(Offset(self.log.len() as i64));
                }
            }
            if self.log.len() == length {
                break;
            }
        }
        for (request_id, outcome) in self.manager.take_replies() {
            assert!(self.replies.insert(request_id, outcome).is_none(), "{request_id:?} was answered twice");
        }
        self.causes.extend(self.manager.take_reports().into_iter().map(|report| match report {
            Report::Rebalanced { reason, .. } => reason,
            other => panic!("unexpected {other:?}"),
        }));
    }

    fn set_replicas(&mut self, replicas: Replicas) {
        self.replicas = replicas;
        self.run();
    }

    /// Lets time pass, waking the coordinator only when it asks.
    fn pass(&mut self, millis: u64) {
        let end = self.millis + millis;
        while let Some(due) = self.manager.poll_timeout().filter(|due| *due <= MonotonicTime::from_millis(end)) {
            self.millis = self.millis.max(due.0.as_millis() as u64);
            self.run();
            assert!(self.manager.poll_timeout().is_none_or(|next| next > at(self.millis).moment), "it spins");
        }
        self.millis = end;
    }

    /// Lets time pass while these members send heartbeats.
    fn pass_with(&mut self, millis: u64, members: &[&Client]) {
        for _ in 0..millis / 1000 {
            members.iter().for_each(|member| _ = self.heartbeat(member));
            self.pass(1000);
        }
    }

    /// Replaces the coordinator with one that has read the log.
    fn fail_over(&mut self) {
        let mut loader = Loader::default();
        for batch in self.log.iter().flat_map(|bytes| batches(bytes)) {
            let batch = batch.unwrap();
            if let Some(marker) = Marker::parse(batch) {
                loader.replay_marker(&marker);
                continue;
            }
            for record in batch.payload(usize::MAX).unwrap().records() {
                assert!(loader.replay(&record.unwrap(), batch.producer()));
            }
        }
        let seed = self.last_request_id;
        self.manager = loader.finish(self.config.clone(), self.image.clone(), seed, AFTER_FAILOVER, at(self.millis));
        self.run();
    }

    fn set_topics(&mut self, topics: &[(&str, u128)], deleted: &[u128]) {
        self.image = image(topics);
        let deleted_topics = &mut Arc::make_mut(&mut self.image).deleted_topics;
        deleted.iter().for_each(|id| deleted_topics.insert(TopicId(Uuid::from_u128(*id))));
        self.manager.handle_metadata(self.image.clone());
        self.run();
    }

    fn send(&mut self, request: GroupRequest) -> RequestId {
        self.last_request_id += 1;
        self.manager.handle(RequestId(self.last_request_id), &self.group, request, at(self.millis));
        self.run();
        RequestId(self.last_request_id)
    }

    fn waits(&self, request_id: RequestId) -> bool {
        !self.replies.contains_key(&request_id)
    }

    #[track_caller]
    fn reply(&self, request_id: RequestId) -> GroupResult {
        self.replies.get(&request_id).expect("it has been answered").clone()
    }

    #[track_caller]
    fn ask(&mut self, request: GroupRequest) -> GroupResult {
        let request_id = self.send(request);
        self.reply(request_id)
    }

    /// Applies the JoinGroup response to the client's state, as a real client does.
    #[track_caller]
    fn joined(&self, client: &mut Client, request_id: RequestId) -> Joined {
        let Ok(GroupResponse::Joined(joined)) = self.reply(request_id) else { panic!("{:?}", self.reply(request_id)) };
        client.identity.id = joined.member.clone();
        client.generation = joined.generation;
        joined
    }

    /// Makes a stable group of the clients, which join in this order. Each is assigned its own id.
    fn form<const N: usize>(&mut self, mut clients: [Client; N]) -> [Client; N] {
        for newest in 0..N {
            let mut joins: Vec<_> = (0..=newest).rev().map(|index| self.send(clients[index].join())).collect();
            for client in &mut clients[..=newest] {
                self.joined(client, joins.pop().unwrap());
            }
        }
        let assignments = clients[0].sync(&clients.each_ref());
        assert_eq!(self.ask(assignments), clients[0].assigned());
        for client in &clients[1..] {
            assert_eq!(self.ask(client.sync(&[])), client.assigned());
        }
        self.causes.clear();
        clients
    }

    fn heartbeat(&mut self, client: &Client) -> GroupResult {
        self.ask(GroupRequest::Heartbeat { member: client.identity.clone(), generation: client.generation })
    }

    #[track_caller]
    fn commit(&mut self, client: &Client, topic: &str, offset: i64) -> Result<(), ResponseError> {
        let GroupResponse::Each(results) = self.ask(client.commit(topic, offset))? else { panic!("not a list") };
        results[0]
    }

    fn fetch(&mut self, topic: &str, stable: bool) -> Fetched {
        let topics = Some([(topic.into(), [0].into())].into());
        let GroupResponse::Offsets(topics) = self.ask(GroupRequest::Fetch { topics, stable, member: None })? else {
            panic!("not offsets")
        };
        topics[0].1[0].1.clone()
    }

    fn offset(&mut self, topic: &str) -> Option<i64> {
        self.fetch(topic, false).unwrap().map(|committed| committed.position.offset.0)
    }

    fn all_offsets(&self) -> Vec<GroupOffset> {
        self.manager.offsets(SubscriptionCount { with_members: usize::MAX, without_members: usize::MAX }).offsets
    }

    fn describe(&mut self) -> Description {
        let Ok(GroupResponse::Described(description)) = self.ask(GroupRequest::Describe) else {
            panic!("not a description")
        };
        description
    }

    fn standing(&mut self) -> (&'static str, usize) {
        let description = self.describe();
        (description.state, description.group_metadata.members.len())
    }
}

#[derive(Clone, Debug)]
struct Client {
    identity: MemberIdentity,
    generation: i32,
    protocols: Vec<&'static str>,
    topic: &'static str,
}

impl Client {
    /// A client that never joins is a simple consumer.
    fn new() -> Self {
        Self { identity: MemberIdentity::default(), generation: -1, protocols: vec!["range"], topic: "a" }
    }

    fn instance(name: &str) -> Self {
        Self { identity: MemberIdentity { id: "".into(), instance: Some(name.into()) }, ..Self::new() }
    }

    fn name(&self) -> String {
        self.identity.id.to_string()
    }

    fn subscription(&self) -> Bytes {
        [&[0, 0, 0, 0, 0, 1, 0, self.topic.len() as u8], self.topic.as_bytes()].concat().into()
    }

    fn join_fields(&self) -> Join {
        let config = MemberConfig {
            client_id: "client".into(),
            client_host: "/127.0.0.1".into(),
            session_timeout: Duration::from_millis(SESSION),
            rebalance_timeout: Duration::from_millis(REBALANCE),
            protocols: self.protocols.iter().map(|&name| (name.into(), self.subscription())).collect(),
        };
        Join {
            member: self.identity.clone(),
            config,
            protocol_type: "consumer".into(),
            reason: None,
            takes_id_first: false,
            can_skip_assignment: false,
        }
    }

    fn join(&self) -> GroupRequest {
        GroupRequest::Join(self.join_fields())
    }

    fn sync_fields(&self, members: &[&Self]) -> Sync {
        Sync {
            member: self.identity.clone(),
            generation: self.generation,
            protocol_type: None,
            protocol: None,
            assignments: members.iter().map(|member| (member.identity.id.clone(), member.name().into())).collect(),
        }
    }

    fn sync(&self, members: &[&Self]) -> GroupRequest {
        GroupRequest::Sync(self.sync_fields(members))
    }

    fn assigned(&self) -> GroupResult {
        let protocol_type = "consumer".into();
        let protocol = "range".into();
        Ok(GroupResponse::Synced(Synced { protocol_type, protocol, assignment: self.name().into() }))
    }

    fn leave(&self) -> GroupRequest {
        GroupRequest::Leave(vec![self.leaver()])
    }

    fn leaver(&self) -> Leaver {
        Leaver { member: self.identity.clone(), poll_timed_out: false }
    }

    fn commit_fields(&self, topic: &str, offset: i64) -> Commit {
        let topics = vec![(topic.into(), vec![(0, position(offset, "note"))])];
        Commit {
            member: self.identity.clone(),
            generation: self.generation,
            knows_member_epochs: true,
            retention: None,
            topics,
            topic_ids: None,
            transaction: None,
        }
    }

    fn commit(&self, topic: &str, offset: i64) -> GroupRequest {
        GroupRequest::Commit(self.commit_fields(topic, offset))
    }
}

fn position(offset: i64, metadata: &str) -> OffsetAndMetadata {
    OffsetAndMetadata { offset: Offset(offset), leader_epoch: 3, metadata: metadata.into() }
}

fn each<const N: usize>(results: [Result<(), ResponseError>; N]) -> GroupResult {
    Ok(GroupResponse::Each(results.into()))
}

fn at(millis: u64) -> Now {
    Now { moment: MonotonicTime::from_millis(millis), wall: Timestamp(1_000_000 + millis as i64) }
}

/// Each topic has 100 partitions.
fn image(topics: &[(&str, u128)]) -> Arc<MetadataImage> {
    let topics = topics.iter().map(|&(name, id)| {
        let (id, partitions) = (TopicId(Uuid::from_u128(id)), vec![Arc::default(); 100]);
        (
            id,
            Arc::new(Topic {
                id,
                name: name.into(),
                created: Default::default(),
                overrides: Arc::default(),
                partitions,
            }),
        )
    });
    let topics: highwater_metadata::SharedMap<_, _> = topics.collect();
    let topic_ids = topics.values().map(|topic| (topic.name.clone(), topic.id)).collect();
    Arc::new(MetadataImage { topics, topic_ids, ..MetadataImage::default() })
}
