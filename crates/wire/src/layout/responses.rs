//! The layout of each served response, in the served versions.

layouts! {
    ProduceResponse {
        responses: [{
            name: string until 12, topic_id: uuid since 13,
            partition_responses: [{
                index: i32, error_code: i16, base_offset: i64, log_append_time_ms: i64, log_start_offset: i64 since 5,
                record_errors: [{ batch_index: i32, batch_index_error_message: string }] since 8,
                error_message: string since 8,
                current_leader: { leader_id: i32, leader_epoch: i32 } since 10 tag 0,
            }],
        }],
        throttle_time_ms: i32,
        node_endpoints: [{ node_id: i32, host: string, port: i32, rack: string }] since 10 tag 0,
    }
    FetchResponse {
        throttle_time_ms: i32, error_code: i16 since 7, session_id: i32 since 7,
        responses: [{
            topic: string until 12, topic_id: uuid since 13,
            partitions: [{
                partition_index: i32, error_code: i16, high_watermark: i64, last_stable_offset: i64,
                log_start_offset: i64 since 5,
                aborted_transactions: [{ producer_id: i64, first_offset: i64 }],
                preferred_read_replica: i32 since 11, records: bytes,
                diverging_epoch: { epoch: i32, end_offset: i64 } tag 0,
                current_leader: { leader_id: i32, leader_epoch: i32 } tag 1,
                snapshot_id: { end_offset: i64, epoch: i32 } tag 2,
            }],
        }],
        node_endpoints: [{ node_id: i32, host: string, port: i32, rack: string }] since 16 tag 0,
    }
    ListOffsetsResponse {
        throttle_time_ms: i32 since 2,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, error_code: i16, timestamp: i64, offset: i64, leader_epoch: i32 since 4,
            }],
        }],
    }
    MetadataResponse {
        throttle_time_ms: i32 since 3,
        brokers: [{ node_id: i32, host: string, port: i32, rack: string since 1 }],
        cluster_id: string since 2, controller_id: i32 since 1,
        topics: [{
            error_code: i16, name: string, topic_id: uuid since 10, is_internal: bool since 1,
            partitions: [{
                error_code: i16, partition_index: i32, leader_id: i32, leader_epoch: i32 since 7, replica_nodes: [i32],
                isr_nodes: [i32], offline_replicas: [i32] since 5,
            }],
            topic_authorized_operations: i32 since 8,
        }],
        cluster_authorized_operations: i32 since 8 until 10, error_code: i16 since 13,
    }
    OffsetCommitResponse {
        throttle_time_ms: i32 since 3,
        topics: [{
            name: string until 9, topic_id: uuid since 10, partitions: [{ partition_index: i32, error_code: i16 }],
        }],
    }
    OffsetFetchResponse {
        throttle_time_ms: i32 since 3,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, committed_offset: i64, committed_leader_epoch: i32 since 5, metadata: string,
                error_code: i16,
            }],
        }] until 7,
        error_code: i16 since 2 until 7,
        groups: [{
            group_id: string,
            topics: [{
                name: string until 9, topic_id: uuid since 10,
                partitions: [{
                    partition_index: i32, committed_offset: i64, committed_leader_epoch: i32, metadata: string,
                    error_code: i16,
                }],
            }],
            error_code: i16,
        }] since 8,
    }
    FindCoordinatorResponse {
        throttle_time_ms: i32 since 1, error_code: i16 until 3, error_message: string since 1 until 3,
        node_id: i32 until 3, host: string until 3, port: i32 until 3,
        coordinators: [{
            key: string, node_id: i32, host: string, port: i32, error_code: i16, error_message: string,
        }] since 4,
    }
    JoinGroupResponse {
        throttle_time_ms: i32 since 2, error_code: i16, generation_id: i32, protocol_type: string since 7,
        protocol_name: string, leader: string, skip_assignment: bool since 9, member_id: string,
        members: [{ member_id: string, group_instance_id: string since 5, metadata: bytes }],
    }
    HeartbeatResponse { throttle_time_ms: i32 since 1, error_code: i16 }
    LeaveGroupResponse {
        throttle_time_ms: i32 since 1, error_code: i16,
        members: [{ member_id: string, group_instance_id: string, error_code: i16 }] since 3,
    }
    SyncGroupResponse {
        throttle_time_ms: i32 since 1, error_code: i16, protocol_type: string since 5, protocol_name: string since 5,
        assignment: bytes,
    }
    DescribeGroupsResponse {
        throttle_time_ms: i32 since 1,
        groups: [{
            error_code: i16, error_message: string since 6, group_id: string, group_state: string,
            protocol_type: string, protocol_data: string,
            members: [{
                member_id: string, group_instance_id: string since 4, client_id: string, client_host: string,
                member_metadata: bytes, member_assignment: bytes,
            }],
            authorized_operations: i32 since 3,
        }],
    }
    ListGroupsResponse {
        throttle_time_ms: i32 since 1, error_code: i16,
        groups: [{ group_id: string, protocol_type: string, group_state: string since 4, group_type: string since 5 }],
    }
    SaslHandshakeResponse { error_code: i16, mechanisms: [string] }
    ApiVersionsResponse {
        error_code: i16,
        api_keys: [{ api_key: i16, min_version: i16, max_version: i16 }],
        throttle_time_ms: i32 since 1,
        supported_features: [{ name: string, min_version: i16, max_version: i16 }] tag 0,
        finalized_features_epoch: i64 tag 1,
        finalized_features: [{
            name: string, max_version_level: i16, min_version_level: i16,
        }] tag 2,
        zk_migration_ready: bool tag 3,
    }
    CreateTopicsResponse {
        throttle_time_ms: i32 since 2,
        topics: [{
            name: string, topic_id: uuid since 7, error_code: i16, error_message: string since 1,
            num_partitions: i32 since 5, replication_factor: i16 since 5,
            configs: [{ name: string, value: string, read_only: bool, config_source: i8, is_sensitive: bool }] since 5,
            topic_config_error_code: i16 tag 0,
        }],
    }
    DeleteTopicsResponse {
        throttle_time_ms: i32 since 1,
        responses: [{ name: string, topic_id: uuid since 6, error_code: i16, error_message: string since 5 }],
    }
    DeleteRecordsResponse {
        throttle_time_ms: i32,
        topics: [{ name: string, partitions: [{ partition_index: i32, low_watermark: i64, error_code: i16 }] }],
    }
    InitProducerIdResponse { throttle_time_ms: i32, error_code: i16, producer_id: i64, producer_epoch: i16 }
    OffsetForLeaderEpochResponse {
        throttle_time_ms: i32 since 2,
        topics: [{
            topic: string,
            partitions: [{ error_code: i16, partition: i32, leader_epoch: i32 since 1 else -1, end_offset: i64 }],
        }],
    }
    AddPartitionsToTxnResponse {
        throttle_time_ms: i32, error_code: i16 since 4,
        results_by_transaction: [{
            transactional_id: string,
            topic_results: [{
                name: string, results_by_partition: [{ partition_index: i32, partition_error_code: i16 }],
            }],
        }] since 4,
        results_by_topic: [{
            name: string, results_by_partition: [{ partition_index: i32, partition_error_code: i16 }],
        }] until 3,
    }
    AddOffsetsToTxnResponse { throttle_time_ms: i32, error_code: i16 }
    EndTxnResponse { throttle_time_ms: i32, error_code: i16, producer_id: i64 since 5, producer_epoch: i16 since 5 }
    WriteTxnMarkersResponse {
        markers: [{
            producer_id: i64,
            topics: [{ name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
        }],
    }
    TxnOffsetCommitResponse {
        throttle_time_ms: i32,
        topics: [{ name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
    }
    DescribeAclsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        resources: [{
            resource_type: i8, resource_name: string, pattern_type: i8 since 1 else 3,
            acls: [{ principal: string, host: string, operation: i8, permission_type: i8 }],
        }],
    }
    CreateAclsResponse { throttle_time_ms: i32, results: [{ error_code: i16, error_message: string }] }
    DeleteAclsResponse {
        throttle_time_ms: i32,
        filter_results: [{
            error_code: i16, error_message: string,
            matching_acls: [{
                error_code: i16, error_message: string, resource_type: i8, resource_name: string,
                pattern_type: i8 since 1 else 3, principal: string, host: string, operation: i8, permission_type: i8,
            }],
        }],
    }
    DescribeConfigsResponse {
        throttle_time_ms: i32,
        results: [{
            error_code: i16, error_message: string, resource_type: i8, resource_name: string,
            configs: [{
                name: string, value: string, read_only: bool, config_source: i8, is_sensitive: bool,
                synonyms: [{ name: string, value: string, source: i8 }] since 1,
                config_type: i8 since 3, documentation: string since 3,
            }],
        }],
    }
    AlterConfigsResponse {
        throttle_time_ms: i32,
        responses: [{ error_code: i16, error_message: string, resource_type: i8, resource_name: string }],
    }
    AlterReplicaLogDirsResponse {
        throttle_time_ms: i32,
        results: [{ topic_name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
    }
    DescribeLogDirsResponse {
        throttle_time_ms: i32, error_code: i16 since 3,
        results: [{
            error_code: i16, log_dir: string,
            topics: [{
                name: string,
                partitions: [{ partition_index: i32, partition_size: i64, offset_lag: i64, is_future_key: bool }],
            }],
            total_bytes: i64 since 4, usable_bytes: i64 since 4, is_cordoned: bool since 5,
        }],
    }
    SaslAuthenticateResponse {
        error_code: i16, error_message: string, auth_bytes: bytes, session_lifetime_ms: i64 since 1,
    }
    CreatePartitionsResponse {
        throttle_time_ms: i32,
        results: [{ name: string, error_code: i16, error_message: string }],
    }
    DeleteGroupsResponse { throttle_time_ms: i32, results: [{ group_id: string, error_code: i16 }] }
    ElectLeadersResponse {
        throttle_time_ms: i32, error_code: i16 since 1,
        replica_election_results: [{
            topic: string,
            partition_result: [{ partition_id: i32, error_code: i16, error_message: string }],
        }],
    }
    IncrementalAlterConfigsResponse {
        throttle_time_ms: i32,
        responses: [{ error_code: i16, error_message: string, resource_type: i8, resource_name: string }],
    }
    AlterPartitionReassignmentsResponse {
        throttle_time_ms: i32, allow_replication_factor_change: bool since 1, error_code: i16, error_message: string,
        responses: [{ name: string, partitions: [{ partition_index: i32, error_code: i16, error_message: string }] }],
    }
    ListPartitionReassignmentsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        topics: [{
            name: string,
            partitions: [{ partition_index: i32, replicas: [i32], adding_replicas: [i32], removing_replicas: [i32] }],
        }],
    }
    OffsetDeleteResponse {
        error_code: i16, throttle_time_ms: i32,
        topics: [{ name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
    }
    DescribeClientQuotasResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        entries: [{ entity: [{ entity_type: string, entity_name: string }], values: [{ key: string, value: f64 }] }],
    }
    AlterClientQuotasResponse {
        throttle_time_ms: i32,
        entries: [{ error_code: i16, error_message: string, entity: [{ entity_type: string, entity_name: string }] }],
    }
    DescribeUserScramCredentialsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        results: [{
            user: string, error_code: i16, error_message: string,
            credential_infos: [{ mechanism: i8, iterations: i32 }],
        }],
    }
    AlterUserScramCredentialsResponse {
        throttle_time_ms: i32, results: [{ user: string, error_code: i16, error_message: string }],
    }
    DescribeQuorumResponse {
        error_code: i16, error_message: string since 2,
        topics: [{
            topic_name: string,
            partitions: [{
                partition_index: i32, error_code: i16, error_message: string since 2, leader_id: i32, leader_epoch: i32,
                high_watermark: i64,
                current_voters: [{
                    replica_id: i32, replica_directory_id: uuid since 2, log_end_offset: i64,
                    last_fetch_timestamp: i64 since 1, last_caught_up_timestamp: i64 since 1,
                }],
                observers: [{
                    replica_id: i32, replica_directory_id: uuid since 2, log_end_offset: i64,
                    last_fetch_timestamp: i64 since 1, last_caught_up_timestamp: i64 since 1,
                }],
            }],
        }],
        nodes: [{ node_id: i32, listeners: [{ name: string, host: string, port: u16 }] }] since 2,
    }
    UpdateFeaturesResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        results: [{ feature: string, error_code: i16, error_message: string }] until 1,
    }
    DescribeClusterResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, endpoint_type: i8 since 1, cluster_id: string,
        controller_id: i32,
        brokers: [{ broker_id: i32, host: string, port: i32, rack: string, is_fenced: bool since 2 }],
        cluster_authorized_operations: i32,
    }
    DescribeProducersResponse {
        throttle_time_ms: i32,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, error_code: i16, error_message: string,
                active_producers: [{
                    producer_id: i64, producer_epoch: i32, last_sequence: i32, last_timestamp: i64,
                    coordinator_epoch: i32, current_txn_start_offset: i64,
                }],
            }],
        }],
    }
    UnregisterBrokerResponse { throttle_time_ms: i32, error_code: i16, error_message: string }
    DescribeTransactionsResponse {
        throttle_time_ms: i32,
        transaction_states: [{
            error_code: i16, transactional_id: string, transaction_state: string, transaction_timeout_ms: i32,
            transaction_start_time_ms: i64, producer_id: i64, producer_epoch: i16,
            topics: [{ topic: string, partitions: [i32] }],
        }],
    }
    ListTransactionsResponse {
        throttle_time_ms: i32, error_code: i16, unknown_state_filters: [string],
        transaction_states: [{ transactional_id: string, producer_id: i64, transaction_state: string }],
    }
    ConsumerGroupHeartbeatResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, member_id: string, member_epoch: i32,
        heartbeat_interval_ms: i32,
        assignment: ({ topic_partitions: [{ topic_id: uuid, partitions: [i32] }] }),
    }
    ConsumerGroupDescribeResponse {
        throttle_time_ms: i32,
        groups: [{
            error_code: i16, error_message: string, group_id: string, group_state: string, group_epoch: i32,
            assignment_epoch: i32, assignor_name: string,
            members: [{
                member_id: string, instance_id: string, rack_id: string, member_epoch: i32, client_id: string,
                client_host: string, subscribed_topic_names: [string], subscribed_topic_regex: string,
                assignment: { topic_partitions: [{ topic_id: uuid, topic_name: string, partitions: [i32] }] },
                target_assignment: { topic_partitions: [{ topic_id: uuid, topic_name: string, partitions: [i32] }] },
                member_type: i8 since 1,
            }],
            authorized_operations: i32,
        }],
    }
    ListConfigResourcesResponse {
        throttle_time_ms: i32, error_code: i16, config_resources: [{ resource_name: string, resource_type: i8 since 1 }],
    }
    DescribeTopicPartitionsResponse {
        throttle_time_ms: i32,
        topics: [{
            error_code: i16, name: string, topic_id: uuid, is_internal: bool,
            partitions: [{
                error_code: i16, partition_index: i32, leader_id: i32, leader_epoch: i32, replica_nodes: [i32],
                isr_nodes: [i32], eligible_leader_replicas: [i32], last_known_elr: [i32], offline_replicas: [i32],
            }],
            topic_authorized_operations: i32,
        }],
        next_cursor: ({ topic_name: string, partition_index: i32 }),
    }
    ShareGroupHeartbeatResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, member_id: string, member_epoch: i32,
        heartbeat_interval_ms: i32,
        assignment: ({ topic_partitions: [{ topic_id: uuid, partitions: [i32] }] }),
    }
    AddRaftVoterResponse { throttle_time_ms: i32, error_code: i16, error_message: string }
    RemoveRaftVoterResponse { throttle_time_ms: i32, error_code: i16, error_message: string }
    StreamsGroupHeartbeatResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, member_id: string, member_epoch: i32,
        heartbeat_interval_ms: i32, acceptable_recovery_lag: i32, task_offset_interval_ms: i32,
        status: [{ status_code: i8, status_detail: string }],
        active_tasks: [{ subtopology_id: string, partitions: [i32] }],
        standby_tasks: [{ subtopology_id: string, partitions: [i32] }],
        warmup_tasks: [{ subtopology_id: string, partitions: [i32] }],
        endpoint_information_epoch: i32,
        partitions_by_user_endpoint: [{
            user_endpoint: { host: string, port: u16 },
            active_partitions: [{ topic: string, partitions: [i32] }],
            standby_partitions: [{ topic: string, partitions: [i32] }],
        }],
    }
}
