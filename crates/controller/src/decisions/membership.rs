//! Registering, fencing and unfencing brokers.

use std::collections::{BTreeMap, VecDeque};

use highwater_metadata::protocol::{Refusal, RefusalKind, Registration, Reply};
use highwater_metadata::{Broker, BrokerEpoch, BrokerState, IncarnationId, Moment, NodeId, Reason, Record};

use super::draft::Draft;
use super::health::RECONNECT_GRACE;
use super::policy::latest_epoch;
use super::transition::Trigger;
use super::{reassignment, refusal};

/// How many replaced processes, and how many that wait for another's id, are remembered.
const REMEMBERED: usize = 256;

#[derive(Default)]
pub struct Membership {
    /// Registrations that wait until it is known who else is dead.
    held: BTreeMap<NodeId, Registration>,
    /// Processes that want the id of one that may be alive, and since when.
    claims: VecDeque<(IncarnationId, Moment)>,
    /// Processes whose registration was replaced. A request of theirs that is still under way must not undo that.
    replaced: VecDeque<IncarnationId>,
}

impl Membership {
    pub fn register(&mut self, draft: &mut Draft<'_>, registration: Registration) -> Result<Reply, Refusal> {
        let (id, incarnation) = (registration.id, registration.incarnation);
        if let (Some(theirs), Some(ours)) = (&registration.cluster_id, &draft.image().cluster_id)
            && theirs != ours
        {
            let message = format!(
                "broker {id} belongs to cluster {theirs:?}, and these controllers to cluster {ours:?}; \
                 correct the cluster id, controller.quorum.voters or log.dirs"
            );
            return Err(refusal(RefusalKind::OtherCluster, message));
        }
        let (supported, level) = (registration.feature_level, draft.image().feature_level);
        if supported < level {
            let message = format!(
                "broker {id} supports feature levels up to {supported}, and this cluster is at level {level}; \
                 run a later release"
            );
            return Err(refusal(RefusalKind::InvalidRequest, message));
        }
        let registered = |draft: &Draft<'_>| {
            let broker = draft.image().brokers.get(&id).filter(|broker| broker.incarnation == incarnation)?;
            Some(Reply::Registered(broker.epoch))
        };
        if let Some(reply) = registered(draft) {
            return Ok(reply);
        }
        if let Some(current) = draft.image().brokers.get(&id) {
            self.check_succession(draft, current, &registration)?;
        }
        self.held.insert(id, registration);
        self.review(draft);
        registered(draft).ok_or_else(|| {
            refusal(RefusalKind::NotYet, "the controller has just become active, and waits to learn who else is alive")
        })
    }

    /// Makes every change to the brokers that is due, and to their partitions, in one step.
    ///
    /// Replicas that leave an ISR together all remain candidates. If they left one by one, the first would be dropped
    /// while the ISR still met its minimum, and a dead broker could end up as the only candidate.
    pub fn review(&mut self, draft: &mut Draft<'_>) {
        let holding = self.is_holding(draft);
        let mut records = Vec::new();
        for broker in draft.image().brokers.values().filter(|broker| !self.held.contains_key(&broker.id)) {
            let (id, session) = (broker.id, draft.policy.session(broker.id));
            if broker.state == BrokerState::Fenced {
                if draft.health.is_ready(broker, session, draft.now) {
                    let reason = Reason::Ready { broker: id };
                    records.push(Record::BrokerChanged { id, state: BrokerState::Active, reason });
                }
            } else if let Some(reason) = draft.health.death(broker, session, draft.now).filter(|_| !holding) {
                records.push(Record::BrokerChanged { id, state: BrokerState::Fenced, reason });
            }
        }
        let mut epoch = latest_epoch(draft.image());
        for (id, registration) in self.held.extract_if(.., |_, it| !holding || !must_wait(draft, it)) {
            let previous = draft.image().brokers.get(&id);
            if let Some(previous) = previous {
                remember(&mut self.replaced, previous.incarnation);
            }
            epoch = BrokerEpoch(epoch.0 + 1);
            let reason = reason_for(&registration, previous.map(|broker| &**broker));
            let Registration { incarnation, storage, profile, .. } = registration;
            records.push(Record::BrokerRegistered { id, epoch, incarnation, storage, profile, reason });
        }
        if !records.is_empty() {
            change_brokers(draft, records);
        }
    }

    pub fn has_held_registrations(&self) -> bool {
        !self.held.is_empty()
    }

    /// When the next broker will count as dead.
    pub fn deadline(&self, draft: &Draft<'_>) -> Option<Moment> {
        let holding = self.is_holding(draft);
        let unfenced = draft.image().brokers.values().filter(|broker| broker.state != BrokerState::Fenced);
        let expiries = unfenced.map(|broker| draft.health.expiry(broker, draft.policy.session(broker.id)));
        expiries.filter(|expiry| !holding || *expiry > draft.now).min()
    }

    /// Whether a registration waits for a broker that this controller has neither heard nor given up on.
    fn is_holding(&self, draft: &Draft<'_>) -> bool {
        self.held.values().any(|registration| must_wait(draft, registration))
            && draft.image().brokers.values().any(|broker| {
                broker.state == BrokerState::Active
                    && !self.held.contains_key(&broker.id)
                    && !draft.health.heard_since_activation(broker)
                    && draft.now < draft.health.expiry(broker, draft.policy.session(broker.id))
            })
    }

    /// Checks that the process which has the id is gone.
    fn check_succession(&mut self, draft: &Draft<'_>, current: &Broker, new: &Registration) -> Result<(), Refusal> {
        let id = current.id;
        let duplicate = || {
            let message = format!("another live process is registered as broker {id}; stop it, or change node.id");
            Err(refusal(RefusalKind::DuplicateBroker, message))
        };
        if self.replaced.contains(&new.incarnation) {
            return duplicate();
        }
        let last_heard = draft.health.last_heard(current);
        // A data directory is locked, so whoever had it before has ended.
        if new.storage == current.storage
            || (current.state == BrokerState::Fenced && last_heard.is_none())
            || draft.health.death(current, draft.policy.session(id), draft.now).is_some()
        {
            return Ok(());
        }
        match self.claims.iter().find(|(claimant, _)| *claimant == new.incarnation) {
            // The margin is for a heartbeat that was under way when its sender died.
            Some((_, since)) if last_heard > Some(*since + RECONNECT_GRACE) => return duplicate(),
            Some(_) => {}
            None => remember(&mut self.claims, (new.incarnation, draft.now)),
        }
        Err(refusal(RefusalKind::NotYet, format!("the process that is registered as broker {id} may still be alive")))
    }
}

