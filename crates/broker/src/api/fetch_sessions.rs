//! The shell around [fetch sessions](crate::fetch_session): the cache's lock, the session that a connection keeps, and
//! how a session learns of changes.

use std::sync::{Arc, Weak};

use highwater_metadata::settings::{Settings, keys};
use highwater_wire::fetch::{Request, TOPIC_IDS_SINCE, TopicRef};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::permissions::TopicLookup;
use super::request::RequestContext;
use super::services::ApiServices;
use crate::coordinator::ConnectionId;
use crate::fetch_session::{
    CacheLimits, CacheUsage, FetchSession, SessionCache, SessionError, SessionOwner, SessionSize,
};
use crate::replication::{BrokerSnapshot, ChangedPartitions, FetchWatcher, LocalTopic};

/// The epoch of a full request that opens a session.
const OPENING_EPOCH: i32 = 0;
/// The epoch of a full request that wants no session.
const FINAL_EPOCH: i32 = -1;

/// All the fetch sessions of a broker.
pub struct FetchSessions {
    cache: Mutex<SessionCache<Box<WatchedSession>>>,
    /// One permit for each byte that connections may hold in a [`LastFetch`].
    connection_bytes: Arc<Semaphore>,
}

/// What a connection remembers of its last full fetch that opened no session. Its client does not know of this, and
/// loses only speed without it.
#[derive(Default)]
pub struct LastFetch(Mutex<Option<(Box<WatchedSession>, OwnedSemaphorePermit)>>);

/// A session, and what is needed to tell which of its partitions have changed.
#[derive(Default)]
pub struct WatchedSession {
    /// Each topic is listed with what it was last found to be, and each partition with its watcher.
    pub partitions: FetchSession<Weak<LocalTopic>, Option<Arc<FetchWatcher>>>,
    pub changed: Arc<ChangedPartitions>,
    /// The metadata and ACLs against which the topics were last checked.
    snapshot: Weak<BrokerSnapshot>,
    reader: Reader,
}

/// Everything about a client and its request, besides the principal, that bears on all of its partitions.
#[derive(Default, PartialEq)]
struct Reader {
    /// This stands for the client's host and listener.
    connection: ConnectionId,
    version: i16,
    isolation_level: i8,
    has_replica_id: bool,
    rack: String,
}

/// A session while a request uses it. Dropping this without [`Self::finish`] ends the session.
pub struct ActiveSession<'a> {
    pub watched: Box<WatchedSession>,
    home: Home<'a>,
}

/// Where a session goes after the request.
enum Home<'a> {
    Cache(CacheEntry<'a>),
    Connection(&'a LastFetch, OwnedSemaphorePermit),
    Nowhere,
}

struct CacheEntry<'a> {
    services: &'a ApiServices,
    id: i32,
    /// This is set when the response has been written.
    finished: Option<Box<WatchedSession>>,
}

impl FetchSessions {
    pub fn new(settings: &Settings) -> Self {
        let limits = CacheLimits {
            sessions: settings.get(keys::MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS),
            bytes: settings.get(keys::MAX_INCREMENTAL_FETCH_SESSION_CACHE_BYTES),
        };
        Self { cache: Mutex::new(SessionCache::new(limits)), connection_bytes: Arc::new(Semaphore::new(limits.bytes)) }
    }

    pub fn usage(&self) -> CacheUsage {
        self.cache.lock().usage()
    }
}

impl<'a> ActiveSession<'a> {
    /// Finds or makes the session of a request, and applies the request to it.
    pub fn begin(cx: &RequestContext<'a>, request: &Request) -> Result<Self, SessionError> {
        match request.session_epoch {
            OPENING_EPOCH | FINAL_EPOCH => Ok(Self::begin_full(cx, request)),
            _ => Self::begin_incremental(cx, request),
        }
    }

    /// Returns the id that the response has, which is 0 if the client has no session.
    pub fn id(&self) -> i32 {
        if let Home::Cache(entry) = &self.home { entry.id } else { 0 }
    }

    /// Keeps the session for the next request. Call this once the response has been written.
    pub fn finish(self) {
        match self.home {
            Home::Cache(mut entry) => entry.finished = Some(self.watched),
            Home::Connection(last_fetch, permit) => *last_fetch.0.lock() = Some((self.watched, permit)),
            Home::Nowhere => {}
        }
    }

