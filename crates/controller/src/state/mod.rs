//! The controller's state machine, which makes every decision. It holds no socket, file, lock or clock.
//!
//! A shell drives the [`ControllerState`] like this:
//!
//! 1. On every voter, all the time, it passes on heartbeats and other evidence of the brokers' health. So a voter that
//!    becomes active already knows who has been silent, and for how long.
//! 2. While the voter is active, it calls [`ControllerState::decide`] for each request, and [`ControllerState::poll`] after every event
//!    and at [`ControllerState::deadline`].
//! 3. It commits and applies the records of one call before it replies, and before it makes the next. If it cannot, it
//!    calls [`ControllerState::deactivate`].

mod access;
mod admin;
mod broker_condition;
mod broker_registry;
mod broker_requests;
mod builder;
mod cluster_health;
mod cluster_load;
mod feature_level;
mod grey_failures;
mod heartbeats;
mod moves;
mod placement;
mod quotas;
mod reassignment;
mod settings;
mod settings_changes;
mod succession;
#[cfg(test)]
mod tests;
mod topics;
mod transition;
mod unclean_recovery;
pub(crate) mod voter_change;

use std::sync::Arc;

use highwater_metadata::protocol::{Heartbeat, Reply, Request, RequestError, RequestErrorKind};
use highwater_metadata::settings::Settings;
use highwater_metadata::{
    ConfigMap, FeatureLevel, IncarnationId, MetadataImage, MonotonicTime, NodeId, Reason, Record, Suspicion, Timestamp,
};

use self::broker_registry::BrokerRegistry;
use self::builder::DecisionBuilder;
use self::cluster_health::ClusterHealth;
use self::cluster_load::ClusterLoad;
use self::feature_level::VoterLevels;
use self::grey_failures::GreyFailures;
use self::heartbeats::HeartbeatTracker;
pub use self::heartbeats::VoterReach;
use self::moves::ReplicaMover;
use self::settings::ControllerSettings;
use self::succession::Succession;
use self::unclean_recovery::UncleanRecoveries;

#[derive(Clone, Debug)]
pub struct ControllerStateConfig {
    pub node_id: NodeId,
    /// The id that the cluster gets, if it has none yet.
    pub cluster_id: String,
    /// The settings in this node's configuration.
    pub overrides: ConfigMap,
    /// Every voter, this one included.
    pub voters: Vec<NodeId>,
}

/// The result of a request. The reply may be sent only after the records are committed.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub records: Vec<Record>,
    pub reply: Reply,
}

pub struct ControllerState {
    node_id: NodeId,
    cluster_id: String,
    settings: Arc<ControllerSettings>,
    heartbeats: HeartbeatTracker,
    voter_levels: VoterLevels,
    active: Option<ActiveState>,
}

/// The state that only the active controller has. A new active controller rebuilds it, because brokers retry their
/// requests.
struct ActiveState {
    /// The term and the reason of this activation, until its record is written.
    pending_activation: Option<(u64, Reason)>,
    registry: BrokerRegistry,
    recoveries: UncleanRecoveries,
    /// This is counted when a partition is first placed.
    load: Option<ClusterLoad>,
    grey_failures: GreyFailures,
    succession: Succession,
    mover: ReplicaMover,
    /// The time of the last preferred leader election.
    rebalanced: MonotonicTime,
    deadline: Option<MonotonicTime>,
}

impl ControllerState {
    pub fn new(config: ControllerStateConfig, now: MonotonicTime) -> Self {
        let settings =
            Arc::new(ControllerSettings::new(Settings::default().with(&config.overrides), &MetadataImage::default()));
        let voter_levels = VoterLevels::new(config.voters.into_iter().filter(|&id| id != config.node_id));
        Self {
            node_id: config.node_id,
            cluster_id: config.cluster_id,
            settings,
            heartbeats: HeartbeatTracker::new(config.node_id, now),
            voter_levels,
            active: None,
        }
    }

    pub fn handle_heartbeat(&mut self, heartbeat: &Heartbeat, now: MonotonicTime) {
        self.heartbeats.handle_heartbeat(heartbeat, self.settings.session_timeout(heartbeat.id), now);
    }

