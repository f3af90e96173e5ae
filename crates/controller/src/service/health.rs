//! Feeds the decider with what this voter hears of the brokers. Every voter does so, whether it leads or not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::directory::DataDirectory;
use highwater_metadata::protocol::{Heartbeat, QuorumMember};
use highwater_metadata::settings::Settings;
use highwater_metadata::{AwakeClock, Broker, FeatureLevel, IncarnationId, Moment, NodeId, Position, Voters};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;
use uuid::Uuid;

use crate::context::ago;
use crate::decisions::{Decider, DeciderConfig};

pub(crate) struct Health {
    /// Holds a permit when the decider has learnt something since it was last polled.
    pub(super) news: Notify,
    clock: Arc<AwakeClock>,
    /// The broker in this process, if hearing it does not show that this voter has a network.
    local: Option<NodeId>,
    isolation: Duration,
    state: Mutex<State>,
}

struct State {
    decider: Decider,
    /// The processes that have a heartbeat stream open.
    attending: BTreeMap<(NodeId, IncarnationId), Attendee>,
    heard_anyone: Moment,
}

#[derive(Default)]
struct Attendee {
    streams: usize,
    applied: Position,
    heard: Moment,
}

impl Health {
    pub fn new(
        directory: &DataDirectory,
        settings: &Settings,
        voters: &Voters,
        isolation: Duration,
        clock: Arc<AwakeClock>,
    ) -> Self {
        let config = DeciderConfig {
            node_id: directory.node_id(),
            cluster_id: directory.cluster_id().unwrap_or_else(random_id),
            overrides: settings.for_controller(),
            voters: voters.keys().copied().collect(),
        };
        let now = clock.now();
        let state = State { decider: Decider::new(config, now), attending: BTreeMap::new(), heard_anyone: now };
        Self {
            news: Notify::new(),
            clock,
            local: (voters.len() > 1).then(|| directory.node_id()),
            isolation,
            state: Mutex::new(state),
        }
    }

    pub fn heard_voter(&self) {
        let (mut state, now) = self.state();
        state.heard_anyone = now;
    }

    pub fn voter_supports(&self, voter: NodeId, level: FeatureLevel) {
        if self.state().0.decider.voter_supports(voter, level) {
            self.news.notify_one();
        }
    }

    /// This voter is not part of a working quorum, so the silence that it hears may be its own.
    pub fn cut_off(&self) {
        let (mut state, now) = self.state();
        state.decider.cut_off(now);
    }

    /// `first` says that the heartbeat opens a stream, which [`ended`](Self::ended) must close.
    pub(super) fn heard(&self, heartbeat: Heartbeat, first: bool) {
        let (mut state, now) = self.state();
        if self.local != Some(heartbeat.id) {
            state.heard_anyone = now;
        }
        let attendee = state.attending.entry((heartbeat.id, heartbeat.incarnation)).or_default();
        *attendee = Attendee { streams: attendee.streams + usize::from(first), applied: heartbeat.applied, heard: now };
        state.decider.heard(heartbeat, now);
        self.news.notify_one();
    }

    /// Returns whether the broker has thereby hung up: it has closed its last stream.
    pub(super) fn ended(&self, id: NodeId, incarnation: IncarnationId, by_broker: bool) -> bool {
        let (mut state, now) = self.state();
        let Some(attendee) = state.attending.get_mut(&(id, incarnation)) else { return false };
        attendee.streams -= 1;
        if attendee.streams > 0 {
            return false;
        }
        state.attending.remove(&(id, incarnation));
        if by_broker {
            state.decider.connection_closed(id, incarnation, now);
            self.news.notify_one();
        }
        by_broker
    }

    /// The port of a broker that has hung up refuses connections.
    pub(super) fn deserted(&self, id: NodeId, incarnation: IncarnationId) {
        let (mut state, now) = self.state();
        if !state.attending.contains_key(&(id, incarnation)) {
            state.decider.process_gone(id, incarnation, now);
            self.news.notify_one();
        }
    }

    pub(super) fn describe(&self, broker: &Broker) -> Option<QuorumMember> {
        let (state, now) = self.state();
        let attendee = state.attending.get(&(broker.id, broker.incarnation))?;
        Some(QuorumMember {
            id: broker.id,
            position: Some(attendee.applied),
            last_heard: Some(ago(now - attendee.heard)),
        })
    }

    pub(super) fn decider(&self) -> (MappedMutexGuard<'_, Decider>, Moment) {
        let (state, now) = self.state();
        (MutexGuard::map(state, |state| &mut state.decider), now)
    }

    fn state(&self) -> (MutexGuard<'_, State>, Moment) {
        let (mut state, now) = (self.state.lock(), self.clock.now());
        if now - state.heard_anyone > self.isolation {
            state.decider.cut_off(now);
        }
        (state, now)
    }
}

/// In the form of Kafka's cluster ids: a UUID in URL-safe base64, which must not look like a command-line option.
pub(super) fn random_id() -> String {
    use base64::Engine;
    loop {
        let id = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(Uuid::new_v4());
        if !id.starts_with('-') {
            return id;
        }
    }
}
