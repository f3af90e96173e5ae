//! Everything that the controller decides. It holds no socket, file, lock or clock.
//!
//! A shell drives the [`Decider`] like this:
//!
//! 1. On every voter, all the time, it passes on heartbeats and other evidence of the brokers' health. So a voter that
//!    becomes active already knows who has been silent, and for how long.
//! 2. While the voter is active, it calls [`Decider::decide`] for each request, and [`Decider::poll`] after every event
//!    and at [`Decider::deadline`].
//! 3. It commits and applies the records of one call before it replies, and before it makes the next. If it cannot, it
//!    calls [`Decider::deactivate`].

mod access;
mod admin;
mod brokers;
mod draft;
mod feature_level;
mod health;
mod inquiries;
mod membership;
mod placement;
mod policy;
mod reassignment;
#[cfg(test)]
mod tests;
mod topics;
mod transition;

use std::sync::Arc;

use highwater_metadata::protocol::{Heartbeat, Refusal, RefusalKind, Reply, Request};
use highwater_metadata::settings::Settings;
use highwater_metadata::{FeatureLevel, Image, IncarnationId, Moment, NodeId, Overrides, Reason, Record, Timestamp};

use self::draft::Draft;
use self::feature_level::VoterLevels;
use self::health::Health;
use self::inquiries::Inquiries;
use self::membership::Membership;
use self::policy::Policy;

#[derive(Clone, Debug)]
pub struct DeciderConfig {
    pub node_id: NodeId,
    /// The id that the cluster gets, if it has none yet.
    pub cluster_id: String,
    /// The settings in this node's configuration.
    pub overrides: Overrides,
    /// Every voter, this one included.
    pub voters: Vec<NodeId>,
}

/// The reply counts once the records are committed.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub records: Vec<Record>,
    pub reply: Reply,
}

pub struct Decider {
    node_id: NodeId,
    cluster_id: String,
    policy: Arc<Policy>,
    health: Health,
    voter_levels: VoterLevels,
    office: Option<Office>,
}

/// What only the active controller keeps. A successor does without it, because brokers repeat themselves.
struct Office {
    /// The term and the reason, until they are on record.
    inauguration: Option<(u64, Reason)>,
    membership: Membership,
    inquiries: Inquiries,
    /// When preferred leaders were last restored.
    rebalanced: Moment,
    deadline: Option<Moment>,
}

impl Decider {
    pub fn new(config: DeciderConfig, now: Moment) -> Self {
        let policy = Arc::new(Policy::new(Settings::default().with(&config.overrides), &Image::default()));
        let voter_levels = VoterLevels::new(config.voters.into_iter().filter(|&id| id != config.node_id));
        Self {
            node_id: config.node_id,
            cluster_id: config.cluster_id,
            policy,
            health: Health::new(now),
            voter_levels,
            office: None,
        }
    }

    pub fn heard(&mut self, heartbeat: Heartbeat, now: Moment) {
        self.health.heard(heartbeat, now);
    }

    /// The broker's side closed its last connection to this voter. It is fenced unless it comes straight back.
    pub fn connection_closed(&mut self, id: NodeId, incarnation: IncarnationId, now: Moment) {
        self.health.connection_closed(id, incarnation, now);
    }

    /// The broker's process has ended. It is fenced at once.
    pub fn process_gone(&mut self, id: NodeId, incarnation: IncarnationId, now: Moment) {
        self.health.process_gone(id, incarnation, now);
    }

    /// Another voter has named the highest feature level that it supports. Returns whether that is news.
    pub fn voter_supports(&mut self, voter: NodeId, level: FeatureLevel) -> bool {
        self.voter_levels.set(voter, level)
    }

    /// This voter was itself out of reach until now, so nobody's silence so far counts.
    pub fn cut_off(&mut self, now: Moment) {
        self.health.cut_off(now);
    }

    /// This voter leads the quorum, and has applied every entry of earlier terms.
    pub fn activate(&mut self, term: u64, reason: Reason, now: Moment) {
        self.health.activate(now);
        self.office = Some(Office {
            inauguration: Some((term, reason)),
            membership: Membership::default(),
            inquiries: Inquiries::default(),
            rebalanced: now,
            deadline: Some(now),
        });
    }

    pub fn deactivate(&mut self) {
        self.office = None;
        self.voter_levels.forget();
    }

    pub fn decide(&mut self, image: &Image, request: Request, now: Moment, wall: Timestamp) -> Decision {
        let decided = self.draft(image, now, wall, |draft, membership| match request {
            Request::Register(registration) => membership.register(draft, registration),
            Request::Broker { id, epoch, request } => brokers::decide(draft, id, epoch, request),
            Request::Admin { request, validate_only: false } => admin::decide(draft, request),
            Request::Admin { request, validate_only: true } => admin::decide(&mut draft.rehearsal(), request),
        });
        let inactive = || (Vec::new(), Err(refusal(RefusalKind::NotYet, "this controller is not the active one")));
        let (records, reply) = decided.unwrap_or_else(inactive);
        Decision { records, reply: reply.unwrap_or_else(Reply::Refused) }
    }

    /// What has become due. Unless something has, this looks at the brokers only.
    pub fn poll(&mut self, image: &Image, now: Moment, wall: Timestamp) -> Vec<Record> {
        self.policy.refresh(image);
        let interval = self.policy.rebalance_interval;
        let Some(office) = &mut self.office else { return Vec::new() };
        let rebalance = interval.is_some_and(|interval| now >= office.rebalanced + interval);
        if rebalance {
            office.rebalanced = now;
        }
        let polled = self.draft(image, now, wall, |draft, membership| {
            membership.review(draft);
            brokers::end_waits(draft);
            if rebalance {
                admin::restore_preferred_leaders(draft);
            }
        });
        polled.map(|(records, ())| records).unwrap_or_default()
    }

    /// When to poll next, if nothing else happens. It is set by [`Self::poll`] and [`Self::decide`].
    pub fn deadline(&self) -> Option<Moment> {
        self.office.as_ref()?.deadline
    }

    fn draft<T>(
        &mut self,
        image: &Image,
        now: Moment,
        wall: Timestamp,
        work: impl FnOnce(&mut Draft<'_>, &mut Membership) -> T,
    ) -> Option<(Vec<Record>, T)> {
        let office = self.office.as_mut()?;
        self.policy.refresh(image);
        let mut draft = Draft::new(image, self.policy.clone(), &self.health, &mut office.inquiries, now, wall);
        if let Some((term, reason)) = office.inauguration.take() {
            if image.cluster_id.is_none() {
                draft.push(Record::ClusterCreated { cluster_id: self.cluster_id.clone() });
            }
            draft.push(Record::ControllerChanged { id: self.node_id, term, reason });
            // Its predecessor may have been configured otherwise.
            draft.apply_settings(None);
        }
        let result = work(&mut draft, &mut office.membership);
        if !office.membership.has_held_registrations() {
            feature_level::raise_if_supported(&mut draft, &self.voter_levels);
        }
        let fencing = office.membership.deadline(&draft);
        let rebalancing = draft.policy.rebalance_interval.map(|interval| office.rebalanced + interval);
        let records = draft.into_records();
        office.deadline = [fencing, rebalancing, office.inquiries.deadline()].into_iter().flatten().min();
        for record in &records {
            if let Record::BrokerRegistered { id, incarnation, .. } = record {
                self.health.registered(*id, *incarnation, now);
            }
        }
        Some((records, result))
    }
}

fn refusal(kind: RefusalKind, message: impl Into<String>) -> Refusal {
    Refusal { kind, message: message.into() }
}
