//! The responses of `fail`: for each API, one that gives the error to every partition or item of the request.

use std::collections::BTreeSet;

use bytes::{Bytes, BytesMut};
use highwater_wire::HasLayout;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, HeaderVersion, Message};

use super::fetch_sessions::{FetchPosition, FetchSession};
use super::request::Request;
use super::topics::MetadataCache;
use crate::probe::topic_name;

/// Returns the response frame with its size. Returns `None` if the request is malformed, or has nothing that could
/// carry an error.
pub(super) fn error_response(request: &Request, error: ResponseError, metadata: &MetadataCache) -> Option<Bytes> {
    let code = error.code();
    let api = request.api()?;
    match api {
        ApiKey::Metadata => {
            let topics = request.decode::<MetadataRequest>()?.topics.filter(|topics| !topics.is_empty())?;
            let topics = each(topics, |topic, out: metadata_response::MetadataResponseTopic| {
                let name = topic.name.or_else(|| (request.version < 12).then(TopicName::default));
                out.with_name(name).with_topic_id(topic.topic_id).with_error_code(code)
            });
            encode(request, metadata.cluster().with_topics(topics))
        }
        _ => (records(api, request, error))
            .or_else(|| groups(api, request, code))
            .or_else(|| transactions(api, request, code))
            .or_else(|| topic_admin(api, request, code))
            .or_else(|| cluster_admin(api, request, code)),
    }
}

fn records(api: ApiKey, request: &Request, error: ResponseError) -> Option<Bytes> {
    let code = error.code();
    match api {
        ApiKey::Produce => {
            use produce_response::*;
            let topics = each(request.decode::<ProduceRequest>()?.topic_data, |topic, out: TopicProduceResponse| {
                out.with_name(topic.name).with_topic_id(topic.topic_id).with_partition_responses(each(
                    topic.partition_data,
                    |it, out: PartitionProduceResponse| {
                        out.with_index(it.index).with_error_code(code).with_base_offset(-1)
                    },
                ))
            });
            encode(request, ProduceResponse::default().with_responses(topics))
        }
        ApiKey::Fetch => {
            use fetch_response::*;
            let is_of_session =
                matches!(error, ResponseError::FetchSessionIdNotFound | ResponseError::InvalidFetchSessionEpoch);
            if is_of_session && request.version >= 7 {
                return encode(request, FetchResponse::default().with_error_code(code));
            }
            let fetch = request.decode::<FetchRequest>()?;
            let session = request.fetch_session.as_deref();
            let positions = FetchPosition::fetched_by(&fetch, session);
            let topics = positions.chunk_by(|a, b| (a.topic, a.topic_id) == (b.topic, b.topic_id));
            let topics = each(topics, |topic, out: FetchableTopicResponse| {
                let partitions = each(topic, |it, out: PartitionData| {
                    out.with_partition_index(it.partition).with_error_code(code).with_high_watermark(-1)
                });
                let out = out.with_topic(topic_name(topic[0].topic)).with_topic_id(topic[0].topic_id);
                out.with_partitions(partitions)
            });
            // The broker has missed an epoch of the session, so it has the client open another at its next fetch.
            let response = FetchResponse::default().with_session_id(session.map_or(0, FetchSession::id));
            encode(request, response.with_responses(topics))
        }
        ApiKey::ListOffsets => {
            use list_offsets_response::*;
            let topics =
                each(request.decode::<ListOffsetsRequest>()?.topics, |topic, out: ListOffsetsTopicResponse| {
                    let partitions = each(topic.partitions, |it, out: ListOffsetsPartitionResponse| {
                        out.with_partition_index(it.partition_index).with_error_code(code)
                    });
                    out.with_name(topic.name).with_partitions(partitions)
                });
            encode(request, ListOffsetsResponse::default().with_topics(topics))
        }
        ApiKey::OffsetForLeaderEpoch => {
            use offset_for_leader_epoch_response::*;
            let topics = request.decode::<OffsetForLeaderEpochRequest>()?.topics;
            let topics = each(topics, |topic, out: OffsetForLeaderTopicResult| {
                let partitions = each(topic.partitions, |it, out: EpochEndOffset| {
                    out.with_partition(it.partition).with_error_code(code)
                });
                out.with_topic(topic.topic).with_partitions(partitions)
            });
            encode(request, OffsetForLeaderEpochResponse::default().with_topics(topics))
        }
        ApiKey::ApiVersions => {
            // UNSUPPORTED_VERSION comes in version 0, with the versions that the client may try.
            let version = if error == ResponseError::UnsupportedVersion { 0 } else { request.version };
            let own = highwater_wire::api::find(request.api_key)?;
            let own =
                api_versions_response::ApiVersion::default().with_api_key(request.api_key).with_max_version(own.max);
            let response = ApiVersionsResponse::default().with_error_code(code).with_api_keys(vec![own]);
            encode(&Request { version, ..request.clone() }, response)
        }
        ApiKey::SaslHandshake => encode(request, SaslHandshakeResponse::default().with_error_code(code)),
        ApiKey::SaslAuthenticate => encode(request, SaslAuthenticateResponse::default().with_error_code(code)),
        _ => None,
    }
}

