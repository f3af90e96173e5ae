//! Passes broker heartbeats to the controller's state. Every voter does this, whether it leads or not.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_env::{Env, Host};
use highwater_metadata::protocol::{Heartbeat, QuorumMember};
use highwater_metadata::settings::Settings;
use highwater_metadata::{
    BrokerRegistration, FeatureLevel, IncarnationId, MetadataOffset, MonotonicTime, NodeId, Timestamp, Voters,
};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::state::{ControllerState, ControllerStateConfig, VoterReach};

pub(crate) struct HeartbeatReceiver {
    /// This holds a permit when the state has changed since it was last polled.
    pub changed: Notify,
    env: Env,
    isolation: Duration,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PortState {
    Refusing,
    /// It takes connections and keeps them, which a proxy in front of a dead process does not.
    Open,
    Unknown,
}

struct State {
    controller_state: ControllerState,
    /// The processes that have a heartbeat stream open.
    processes: BTreeMap<(NodeId, IncarnationId), HeartbeatStreams>,
    last_message: MonotonicTime,
    /// The broker in this process, whose heartbeats do not prove that this voter can reach the other voters.
    local: Option<NodeId>,
}

#[derive(Default)]
struct HeartbeatStreams {
    open: usize,
    applied: MetadataOffset,
    heard: MonotonicTime,
}

impl HeartbeatReceiver {
    pub fn new(directory: &DataDirectory, settings: &Settings, voters: &Voters, isolation: Duration, env: Env) -> Self {
        let config = ControllerStateConfig {
            node_id: directory.node_id(),
            cluster_id: directory.cluster_id().unwrap_or_else(|| random_id(&env)),
            overrides: settings.for_controller(),
            voters: voters.keys().copied().collect(),
        };
        let now = env.clock.now();
        let state = State {
            controller_state: ControllerState::new(config, now),
            processes: BTreeMap::new(),
            last_message: now,
            local: (voters.len() > 1).then(|| directory.node_id()),
        };
        Self { changed: Notify::new(), env, isolation, state: Mutex::new(state) }
    }

    /// Sets the controllers that get the Raft log. `own` is this one.
    pub fn set_voters(&self, own: NodeId, voters: &[NodeId]) {
        let (mut state, _) = self.state();
        state.local = (voters.len() > 1).then_some(own);
        state.controller_state.set_voters(voters);
        self.changed.notify_one();
    }

    pub fn on_voter_message(&self) {
        let (mut state, now) = self.state();
        state.last_message = now;
    }

    pub fn voter_supports(&self, voter: NodeId, level: FeatureLevel) {
        if self.state().0.controller_state.voter_supports(voter, level) {
            self.changed.notify_one();
        }
    }

    /// Restarts the brokers' session timeouts. This voter is not in a working quorum, so it may be the one that is
    /// isolated.
    pub fn reset_session_timers(&self) {
        let (mut state, now) = self.state();
        state.controller_state.reset_session_timers(now);
    }

    /// Records a heartbeat. `first` means that it opens a stream, which [`on_stream_closed`](Self::on_stream_closed)
    /// must close.
    pub fn handle_heartbeat(&self, heartbeat: &Heartbeat, first: bool) {
        let (mut state, now) = self.state();
        if state.local != Some(heartbeat.id) {
            state.last_message = now;
        }
        let streams = state.processes.entry((heartbeat.id, heartbeat.incarnation)).or_default();
        *streams = HeartbeatStreams { open: streams.open + usize::from(first), applied: heartbeat.applied, heard: now };
        state.controller_state.handle_heartbeat(heartbeat, now);
        self.changed.notify_one();
    }

    /// Records the end of a stream. Returns whether the broker has closed its last stream.
    pub fn on_stream_closed(&self, id: NodeId, incarnation: IncarnationId, by_broker: bool) -> bool {
        let (mut state, now) = self.state();
        let Some(streams) = state.processes.get_mut(&(id, incarnation)) else { return false };
        streams.open -= 1;
        if streams.open > 0 {
            return false;
        }
        state.processes.remove(&(id, incarnation));
        if by_broker {
            state.controller_state.connection_closed(id, incarnation, now);
            self.changed.notify_one();
        }
        by_broker
    }

    /// Records what a probe found at the port of a disconnected broker. Returns whether the broker is still away.
    pub fn on_port_probed(&self, id: NodeId, incarnation: IncarnationId, port: PortState) -> bool {
        let (mut state, now) = self.state();
        if state.processes.contains_key(&(id, incarnation)) {
            return false;
        }
        match port {
            PortState::Refusing => state.controller_state.process_gone(id, incarnation, now),
            _ => state.controller_state.port_probed(id, incarnation, port == PortState::Open, now),
        }
        self.changed.notify_one();
        true
    }

    pub fn reach_beside(&self, leader: NodeId) -> VoterReach {
        let (state, now) = self.state();
        state.controller_state.reach_beside(leader, now)
    }

    pub fn voter_reached_by(&self, voter: NodeId, reach: VoterReach) {
        let (mut state, now) = self.state();
        if !reach.cut_off.is_empty() {
            self.changed.notify_one();
        }
        state.controller_state.voter_reached_by(voter, reach, now);
    }

    pub fn describe(&self, broker: &BrokerRegistration) -> Option<QuorumMember> {
        let (state, now) = self.state();
        let streams = state.processes.get(&(broker.id, broker.incarnation))?;
        Some(QuorumMember {
            id: broker.id,
            position: Some(streams.applied),
            last_heard: Some(ago(&self.env, now - streams.heard)),
            storage: Some(broker.storage),
            address: None,
        })
    }

    pub fn controller_state(&self) -> (MappedMutexGuard<'_, ControllerState>, MonotonicTime) {
        let (state, now) = self.state();
        (MutexGuard::map(state, |state| &mut state.controller_state), now)
    }

    fn state(&self) -> (MutexGuard<'_, State>, MonotonicTime) {
        let mut state = self.state.lock();
        let now = self.env.clock.now();
        if now - state.last_message > self.isolation {
            state.controller_state.reset_session_timers(now);
        }
        (state, now)
    }
}

/// Returns an id in the format of Kafka's cluster ids: a UUID in URL-safe base64 that does not start with a dash.
pub(crate) fn random_id(host: &Host) -> String {
    use base64::Engine;
    loop {
        let id = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(host.random.uuid());
        if !id.starts_with('-') {
            return id;
        }
    }
}

/// Returns the wall-clock time `duration` ago.
pub(crate) fn ago(host: &Host, duration: Duration) -> Timestamp {
    let millis = i64::try_from(duration.as_millis()).unwrap_or(i64::MAX);
    Timestamp(host.wall_clock().0.saturating_sub(millis).max(0))
}
