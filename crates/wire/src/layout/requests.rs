//! Each API that this crate can read and write: its key, the versions that its layouts describe, and its request.
//!
//! The entries are in order of key.

layouts! {
    requests:
    Produce 3..=13:
    ProduceRequest {
        transactional_id: string, acks: i16, timeout_ms: i32,
        topic_data: [{ name: string until 12, topic_id: uuid since 13, partition_data: [{ index: i32, records: bytes }] }],
    }
    Fetch 4..=18:
    FetchRequest {
        replica_id: i32 until 14, max_wait_ms: i32, min_bytes: i32, max_bytes: i32, isolation_level: i8,
        session_id: i32 since 7, session_epoch: i32 since 7,
        topics: [{
            topic: string until 12, topic_id: uuid since 13,
            partitions: [{
                partition: i32, current_leader_epoch: i32 since 9, fetch_offset: i64, last_fetched_epoch: i32 since 12,
                log_start_offset: i64 since 5, partition_max_bytes: i32, replica_directory_id: uuid since 17 tag 0,
                high_watermark: i64 since 18 tag 1,
            }],
        }],
        forgotten_topics_data: [{ topic: string until 12, topic_id: uuid since 13, partitions: [i32] }] since 7,
        rack_id: string since 11, cluster_id: string tag 0,
        replica_state: { replica_id: i32, replica_epoch: i64 } since 15 tag 1,
    }
    ListOffsets 1..=11:
    ListOffsetsRequest {
        replica_id: i32, isolation_level: i8 since 2,
        topics: [{
            name: string,
            partitions: [{ partition_index: i32, current_leader_epoch: i32 since 4, timestamp: i64 }],
        }],
        timeout_ms: i32 since 10,
    }
    Metadata 0..=13:
    MetadataRequest {
        topics: [{ topic_id: uuid since 10, name: string }],
        allow_auto_topic_creation: bool since 4, include_cluster_authorized_operations: bool since 8 until 10,
        include_topic_authorized_operations: bool since 8,
    }
    OffsetCommit 1..=10:
    OffsetCommitRequest {
        group_id: string, generation_id_or_member_epoch: i32, member_id: string, group_instance_id: string since 7,
        retention_time_ms: i64 since 2 until 4 else -1,
        topics: [{
            name: string until 9, topic_id: uuid since 10,
            partitions: [{
                partition_index: i32, committed_offset: i64, committed_leader_epoch: i32 since 6,
                commit_timestamp: i64 until 1 else -1, committed_metadata: string,
            }],
        }],
    }
    OffsetFetch 1..=10:
    OffsetFetchRequest {
        group_id: string until 7,
        topics: [{ name: string, partition_indexes: [i32] }] until 7,
        groups: [{
            group_id: string, member_id: string since 9, member_epoch: i32 since 9,
            topics: [{ name: string until 9, topic_id: uuid since 10, partition_indexes: [i32] }],
        }] since 8,
        require_stable: bool since 7,
    }
    FindCoordinator 0..=6:
    FindCoordinatorRequest { key: string until 3, key_type: i8 since 1, coordinator_keys: [string] since 4 }
    JoinGroup 0..=9:
    JoinGroupRequest {
        group_id: string, session_timeout_ms: i32, rebalance_timeout_ms: i32 since 1, member_id: string,
        group_instance_id: string since 5, protocol_type: string,
        protocols: [{ name: string, metadata: bytes }],
        reason: string since 8,
    }
    Heartbeat 0..=4:
    HeartbeatRequest { group_id: string, generation_id: i32, member_id: string, group_instance_id: string since 3 }
    LeaveGroup 0..=5:
    LeaveGroupRequest {
        group_id: string, member_id: string until 2,
        members: [{ member_id: string, group_instance_id: string, reason: string since 5 }] since 3,
    }
    SyncGroup 0..=5:
    SyncGroupRequest {
        group_id: string, generation_id: i32, member_id: string, group_instance_id: string since 3,
        protocol_type: string since 5, protocol_name: string since 5,
        assignments: [{ member_id: string, assignment: bytes }],
    }
    DescribeGroups 0..=6:
    DescribeGroupsRequest { groups: [string], include_authorized_operations: bool since 3 }
    ListGroups 0..=5:
    ListGroupsRequest { states_filter: [string] since 4, types_filter: [string] since 5 }
    SaslHandshake 0..=1:
    SaslHandshakeRequest { mechanism: string }
    ApiVersions 0..=4:
    ApiVersionsRequest { client_software_name: string since 3, client_software_version: string since 3 }
    CreateTopics 0..=7:
    CreateTopicsRequest {
        topics: [{
            name: string, num_partitions: i32, replication_factor: i16,
            assignments: [{ partition_index: i32, broker_ids: [i32] }],
            configs: [{ name: string, value: string }],
        }],
        timeout_ms: i32, validate_only: bool since 1,
    }
    DeleteTopics 0..=6:
    DeleteTopicsRequest {
        topics: [{ name: string, topic_id: uuid }] since 6,
        topic_names: [string] until 5, timeout_ms: i32,
    }
    DeleteRecords 0..=2:
    DeleteRecordsRequest {
        topics: [{ name: string, partitions: [{ partition_index: i32, offset: i64 }] }],
        timeout_ms: i32,
    }
    InitProducerId 0..=5:
    InitProducerIdRequest {
        transactional_id: string, transaction_timeout_ms: i32, producer_id: i64 since 3, producer_epoch: i16 since 3,
    }
    OffsetForLeaderEpoch 0..=4:
    OffsetForLeaderEpochRequest {
        replica_id: i32 since 3,
        topics: [{
            topic: string,
            partitions: [{ partition: i32, current_leader_epoch: i32 since 2 else -1, leader_epoch: i32 }],
        }],
    }
    AddPartitionsToTxn 0..=5:
    AddPartitionsToTxnRequest {
        transactions: [{
            transactional_id: string, producer_id: i64, producer_epoch: i16, verify_only: bool,
            topics: [{ name: string, partitions: [i32] }],
        }] since 4,
        transactional_id: string until 3, producer_id: i64 until 3, producer_epoch: i16 until 3,
        topics: [{ name: string, partitions: [i32] }] until 3,
    }
    AddOffsetsToTxn 0..=4:
    AddOffsetsToTxnRequest { transactional_id: string, producer_id: i64, producer_epoch: i16, group_id: string }
    EndTxn 0..=5:
    EndTxnRequest { transactional_id: string, producer_id: i64, producer_epoch: i16, committed: bool }
    WriteTxnMarkers 1..=2:
    WriteTxnMarkersRequest {
        markers: [{
            producer_id: i64, producer_epoch: i16, transaction_result: bool,
            topics: [{ name: string, partition_indexes: [i32] }],
            coordinator_epoch: i32, transaction_version: i8 since 2,
        }],
    }
    TxnOffsetCommit 0..=5:
    TxnOffsetCommitRequest {
        transactional_id: string, group_id: string, producer_id: i64, producer_epoch: i16, generation_id: i32 since 3,
        member_id: string since 3, group_instance_id: string since 3,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, committed_offset: i64, committed_leader_epoch: i32 since 2,
                committed_metadata: string,
            }],
        }],
    }
    // Pattern type 3 is a literal name.
    DescribeAcls 0..=3:
    DescribeAclsRequest {
        resource_type_filter: i8, resource_name_filter: string, pattern_type_filter: i8 since 1 else 3,
        principal_filter: string, host_filter: string, operation: i8, permission_type: i8,
    }
    CreateAcls 0..=3:
    CreateAclsRequest {
        creations: [{
            resource_type: i8, resource_name: string, resource_pattern_type: i8 since 1 else 3, principal: string,
            host: string, operation: i8, permission_type: i8,
        }],
    }
    DeleteAcls 0..=3:
    DeleteAclsRequest {
        filters: [{
            resource_type_filter: i8, resource_name_filter: string, pattern_type_filter: i8 since 1 else 3,
            principal_filter: string, host_filter: string, operation: i8, permission_type: i8,
        }],
    }
    DescribeConfigs 0..=4:
    DescribeConfigsRequest {
        resources: [{ resource_type: i8, resource_name: string, configuration_keys: [string] }],
        include_synonyms: bool since 1, include_documentation: bool since 3,
    }
    AlterConfigs 0..=2:
    AlterConfigsRequest {
        resources: [{ resource_type: i8, resource_name: string, configs: [{ name: string, value: string }] }],
        validate_only: bool,
    }
    AlterReplicaLogDirs 0..=2:
    AlterReplicaLogDirsRequest { dirs: [{ path: string, topics: [{ name: string, partitions: [i32] }] }] }
    DescribeLogDirs 0..=5:
    DescribeLogDirsRequest { topics: [{ topic: string, partitions: [i32] }] }
    SaslAuthenticate 0..=2:
    SaslAuthenticateRequest { auth_bytes: bytes }
    CreatePartitions 0..=3:
    CreatePartitionsRequest {
        topics: [{ name: string, count: i32, assignments: [{ broker_ids: [i32] }] }],
        timeout_ms: i32, validate_only: bool,
    }
    DeleteGroups 0..=2:
    DeleteGroupsRequest { groups_names: [string] }
    ElectLeaders 0..=2:
    ElectLeadersRequest {
        election_type: i8 since 1,
        topic_partitions: [{ topic: string, partitions: [i32] }],
        timeout_ms: i32,
    }
    IncrementalAlterConfigs 0..=1:
    IncrementalAlterConfigsRequest {
        resources: [{
            resource_type: i8, resource_name: string,
            configs: [{ name: string, config_operation: i8, value: string }],
        }],
        validate_only: bool,
    }
    AlterPartitionReassignments 0..=1:
    AlterPartitionReassignmentsRequest {
        timeout_ms: i32, allow_replication_factor_change: bool since 1,
        topics: [{ name: string, partitions: [{ partition_index: i32, replicas: [i32] }] }],
    }
    ListPartitionReassignments 0..=0:
    ListPartitionReassignmentsRequest { timeout_ms: i32, topics: [{ name: string, partition_indexes: [i32] }] }
    OffsetDelete 0..=0:
    OffsetDeleteRequest { group_id: string, topics: [{ name: string, partitions: [{ partition_index: i32 }] }] }
    DescribeClientQuotas 0..=1:
    DescribeClientQuotasRequest { components: [{ entity_type: string, match_type: i8, _match: string }], strict: bool }
    AlterClientQuotas 0..=1:
    AlterClientQuotasRequest {
        entries: [{
            entity: [{ entity_type: string, entity_name: string }], ops: [{ key: string, value: f64, remove: bool }],
        }],
        validate_only: bool,
    }
    DescribeUserScramCredentials 0..=0:
    DescribeUserScramCredentialsRequest { users: [{ name: string }] }
    AlterUserScramCredentials 0..=0:
    AlterUserScramCredentialsRequest {
        deletions: [{ name: string, mechanism: i8 }],
        upsertions: [{ name: string, mechanism: i8, iterations: i32, salt: bytes, salted_password: bytes }],
    }
    DescribeQuorum 0..=2:
    DescribeQuorumRequest { topics: [{ topic_name: string, partitions: [{ partition_index: i32 }] }] }
    UpdateFeatures 0..=2:
    UpdateFeaturesRequest {
        timeout_ms: i32,
        feature_updates: [{ feature: string, max_version_level: i16, allow_downgrade: bool until 0, upgrade_type: i8 since 1 }],
        validate_only: bool since 1,
    }
    DescribeCluster 0..=2:
    DescribeClusterRequest {
        include_cluster_authorized_operations: bool, endpoint_type: i8 since 1, include_fenced_brokers: bool since 2,
    }
    DescribeProducers 0..=0:
    DescribeProducersRequest { topics: [{ name: string, partition_indexes: [i32] }] }
    UnregisterBroker 0..=0:
    UnregisterBrokerRequest { broker_id: i32 }
    DescribeTransactions 0..=0:
    DescribeTransactionsRequest { transactional_ids: [string] }
    ListTransactions 0..=2:
    ListTransactionsRequest {
        state_filters: [string], producer_id_filters: [i64], duration_filter: i64 since 1,
        transactional_id_pattern: string since 2,
    }
    ConsumerGroupHeartbeat 0..=1:
    ConsumerGroupHeartbeatRequest {
        group_id: string, member_id: string, member_epoch: i32, instance_id: string, rack_id: string,
        rebalance_timeout_ms: i32, subscribed_topic_names: [string], subscribed_topic_regex: string since 1,
        server_assignor: string,
        topic_partitions: [{ topic_id: uuid, partitions: [i32] }],
    }
    ConsumerGroupDescribe 0..=1:
    ConsumerGroupDescribeRequest { group_ids: [string], include_authorized_operations: bool }
    ListConfigResources 0..=1:
    ListConfigResourcesRequest { resource_types: [i8] since 1 }
    DescribeTopicPartitions 0..=0:
    DescribeTopicPartitionsRequest {
        topics: [{ name: string }], response_partition_limit: i32,
        cursor: ({ topic_name: string, partition_index: i32 }),
    }
    ShareGroupHeartbeat 1..=1:
    ShareGroupHeartbeatRequest {
        group_id: string, member_id: string, member_epoch: i32, rack_id: string, subscribed_topic_names: [string],
    }
    AddRaftVoter 0..=0:
    AddRaftVoterRequest {
        cluster_id: string, timeout_ms: i32, voter_id: i32, voter_directory_id: uuid,
        listeners: [{ name: string, host: string, port: u16 }],
    }
    RemoveRaftVoter 0..=0:
    RemoveRaftVoterRequest { cluster_id: string, voter_id: i32, voter_directory_id: uuid }
    StreamsGroupHeartbeat 0..=0:
    StreamsGroupHeartbeatRequest {
        group_id: string, member_id: string, member_epoch: i32, endpoint_information_epoch: i32, instance_id: string,
        rack_id: string, rebalance_timeout_ms: i32,
        topology: ({
            epoch: i32,
            subtopologies: [{
                subtopology_id: string, source_topics: [string], source_topic_regex: [string],
                state_changelog_topics: [{
                    name: string, partitions: i32, replication_factor: i16,
                    topic_configs: [{ key: string, value: string }],
                }],
                repartition_sink_topics: [string],
                repartition_source_topics: [{
                    name: string, partitions: i32, replication_factor: i16,
                    topic_configs: [{ key: string, value: string }],
                }],
                copartition_groups: [{
                    source_topics: [i16], source_topic_regex: [i16], repartition_source_topics: [i16],
                }],
            }],
        }),
        active_tasks: [{ subtopology_id: string, partitions: [i32] }],
        standby_tasks: [{ subtopology_id: string, partitions: [i32] }],
        warmup_tasks: [{ subtopology_id: string, partitions: [i32] }],
        process_id: string, user_endpoint: ({ host: string, port: u16 }), client_tags: [{ key: string, value: string }],
        task_offsets: [{ subtopology_id: string, partition: i32, offset: i64 }],
        task_end_offsets: [{ subtopology_id: string, partition: i32, offset: i64 }],
        shutdown_application: bool,
    }
}