fn groups(api: ApiKey, request: &Request, code: i16) -> Option<Bytes> {
    match api {
        ApiKey::FindCoordinator if request.version < 4 => encode(
            request,
            FindCoordinatorResponse::default().with_error_code(code).with_node_id(BrokerId(-1)).with_port(-1),
        ),
        ApiKey::FindCoordinator => {
            let keys = request.decode::<FindCoordinatorRequest>()?.coordinator_keys;
            let coordinators = each(keys, |key, out: find_coordinator_response::Coordinator| {
                out.with_key(key).with_error_code(code).with_node_id(BrokerId(-1)).with_port(-1)
            });
            encode(request, FindCoordinatorResponse::default().with_coordinators(coordinators))
        }
        ApiKey::OffsetCommit => {
            use offset_commit_response::*;
            let topics =
                each(request.decode::<OffsetCommitRequest>()?.topics, |topic, out: OffsetCommitResponseTopic| {
                    let partitions = each(topic.partitions, |it, out: OffsetCommitResponsePartition| {
                        out.with_partition_index(it.partition_index).with_error_code(code)
                    });
                    out.with_name(topic.name).with_topic_id(topic.topic_id).with_partitions(partitions)
                });
            encode(request, OffsetCommitResponse::default().with_topics(topics))
        }
        ApiKey::OffsetFetch if request.version < 8 => {
            use offset_fetch_response::*;
            let topics = request.decode::<OffsetFetchRequest>()?.topics.unwrap_or_default();
            let topics = each(topics, |topic, out: OffsetFetchResponseTopic| {
                let partitions = each(topic.partition_indexes, |index, out: OffsetFetchResponsePartition| {
                    out.with_partition_index(index).with_committed_offset(-1).with_error_code(code)
                });
                out.with_name(topic.name).with_partitions(partitions)
            });
            encode(request, OffsetFetchResponse::default().with_topics(topics).with_error_code(code))
        }
        ApiKey::OffsetFetch => {
            use offset_fetch_response::*;
            let groups =
                each(request.decode::<OffsetFetchRequest>()?.groups, |group, out: OffsetFetchResponseGroup| {
                    let topics = each(group.topics.unwrap_or_default(), |topic, out: OffsetFetchResponseTopics| {
                        let partitions = each(topic.partition_indexes, |index, out: OffsetFetchResponsePartitions| {
                            out.with_partition_index(index).with_committed_offset(-1).with_error_code(code)
                        });
                        out.with_name(topic.name).with_topic_id(topic.topic_id).with_partitions(partitions)
                    });
                    out.with_group_id(group.group_id).with_topics(topics).with_error_code(code)
                });
            encode(request, OffsetFetchResponse::default().with_groups(groups))
        }
        ApiKey::JoinGroup => {
            let member_id = request.decode::<JoinGroupRequest>()?.member_id;
            encode(request, JoinGroupResponse::default().with_error_code(code).with_member_id(member_id))
        }
        ApiKey::Heartbeat => encode(request, HeartbeatResponse::default().with_error_code(code)),
        ApiKey::LeaveGroup => encode(request, LeaveGroupResponse::default().with_error_code(code)),
        ApiKey::SyncGroup => encode(request, SyncGroupResponse::default().with_error_code(code)),
        ApiKey::ListGroups => encode(request, ListGroupsResponse::default().with_error_code(code)),
        ApiKey::ConsumerGroupHeartbeat => {
            encode(request, ConsumerGroupHeartbeatResponse::default().with_error_code(code))
        }
        ApiKey::ShareGroupHeartbeat => encode(request, ShareGroupHeartbeatResponse::default().with_error_code(code)),
        ApiKey::StreamsGroupHeartbeat => {
            encode(request, StreamsGroupHeartbeatResponse::default().with_error_code(code))
        }
        ApiKey::DescribeGroups => {
            let groups = request.decode::<DescribeGroupsRequest>()?.groups;
            let groups = each(groups, |id, out: describe_groups_response::DescribedGroup| {
                out.with_group_id(id).with_error_code(code)
            });
            encode(request, DescribeGroupsResponse::default().with_groups(groups))
        }
        ApiKey::ConsumerGroupDescribe => {
            let groups = request.decode::<ConsumerGroupDescribeRequest>()?.group_ids;
            let groups = each(groups, |id, out: consumer_group_describe_response::DescribedGroup| {
                out.with_group_id(id).with_error_code(code)
            });
            encode(request, ConsumerGroupDescribeResponse::default().with_groups(groups))
        }
        ApiKey::DeleteGroups => {
            let groups = request.decode::<DeleteGroupsRequest>()?.groups_names;
            let results = each(groups, |id, out: delete_groups_response::DeletableGroupResult| {
                out.with_group_id(id).with_error_code(code)
            });
            encode(request, DeleteGroupsResponse::default().with_results(results))
        }
        ApiKey::OffsetDelete => encode(request, OffsetDeleteResponse::default().with_error_code(code)),
        _ => None,
    }
}

