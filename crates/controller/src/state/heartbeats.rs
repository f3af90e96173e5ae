//! Tracks the heartbeats of each broker process, and decides when a broker's session has expired.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::Heartbeat;
use highwater_metadata::{
    BrokerRegistration, FeatureLevel, IncarnationId, MetadataOffset, MonotonicTime, NodeId, Reason,
};

/// The time that a broker has to reconnect after it closed its connection.
pub const RECONNECT_GRACE: Duration = Duration::from_millis(100);
/// The number of broker processes that are tracked. Evicting one is safe, because it then counts as not heard from yet.
const MAX_SESSIONS: usize = 4096;

pub struct HeartbeatTracker {
    sessions: BTreeMap<(NodeId, IncarnationId), BrokerSession>,
    /// Session timeouts count from this time at the earliest.
    listening_since: MonotonicTime,
    active_since: MonotonicTime,
}

#[derive(Clone, Copy)]
struct BrokerSession {
    last_heartbeat: MonotonicTime,
    applied: MetadataOffset,
    feature_level: FeatureLevel,
    connection: ConnectionState,
}

#[derive(Clone, Copy, PartialEq)]
enum ConnectionState {
    Open,
    Closed(MonotonicTime),
    Gone(MonotonicTime),
}

impl HeartbeatTracker {
    pub fn new(now: MonotonicTime) -> Self {
        Self { sessions: BTreeMap::new(), listening_since: now, active_since: now }
    }

    pub fn handle_heartbeat(&mut self, heartbeat: Heartbeat, now: MonotonicTime) {
        let session = self.session_mut(heartbeat.id, heartbeat.incarnation, now);
        let applied = session.applied.max(heartbeat.applied);
        *session = BrokerSession {
            last_heartbeat: now,
            applied,
            feature_level: heartbeat.feature_level,
            connection: ConnectionState::Open,
        };
    }

    /// Starts the session of a process that has just registered.
    pub fn registered(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) {
        self.session_mut(id, incarnation, now).last_heartbeat = now;
    }

    pub fn connection_closed(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) {
        let session = self.session_mut(id, incarnation, now);
        if session.connection == ConnectionState::Open {
            session.connection = ConnectionState::Closed(now);
        }
    }

    pub fn process_gone(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) {
        self.session_mut(id, incarnation, now).connection = ConnectionState::Gone(now);
    }

    pub fn reset_session_timers(&mut self, now: MonotonicTime) {
        self.listening_since = now;
    }

    pub fn activate(&mut self, now: MonotonicTime) {
        self.active_since = now;
    }

    /// Returns the time at which the broker's session expires, unless a heartbeat arrives first.
    pub fn expiry(&self, broker: &BrokerRegistration, session_timeout: Duration) -> MonotonicTime {
        let silent = self.silent_since(broker) + session_timeout;
        match self.session(broker).map(|session| session.connection) {
            None | Some(ConnectionState::Open) => silent,
            Some(ConnectionState::Closed(at)) => silent.min(at + RECONNECT_GRACE),
            Some(ConnectionState::Gone(at)) => silent.min(at),
        }
    }

    /// Returns the reason to fence the broker, if its session has expired.
    pub fn fence_reason(
        &self,
        broker: &BrokerRegistration,
        session_timeout: Duration,
        now: MonotonicTime,
    ) -> Option<Reason> {
        let millis = |since: MonotonicTime| u64::try_from((now - since).as_millis()).unwrap_or(u64::MAX);
        (now >= self.expiry(broker, session_timeout)).then(|| {
            match self.session(broker).map(|session| session.connection) {
                Some(ConnectionState::Gone(_)) => Reason::ProcessGone { broker: broker.id },
                Some(ConnectionState::Closed(at)) if now - at >= RECONNECT_GRACE => {
                    Reason::Disconnected { broker: broker.id, millis: millis(at) }
                }
                _ => Reason::Silent { broker: broker.id, millis: millis(self.silent_since(broker)) },
            }
        })
    }

    /// Returns the time of the broker's last heartbeat, unless it has disconnected since.
    pub fn last_heard(&self, broker: &BrokerRegistration) -> Option<MonotonicTime> {
        self.session(broker)
            .filter(|session| session.connection == ConnectionState::Open)
            .map(|session| session.last_heartbeat)
    }

    /// Returns the highest level that the broker's registered process is known to support.
    pub fn feature_level(&self, broker: &BrokerRegistration) -> FeatureLevel {
        self.session(broker).map_or(FeatureLevel::INITIAL, |session| session.feature_level)
    }

    pub fn heard_since_activation(&self, broker: &BrokerRegistration) -> bool {
        self.last_heard(broker) >= Some(self.active_since)
    }

    /// Returns whether the broker sends heartbeats and has applied the record that fenced it, so that it no longer acts
    /// as a leader.
    pub fn is_ready(&self, broker: &BrokerRegistration, session_timeout: Duration, now: MonotonicTime) -> bool {
        self.session(broker)
            .is_some_and(|session| session.is_alive(session_timeout, now) && session.applied >= broker.since)
    }

    /// Returns whether any process with this id is alive, registered or not.
    pub fn has_live_process(&self, id: NodeId, session_timeout: Duration, now: MonotonicTime) -> bool {
        let processes = self.sessions.range((id, IncarnationId::default())..).take_while(|((of, _), _)| *of == id);
        processes.map(|(_, session)| session).any(|session| session.is_alive(session_timeout, now))
    }

    /// Returns the time from which the session timeout counts. A process that this voter has never heard from may have
    /// registered just before the voter became active.
    fn silent_since(&self, broker: &BrokerRegistration) -> MonotonicTime {
        self.session(broker).map_or(self.active_since, |session| session.last_heartbeat).max(self.listening_since)
    }

    fn session(&self, broker: &BrokerRegistration) -> Option<&BrokerSession> {
        self.sessions.get(&(broker.id, broker.incarnation))
    }

    fn session_mut(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) -> &mut BrokerSession {
        if self.sessions.len() >= MAX_SESSIONS
            && !self.sessions.contains_key(&(id, incarnation))
            && let Some((&oldest, _)) = self.sessions.iter().min_by_key(|(_, session)| session.last_heartbeat)
        {
            self.sessions.remove(&oldest);
        }
        let new = BrokerSession {
            last_heartbeat: now,
            applied: MetadataOffset::default(),
            feature_level: FeatureLevel::INITIAL,
            connection: ConnectionState::Open,
        };
        self.sessions.entry((id, incarnation)).or_insert(new)
    }
}

impl BrokerSession {
    fn is_alive(&self, session_timeout: Duration, now: MonotonicTime) -> bool {
        self.connection == ConnectionState::Open && now - self.last_heartbeat < session_timeout
    }
}
