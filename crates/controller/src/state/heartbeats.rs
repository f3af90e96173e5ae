//! Tracks the heartbeats of each broker process, and decides when a broker's session has expired.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::protocol::Heartbeat;
use highwater_metadata::{
    BrokerRegistration, BrokerState, FeatureLevel, IncarnationId, MetadataImage, MetadataOffset, MonotonicTime, NodeId,
    Reason,
};

use super::broker_condition::BrokerCondition;

/// The time that a broker has to reconnect after it closed its connection, plus twice what connecting took before.
pub const RECONNECT_GRACE: Duration = Duration::from_millis(100);
/// The time that it has at most, and also while its port shows that its process lives.
const LONGEST_RECONNECT_GRACE: Duration = Duration::from_secs(2);
/// The number of broker processes that are tracked. Evicting one is safe, because it then counts as not heard from yet.
const MAX_SESSIONS: usize = 4096;

pub struct HeartbeatTracker {
    node_id: NodeId,
    sessions: BTreeMap<(NodeId, IncarnationId), BrokerSession>,
    /// Session timeouts count from this time at the earliest.
    listening_since: MonotonicTime,
    active_since: MonotonicTime,
}

struct BrokerSession {
    last_heartbeat: MonotonicTime,
    /// The last heartbeat which said that this voter's answers arrive.
    last_round_trip: MonotonicTime,
    /// The voters that do not answer the broker, each with the time of the first heartbeat that said so.
    silent_voters: BTreeMap<NodeId, MonotonicTime>,
    connect_time: Duration,
    /// Whether the broker's port holds connections open, although the broker has none to this voter.
    is_port_open: bool,
    /// A broker of an earlier release reports none.
    condition: Option<BrokerCondition>,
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

/// The brokers that reach a voter, and those of them that do not reach the active controller.
#[derive(Default)]
pub struct VoterReach {
    pub reaching: BTreeSet<NodeId>,
    pub cut_off: BTreeSet<NodeId>,
}

impl HeartbeatTracker {
    pub fn new(node_id: NodeId, now: MonotonicTime) -> Self {
        Self { node_id, sessions: BTreeMap::new(), listening_since: now, active_since: now }
    }

    pub fn handle_heartbeat(&mut self, heartbeat: &Heartbeat, session_timeout: Duration, now: MonotonicTime) {
        let is_deaf = heartbeat.silent_voters.contains(&self.node_id);
        let session = self.session_mut(heartbeat.id, heartbeat.incarnation, now);
        if now - session.last_heartbeat >= session_timeout {
            session.silent_voters.clear();
            session.condition.iter_mut().for_each(|condition| condition.restart(now));
        }
        session.last_heartbeat = now;
        if !is_deaf {
            session.last_round_trip = now;
        }
        let since = |voter: &NodeId| (*voter, session.silent_voters.get(voter).copied().unwrap_or(now));
        session.silent_voters = heartbeat.silent_voters.iter().map(since).collect();
        session.applied = session.applied.max(heartbeat.applied);
        session.feature_level = heartbeat.feature_level;
        session.connect_time = Duration::from_millis(heartbeat.connect_ms);
        session.connection = ConnectionState::Open;
        session.is_port_open = false;
        if let Some(health) = &heartbeat.health {
            let condition = session.condition.get_or_insert_with(|| BrokerCondition::new(heartbeat.id, now));
            condition.handle_health(heartbeat, health, is_deaf, now);
        }
    }