    /// Records that a broker closed its last connection to this voter. The broker is fenced unless it reconnects at
    /// once.
    pub fn connection_closed(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) {
        self.heartbeats.connection_closed(id, incarnation, now);
    }

    /// Records whether the port of a disconnected broker holds connections open. While it does, the broker's process
    /// probably lives, and gets longer to reconnect.
    pub fn port_probed(&mut self, id: NodeId, incarnation: IncarnationId, is_open: bool, now: MonotonicTime) {
        self.heartbeats.port_probed(id, incarnation, is_open, now);
    }

    /// Records that a broker's process has ended. The broker is fenced at once.
    pub fn process_gone(&mut self, id: NodeId, incarnation: IncarnationId, now: MonotonicTime) {
        self.heartbeats.process_gone(id, incarnation, now);
    }

    /// Sets the controllers that get the Raft log, all of which must support a feature level before it is raised.
    pub fn set_voters(&mut self, voters: &[NodeId]) {
        self.voter_levels.set_voters(voters.iter().copied().filter(|&id| id != self.node_id));
    }

    /// Records the highest feature level that another voter supports. Returns whether it changed.
    pub fn voter_supports(&mut self, voter: NodeId, level: FeatureLevel) -> bool {
        self.voter_levels.set(voter, level)
    }

    /// Returns which brokers reach this voter, if some do not reach `leader`. The leader is to be told with
    /// [`Self::voter_reached_by`].
    pub fn reach_beside(&self, leader: NodeId, now: MonotonicTime) -> VoterReach {
        self.heartbeats.reach_beside(leader, |id| self.settings.session_timeout(id), now)
    }

    /// Records which brokers reach another voter.
    pub fn voter_reached_by(&mut self, voter: NodeId, reach: VoterReach, now: MonotonicTime) {
        if let Some(active) = &mut self.active {
            active.succession.handle_report(voter, reach, now);
        }
    }

    /// Returns the voter to which this controller must give way, and why. The shell asks before each poll, which would
    /// otherwise fence the brokers that do not reach this voter.
    pub fn successor(&self, image: &MetadataImage, now: MonotonicTime) -> Option<(NodeId, Reason)> {
        self.active.as_ref()?.succession.successor(self.node_id, self.health(image, now))
    }

    /// Returns the trouble that the heartbeats show, if this is the active controller.
    pub fn suspicions(&self, image: &MetadataImage, now: MonotonicTime) -> Vec<Suspicion> {
        if self.active.is_some() { self.health(image, now).suspicions() } else { Vec::new() }
    }

    /// Restarts every broker's session timeout, because this voter was itself isolated until now.
    pub fn reset_session_timers(&mut self, now: MonotonicTime) {
        self.heartbeats.reset_session_timers(now);
    }

    /// Makes this the active controller. The voter must lead the quorum, and must have applied every entry of earlier
    /// terms.
    pub fn activate(&mut self, term: u64, reason: Reason, now: MonotonicTime) {
        self.heartbeats.activate(now);
        self.active = Some(ActiveState {
            pending_activation: Some((term, reason)),
            registry: BrokerRegistry::default(),
            recoveries: UncleanRecoveries::default(),
            load: None,
            grey_failures: GreyFailures::default(),
            succession: Succession::default(),
            mover: ReplicaMover::default(),
            rebalanced: now,
            deadline: Some(now),
        });
    }

    pub fn deactivate(&mut self) {
        self.active = None;
        self.voter_levels.reset();
    }

    pub fn decide(&mut self, image: &MetadataImage, request: Request, now: MonotonicTime, wall: Timestamp) -> Decision {
        let decided = self.build_decision(image, now, wall, |builder, registry, _| match request {
            Request::ChangeVoters(_) => Err(refusal(RequestErrorKind::InvalidRequest, "Raft changes the voters")),
            Request::Register(registration) => registry.register(builder, registration),
            Request::Broker { id, epoch, request } => broker_requests::decide(builder, id, epoch, request),
            Request::Admin { request, validate_only: false } => admin::decide(builder, request),
            Request::Admin { request, validate_only: true } => admin::decide(&mut builder.dry_run(), request),
        });
        let inactive = || (Vec::new(), Err(refusal(RequestErrorKind::NotYet, "this controller is not the active one")));
        let (records, reply) = decided.unwrap_or_else(inactive);
        Decision { records, reply: reply.unwrap_or_else(Reply::Refused) }
    }

