//! Registers, fences and unfences brokers.

use std::collections::{BTreeMap, VecDeque};

use highwater_metadata::protocol::{RegistrationRequest, Reply, RequestError, RequestErrorKind};
use highwater_metadata::settings::keys;
use highwater_metadata::{
    BrokerEpoch, BrokerInfo, BrokerRegistration, BrokerState, IncarnationId, MetadataImage, MonotonicTime, NodeId,
    Reason, Record,
};

use super::builder::DecisionBuilder;
use super::heartbeats::RECONNECT_GRACE;
use super::transition::ChangeRequest;
use super::{reassignment, refusal};

/// The number of replaced processes, and of duplicate registrations, that are remembered.
const REMEMBERED: usize = 256;

#[derive(Default)]
pub struct BrokerRegistry {
    /// Registrations that are deferred until the controller knows which other brokers are dead.
    deferred: BTreeMap<NodeId, RegistrationRequest>,
    /// Processes that want the id of a broker that may still be alive, with the time of their first attempt.
    duplicates: VecDeque<(IncarnationId, MonotonicTime)>,
    /// Processes whose registration was replaced. A delayed request from one of them must not undo that.
    replaced: VecDeque<IncarnationId>,
}

impl BrokerRegistry {
    pub fn register(
        &mut self,
        builder: &mut DecisionBuilder<'_>,
        registration: RegistrationRequest,
    ) -> Result<Reply, RequestError> {
        let id = registration.id;
        let incarnation = registration.incarnation;
        if let (Some(theirs), Some(ours)) = (&registration.cluster_id, &builder.image().cluster_id)
            && theirs != ours
        {
            let message = format!(
                "broker {id} belongs to cluster {theirs:?}, and these controllers to cluster {ours:?}; \
                 correct the cluster id, controller.quorum.voters or log.dirs"
            );
            return Err(refusal(RequestErrorKind::OtherCluster, message));
        }
        check_chroot(builder.image(), &registration)?;
        let supported = registration.feature_level;
        let level = builder.image().feature_level;
        if supported < level {
            let message = format!(
                "broker {id} supports feature levels up to {supported}, and this cluster is at level {level}; \
                 run a later release"
            );
            return Err(refusal(RequestErrorKind::InvalidRequest, message));
        }
        let registered = |builder: &DecisionBuilder<'_>| {
            let broker = builder.image().brokers.get(&id).filter(|broker| broker.incarnation == incarnation)?;
            Some(Reply::Registered(broker.epoch))
        };
        if let Some(reply) = registered(builder) {
            return Ok(reply);
        }
        if let Some(current) = builder.image().brokers.get(&id) {
            self.check_duplicate_registration(builder, current, &registration)?;
        }
        self.deferred.insert(id, registration);
        self.update_broker_states(builder);
        registered(builder).ok_or_else(|| {
            refusal(
                RequestErrorKind::NotYet,
                "the controller has just become active, and waits to learn who else is alive",
            )
        })
    }

    /// Applies all due registrations, fencings and unfencings, and their partition changes, in one step.
    ///
    /// Replicas that leave an ISR together all stay eligible. If they left one by one, the first would be dropped while
    /// the ISR still met its minimum, and a dead broker could end up as the only eligible replica.
    pub fn update_broker_states(&mut self, builder: &mut DecisionBuilder<'_>) {
        let deferring = self.is_deferring(builder);
        let mut records = Vec::new();
        for broker in builder.image().brokers.values().filter(|broker| !self.deferred.contains_key(&broker.id)) {
            let id = broker.id;
            let session_timeout = builder.settings.session_timeout(broker.id);
            if broker.state == BrokerState::Fenced {
                if builder.heartbeats.is_ready(broker, session_timeout, builder.now) {
                    let reason = Reason::Ready { broker: id };
                    records.push(Record::BrokerChanged { id, state: BrokerState::Active, reason });
                }
            } else if !deferring {
                let expired = builder.heartbeats.fence_reason(broker, session_timeout, builder.now);
                if let Some(reason) = expired.or_else(|| builder.health().fence_reason(id)) {
                    records.push(Record::BrokerChanged { id, state: BrokerState::Fenced, reason });
                }
            }
        }
        let mut epoch = builder.image().latest_broker_epoch();
        for (id, registration) in self.deferred.extract_if(.., |_, it| !deferring || !must_wait(builder, it)) {
            let previous = builder.image().brokers.get(&id);
            if let Some(previous) = previous {
                remember(&mut self.replaced, previous.incarnation);
            }
            epoch = BrokerEpoch(epoch.0 + 1);
            let reason = reason_for(&registration, previous.map(|broker| &**broker));
            let RegistrationRequest { incarnation, storage, profile, .. } = registration;
            records.push(Record::BrokerRegistered { id, epoch, incarnation, storage, profile, reason });
        }
        if !records.is_empty() {
            change_brokers(builder, records);
        }
    }

    pub fn has_deferred_registrations(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Returns the time at which the next broker session expires.
    pub fn deadline(&self, builder: &DecisionBuilder<'_>) -> Option<MonotonicTime> {
        let deferring = self.is_deferring(builder);
        let unfenced = builder.image().brokers.values().filter(|broker| broker.state != BrokerState::Fenced);
        let expiries =
            unfenced.map(|broker| builder.heartbeats.expiry(broker, builder.settings.session_timeout(broker.id)));
        expiries.filter(|expiry| !deferring || *expiry > builder.now).min()
    }

    /// Returns whether a registration must wait for a broker that this controller has not heard from, and whose session
    /// has not expired.
    fn is_deferring(&self, builder: &DecisionBuilder<'_>) -> bool {
        self.deferred.values().any(|registration| must_wait(builder, registration))
            && builder.image().brokers.values().any(|broker| {
                broker.state == BrokerState::Active
                    && !self.deferred.contains_key(&broker.id)
                    && !builder.heartbeats.heard_since_activation(broker)
                    && builder.now < builder.heartbeats.expiry(broker, builder.settings.session_timeout(broker.id))
            })
    }

    /// Checks that the process which is registered with this id is gone.
    fn check_duplicate_registration(
        &mut self,
        builder: &DecisionBuilder<'_>,
        current: &BrokerRegistration,
        new: &RegistrationRequest,
    ) -> Result<(), RequestError> {
        let id = current.id;
        let duplicate = || {
            let message = format!("another live process is registered as broker {id}; stop it, or change node.id");
            Err(refusal(RequestErrorKind::DuplicateBroker, message))
        };
        if self.replaced.contains(&new.incarnation) {
            return duplicate();
        }
        let last_heard = builder.heartbeats.last_heard(current);
        // A data directory is locked while in use, so the same storage id proves that the previous process has ended.
        if new.storage == current.storage
            || (current.state == BrokerState::Fenced && last_heard.is_none())
            || builder.heartbeats.fence_reason(current, builder.settings.session_timeout(id), builder.now).is_some()
        {
            return Ok(());
        }
        match self.duplicates.iter().find(|(duplicate_id, _)| *duplicate_id == new.incarnation) {
            // The margin allows for a heartbeat that was in flight when its sender died.
            Some((_, since)) if last_heard > Some(*since + RECONNECT_GRACE) => return duplicate(),
            Some(_) => {}
            None => remember(&mut self.duplicates, (new.incarnation, builder.now)),
        }
        Err(refusal(
            RequestErrorKind::NotYet,
            format!("the process that is registered as broker {id} may still be alive"),
        ))
    }
}

