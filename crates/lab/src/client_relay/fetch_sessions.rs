//! Follows the fetch sessions of one broker. A request in a session names only the partitions that have changed, so
//! only the session tells what a client is reading.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::FetchRequest;
use parking_lot::Mutex;
use uuid::Uuid;

/// The memory for the sessions of one broker. Those that were used longest ago are forgotten first.
const MAX_BYTES: usize = 32 << 20;
/// The estimated memory of a session or of a topic in it, without the topic's name.
const ENTRY_BYTES: usize = 256;
const PARTITION_BYTES: usize = 32;

/// What a client is fetching, as it sees that itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct FetchSession {
    /// This is 0 in the request that opens the session.
    id: i32,
    /// The fetch offsets, by a topic's name and id. A request gives only one of those.
    topics: BTreeMap<(String, Uuid), BTreeMap<i32, i64>>,
}

/// One partition that a client is fetching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FetchPosition<'a> {
    /// This is empty if the request names topics by id.
    pub topic: &'a str,
    pub topic_id: Uuid,
    pub partition: i32,
    pub offset: i64,
}

#[derive(Debug, Default)]
pub(super) struct FetchSessions(Mutex<Cache>);

#[derive(Debug, Default)]
struct Cache {
    /// Each session with the number of its latest use.
    by_id: HashMap<i32, (Arc<FetchSession>, u64)>,
    ids_by_use: BTreeMap<u64, i32>,
    uses: u64,
    bytes: usize,
}

impl<'a> FetchPosition<'a> {
    /// Returns the partitions that the request itself names.
    pub fn named_in(request: &'a FetchRequest) -> impl Iterator<Item = Self> {
        request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|wanted| Self {
                topic: topic.topic.as_str(),
                topic_id: topic.topic_id,
                partition: wanted.partition,
                offset: wanted.fetch_offset,
            })
        })
    }

    /// Returns every partition that a request fetches.
    pub fn fetched_by(request: &'a FetchRequest, session: Option<&'a FetchSession>) -> Vec<Self> {
        let Some(session) = session else { return Self::named_in(request).collect() };
        let topics = session.topics.iter().flat_map(|((topic, topic_id), offsets)| {
            offsets.iter().map(|(&partition, &offset)| Self { topic, topic_id: *topic_id, partition, offset })
        });
        topics.collect()
    }
}

impl FetchSession {
    pub fn id(&self) -> i32 {
        self.id
    }

    /// Returns the name and the id of each topic.
    pub fn topics(&self) -> impl Iterator<Item = (&str, Uuid)> {
        self.topics.keys().map(|(name, id)| (name.as_str(), *id))
    }

    pub fn offset(&self, topic: &str, topic_id: Uuid, partition: i32) -> Option<i64> {
        self.topics.get(&(topic.to_owned(), topic_id))?.get(&partition).copied()
    }

    fn apply(&mut self, request: &FetchRequest) {
        for topic in &request.topics {
            let offsets = self.topics.entry((topic.topic.to_string(), topic.topic_id)).or_default();
            offsets.extend(topic.partitions.iter().map(|wanted| (wanted.partition, wanted.fetch_offset)));
        }
        for topic in &request.forgotten_topics_data {
            if let Some(offsets) = self.topics.get_mut(&(topic.topic.to_string(), topic.topic_id)) {
                topic.partitions.iter().for_each(|partition| _ = offsets.remove(partition));
            }
        }
        self.topics.retain(|_, offsets| !offsets.is_empty());
    }

    fn bytes(&self) -> usize {
        let topics = self.topics.iter().map(|((name, _), offsets)| name.len() + offsets.len() * PARTITION_BYTES);
        ENTRY_BYTES * (self.topics.len() + 1) + topics.sum::<usize>()
    }
}

impl FetchSessions {
    /// Applies a request to its session, and returns that. This does not wait for the broker to accept the request: a
    /// client whose request fails sends the same changes again, or opens a new session.
    pub fn apply(&self, request: &FetchRequest) -> Option<Arc<FetchSession>> {
        let mut cache = self.0.lock();
        let earlier = cache.remove(request.session_id);
        let mut session = match request.session_epoch {
            ..0 => return None,
            0 => Arc::default(),
            1.. => earlier?,
        };
        Arc::make_mut(&mut session).apply(request);
        cache.insert(session.clone());
        Some(session)
    }

    /// Takes the id of a new session from the broker's response, which comes without its size.
    pub fn learn_id(&self, session: &FetchSession, response: Bytes, version: i16) {
        if session.id == 0
            && let Ok((_, response)) = highwater_wire::decode_response::<FetchRequest>(response, version)
        {
            self.0.lock().insert(Arc::new(FetchSession { id: response.session_id, topics: session.topics.clone() }));
        }
    }
}

impl Cache {
    fn insert(&mut self, session: Arc<FetchSession>) {
        if session.id == 0 {
            return;
        }
        self.remove(session.id);
        self.uses += 1;
        self.bytes += session.bytes();
        self.ids_by_use.insert(self.uses, session.id);
        self.by_id.insert(session.id, (session, self.uses));
        while self.bytes > MAX_BYTES
            && let Some((_, oldest)) = self.ids_by_use.pop_first()
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, id: i32) -> Option<Arc<FetchSession>> {
        let (session, used) = self.by_id.remove(&id)?;
        self.ids_by_use.remove(&used);
        self.bytes -= session.bytes();
        Some(session)
    }
}
