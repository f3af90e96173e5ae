//! A seeded comparison of sessions with full fetches that remember nothing, while the logs, the metadata and the ACLs
//! change, and responses are lost.

use std::collections::BTreeMap;
use std::pin::pin;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::FutureExt;
use highwater_metadata::access::{Acl, Host, Operation, Pattern, Permission, ResourceType};
use highwater_metadata::{
    LeaderEpoch, MetadataImage, PartitionEpoch, PartitionId, PartitionRegistration, Topic, TopicId,
};
use highwater_wire::batch::{ValidationConfig, validate};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use uuid::Uuid;

use super::*;
use crate::replication::{Acks, Partition};

const TOPICS: [&str; 2] = ["a", "b"];
const PARTITIONS: i32 = 3;

/// A topic's place in [`TOPICS`], and a partition's index.
type Key = (usize, i32);
type Rows = BTreeMap<Key, PartitionData>;

struct Cluster {
    rig: Rig,
    image: MetadataImage,
    changes: i32,
}

/// What a consumer wants, and what its requests have in common.
#[derive(Clone)]
struct Wanted {
    version: i16,
    offsets: BTreeMap<Key, i64>,
}

/// A consumer that uses a session, or else sends full requests on one connection.
struct Consumer {
    connection: ClientConnection,
    uses_session: bool,
    session_id: i32,
    epoch: i32,
    sent: BTreeMap<Key, i64>,
    /// The latest that it was told of each partition, without the records and errors of earlier responses.
    known: Rows,
}

impl Cluster {
    fn new() -> Self {
        let image = MetadataImage { cluster_id: Some("test".into()), ..MetadataImage::default() };
        let mut cluster = Self { rig: Rig::new("unused", WITH_ACLS), image, changes: 0 };
        for (topic, name) in TOPICS.into_iter().enumerate() {
            let state = PartitionRegistration {
                replicas: vec![NodeId(1), NodeId(2)],
                leader: Some(NodeId(1)),
                isr: vec![NodeId(1)],
                min_isr: 1,
                ..Default::default()
            };
            let partitions = std::iter::repeat_n(Arc::new(state), PARTITIONS as usize).collect();
            let id = topic_id(topic);
            cluster.image.topics.insert(id, Arc::new(Topic { id, name: name.into(), partitions, ..Topic::default() }));
            cluster.image.topic_ids.insert(name.into(), id);
            cluster.image.rules.insert(&[rule(name, Operation::Describe), rule(name, Operation::Read)]);
        }
        cluster.rig.replicas.apply(cluster.image.clone());
        cluster
    }

    fn connect(&mut self) -> ClientConnection {
        self.changes += 1;
        connection(self.rig.client.services.clone(), ConnectionId(self.changes as u64))
    }

    fn replica(&self, (topic, index): Key) -> Arc<Partition> {
        self.rig.replicas.snapshots.current().replica(PartitionId { topic: topic_id(topic), index }).unwrap().clone()
    }

    /// Returns the answer of a broker that reads every partition.
    async fn read_all(&mut self, wanted: &Wanted) -> Rows {
        let request = FetchRequest::default().with_topics(topics(wanted.offsets.iter()));
        rows(fetch(&self.connect(), wanted.version, request).await)
    }

    /// Changes a log, which no new metadata accompanies.
    async fn change_log(&self, random: &mut Rng) {
        let replica = self.replica(any_key(random));
        if random.u8(..5) == 0 {
            _ = replica.delete_records(None, true);
        } else {
            let batch = validate(batch("record"), &ValidationConfig::default()).unwrap();
            if let Ok(mut appended) = replica.append(vec![batch], Acks::Leader, None).remove(0) {
                soon(appended.confirmed()).await.unwrap();
            }
        }
    }