fn transactions(api: ApiKey, request: &Request, code: i16) -> Option<Bytes> {
    match api {
        ApiKey::InitProducerId => {
            encode(request, InitProducerIdResponse::default().with_error_code(code).with_producer_epoch(-1))
        }
        ApiKey::AddOffsetsToTxn => encode(request, AddOffsetsToTxnResponse::default().with_error_code(code)),
        ApiKey::EndTxn => encode(request, EndTxnResponse::default().with_error_code(code)),
        ApiKey::ListTransactions => encode(request, ListTransactionsResponse::default().with_error_code(code)),
        ApiKey::AddPartitionsToTxn if request.version >= 4 => {
            encode(request, AddPartitionsToTxnResponse::default().with_error_code(code))
        }
        ApiKey::AddPartitionsToTxn => {
            use add_partitions_to_txn_response::*;
            let topics = request.decode::<AddPartitionsToTxnRequest>()?.v3_and_below_topics;
            let topics = each(topics, |topic, out: AddPartitionsToTxnTopicResult| {
                let partitions = each(topic.partitions, |index, out: AddPartitionsToTxnPartitionResult| {
                    out.with_partition_index(index).with_partition_error_code(code)
                });
                out.with_name(topic.name).with_results_by_partition(partitions)
            });
            encode(request, AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics))
        }
        ApiKey::TxnOffsetCommit => {
            use txn_offset_commit_response::*;
            let topics = request.decode::<TxnOffsetCommitRequest>()?.topics;
            let topics = each(topics, |topic, out: TxnOffsetCommitResponseTopic| {
                let partitions = each(topic.partitions, |it, out: TxnOffsetCommitResponsePartition| {
                    out.with_partition_index(it.partition_index).with_error_code(code)
                });
                out.with_name(topic.name).with_partitions(partitions)
            });
            encode(request, TxnOffsetCommitResponse::default().with_topics(topics))
        }
        ApiKey::WriteTxnMarkers => {
            use write_txn_markers_response::*;
            let markers = request.decode::<WriteTxnMarkersRequest>()?.markers;
            let markers = each(markers, |marker, out: WritableTxnMarkerResult| {
                let topics = each(marker.topics, |topic, out: WritableTxnMarkerTopicResult| {
                    let partitions = each(topic.partition_indexes, |index, out: WritableTxnMarkerPartitionResult| {
                        out.with_partition_index(index).with_error_code(code)
                    });
                    out.with_name(topic.name).with_partitions(partitions)
                });
                out.with_producer_id(marker.producer_id).with_topics(topics)
            });
            encode(request, WriteTxnMarkersResponse::default().with_markers(markers))
        }
        ApiKey::DescribeProducers => {
            use describe_producers_response::*;
            let topics = each(request.decode::<DescribeProducersRequest>()?.topics, |topic, out: TopicResponse| {
                let partitions = each(topic.partition_indexes, |index, out: PartitionResponse| {
                    out.with_partition_index(index).with_error_code(code)
                });
                out.with_name(topic.name).with_partitions(partitions)
            });
            encode(request, DescribeProducersResponse::default().with_topics(topics))
        }
        ApiKey::DescribeTransactions => {
            let ids = request.decode::<DescribeTransactionsRequest>()?.transactional_ids;
            let states = each(ids, |id, out: describe_transactions_response::TransactionState| {
                out.with_transactional_id(id).with_error_code(code)
            });
            encode(request, DescribeTransactionsResponse::default().with_transaction_states(states))
        }
        _ => None,
    }
}

