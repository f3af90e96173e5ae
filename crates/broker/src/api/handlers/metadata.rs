//! Metadata lists the brokers and the leader of each partition, and may create topics on first use.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{Topic, TopicId};
use highwater_wire::{WireError, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{ApiKey, MetadataRequest, MetadataResponse, TopicName};
use tokio::sync::SemaphorePermit;
use tokio::task::coop::consume_budget;

use crate::api::admin::admin_broker;
use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::convert::{OPERATIONS_NOT_ASKED, broker_ids, text};
use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::permissions::Permissions;
use crate::api::request::RequestContext;
use crate::api::response_buffer::ResponseBuffer;
use crate::api::topic_creation::{create, default_topic};
use crate::error::PartitionError;
use crate::replication::{BrokerSnapshot, LocalTopic};

/// One request auto-creates at most this many topics. The client is told to ask again for the rest.
const MAX_CREATED: usize = 100;
const LISTENER_NOT_FOUND_SINCE: i16 = 6;
const NAMELESS_TOPICS_SINCE: i16 = 12;
/// A response with more partitions than this waits for its turn, and is encoded away from the runtime.
const LARGE_RESPONSE_PARTITIONS: usize = 2000;

pub struct Metadata;

impl RawApi for Metadata {
    const KEY: i16 = ApiKey::Metadata as i16;
    const VERSIONS: Versions = Versions::new(0, 13);
    const ACCESS: Access = Access::PerResource(
        "Describe on the topic, and nothing for the brokers. \
         To create a topic on first use, also what CreateTopics needs.",
    );
    const ROUTE: Route = Route::Dispatch;

    async fn serve(cx: &RequestContext<'_>, body: Bytes, out: &mut ResponseBuffer) -> Result<(), WireError> {
        let (response, permit) = Box::pin(Self::handle(cx, decode_request(body, cx.version)?)).await;
        let correlation_id = cx.header.correlation_id;
        let version = cx.version;
        let mut buffer = std::mem::take(&mut out.buffer);
        let encode = move || (encode_response(&mut buffer, correlation_id, version, &response), buffer);
        let (result, buffer) = if permit.is_some() { cx.services.env.blocking(encode).await } else { encode() };
        out.buffer = buffer;
        result
    }
}

impl Metadata {
    /// A large response comes with the permit to hold it in memory.
    async fn handle<'a>(
        cx: &RequestContext<'a>,
        request: MetadataRequest,
    ) -> (MetadataResponse, Option<SemaphorePermit<'a>>) {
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
        let is_large = is_large(&cx.services.snapshot(), wanted.as_deref());
        let permit = if is_large { cx.services.large_metadata_responses.acquire().await.ok() } else { None };

        let snapshot = cx.services.snapshot();
        let brokers = list_brokers(cx, &snapshot, wanted.as_deref());
        let permissions = cx.client.permissions(&snapshot);
        let with_operations = request.include_topic_authorized_operations;
        let mut topics = Vec::new();
        if let Some(wanted) = wanted {
            for wanted in wanted {
                topics.push(match look_up(cx, permissions, wanted, &not_created) {
                    Ok(topic) => describe(cx, &snapshot, topic, with_operations).await,
                    Err(refused) => *refused,
                });
            }
        } else {
            let ids = Vec::from_iter(snapshot.image.topic_ids.values());
            for id in ids {
                let topic = &snapshot.image.topics[id];
                if permissions.may_describe(&topic.name) {
                    topics.push(describe(cx, &snapshot, topic, with_operations).await);
                }
                consume_budget().await;
            }
        }
        let asked = request.include_cluster_authorized_operations;
        let operations = if asked { permissions.operations(Resource::Cluster) } else { OPERATIONS_NOT_ASKED };
        let response = MetadataResponse::default()
            .with_brokers(brokers)
            .with_cluster_id(snapshot.image.cluster_id.as_deref().map(text))
            .with_controller_id(admin_broker(cx, &snapshot).0.into())
            .with_topics(topics)
            .with_cluster_authorized_operations(operations);
        (response, permit)
    }
}

fn is_large(snapshot: &BrokerSnapshot, wanted: Option<&[MetadataRequestTopic]>) -> bool {
    let mut partitions = 0;
    let exceeds_limit = |local: &LocalTopic| {
        partitions += local.topic.partitions.len();
        partitions > LARGE_RESPONSE_PARTITIONS
    };
    let find = |wanted: &MetadataRequestTopic| match wanted.name.as_ref().filter(|_| wanted.topic_id.is_nil()) {
        Some(name) => snapshot.topic_named(name).ok(),
        None => snapshot.topic(TopicId(wanted.topic_id)).ok(),
    };
    match wanted {
        Some(wanted) => wanted.iter().filter_map(find).any(exceeds_limit),
        None => snapshot.topics.values().map(|local| &**local).any(exceeds_limit),
    }
}

/// Returns the topic, or else its entry in the response.
fn look_up<'a>(
    cx: &RequestContext<'_>,
    permissions: Permissions<'a>,
    wanted: MetadataRequestTopic,
    not_created: &BTreeMap<TopicName, ResponseError>,
) -> Result<&'a Topic, Box<MetadataResponseTopic>> {
    let name = wanted.name.filter(|_| wanted.topic_id.is_nil());
    let topic = match &name {
        Some(name) => permissions.topic_named(Operation::Describe, name),
        None => permissions.topic(Operation::Describe, TopicId(wanted.topic_id)),
    };
    let code = match (topic, &name) {
        (Ok(local), _) => return Ok(&local.topic),
        (Err(PartitionError::UnknownTopicOrPartition), Some(name)) => {
            not_created.get(name).copied().unwrap_or_else(|| unknown_topic_error(name)).code()
        }
        (Err(error), _) => error.code(),
    };
    let name = name.or_else(|| (cx.version < NAMELESS_TOPICS_SINCE).then(TopicName::default));
    Err(Box::new(MetadataResponseTopic::default().with_topic_id(wanted.topic_id).with_error_code(code).with_name(name)))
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

/// This lets other tasks run every so many partitions, so that a large response holds up no write.
async fn describe(
    cx: &RequestContext<'_>,
    snapshot: &BrokerSnapshot,
    topic: &Topic,
    with_operations: bool,
) -> MetadataResponseTopic {
    let mut partitions = Vec::with_capacity(topic.partitions.len());
    for (index, state) in (0..).zip(&topic.partitions) {
        let leader = cx.client.reachable_leader(&snapshot.image, state);
        let error = match (state.leader, leader) {
            (_, Some(_)) => 0,
            (Some(_), None) if cx.version >= LISTENER_NOT_FOUND_SINCE => ResponseError::ListenerNotFound.code(),
            (_, None) => ResponseError::LeaderNotAvailable.code(),
        };
        let partition = MetadataResponsePartition::default()
            .with_error_code(error)
            .with_partition_index(index)
            .with_leader_id(leader.map_or(-1, |id| id.0).into())
            .with_leader_epoch(state.leader_epoch.0)
            .with_replica_nodes(broker_ids(state.replicas.iter().copied()))
            .with_isr_nodes(broker_ids(state.isr.iter().copied()))
            .with_offline_replicas(broker_ids(cx.client.offline_replicas(&snapshot.image, state)));
        partitions.push(partition);
        consume_budget().await;
    }
    let permissions = cx.client.permissions(snapshot);
    let operations =
        if with_operations { permissions.operations(Resource::Topic(&topic.name)) } else { OPERATIONS_NOT_ASKED };
    MetadataResponseTopic::default()
        .with_name(Some(text(&*topic.name).into()))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions)
        .with_topic_authorized_operations(operations)
}