    fn change_metadata(&mut self, random: &mut Rng) {
        let (topic, index) = any_key(random);
        self.changes += 1;
        let read = [rule(TOPICS[topic], Operation::Read)];
        match random.u8(..10) {
            0 => self.image.rules.remove(&read),
            1..4 => self.image.rules.insert(&read),
            kind => {
                let topic = Arc::make_mut(self.image.topics.get_mut(&topic_id(topic)).unwrap());
                let state = Arc::make_mut(&mut topic.partitions[index as usize]);
                // Broker 2 never answers, so the high watermark stands still while it is in the ISR.
                state.isr = if kind < 6 { vec![NodeId(1), NodeId(2)] } else { vec![NodeId(1)] };
                state.epoch = PartitionEpoch(self.changes);
                let leader = Some(NodeId(if kind == 4 { 2 } else { 1 }));
                if std::mem::replace(&mut state.leader, leader) != leader {
                    state.leader_epoch = LeaderEpoch(self.changes);
                }
            }
        }
        self.rig.replicas.apply(self.image.clone());
    }
}

impl Consumer {
    fn new(cluster: &mut Cluster, uses_session: bool) -> Self {
        let connection = cluster.connect();
        Self { connection, uses_session, session_id: 0, epoch: 0, sent: BTreeMap::new(), known: Rows::new() }
    }

    fn request(&mut self, wanted: &Wanted, random: &mut Rng) -> FetchRequest {
        let sent = std::mem::replace(&mut self.sent, wanted.offsets.clone());
        let request = FetchRequest::default().with_session_id(self.session_id).with_min_bytes(1);
        if self.epoch == 0 {
            let mut all: Vec<_> = wanted.offsets.iter().collect();
            all.rotate_left(random.usize(..wanted.offsets.len()));
            return request.with_session_epoch(if self.uses_session { 0 } else { -1 }).with_topics(topics(all));
        }
        let changed = wanted.offsets.iter().filter(|(key, offset)| sent.get(key) != Some(offset));
        let forgotten = sent.keys().filter(|key| !wanted.offsets.contains_key(key)).map(|&(topic, index)| {
            let named = ForgottenTopic::default().with_topic(text(TOPICS[topic]).into());
            named.with_topic_id(topic_id(topic).0).with_partitions(vec![index])
        });
        let request = request.with_session_epoch(self.epoch).with_topics(topics(changed));
        request.with_forgotten_topics_data(forgotten.collect())
    }

    /// Checks that the consumer now knows what a full fetch tells, and was told nothing that it knew.
    fn on_response(&mut self, response: FetchResponse, expected: &Rows) {
        assert_eq!((response.error_code, response.session_id != 0), (0, self.uses_session));
        self.session_id = response.session_id;
        let listed = rows(response);
        if self.epoch == 0 {
            self.known.clear();
        }
        self.known.retain(|key, row| self.sent.contains_key(key) && row.error_code == 0);
        self.known.values_mut().for_each(|row| row.records = Some(Bytes::new()));
        assert!(listed.iter().all(|(key, row)| self.known.get(key) != Some(row)), "{listed:?} repeats something");
        self.known.extend(listed);
        assert_eq!(self.known, *expected);
        self.epoch += i32::from(self.uses_session);
    }
}