fn topic_admin(api: ApiKey, request: &Request, code: i16) -> Option<Bytes> {
    match api {
        ApiKey::CreateTopics => {
            let topics = request.decode::<CreateTopicsRequest>()?.topics;
            let topics = each(topics, |it, out: create_topics_response::CreatableTopicResult| {
                out.with_name(it.name).with_error_code(code)
            });
            encode(request, CreateTopicsResponse::default().with_topics(topics))
        }
        ApiKey::DeleteTopics => {
            use delete_topics_response::*;
            let wanted = request.decode::<DeleteTopicsRequest>()?;
            let mut topics = each(wanted.topic_names, |name, out: DeletableTopicResult| {
                out.with_name(Some(name)).with_error_code(code)
            });
            topics.extend(each(wanted.topics, |it, out: DeletableTopicResult| {
                out.with_name(it.name).with_topic_id(it.topic_id).with_error_code(code)
            }));
            encode(request, DeleteTopicsResponse::default().with_responses(topics))
        }
        ApiKey::DeleteRecords => {
            use delete_records_response::*;
            let topics =
                each(request.decode::<DeleteRecordsRequest>()?.topics, |topic, out: DeleteRecordsTopicResult| {
                    let partitions = each(topic.partitions, |it, out: DeleteRecordsPartitionResult| {
                        out.with_partition_index(it.partition_index).with_low_watermark(-1).with_error_code(code)
                    });
                    out.with_name(topic.name).with_partitions(partitions)
                });
            encode(request, DeleteRecordsResponse::default().with_topics(topics))
        }
        ApiKey::CreatePartitions => {
            let topics = request.decode::<CreatePartitionsRequest>()?.topics;
            let results = each(topics, |it, out: create_partitions_response::CreatePartitionsTopicResult| {
                out.with_name(it.name).with_error_code(code)
            });
            encode(request, CreatePartitionsResponse::default().with_results(results))
        }
        ApiKey::ElectLeaders => {
            use elect_leaders_response::*;
            let topics = request.decode::<ElectLeadersRequest>()?.topic_partitions.unwrap_or_default();
            let results = each(topics, |topic, out: ReplicaElectionResult| {
                let partitions = each(topic.partitions, |index, out: PartitionResult| {
                    out.with_partition_id(index).with_error_code(code)
                });
                out.with_topic(topic.topic).with_partition_result(partitions)
            });
            let response = ElectLeadersResponse::default().with_replica_election_results(results);
            encode(request, response.with_error_code(if request.version >= 1 { code } else { 0 }))
        }
        ApiKey::AlterPartitionReassignments => {
            encode(request, AlterPartitionReassignmentsResponse::default().with_error_code(code))
        }
        ApiKey::ListPartitionReassignments => {
            encode(request, ListPartitionReassignmentsResponse::default().with_error_code(code))
        }
        ApiKey::DescribeTopicPartitions => {
            use describe_topic_partitions_response::*;
            let topics = request.decode::<DescribeTopicPartitionsRequest>()?.topics;
            let topics = each(topics, |it, out: DescribeTopicPartitionsResponseTopic| {
                out.with_name(Some(it.name)).with_error_code(code)
            });
            encode(request, DescribeTopicPartitionsResponse::default().with_topics(topics))
        }
        ApiKey::DescribeConfigs => {
            let resources = request.decode::<DescribeConfigsRequest>()?.resources;
            let results = each(resources, |it, out: describe_configs_response::DescribeConfigsResult| {
                out.with_resource_type(it.resource_type).with_resource_name(it.resource_name).with_error_code(code)
            });
            encode(request, DescribeConfigsResponse::default().with_results(results))
        }
        ApiKey::AlterConfigs => {
            let resources = request.decode::<AlterConfigsRequest>()?.resources;
            let results = each(resources, |it, out: alter_configs_response::AlterConfigsResourceResponse| {
                out.with_resource_type(it.resource_type).with_resource_name(it.resource_name).with_error_code(code)
            });
            encode(request, AlterConfigsResponse::default().with_responses(results))
        }
        ApiKey::IncrementalAlterConfigs => {
            let resources = request.decode::<IncrementalAlterConfigsRequest>()?.resources;
            let results =
                each(resources, |it, out: incremental_alter_configs_response::AlterConfigsResourceResponse| {
                    out.with_resource_type(it.resource_type).with_resource_name(it.resource_name).with_error_code(code)
                });
            encode(request, IncrementalAlterConfigsResponse::default().with_responses(results))
        }
        _ => None,
    }
}