/// Refuses a broker whose `zookeeper.connect` ends in another path than that of a registered one. In ZooKeeper, each
/// path is a cluster of its own.
fn check_chroot(image: &MetadataImage, new: &RegistrationRequest) -> Result<(), RequestError> {
    let chroot = |profile: &BrokerInfo| {
        let connect = profile.overrides.get(keys::ZOOKEEPER_CONNECT.name())?;
        Some(format!("/{}", connect.split_once('/').map_or("", |(_, path)| path.trim_end_matches('/'))))
    };
    let Some(theirs) = chroot(&new.profile) else { return Ok(()) };
    let Some(ours) = image.brokers.values().filter_map(|broker| chroot(&broker.profile)).find(|it| *it != theirs)
    else {
        return Ok(());
    };
    let message = format!(
        "zookeeper.connect has the path {theirs:?} on broker {}, and {ours:?} in this cluster; correct it, or give \
         each cluster a ZooKeeper service of its own",
        new.id
    );
    Err(refusal(RequestErrorKind::OtherCluster, message))
}

/// Adds records that change brokers, and then the resulting leader and ISR changes.
pub fn change_brokers(builder: &mut DecisionBuilder<'_>, records: Vec<Record>) {
    let topic_defaults = builder.settings.topic_defaults();
    let mut reasons = Vec::new();
    for record in records {
        if let Record::BrokerChanged { reason, .. } | Record::BrokerRegistered { reason, .. } = &record {
            reasons.push(reason.clone());
        }
        builder.push(record);
    }
    let (arrived, left): (Vec<_>, Vec<_>) = reasons.iter().partition(|reason| matches!(reason, Reason::Ready { .. }));
    let brokers = |reasons: Vec<&Reason>| reasons.into_iter().filter_map(Reason::broker).collect::<Vec<_>>();
    let arrived = brokers(arrived);
    let left = brokers(left);
    builder.change_all(None, &ChangeRequest::because(&reasons), |partition, _| {
        let wants_leader = partition.leader.is_none_or(|leader| partition.fault(leader).is_some());
        partition.replicas.iter().any(|id| left.contains(id) || (wants_leader && arrived.contains(id)))
    });
    if builder.settings.topic_defaults() != topic_defaults {
        builder.apply_settings(None);
    }
    if !arrived.is_empty() {
        reassignment::grow_internal_topics(builder);
    }
}

/// Returns whether the registration can remove a replica from an ISR or an eligible set.
fn must_wait(builder: &DecisionBuilder<'_>, registration: &RegistrationRequest) -> bool {
    builder.image().brokers.get(&registration.id).is_some_and(|previous| {
        previous.state == BrokerState::Active
            || !matches!(reason_for(registration, Some(previous)), Reason::RestartedCleanly { .. })
    })
}

fn reason_for(registration: &RegistrationRequest, previous: Option<&BrokerRegistration>) -> Reason {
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
