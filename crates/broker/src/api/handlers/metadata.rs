//! Metadata lists the brokers and the leader of each partition, and may create topics on first use.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{Topic, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};

use crate::api::admin::admin_broker;
use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::convert::{OPERATIONS_NOT_ASKED, broker_ids, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::api::topic_creation::{create, default_topic};
use crate::error::PartitionError;
use crate::replication::BrokerSnapshot;

/// One request auto-creates at most this many topics. The client is told to ask again for the rest.
const MAX_CREATED: usize = 100;
const LISTENER_NOT_FOUND_SINCE: i16 = 6;
const NAMELESS_TOPICS_SINCE: i16 = 12;

pub struct Metadata;

impl Api for Metadata {
    type Request = MetadataRequest;

    const VERSIONS: Versions = Versions::new(0, 13);
    const ACCESS: Access = Access::PerResource(
        "Describe on the topic, and nothing for the brokers. \
         To create a topic on first use, also what CreateTopics needs.",
    );

    fn error_response(request: &MetadataRequest, version: i16, error: &mut ApiError) -> MetadataResponse {
        let topics = request.topics.iter().flatten().map(|topic| {
            let name = topic.name.clone().or_else(|| (version < NAMELESS_TOPICS_SINCE).then(TopicName::default));
            MetadataResponseTopic::default().with_topic_id(topic.topic_id).with_name(name).with_error_code(error.code)
        });
        MetadataResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: MetadataRequest) -> MetadataResponse {
        // Version 0 has no null list, and asks for all topics with an empty one.
        let mut wanted = request.topics.filter(|topics| cx.version > 0 || !topics.is_empty());
        let mut seen = HashSet::new();
        // If a topic has an id, its name is ignored.
        let key =
            |topic: &MetadataRequestTopic| (topic.name.clone().filter(|_| topic.topic_id.is_nil()), topic.topic_id);
        wanted.iter_mut().for_each(|topics| topics.retain(|topic| seen.insert(key(topic))));
        drop(seen);
        let not_created = match &wanted {
            Some(topics) if request.allow_auto_topic_creation => create_missing(cx, topics).await,
            _ => BTreeMap::new(),
        };
        if wanted.as_ref().is_some_and(|topics| names_unknown_topic(cx, topics, &not_created)) {
            cx.catch_up(SHORT_CATCH_UP).await;
        }
        cx.await_leaders(wanted.as_deref()).await;

        let snapshot = cx.services.snapshot();
        let brokers = list_brokers(cx, &snapshot, wanted.as_deref());
        let permissions = cx.client.permissions(&snapshot);
        let found = |topic: &Topic| {
            let asked = request.include_topic_authorized_operations;
            let operations =
                if asked { permissions.operations(Resource::Topic(&topic.name)) } else { OPERATIONS_NOT_ASKED };
            describe(cx, &snapshot, topic).with_topic_authorized_operations(operations)
        };
        let look_up = |wanted: MetadataRequestTopic| {
            let name = wanted.name.filter(|_| wanted.topic_id.is_nil());
            let topic = match &name {
                Some(name) => permissions.topic_named(Operation::Describe, name),
                None => permissions.topic(Operation::Describe, TopicId(wanted.topic_id)),
            };
            let code = match (topic, &name) {
                (Ok(local), _) => return found(&local.topic),
                (Err(PartitionError::UnknownTopicOrPartition), Some(name)) => {
                    not_created.get(name).copied().unwrap_or_else(|| unknown_topic_error(name)).code()
                }
                (Err(error), _) => error.code(),
            };
            let name = name.or_else(|| (cx.version < NAMELESS_TOPICS_SINCE).then(TopicName::default));
            MetadataResponseTopic::default().with_topic_id(wanted.topic_id).with_error_code(code).with_name(name)
        };
        let topics = match wanted {
            Some(wanted) => wanted.into_iter().map(look_up).collect(),
            None => {
                let all = snapshot.image.topic_ids.values().filter_map(|id| snapshot.image.topics.get(id));
                all.filter(|topic| permissions.may_describe(&topic.name)).map(|topic| found(topic)).collect()
            }
        };
        let asked = request.include_cluster_authorized_operations;
        let operations = if asked { permissions.operations(Resource::Cluster) } else { OPERATIONS_NOT_ASKED };
        MetadataResponse::default()
            .with_brokers(brokers)
            .with_cluster_id(snapshot.image.cluster_id.as_deref().map(text))
            .with_controller_id(admin_broker(cx, &snapshot).0.into())
            .with_topics(topics)
            .with_cluster_authorized_operations(operations)
    }
}

fn list_brokers(
    cx: &RequestContext<'_>,
    snapshot: &BrokerSnapshot,
    wanted: Option<&[MetadataRequestTopic]>,
) -> Vec<MetadataResponseBroker> {
    let brokers = snapshot.image.brokers.values().filter_map(|broker| {
        let address = cx.listed_address(snapshot, wanted, broker)?;
        let described =
            MetadataResponseBroker::default().with_node_id(broker.id.0.into()).with_port(address.port.into());
        Some(described.with_host(text(&*address.host)).with_rack(broker.profile.rack.as_deref().map(text)))
    });
    brokers.collect()
}

/// Auto-creates the missing topics. Returns the error to give for each one while it is not in the snapshot.
async fn create_missing(
    cx: &RequestContext<'_>,
    wanted: &[MetadataRequestTopic],
) -> BTreeMap<TopicName, ResponseError> {
    let snapshot = cx.services.snapshot();
    let permissions = cx.client.permissions(&snapshot);
    let names = wanted.iter().filter(|topic| topic.topic_id.is_nil()).filter_map(|topic| topic.name.as_ref());
    let is_creatable = |name: &str| Topic::check_name(name).is_ok() && permissions.may_describe(name);
    let names: Vec<_> = names.filter(|name| snapshot.image.topic_named(name).is_none() && is_creatable(name)).collect();
    let mut missing = Vec::new();
    let mut not_created = BTreeMap::new();
    if names.is_empty() || !cx.services.config.auto_create_topics {
        return not_created;
    }
    for name in names {
        let is_pending = cx.services.pending_topics.borrow().contains(name.as_str());
        match permissions.require_on_cluster_or_topic(Operation::Create, name) {
            Ok(()) if !is_pending && missing.len() < MAX_CREATED => missing.push(name),
            Ok(()) => _ = not_created.insert(name.clone(), ResponseError::LeaderNotAvailable),
            Err(denied) => _ = not_created.insert(name.clone(), denied.into()),
        }
    }
    drop(snapshot);
    let topics = missing.iter().map(|name| default_topic(cx.services, name, true)).collect();
    let errors = create(cx.services, topics, false, Duration::ZERO).await.into_iter().map(|result| match result {
        Err(refused)
            if !matches!(refused.error, ResponseError::TopicAlreadyExists | ResponseError::RequestTimedOut) =>
        {
            refused.error
        }
        _ => ResponseError::LeaderNotAvailable,
    });
    not_created.extend(missing.into_iter().cloned().zip(errors));
    not_created
}

/// Returns whether the answer would say that a topic does not exist. The id of a hidden topic counts as unknown here
/// too.
fn names_unknown_topic(
    cx: &RequestContext<'_>,
    wanted: &[MetadataRequestTopic],
    not_created: &BTreeMap<TopicName, ResponseError>,
) -> bool {
    let snapshot = cx.services.snapshot();
    let permissions = cx.client.permissions(&snapshot);
    wanted.iter().any(|topic| match topic.name.as_ref().filter(|_| topic.topic_id.is_nil()) {
        Some(name) => {
            permissions.may_describe(name)
                && snapshot.image.topic_named(name).is_none()
                && !not_created.contains_key(name)
        }
        None => snapshot
            .topic(TopicId(topic.topic_id))
            .ok()
            .is_none_or(|local| !permissions.may_describe(&local.topic.name)),
    })
}

pub(super) fn unknown_topic_error(name: &str) -> ResponseError {
    match Topic::check_name(name) {
        Ok(()) => ResponseError::UnknownTopicOrPartition,
        Err(_) => ResponseError::InvalidTopicException,
    }
}

fn describe(cx: &RequestContext<'_>, snapshot: &BrokerSnapshot, topic: &Topic) -> MetadataResponseTopic {
    let partitions = (0..).zip(&topic.partitions).map(|(index, state)| {
        let leader = cx.client.reachable_leader(&snapshot.image, state);
        let error = match (state.leader, leader) {
            (_, Some(_)) => 0,
            (Some(_), None) if cx.version >= LISTENER_NOT_FOUND_SINCE => ResponseError::ListenerNotFound.code(),
            (_, None) => ResponseError::LeaderNotAvailable.code(),
        };
        MetadataResponsePartition::default()
            .with_error_code(error)
            .with_partition_index(index)
            .with_leader_id(leader.map_or(-1, |id| id.0).into())
            .with_leader_epoch(state.leader_epoch.0)
            .with_replica_nodes(broker_ids(state.replicas.iter().copied()))
            .with_isr_nodes(broker_ids(state.isr.iter().copied()))
            .with_offline_replicas(broker_ids(cx.client.offline_replicas(&snapshot.image, state)))
    });
    MetadataResponseTopic::default()
        .with_name(Some(text(&*topic.name).into()))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions.collect())
}