#[tokio::test]
async fn a_session_tells_what_a_full_fetch_tells_and_no_change_is_slept_through() {
    let mut woken = 0;
    for seed in 0..12 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let mut cluster = Cluster::new();
        let mut consumer = Consumer::new(&mut cluster, seed % 3 > 0);
        let mut wanted = Wanted { version: [7, 12, 13, 18][seed as usize % 4], offsets: BTreeMap::from([((0, 0), 0)]) };
        for _ in 0..150 {
            match random.u8(..20) {
                0..4 => cluster.change_log(&mut random).await,
                4..7 => cluster.change_metadata(&mut random),
                7..11 => _ = wanted.offsets.insert(any_key(&mut random), random.i64(0..3)),
                11 if wanted.offsets.len() > 1 => _ = wanted.offsets.remove(&any_key(&mut random)),
                12 => consumer.connection = cluster.connect(),
                _ => {}
            }
            let mut expected = cluster.read_all(&wanted).await;
            let request = consumer.request(&wanted, &mut random);
            let response = if is_due(&expected) || random.bool() {
                Some(fetch(&consumer.connection, wanted.version, request).await)
            } else {
                let mut waiting = pin!(fetch(&consumer.connection, wanted.version, request.with_max_wait_ms(i32::MAX)));
                assert!((&mut waiting).now_or_never().is_none(), "a fetch with nothing to tell did not wait");
                for _ in 0..4 {
                    cluster.change_log(&mut random).await;
                }
                expected = cluster.read_all(&wanted).await;
                woken += usize::from(is_due(&expected));
                if is_due(&expected) { Some(waiting.await) } else { None }
            };
            match response.filter(|_| random.u8(..20) > 0) {
                Some(response) => consumer.on_response(response, &expected),
                None => consumer.epoch = 0,
            }
            for (key, row) in &expected {
                let end = cluster.replica(*key).inspect(|state| state.replica.high_watermark().0);
                if random.u8(..8) > 0 {
                    wanted.offsets.insert(*key, end);
                }
                if row.error_code != 0 && wanted.offsets.len() > 1 && random.bool() {
                    wanted.offsets.remove(key);
                }
            }
        }
    }
    assert!(woken > 50, "only {woken} fetches were woken");
}

/// Returns whether a fetch that gets these rows must not wait.
fn is_due(rows: &Rows) -> bool {
    rows.values().any(|row| row.error_code != 0 || row.records.as_ref().is_some_and(|records| !records.is_empty()))
}

fn any_key(random: &mut Rng) -> Key {
    (random.usize(..TOPICS.len()), random.i32(0..PARTITIONS))
}

fn topic_id(topic: usize) -> TopicId {
    TopicId(Uuid::from_u128(100 + topic as u128))
}

fn rule(topic: &str, operation: Operation) -> Arc<Acl> {
    Arc::new(Acl {
        resource_type: ResourceType::Topic,
        pattern: Pattern::Literal,
        name: topic.into(),
        principal: "User:app".into(),
        host: Host::parse("*").unwrap(),
        operation,
        permission: Permission::Allow,
    })
}

fn topics<'a>(offsets: impl IntoIterator<Item = (&'a Key, &'a i64)>) -> Vec<FetchTopic> {
    let topics = offsets.into_iter().map(|(&(topic, index), &offset)| {
        let partition = FetchPartition::default().with_partition(index).with_fetch_offset(offset);
        let named = FetchTopic::default().with_topic(text(TOPICS[topic]).into()).with_topic_id(topic_id(topic).0);
        named.with_partitions(vec![partition.with_partition_max_bytes(1 << 20)])
    });
    topics.collect()
}

fn rows(response: FetchResponse) -> Rows {
    let rows = response.responses.into_iter().flat_map(|listed| {
        let is_listed = |&topic: &usize| **listed.topic == *TOPICS[topic] || listed.topic_id == topic_id(topic).0;
        let topic = (0..TOPICS.len()).find(is_listed).unwrap();
        listed.partitions.into_iter().map(move |row| ((topic, row.partition_index), row))
    });
    rows.collect()
}

/// Sends a request, and returns the response with its records spliced in.
async fn fetch(client: &ClientConnection, version: i16, request: FetchRequest) -> FetchResponse {
    let mut frame = frame(version, &request);
    let header = parse_header(&mut frame).unwrap();
    let mut out = ResponseBuffer::default();
    soon(dispatch(client, &header, frame.freeze(), &mut out)).await.unwrap();
    let mut whole = out.buffer.to_vec();
    for (position, slice) in out.splices.iter().rev() {
        let mut records = vec![0; slice.len()];
        slice.file().unwrap().read_exact_at(&mut records, slice.position()).unwrap();
        whole.splice(*position..*position, records);
    }
    response::<FetchRequest>(version, &mut BytesMut::from(&whole[..]))
}
