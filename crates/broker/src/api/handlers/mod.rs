//! The served APIs: one file for each, and the one list of them all.
//!
//! Dispatch, ApiVersions, the labels of the request metrics and the tables in the docs are all made from the list.
//!
//! Each range of versions ends where Apache Kafka 4.3's does. It starts as in 3.9, except for the versions that go with
//! older record formats (Produce 0 to 2, Fetch 0 to 3, ListOffsets 0) or with ZooKeeper (OffsetCommit 0, OffsetFetch
//! 0). Old versions matter even when no client sends them, because librdkafka infers features from them: compression
//! from Produce 0, LZ4 from FindCoordinator 0, idempotence from InitProducerId 0, and consumer groups from OffsetCommit
//! 2, OffsetFetch 1 and version 0 of the membership APIs.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod add_raft_voter;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod alter_user_scram_credentials;
mod api_versions;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_topics;
mod describe_acls;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_topic_partitions;
mod describe_transactions;
mod describe_user_scram_credentials;
mod elect_leaders;
mod end_txn;
mod fetch;
mod find_coordinator;
mod heartbeat;
mod incremental_alter_configs;
mod init_producer_id;
mod join_group;
mod leave_group;
mod list_config_resources;
mod list_groups;
mod list_offsets;
mod list_partition_reassignments;
mod list_transactions;
mod metadata;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
mod produce;
mod remove_raft_voter;
mod sasl_authenticate;
mod sasl_handshake;
mod share_group_heartbeat;
mod streams_group_heartbeat;
mod sync_group;
mod txn_offset_commit;
mod unregister_broker;
mod update_features;
mod write_txn_markers;

use bytes::{Bytes, BytesMut};
use highwater_wire::api::{PRIVATE_KEY, VersionRange};
use highwater_wire::{RequestHeader, WireError};
use kafka_protocol::messages::ApiKey;

pub use self::produce::ProducePipeline;
use super::definition::{Access, RawApi, Route, Versions};
use super::inspect;
use super::request::{ClientConnection, RequestContext};
use super::response_buffer::ResponseBuffer;

/// One row of the list.
pub struct ApiInfo {
    pub key: ApiKey,
    pub versions: Versions,
    #[cfg_attr(not(test), expect(dead_code, reason = "a test makes the table in the docs from it"))]
    pub access: Access,
}

macro_rules! apis {
    ($($module:ident::$name:ident),* $(,)?) => {
        /// Every advertised API, in order of key.
        pub const APIS: &[ApiInfo] = &[$(ApiInfo {
            key: ApiKey::$name,
            versions: $module::$name::VERSIONS,
            access: $module::$name::ACCESS,
        }),*];

        const SERVED_VERSIONS: &[VersionRange] = &[$({
            let Versions { min, max, .. } = $module::$name::VERSIONS;
            let range = VersionRange { key: ApiKey::$name, min, max };
            assert!(range.key as i16 == $module::$name::KEY, concat!(stringify!($name), " takes another API's request"));
            assert!(range.is_supported(), concat!(stringify!($name), " serves a version that has no layout in wire"));
            range
        }),*];

        /// Returns the part of a connection that serves requests with this key.
        pub fn route(api_key: i16) -> Route {
            match api_key {
                $($module::$name::KEY => $module::$name::ROUTE,)*
                _ => Route::Dispatch,
            }
        }

        /// Serves a request whose route is [`Route::Dispatch`], and appends the response to `out`.
        pub async fn dispatch(
            client: &ClientConnection,
            header: &RequestHeader,
            body: Bytes,
            out: &mut ResponseBuffer,
        ) -> Result<(), WireError> {
            let cx = RequestContext::new(client, header, body.len());
            match header.api_key {
                $($module::$name::KEY => $module::$name::serve(&cx, body, out).await,)*
                PRIVATE_KEY => Box::pin(inspect::serve(&cx, &body, out)).await,
                unknown => Err(WireError::UnknownApi(unknown)),
            }
        }
    };
}

apis![
    produce::Produce,
    fetch::Fetch,
    list_offsets::ListOffsets,
    metadata::Metadata,
    offset_commit::OffsetCommit,
    offset_fetch::OffsetFetch,
    find_coordinator::FindCoordinator,
    join_group::JoinGroup,
    heartbeat::Heartbeat,
    leave_group::LeaveGroup,
    sync_group::SyncGroup,
    describe_groups::DescribeGroups,
    list_groups::ListGroups,
    sasl_handshake::SaslHandshake,
    api_versions::ApiVersions,
    create_topics::CreateTopics,
    delete_topics::DeleteTopics,
    delete_records::DeleteRecords,
    init_producer_id::InitProducerId,
    offset_for_leader_epoch::OffsetForLeaderEpoch,
    add_partitions_to_txn::AddPartitionsToTxn,
    add_offsets_to_txn::AddOffsetsToTxn,
    end_txn::EndTxn,
    write_txn_markers::WriteTxnMarkers,
    txn_offset_commit::TxnOffsetCommit,
    describe_acls::DescribeAcls,
    create_acls::CreateAcls,
    delete_acls::DeleteAcls,
    describe_configs::DescribeConfigs,
    alter_configs::AlterConfigs,
    alter_replica_log_dirs::AlterReplicaLogDirs,
    describe_log_dirs::DescribeLogDirs,
    sasl_authenticate::SaslAuthenticate,
    create_partitions::CreatePartitions,
    delete_groups::DeleteGroups,
    elect_leaders::ElectLeaders,
    incremental_alter_configs::IncrementalAlterConfigs,
    alter_partition_reassignments::AlterPartitionReassignments,
    list_partition_reassignments::ListPartitionReassignments,
    offset_delete::OffsetDelete,
    describe_client_quotas::DescribeClientQuotas,
    alter_client_quotas::AlterClientQuotas,
    describe_user_scram_credentials::DescribeUserScramCredentials,
    alter_user_scram_credentials::AlterUserScramCredentials,
    describe_quorum::DescribeQuorum,
    update_features::UpdateFeatures,
    describe_cluster::DescribeCluster,
    describe_producers::DescribeProducers,
    unregister_broker::UnregisterBroker,
    describe_transactions::DescribeTransactions,
    list_transactions::ListTransactions,
    consumer_group_heartbeat::ConsumerGroupHeartbeat,
    consumer_group_describe::ConsumerGroupDescribe,
    list_config_resources::ListConfigResources,
    describe_topic_partitions::DescribeTopicPartitions,
    share_group_heartbeat::ShareGroupHeartbeat,
    add_raft_voter::AddRaftVoter,
    remove_raft_voter::RemoveRaftVoter,
    streams_group_heartbeat::StreamsGroupHeartbeat,
];

/// Takes the header off the front of `frame`, and rejects an API or a version that is not served.
pub fn parse_header(frame: &mut BytesMut) -> Result<RequestHeader, WireError> {
    RequestHeader::parse_among(SERVED_VERSIONS, frame)
}
