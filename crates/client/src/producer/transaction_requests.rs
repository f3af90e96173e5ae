//! A transactional producer's requests to its coordinator, and to a group's. Each function makes one attempt.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, ApiVersionsRequest, EndTxnRequest, GroupId,
    InitProducerIdRequest, TransactionalId, TxnOffsetCommitRequest,
};

use super::queue::ProducerIdAndEpoch;
use super::transaction_state::{Protocol, Session};
use crate::config::wire_milliseconds;
use crate::coordinator::{Coordinator, Membership};
use crate::error::{Error, ErrorCode};
use crate::partition::{TopicPartition, by_topic};

/// The first version of ApiVersions that lists features.
const API_VERSIONS_WITH_FEATURES: i16 = 3;
/// Later versions of AddPartitionsToTxn are for brokers.
const LAST_ADD_PARTITIONS_FOR_CLIENTS: i16 = 3;

/// Returns the newest protocol that the whole cluster speaks.
pub(super) async fn newest_protocol(coordinator: &Coordinator) -> Result<Protocol, Error> {
    let request = ApiVersionsRequest::default()
        .with_client_software_name(env!("CARGO_PKG_NAME").into())
        .with_client_software_version(env!("CARGO_PKG_VERSION").into());
    let response = match coordinator.call_in(&request, API_VERSIONS_WITH_FEATURES..=API_VERSIONS_WITH_FEATURES).await {
        Err(Error::Unsupported { .. }) => return Ok(Protocol::V1),
        response => response?,
    };
    coordinator.check(response.error_code)?;
    let feature = response.finalized_features.iter().find(|feature| feature.name.as_str() == "transaction.version");
    Ok(if feature.is_some_and(|feature| feature.max_version_level >= 2) { Protocol::V2 } else { Protocol::V1 })
}

/// Asks for a new epoch. A producer that names its `current` one gets it only if no other has taken over (KIP-360).
pub(super) async fn init_producer_id(
    coordinator: &Coordinator,
    timeout: Duration,
    current: Option<ProducerIdAndEpoch>,
) -> Result<ProducerIdAndEpoch, Error> {
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(coordinator.transactional_id()))
        .with_transaction_timeout_ms(wire_milliseconds(timeout))
        .with_producer_id(current.map_or(-1, |current| current.id).into())
        .with_producer_epoch(current.map_or(-1, |current| current.epoch));
    let response = coordinator.call(&request).await?;
    coordinator.check(response.error_code)?;
    Ok(ProducerIdAndEpoch { id: response.producer_id.0, epoch: response.producer_epoch })
}

pub(super) async fn add_partitions(
    coordinator: &Coordinator,
    session: Session,
    partitions: &[TopicPartition],
) -> Result<(), Error> {
    let topics = by_topic(partitions.iter().map(|each| (each, each.partition)), |name, indexes| {
        AddPartitionsToTxnTopic::default().with_name(name).with_partitions(indexes)
    });
    let request = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(coordinator.transactional_id())
        .with_v3_and_below_producer_id(session.producer.id.into())
        .with_v3_and_below_producer_epoch(session.producer.epoch)
        .with_v3_and_below_topics(topics);
    let response = coordinator.call_in(&request, 0..=LAST_ADD_PARTITIONS_FOR_CLIENTS).await?;
    let results = response.results_by_topic_v3_and_below.iter().flat_map(|topic| {
        let name = topic.name.as_str();
        topic
            .results_by_partition
            .iter()
            .map(move |it| (TopicPartition::new(name, it.partition_index), it.partition_error_code))
    });
    check_each(coordinator, partitions, results.collect())
}

pub(super) async fn add_offsets(coordinator: &Coordinator, session: Session, group: GroupId) -> Result<(), Error> {
    let request = AddOffsetsToTxnRequest::default()
        .with_transactional_id(coordinator.transactional_id())
        .with_producer_id(session.producer.id.into())
        .with_producer_epoch(session.producer.epoch)
        .with_group_id(group);
    coordinator.check(coordinator.call(&request).await?.error_code)
}

pub(super) async fn commit_offsets(
    group: &Coordinator,
    id: TransactionalId,
    session: Session,
    member: &Membership,
    offsets: &BTreeMap<TopicPartition, i64>,
) -> Result<(), Error> {
    let entries = offsets.iter().map(|(partition, offset)| {
        let entry = TxnOffsetCommitRequestPartition::default().with_partition_index(partition.partition);
        (partition, entry.with_committed_offset(*offset))
    });
    let topics =
        by_topic(entries, |name, each| TxnOffsetCommitRequestTopic::default().with_name(name).with_partitions(each));
    let request = TxnOffsetCommitRequest::default()
        .with_transactional_id(id)
        .with_group_id(group.group())
        .with_producer_id(session.producer.id.into())
        .with_producer_epoch(session.producer.epoch)
        .with_member_id(member.member_id.clone().into())
        .with_generation_id_or_member_epoch(member.generation)
        .with_group_instance_id(member.instance_id.clone().map(Into::into))
        .with_topics(topics);
    let response = group.call_in(&request, session.protocol.coordinator_versions()).await?;
    let results = response.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|it| (TopicPartition::new(topic.name.as_str(), it.partition_index), it.error_code))
    });
    check_each(group, offsets.keys(), results.collect())
}

/// Commits or aborts, and returns the id and epoch for the next transaction.
pub(super) async fn end(
    coordinator: &Coordinator,
    session: Session,
    commit: bool,
) -> Result<ProducerIdAndEpoch, Error> {
    let request = EndTxnRequest::default()
        .with_transactional_id(coordinator.transactional_id())
        .with_producer_id(session.producer.id.into())
        .with_producer_epoch(session.producer.epoch)
        .with_committed(commit);
    let response = coordinator.call_in(&request, session.protocol.coordinator_versions()).await?;
    coordinator.check(response.error_code)?;
    let next = ProducerIdAndEpoch { id: response.producer_id.0, epoch: response.producer_epoch };
    Ok(if session.protocol == Protocol::V2 && next.id >= 0 { next } else { session.producer })
}

/// Succeeds only if every partition has a result, and none is an error.
fn check_each<'a>(
    coordinator: &Coordinator,
    asked: impl IntoIterator<Item = &'a TopicPartition>,
    codes: BTreeMap<TopicPartition, i16>,
) -> Result<(), Error> {
    // One bad partition fails the others as not attempted, and it is the one to report.
    let failed = codes.iter().filter(|(_, code)| **code != 0);
    if let Some((partition, code)) =
        failed.min_by_key(|(_, code)| **code == ErrorCode::OPERATION_NOT_ATTEMPTED.number())
    {
        return coordinator.check_about(*code, format_args!("{coordinator}, {partition}"));
    }
    let missing = asked.into_iter().find(|partition| !codes.contains_key(partition));
    missing.map_or(Ok(()), |partition| Err(Error::left_out(partition)))
}
