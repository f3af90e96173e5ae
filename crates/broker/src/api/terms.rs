//! What each request must meet as a whole, before its handler sees it: rights on the cluster, and limits on its size.
//!
//! A request cannot be served without an entry here, so whoever adds an API has to say who may use it. Produce,
//! Fetch and the private API have paths of their own, on which they reach topics only through [`Access`](super::Access).

use highwater_metadata::access::Operation::{self, Alter, Describe, IdempotentWrite};
use highwater_metadata::access::Resource;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseGroup;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use uuid::Uuid;

use super::admin::distinct;
use super::replicas::ELECTION_ERROR_SINCE;
use super::{Call, text};
use crate::error::AdminError;

/// The topics, settings resources, rules, filters or credentials that one request may change.
const MAX_CHANGES: usize = 10_000;
/// The size of such a request. The controller gets it as JSON, which can be six times as large.
const MAX_CHANGE_BYTES: usize = 8 << 20;
/// The groups, settings resources, users or partitions that any other administrative request may name.
const MAX_NAMES: usize = 50_000;
/// A refusal repeats its message for this many items. The rest get the code alone.
const MAX_MESSAGES: usize = 1000;

pub trait Terms: Request {
    /// The response, if the request does not meet them.
    fn refusal(&self, call: &Call<'_>) -> Option<Self::Response>;
}

/// Why a whole request is refused, in the form that its response takes.
struct Refusal {
    code: i16,
    message: StrBytes,
    repeated: usize,
}

/// The handlers of these check the right on each topic or group, and do a bounded amount of work for each element.
macro_rules! checked_by_item {
    ($($request:ty),* $(,)?) => {$(
        impl Terms for $request {
            fn refusal(&self, _: &Call<'_>) -> Option<Self::Response> {
                None
            }
        }
    )*};
}

checked_by_item! {
    MetadataRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest, DeleteRecordsRequest,
    JoinGroupRequest, SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest, ConsumerGroupHeartbeatRequest,
    OffsetCommitRequest, OffsetDeleteRequest, ListGroupsRequest,
}

/// Each entry gives the check, and then the response to a request that fails it.
macro_rules! terms {
    ($($request:ty: |$this:ident, $call:ident| $check:expr, |$refusal:pat_param| $response:expr;)*) => {$(
        impl Terms for $request {
            fn refusal(&self, $call: &Call<'_>) -> Option<Self::Response> {
                let $this = self;
                let $refusal = Refusal::from($check.err()?);
                Some($response)
            }
        }
    )*};
}

// These need a right on the cluster.
terms! {
    CreateAclsRequest: |request, call| on_cluster(call, Alter).and(changes(call, request.creations.len(), "rules")),
    |mut refusal| {
        let results = request.creations.iter().map(|_| {
            AclCreationResult::default().with_error_code(refusal.code).with_error_message(refusal.message())
        });
        CreateAclsResponse::default().with_results(results.collect())
    };

    DeleteAclsRequest: |request, call| on_cluster(call, Alter).and(changes(call, request.filters.len(), "filters")),
    |mut refusal| {
        let results = request.filters.iter().map(|_| {
            DeleteAclsFilterResult::default().with_error_code(refusal.code).with_error_message(refusal.message())
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    };

    DescribeAclsRequest: |_request, call| on_cluster(call, Describe),
    |mut refusal| DescribeAclsResponse::default().with_error_code(refusal.code).with_error_message(refusal.message());

    AlterUserScramCredentialsRequest: |request, call| {
        on_cluster(call, Alter).and(changes(call, request.deletions.len() + request.upsertions.len(), "credentials"))
    },
    |mut refusal| {
        let users = request.deletions.iter().map(|it| &it.name).chain(request.upsertions.iter().map(|it| &it.name));
        let results = distinct(users, |user| *user).into_iter().map(|(user, _)| {
            let result = AlterUserScramCredentialsResult::default().with_user(user.clone());
            result.with_error_code(refusal.code).with_error_message(refusal.message())
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    };

    DescribeUserScramCredentialsRequest: |request, call| {
        on_cluster(call, Describe).and(names(request.users.as_ref().map_or(0, Vec::len), "users"))
    },
    |mut refusal| {
        let response = DescribeUserScramCredentialsResponse::default();
        response.with_error_code(refusal.code).with_error_message(refusal.message())
    };

    DescribeQuorumRequest: |request, call| {
        on_cluster(call, Describe).and(names(request.topics.iter().map(|it| it.partitions.len()).sum(), "partitions"))
    },
    |mut refusal| DescribeQuorumResponse::default().with_error_code(refusal.code).with_error_message(refusal.message());

    DescribeLogDirsRequest: |_request, call| on_cluster(call, Describe),
    |refusal| DescribeLogDirsResponse::default().with_error_code(refusal.code);

    ListPartitionReassignmentsRequest: |_request, call| on_cluster(call, Describe),
    |mut refusal| {
        let response = ListPartitionReassignmentsResponse::default();
        response.with_error_code(refusal.code).with_error_message(refusal.message())
    };

    AlterPartitionReassignmentsRequest: |request, call| {
        on_cluster(call, Alter).and(names(request.topics.iter().map(|it| it.partitions.len()).sum(), "partitions"))
    },
    |mut refusal| {
        let response = AlterPartitionReassignmentsResponse::default();
        response.with_error_code(refusal.code).with_error_message(refusal.message())
    };

    ElectLeadersRequest: |request, call| {
        let partitions = request.topic_partitions.iter().flatten().map(|it| it.partitions.len()).sum();
        on_cluster(call, Alter).and(names(partitions, "partitions"))
    },
    |mut refusal| {
        let topics = request.topic_partitions.iter().flatten().map(|topic| {
            let partitions = topic.partitions.iter().map(|index| {
                let result = PartitionResult::default().with_partition_id(*index);
                result.with_error_code(refusal.code).with_error_message(refusal.message())
            });
            ReplicaElectionResult::default().with_topic(topic.topic.clone()).with_partition_result(partitions.collect())
        });
        let response = ElectLeadersResponse::default().with_replica_election_results(topics.collect());
        response.with_error_code(if call.version >= ELECTION_ERROR_SINCE { refusal.code } else { 0 })
    };

    InitProducerIdRequest: |request, call| {
        if request.transactional_id.is_some() {
            Err(AdminError::new(ResponseError::TransactionalIdAuthorizationFailed, "transactions are not supported"))
        } else if call.caller.access(&call.context.view()).may_write_some_topic() {
            Ok(())
        } else {
            on_cluster(call, IdempotentWrite)
        }
    },
    |refusal| InitProducerIdResponse::default().with_error_code(refusal.code).with_producer_epoch(-1);
}

/// It tells no more of the brokers than Metadata does, which every caller needs in order to reach them.
impl Terms for DescribeClusterRequest {
    fn refusal(&self, _: &Call<'_>) -> Option<Self::Response> {
        None
    }
}

// The handlers of these check the right on each item.
terms! {
    CreateTopicsRequest: |request, call| changes(call, request.topics.len(), "topics"),
    |mut refusal| {
        let topics = request.topics.iter().map(|topic| {
            let result = CreatableTopicResult::default().with_name(topic.name.clone());
            result.with_error_code(refusal.code).with_error_message(refusal.message())
        });
        CreateTopicsResponse::default().with_topics(topics.collect())
    };

    DeleteTopicsRequest: |request, call| changes(call, request.topics.len() + request.topic_names.len(), "topics"),
    |mut refusal| {
        let named = request.topic_names.iter().map(|name| (Some(name), Uuid::nil()));
        let topics = named.chain(request.topics.iter().map(|it| (it.name.as_ref(), it.topic_id))).map(|(name, id)| {
            let result = DeletableTopicResult::default().with_name(name.cloned()).with_topic_id(id);
            result.with_error_code(refusal.code).with_error_message(refusal.message())
        });
        DeleteTopicsResponse::default().with_responses(topics.collect())
    };

    CreatePartitionsRequest: |request, call| changes(call, request.topics.len(), "topics"),
    |mut refusal| {
        let topics = request.topics.iter().map(|topic| {
            let result = CreatePartitionsTopicResult::default().with_name(topic.name.clone());
            result.with_error_code(refusal.code).with_error_message(refusal.message())
        });
        CreatePartitionsResponse::default().with_results(topics.collect())
    };

    AlterConfigsRequest: |request, call| changes(call, request.resources.len(), "resources"),
    |mut refusal| {
        let resources = request.resources.iter().map(|it| {
            alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(it.resource_type)
                .with_resource_name(it.resource_name.clone())
                .with_error_code(refusal.code)
                .with_error_message(refusal.message())
        });
        AlterConfigsResponse::default().with_responses(resources.collect())
    };

    IncrementalAlterConfigsRequest: |request, call| changes(call, request.resources.len(), "resources"),
    |mut refusal| {
        let resources = request.resources.iter().map(|it| {
            incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(it.resource_type)
                .with_resource_name(it.resource_name.clone())
                .with_error_code(refusal.code)
                .with_error_message(refusal.message())
        });
        IncrementalAlterConfigsResponse::default().with_responses(resources.collect())
    };

    DescribeConfigsRequest: |request, _call| names(request.resources.len(), "resources"),
    |mut refusal| {
        let resources = request.resources.iter().map(|it| {
            DescribeConfigsResult::default()
                .with_resource_type(it.resource_type)
                .with_resource_name(it.resource_name.clone())
                .with_error_code(refusal.code)
                .with_error_message(refusal.message())
        });
        DescribeConfigsResponse::default().with_results(resources.collect())
    };

    FindCoordinatorRequest: |request, _call| names(request.coordinator_keys.len(), "groups"),
    |mut refusal| {
        let keys = request.coordinator_keys.iter().map(|key| {
            let result = Coordinator::default().with_key(key.clone()).with_node_id((-1).into()).with_port(-1);
            result.with_error_code(refusal.code).with_error_message(refusal.message())
        });
        FindCoordinatorResponse::default().with_coordinators(keys.collect())
    };

    DescribeGroupsRequest: |request, _call| names(request.groups.len(), "groups"),
    |refusal| {
        let groups = request.groups.iter().cloned();
        let groups = groups.map(|id| DescribedGroup::default().with_group_id(id).with_error_code(refusal.code));
        DescribeGroupsResponse::default().with_groups(groups.collect())
    };

    DeleteGroupsRequest: |request, _call| names(request.groups_names.len(), "groups"),
    |refusal| {
        let groups = request.groups_names.iter().cloned();
        let groups = groups.map(|id| DeletableGroupResult::default().with_group_id(id).with_error_code(refusal.code));
        DeleteGroupsResponse::default().with_results(groups.collect())
    };

    OffsetFetchRequest: |request, _call| names(request.groups.len(), "groups"),
    |refusal| {
        let groups = request.groups.iter().map(|it| {
            OffsetFetchResponseGroup::default().with_group_id(it.group_id.clone()).with_error_code(refusal.code)
        });
        OffsetFetchResponse::default().with_groups(groups.collect())
    };
}

fn on_cluster(call: &Call<'_>, operation: Operation) -> Result<(), AdminError> {
    Ok(call.caller.require(operation, Resource::Cluster)?)
}

fn changes(call: &Call<'_>, count: usize, noun: &str) -> Result<(), AdminError> {
    at_most(MAX_CHANGES, count, noun).and(at_most(MAX_CHANGE_BYTES, call.bytes, "bytes"))
}

fn names(count: usize, noun: &str) -> Result<(), AdminError> {
    at_most(MAX_NAMES, count, noun)
}

fn at_most(limit: usize, count: usize, noun: &str) -> Result<(), AdminError> {
    if count <= limit {
        return Ok(());
    }
    let message = format!("such a request can have {limit} {noun} at most, not {count}; split it");
    Err(AdminError::new(ResponseError::PolicyViolation, message))
}

impl Refusal {
    fn message(&mut self) -> Option<StrBytes> {
        self.repeated += 1;
        (self.repeated <= MAX_MESSAGES).then(|| self.message.clone())
    }
}

impl From<AdminError> for Refusal {
    fn from(AdminError { error, message }: AdminError) -> Self {
        Self { code: error.code(), message: text(message), repeated: 0 }
    }
}