/// Adds records that change brokers, and then draws the consequences for their partitions.
pub fn change_brokers(draft: &mut Draft<'_>, records: Vec<Record>) {
    let topic_defaults = draft.policy.topic_defaults();
    let mut reasons = Vec::new();
    for record in records {
        if let Record::BrokerChanged { reason, .. } | Record::BrokerRegistered { reason, .. } = &record {
            reasons.push(reason.clone());
        }
        draft.push(record);
    }
    let (arrived, left): (Vec<_>, Vec<_>) = reasons.iter().partition(|reason| matches!(reason, Reason::Ready { .. }));
    let brokers = |reasons: Vec<&Reason>| reasons.into_iter().filter_map(Reason::broker).collect::<Vec<_>>();
    let (arrived, left) = (brokers(arrived), brokers(left));
    draft.change_all(None, &Trigger::because(&reasons), |partition, _| {
        let wants_leader = partition.leader.is_none_or(|leader| partition.fault(leader).is_some());
        partition.replicas.iter().any(|id| left.contains(id) || (wants_leader && arrived.contains(id)))
    });
    if draft.policy.topic_defaults() != topic_defaults {
        draft.apply_settings(None);
    }
    if !arrived.is_empty() {
        reassignment::grow_offsets_topic(draft);
    }
}

/// Whether the registration can cost a replica its place in an ISR or an eligible set.
fn must_wait(draft: &Draft<'_>, registration: &Registration) -> bool {
    draft.image().brokers.get(&registration.id).is_some_and(|previous| {
        previous.state == BrokerState::Active
            || !matches!(reason_for(registration, Some(previous)), Reason::RestartedCleanly { .. })
    })
}

fn reason_for(registration: &Registration, previous: Option<&Broker>) -> Reason {
    let broker = registration.id;
    match previous {
        None => Reason::Joined { broker },
        Some(previous) if previous.storage != registration.storage => Reason::NewStorage { broker },
        Some(previous) if registration.stopped_cleanly == Some(previous.epoch) => Reason::RestartedCleanly { broker },
        Some(_) => Reason::RestartedUncleanly { broker },
    }
}

fn remember<T>(memory: &mut VecDeque<T>, item: T) {
    if memory.len() == REMEMBERED {
        memory.pop_front();
    }
    memory.push_back(item);
}