    fn begin_full(cx: &RequestContext<'a>, request: &Request) -> Self {
        let services = &**cx.services;
        let FetchSessions { cache, connection_bytes } = &services.fetch_sessions;
        if request.session_id != 0 {
            cache.lock().close(request.session_id, &cx.client.principal);
        }
        let (watched, permit) = cx.client.last_fetch.0.lock().take().unzip();
        let mut watched = watched.unwrap_or_default();
        watched.partitions.on_full_request(&request.topics);
        if watched.partitions.is_sparse() {
            watched = Box::default();
            watched.partitions.on_full_request(&request.topics);
        }
        watched.set_reader(cx, request);
        let size = watched.size();
        if request.session_epoch == OPENING_EPOCH
            && let Some(id) = cache.lock().open(owner(cx), size, services.env.clock.now(), services.env.random.u64())
        {
            return Self { watched, home: Home::Cache(CacheEntry { services, id, finished: None }) };
        }
        let permit = permit.filter(|permit| permit.num_permits() == size.bytes);
        let permit =
            permit.or_else(|| connection_bytes.clone().try_acquire_many_owned(size.bytes.try_into().ok()?).ok());
        Self { watched, home: permit.map_or(Home::Nowhere, |permit| Home::Connection(&cx.client.last_fetch, permit)) }
    }

    fn begin_incremental(cx: &RequestContext<'a>, request: &Request) -> Result<Self, SessionError> {
        let services = &**cx.services;
        let cache = &services.fetch_sessions.cache;
        let id = request.session_id;
        let mut watched = cache.lock().take(id, request.session_epoch, &owner(cx))?;
        let entry = CacheEntry { services, id, finished: None };
        let before = watched.size();
        watched.partitions.on_incremental_request(&request.topics, &request.forgotten);
        watched.set_reader(cx, request);
        if watched.partitions.is_empty() {
            return Ok(Self { watched, home: Home::Nowhere });
        }
        let size = watched.size();
        if size != before && !cache.lock().resize(id, size, services.env.clock.now()) {
            return Err(SessionError::NotFound);
        }
        Ok(Self { watched, home: Home::Cache(entry) })
    }
}

impl Drop for CacheEntry<'_> {
    fn drop(&mut self) {
        let now = self.services.env.clock.now();
        self.services.fetch_sessions.cache.lock().put_back(self.id, self.finished.take(), now);
    }
}

impl WatchedSession {
    /// Makes the partitions pending that have changed, or whose topic has changed or is now denied. While the snapshot
    /// and the reader stay the same, `find` gives what it gave before, and is not called.
    pub fn catch_up<'a>(&mut self, snapshot: &Arc<BrokerSnapshot>, find: impl Fn(&TopicRef) -> TopicLookup<'a>) {
        self.changed.take().into_iter().for_each(|slot| self.partitions.on_partition_changed(slot));
        if self.snapshot.as_ptr() == Arc::as_ptr(snapshot) {
            return;
        }
        self.snapshot = Arc::downgrade(snapshot);
        self.partitions.check_topics(|key, known| {
            let found = find(key).map(|topic| Arc::downgrade(&snapshot.topics[&topic.topic.id]));
            let has_changed = !found.as_ref().is_ok_and(|found| found.ptr_eq(known));
            *known = found.unwrap_or_default();
            has_changed
        });
    }

    fn set_reader(&mut self, cx: &RequestContext<'_>, request: &Request) {
        let reader = Reader {
            connection: cx.client.id,
            version: cx.version,
            isolation_level: request.isolation_level,
            has_replica_id: request.replica_id >= 0,
            rack: request.rack.to_string(),
        };
        if reader != self.reader {
            self.reader = reader;
            self.partitions.check_topics(|_, _| true);
        }
    }

    fn size(&self) -> SessionSize {
        let size = self.partitions.size();
        SessionSize { bytes: size.bytes + self.reader.rack.len(), ..size }
    }
}

fn owner(cx: &RequestContext<'_>) -> SessionOwner {
    SessionOwner { principal: cx.client.principal.clone(), uses_topic_ids: cx.version >= TOPIC_IDS_SINCE }
}