    /// Compares the condition of each registered broker with the committed metadata.
    pub fn observe(&mut self, image: &MetadataImage, now: MonotonicTime) {
        for broker in image.brokers.values() {
            let session = self.sessions.get_mut(&(broker.id, broker.incarnation));
            if let Some(condition) = session.and_then(|session| session.condition.as_mut()) {
                condition.observe(image.position, broker.state == BrokerState::Active, now);
            }
        }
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

    pub fn port_probed(&mut self, id: NodeId, incarnation: IncarnationId, is_open: bool, now: MonotonicTime) {
        self.session_mut(id, incarnation, now).is_port_open = is_open;
    }

    pub fn process_gone(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) {
        self.session_mut(id, incarnation, now).connection = ConnectionState::Gone(now);
    }

    pub fn reset_session_timers(&mut self, now: MonotonicTime) {
        self.listening_since = now;
    }

    pub fn activate(&mut self, now: MonotonicTime) {
        self.active_since = now;
        let conditions = self.sessions.values_mut().filter_map(|session| session.condition.as_mut());
        conditions.for_each(BrokerCondition::forget_awaited_metadata);
    }

    /// Returns the time at which the broker's session expires, unless a heartbeat arrives first.
    pub fn expiry(&self, broker: &BrokerRegistration, session_timeout: Duration) -> MonotonicTime {
        let silent = self.silent_since(broker) + session_timeout;
        match self.session(broker).map(|session| session.connection) {
            None | Some(ConnectionState::Open) => silent,
            // If every broker has lost its connection, the fault is likely this voter's, and another is about to take over.
            Some(ConnectionState::Closed(_)) if self.has_lost_all_connections() => silent,
            Some(ConnectionState::Closed(at)) => silent.min(at + self.reconnect_grace(broker)),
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
        let millis = |since: MonotonicTime| highwater_metadata::millis(now - since);
        (now >= self.expiry(broker, session_timeout)).then(|| {
            match self.session(broker).map(|session| session.connection) {
                Some(ConnectionState::Gone(_)) => Reason::ProcessGone { broker: broker.id },
                Some(ConnectionState::Closed(at)) if now - at >= self.reconnect_grace(broker) => {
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

    pub fn condition(&self, broker: &BrokerRegistration) -> Option<&BrokerCondition> {
        self.session(broker)?.condition.as_ref()
    }

    /// Returns for how long the broker and this voter have not heard each other, while this voter could listen.
    pub fn unreached_for(&self, broker: &BrokerRegistration, now: MonotonicTime) -> Duration {
        now - self.session(broker).map_or(self.active_since, |it| it.last_round_trip).max(self.listening_since)
    }

    /// Returns which brokers reach this voter, if some of them have said for a while that `other` does not answer.
    pub fn reach_beside(
        &self,
        other: NodeId,
        session_timeout: impl Fn(NodeId) -> Duration,
        now: MonotonicTime,
    ) -> VoterReach {
        let mut reach = VoterReach::default();
        for (&(id, _), session) in &self.sessions {
            let timeout = session_timeout(id);
            if session.is_alive(timeout / 2, now) && !session.silent_voters.contains_key(&self.node_id) {
                reach.reaching.insert(id);
                if session.silent_voters.get(&other).is_some_and(|since| session.last_heartbeat - *since >= timeout / 4)
                {
                    reach.cut_off.insert(id);
                }
            }
        }
        if reach.cut_off.is_empty() { VoterReach::default() } else { reach }
    }

    /// Returns the highest level that the broker's registered process is known to support.
    pub fn feature_level(&self, broker: &BrokerRegistration) -> FeatureLevel {
        self.session(broker).map_or(FeatureLevel::INITIAL, |session| session.feature_level)
    }

    pub fn heard_since_activation(&self, broker: &BrokerRegistration) -> bool {
        self.last_heard(broker) >= Some(self.active_since)
    }

    /// Returns whether the broker sends heartbeats, shows no trouble, and has applied the record that fenced it, so that
    /// it no longer acts as a leader.
    pub fn is_ready(&self, broker: &BrokerRegistration, session_timeout: Duration, now: MonotonicTime) -> bool {
        self.session(broker).is_some_and(|session| {
            session.is_alive(session_timeout, now)
                && session.applied >= broker.since
                && session.condition.as_ref().is_none_or(|condition| condition.troubles().next().is_none())
        })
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

    fn has_lost_all_connections(&self) -> bool {
        self.sessions.values().all(|session| !matches!(session.connection, ConnectionState::Open))
    }

    fn reconnect_grace(&self, broker: &BrokerRegistration) -> Duration {
        match self.session(broker) {
            Some(session) if session.is_port_open => LONGEST_RECONNECT_GRACE,
            Some(session) => (RECONNECT_GRACE + session.connect_time * 2).min(LONGEST_RECONNECT_GRACE),
            None => RECONNECT_GRACE,
        }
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
            last_round_trip: now,
            silent_voters: BTreeMap::new(),
            connect_time: Duration::ZERO,
            is_port_open: false,
            condition: None,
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