fn cluster_admin(api: ApiKey, request: &Request, code: i16) -> Option<Bytes> {
    match api {
        ApiKey::DescribeCluster => encode(request, DescribeClusterResponse::default().with_error_code(code)),
        ApiKey::DescribeQuorum => encode(request, DescribeQuorumResponse::default().with_error_code(code)),
        ApiKey::DescribeLogDirs if request.version < 3 => {
            let directory = describe_log_dirs_response::DescribeLogDirsResult::default().with_error_code(code);
            encode(request, DescribeLogDirsResponse::default().with_results(vec![directory]))
        }
        ApiKey::DescribeLogDirs => encode(request, DescribeLogDirsResponse::default().with_error_code(code)),
        ApiKey::AlterReplicaLogDirs => {
            use alter_replica_log_dirs_response::*;
            let topics = request.decode::<AlterReplicaLogDirsRequest>()?.dirs.into_iter().flat_map(|dir| dir.topics);
            let results = each(topics, |topic, out: AlterReplicaLogDirTopicResult| {
                let partitions = each(topic.partitions, |index, out: AlterReplicaLogDirPartitionResult| {
                    out.with_partition_index(index).with_error_code(code)
                });
                out.with_topic_name(topic.name).with_partitions(partitions)
            });
            encode(request, AlterReplicaLogDirsResponse::default().with_results(results))
        }
        ApiKey::ListConfigResources => encode(request, ListConfigResourcesResponse::default().with_error_code(code)),
        ApiKey::UnregisterBroker => encode(request, UnregisterBrokerResponse::default().with_error_code(code)),
        ApiKey::UpdateFeatures => encode(request, UpdateFeaturesResponse::default().with_error_code(code)),
        ApiKey::AddRaftVoter => encode(request, AddRaftVoterResponse::default().with_error_code(code)),
        ApiKey::RemoveRaftVoter => encode(request, RemoveRaftVoterResponse::default().with_error_code(code)),
        ApiKey::DescribeAcls => encode(request, DescribeAclsResponse::default().with_error_code(code)),
        ApiKey::CreateAcls => {
            let creations = request.decode::<CreateAclsRequest>()?.creations;
            let results = each(creations, |_, out: create_acls_response::AclCreationResult| out.with_error_code(code));
            encode(request, CreateAclsResponse::default().with_results(results))
        }
        ApiKey::DeleteAcls => {
            let filters = request.decode::<DeleteAclsRequest>()?.filters;
            let results =
                each(filters, |_, out: delete_acls_response::DeleteAclsFilterResult| out.with_error_code(code));
            encode(request, DeleteAclsResponse::default().with_filter_results(results))
        }
        ApiKey::DescribeClientQuotas => encode(request, DescribeClientQuotasResponse::default().with_error_code(code)),
        ApiKey::AlterClientQuotas => {
            use alter_client_quotas_response::*;
            let entries = each(request.decode::<AlterClientQuotasRequest>()?.entries, |entry, out: EntryData| {
                let entity = each(entry.entity, |part, out: EntityData| {
                    out.with_entity_type(part.entity_type).with_entity_name(part.entity_name)
                });
                out.with_entity(entity).with_error_code(code)
            });
            encode(request, AlterClientQuotasResponse::default().with_entries(entries))
        }
        ApiKey::DescribeUserScramCredentials => {
            encode(request, DescribeUserScramCredentialsResponse::default().with_error_code(code))
        }
        ApiKey::AlterUserScramCredentials => {
            use alter_user_scram_credentials_response::*;
            let wanted = request.decode::<AlterUserScramCredentialsRequest>()?;
            let deleted = wanted.deletions.into_iter().map(|it| it.name);
            let users: BTreeSet<_> = deleted.chain(wanted.upsertions.into_iter().map(|it| it.name)).collect();
            let results =
                each(users, |user, out: AlterUserScramCredentialsResult| out.with_user(user).with_error_code(code));
            encode(request, AlterUserScramCredentialsResponse::default().with_results(results))
        }
        _ => None,
    }
}

/// Makes one item of the response for each item of the request. `answer` gets the latter, and a default to fill in.
fn each<T, U: Default>(items: impl IntoIterator<Item = T>, answer: impl Fn(T, U) -> U) -> Vec<U> {
    items.into_iter().map(|item| answer(item, U::default())).collect()
}

fn encode(request: &Request, response: impl Encodable + HeaderVersion + Message + HasLayout) -> Option<Bytes> {
    let mut frame = BytesMut::new();
    highwater_wire::encode_response(&mut frame, request.correlation_id, request.version, &response).ok()?;
    Some(frame.freeze())
}
