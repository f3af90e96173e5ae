//! Which fetch sessions a broker keeps, and who may use them.
//!
//! A request takes its session out of the cache, and puts it back once it has written its response. So a session needs
//! no lock, and one whose request was abandoned halfway is never used again. A session that is out still counts against
//! the limits.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::MonotonicTime;
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

/// As in Kafka, any session may replace one that has been unused for this long, and a larger one may replace one that
/// is this old. So sessions do not keep evicting each other.
const EVICTION_AGE: Duration = Duration::from_secs(120);

pub struct SessionCache<S> {
    limits: CacheLimits,
    entries: FxHashMap<i32, Entry<S>>,
    usage: CacheUsage,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheLimits {
    /// `max.incremental.fetch.session.cache.slots`.
    pub sessions: usize,
    /// `max.incremental.fetch.session.cache.bytes`.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheUsage {
    pub sessions: usize,
    pub partitions: usize,
    pub bytes: usize,
    pub evictions: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionSize {
    pub partitions: usize,
    pub bytes: usize,
}

/// What all the requests of a session must have in common.
#[derive(Clone, Debug)]
pub struct SessionOwner {
    pub principal: Arc<str>,
    pub uses_topic_ids: bool,
}

/// Why an incremental request is refused. The client then sends a full one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionError {
    NotFound,
    WrongEpoch,
    MixedNamesAndIds,
}

struct Entry<S> {
    owner: SessionOwner,
    /// The epoch that the next request must have.
    epoch: i32,
    size: SessionSize,
    opened: MonotonicTime,
    last_used: MonotonicTime,
    state: State<S>,
}

enum State<S> {
    Stored(S),
    InUse,
    /// The client has closed the session, but one of its requests still holds it.
    Closed,
}

impl<S> SessionCache<S> {
    pub fn new(limits: CacheLimits) -> Self {
        Self { limits, entries: FxHashMap::default(), usage: CacheUsage::default() }
    }

    pub fn usage(&self) -> CacheUsage {
        self.usage
    }

    /// Opens a session that is in use, and returns its id, if there is room.
    pub fn open(&mut self, owner: SessionOwner, size: SessionSize, now: MonotonicTime, random: u64) -> Option<i32> {
        if !self.make_room(size, now) {
            return None;
        }
        let drawn = (random % i32::MAX as u64) as i32 + 1;
        let id = (drawn..=i32::MAX).chain(1..drawn).find(|id| !self.entries.contains_key(id))?;
        self.insert(id, Entry { owner, epoch: 1, size, opened: now, last_used: now, state: State::InUse });
        Some(id)
    }

    /// Takes a session out for an incremental request. Another principal's session is not found.
    pub fn take(&mut self, id: i32, epoch: i32, owner: &SessionOwner) -> Result<S, SessionError> {
        let entry = self.entries.get_mut(&id).filter(|entry| entry.owner.principal == owner.principal);
        let entry = entry.filter(|entry| !matches!(entry.state, State::Closed)).ok_or(SessionError::NotFound)?;
        if entry.epoch != epoch {
            return Err(SessionError::WrongEpoch);
        }
        if entry.owner.uses_topic_ids != owner.uses_topic_ids {
            return Err(SessionError::MixedNamesAndIds);
        }
        // A client that has yet to get the previous response would miss what that response tells.
        let State::Stored(session) = std::mem::replace(&mut entry.state, State::InUse) else {
            return Err(SessionError::WrongEpoch);
        };
        entry.epoch = epoch.checked_add(1).unwrap_or(1);
        Ok(session)
    }

    /// Changes the size of a session that is in use. If it no longer fits, this returns false, and the caller must give
    /// the session up.
    pub fn resize(&mut self, id: i32, size: SessionSize, now: MonotonicTime) -> bool {
        let Some(entry) = self.remove(id) else { return false };
        let fits = self.make_room(size, now);
        self.insert(id, if fits { Entry { size, ..entry } } else { entry });
        self.usage.evictions += u64::from(!fits);
        fits
    }

    /// Ends the use of a session. Without `session`, its request was abandoned, and the id is forgotten.
    pub fn put_back(&mut self, id: i32, session: Option<S>, now: MonotonicTime) {
        match (self.entries.get_mut(&id), session) {
            (Some(entry @ Entry { state: State::InUse, .. }), Some(session)) => {
                entry.state = State::Stored(session);
                entry.last_used = now;
            }
            _ => _ = self.remove(id),
        }
    }

    pub fn close(&mut self, id: i32, principal: &str) {
        match self.entries.get_mut(&id).filter(|entry| *entry.owner.principal == *principal) {
            Some(Entry { state: State::Stored(_), .. }) => _ = self.remove(id),
            Some(entry) => entry.state = State::Closed,
            None => {}
        }
    }

    /// Evicts sessions until one more fits: first those that are unused, then the smallest of the old ones. If that
    /// would not be enough, this evicts none and returns false.
    fn make_room(&mut self, size: SessionSize, now: MonotonicTime) -> bool {
        let SessionSize { partitions, bytes } = size;
        let limits = self.limits;
        let fits = |sessions: usize, used: usize| sessions < limits.sessions && used + bytes <= limits.bytes;
        let CacheUsage { mut sessions, bytes: mut used, .. } = self.usage;
        if fits(sessions, used) {
            return true;
        }
        let stored = self.entries.iter().filter(|(_, entry)| matches!(entry.state, State::Stored(_)));
        let mut candidates: Vec<_> = stored
            .filter_map(|(&id, entry)| {
                let is_used = now - entry.last_used <= EVICTION_AGE;
                let is_outranked = now - entry.opened > EVICTION_AGE && entry.size.partitions < partitions;
                (!is_used || is_outranked).then_some((is_used, entry.size.partitions, id, entry.size.bytes))
            })
            .collect();
        candidates.sort_unstable();
        let last_victim = candidates.iter().position(|&(.., freed)| {
            sessions -= 1;
            used -= freed;
            fits(sessions, used)
        });
        let Some(last_victim) = last_victim else { return false };
        for &(_, _, id, _) in &candidates[..=last_victim] {
            self.remove(id);
            self.usage.evictions += 1;
        }
        true
    }

    fn insert(&mut self, id: i32, entry: Entry<S>) {
        self.usage.sessions += 1;
        self.usage.partitions += entry.size.partitions;
        self.usage.bytes += entry.size.bytes;
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: i32) -> Option<Entry<S>> {
        let entry = self.entries.remove(&id)?;
        self.usage.sessions -= 1;
        self.usage.partitions -= entry.size.partitions;
        self.usage.bytes -= entry.size.bytes;
        Some(entry)
    }
}

impl From<SessionError> for ResponseError {
    fn from(error: SessionError) -> Self {
        match error {
            SessionError::NotFound => Self::FetchSessionIdNotFound,
            SessionError::WrongEpoch => Self::InvalidFetchSessionEpoch,
            SessionError::MixedNamesAndIds => Self::FetchSessionTopicIdError,
        }
    }
}