    /// Returns the records that are due, such as fencings and elections. If nothing is due, this looks only at the
    /// brokers and not at the partitions.
    pub fn poll(&mut self, image: &MetadataImage, now: MonotonicTime, wall: Timestamp) -> Vec<Record> {
        self.settings.refresh(image);
        let interval = self.settings.rebalance_interval;
        let Some(active) = &mut self.active else { return Vec::new() };
        let rebalance = interval.is_some_and(|interval| now >= active.rebalanced + interval);
        if rebalance {
            active.rebalanced = now;
        }
        let mut mover = std::mem::take(&mut active.mover);
        self.heartbeats.observe(image, now);
        let polled = self.build_decision(image, now, wall, |builder, registry, grey_failures| {
            registry.update_broker_states(builder);
            grey_failures.review(builder);
            broker_requests::hold_due_elections(builder);
            if rebalance {
                admin::restore_preferred_leaders(builder);
            }
            mover.review(builder);
        });
        if let Some(active) = &mut self.active {
            active.mover = mover;
        }
        polled.map(|(records, ())| records).unwrap_or_default()
    }

    /// Returns the time of the next poll, if no event comes first. [`Self::poll`] and [`Self::decide`] update it.
    pub fn deadline(&self) -> Option<MonotonicTime> {
        let active = self.active.as_ref()?;
        active.deadline.into_iter().chain(active.mover.deadline()).min()
    }

    fn health<'a>(&'a self, image: &'a MetadataImage, now: MonotonicTime) -> ClusterHealth<'a> {
        ClusterHealth { image, heartbeats: &self.heartbeats, settings: &self.settings, now }
    }

    fn build_decision<T>(
        &mut self,
        image: &MetadataImage,
        now: MonotonicTime,
        wall: Timestamp,
        work: impl FnOnce(&mut DecisionBuilder<'_>, &mut BrokerRegistry, &mut GreyFailures) -> T,
    ) -> Option<(Vec<Record>, T)> {
        let active = self.active.as_mut()?;
        self.settings.refresh(image);
        // Otherwise the counts would keep the topics of an old image in memory.
        active.load.iter_mut().for_each(|load| load.refresh(image));
        let ActiveState { recoveries, load, .. } = active;
        let mut builder =
            DecisionBuilder::new(image, self.settings.clone(), &self.heartbeats, recoveries, load, now, wall);
        if let Some((term, reason)) = active.pending_activation.take() {
            if image.cluster_id.is_none() {
                builder.push(Record::ClusterCreated { cluster_id: self.cluster_id.clone() });
            }
            builder.push(Record::ControllerChanged { id: self.node_id, term, reason });
            // The previous controller may have had other settings.
            builder.apply_settings(None);
        }
        let result = work(&mut builder, &mut active.registry, &mut active.grey_failures);
        if !active.registry.has_deferred_registrations() {
            feature_level::raise_if_supported(&mut builder, &self.voter_levels);
        }
        let fencing = active.registry.deadline(&builder);
        let rebalancing = builder.settings.rebalance_interval.map(|interval| active.rebalanced + interval);
        let records = builder.into_records();
        let deadlines = [fencing, rebalancing, active.recoveries.deadline(), active.grey_failures.deadline()];
        active.deadline = deadlines.into_iter().flatten().min();
        for record in &records {
            if let Record::BrokerRegistered { id, incarnation, .. } = record {
                self.heartbeats.registered(*id, *incarnation, now);
            }
        }
        Some((records, result))
    }
}

fn refusal(kind: RequestErrorKind, message: impl Into<String>) -> RequestError {
    RequestError { kind, message: message.into() }
}
