//! The Kafka API: which handler answers which request, and what they have in common.

mod access;
mod admin;
mod catch_up;
mod cluster;
mod configs;
mod create_topics;
mod delete_records;
mod fetch;
mod metadata;
mod offsets;
mod produce;
mod producer_ids;
mod query;
mod refused_batches;
mod replicas;
mod rules;
mod terms;
mod topics;
mod users;
mod validator;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::protocol::{AdminRequest, Reply};
use highwater_metadata::{Address, Broker, BrokerState, FeatureLevel, Image, LeaderEpoch, NodeId, Partition, protocol};
use highwater_proto::link::Answer;
use highwater_wire::{Endpoint, Guarded, LeaderHint, RequestHeader, WireError, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

pub use self::access::{Access, KnownTopics};
pub use self::catch_up::{BRIEFLY, ControllerPosition, Freshness, PATIENTLY};
pub use self::create_topics::{create, default_topic};
pub use self::produce::Pipeline;
pub use self::producer_ids::ProducerIds;
use self::terms::Terms;
use crate::context::Context;
use crate::error::AdminError;
use crate::groups::api as groups;
use crate::net::Output;
use crate::view::View;

/// What a response says of authorized operations that were not asked for.
const OPERATIONS_NOT_ASKED: i32 = i32::MIN;
/// Kafka takes a timeout of zero to mean that the caller will not wait for the outcome. Here that is soon known.
const LEAST_ADMIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Who is at the other end of a connection, and the broker that they have reached.
pub struct Caller {
    pub context: Arc<Context>,
    /// They are told of other brokers' listeners of the same name.
    pub listener: Arc<str>,
    pub peer: SocketAddr,
    /// Who they have proved to be, such as `User:app`.
    pub principal: Arc<str>,
    pub known_topics: KnownTopics,
}

/// One request of a caller.
pub struct Call<'a> {
    pub caller: &'a Caller,
    pub context: &'a Arc<Context>,
    pub header: &'a RequestHeader,
    pub version: i16,
    /// The size of its body.
    pub bytes: usize,
    arrived: Instant,
    /// Set once it has had to catch up with the controller.
    freshness: OnceCell<Freshness>,
}

/// Answers any request but Produce, which goes through the [`Pipeline`].
pub async fn answer(caller: &Caller, header: &RequestHeader, body: Bytes, out: &mut Output) -> Result<(), WireError> {
    let call = Call {
        caller,
        context: &caller.context,
        header,
        version: header.version,
        bytes: body.len(),
        arrived: Instant::now(),
        freshness: OnceCell::new(),
    };
    match ApiKey::try_from(header.api_key) {
        Ok(ApiKey::Fetch) => fetch::fetch(&call, decode_request(body, call.version)?, out).await,
        Ok(ApiKey::ApiVersions) => {
            let (response, version) = highwater_wire::api::versions_response(call.version);
            let response = with_feature_level(response, &call.context.view().image);
            encode_response(&mut out.buffer, header.correlation_id, version, &response)
        }
        Ok(ApiKey::Metadata) => call.serve(body, out, metadata::metadata).await,
        Ok(ApiKey::ListOffsets) => call.serve(body, out, offsets::list_offsets).await,
        Ok(ApiKey::OffsetForLeaderEpoch) => call.serve(body, out, offsets::offset_for_leader_epoch).await,
        Ok(ApiKey::InitProducerId) => call.serve(body, out, producer_ids::init_producer_id).await,
        Ok(ApiKey::CreateTopics) => call.serve(body, out, create_topics::create_topics).await,
        Ok(ApiKey::DeleteTopics) => call.serve(body, out, topics::delete_topics).await,
        Ok(ApiKey::CreatePartitions) => call.serve(body, out, topics::create_partitions).await,
        Ok(ApiKey::DeleteRecords) => call.serve(body, out, delete_records::delete_records).await,
        Ok(ApiKey::DescribeConfigs) => call.serve(body, out, configs::describe_configs).await,
        Ok(ApiKey::AlterConfigs) => call.serve(body, out, configs::alter_configs).await,
        Ok(ApiKey::IncrementalAlterConfigs) => call.serve(body, out, configs::incremental_alter_configs).await,
        Ok(ApiKey::DescribeCluster) => call.serve(body, out, cluster::describe_cluster).await,
        Ok(ApiKey::DescribeQuorum) => call.serve(body, out, cluster::describe_quorum).await,
        Ok(ApiKey::DescribeLogDirs) => call.serve(body, out, cluster::describe_log_dirs).await,
        Ok(ApiKey::ElectLeaders) => call.serve(body, out, replicas::elect_leaders).await,
        Ok(ApiKey::AlterPartitionReassignments) => call.serve(body, out, replicas::alter_partition_reassignments).await,
        Ok(ApiKey::ListPartitionReassignments) => call.serve(body, out, replicas::list_partition_reassignments).await,
        Ok(ApiKey::CreateAcls) => call.serve(body, out, rules::create_acls).await,
        Ok(ApiKey::DescribeAcls) => call.serve(body, out, rules::describe_acls).await,
        Ok(ApiKey::DeleteAcls) => call.serve(body, out, rules::delete_acls).await,
        Ok(ApiKey::AlterUserScramCredentials) => call.serve(body, out, users::alter_user_scram_credentials).await,
        Ok(ApiKey::DescribeUserScramCredentials) => call.serve(body, out, users::describe_user_scram_credentials).await,
        Err(_) if header.api_key == highwater_wire::api::PRIVATE_KEY => Box::pin(query::serve(&call, &body, out)).await,
        Ok(ApiKey::FindCoordinator) => call.serve(body, out, groups::find_coordinator).await,
        Ok(ApiKey::JoinGroup) => call.serve(body, out, groups::join_group).await,
        Ok(ApiKey::SyncGroup) => call.serve(body, out, groups::sync_group).await,
        Ok(ApiKey::Heartbeat) => call.serve(body, out, groups::heartbeat).await,
        Ok(ApiKey::LeaveGroup) => call.serve(body, out, groups::leave_group).await,
        Ok(ApiKey::ConsumerGroupHeartbeat) => call.serve(body, out, groups::consumer_group_heartbeat).await,
        Ok(ApiKey::OffsetCommit) => call.serve(body, out, groups::offset_commit).await,
        Ok(ApiKey::OffsetFetch) => call.serve(body, out, groups::offset_fetch).await,
        Ok(ApiKey::OffsetDelete) => call.serve(body, out, groups::offset_delete).await,
        Ok(ApiKey::ListGroups) => call.serve(body, out, groups::list_groups).await,
        Ok(ApiKey::DescribeGroups) => call.serve(body, out, groups::describe_groups).await,
        Ok(ApiKey::DeleteGroups) => call.serve(body, out, groups::delete_groups).await,
        _ => Err(WireError::UnknownApi(header.api_key)),
    }
}

/// Adds the feature levels that this broker supports, and the cluster's. Old versions leave them out.
fn with_feature_level(response: ApiVersionsResponse, image: &Image) -> ApiVersionsResponse {
    let name = StrBytes::from_static_str(FeatureLevel::NAME);
    let supported = SupportedFeatureKey::default()
        .with_name(name.clone())
        .with_min_version(FeatureLevel::INITIAL.0)
        .with_max_version(FeatureLevel::LATEST.0);
    let level = image.feature_level.0;
    let finalized =
        FinalizedFeatureKey::default().with_name(name).with_min_version_level(level).with_max_version_level(level);
    response
        .with_supported_features(vec![supported])
        .with_finalized_features(vec![finalized])
        .with_finalized_features_epoch(image.position.0.cast_signed())
}

impl<'a> Call<'a> {
    /// Decodes the request, holds it to its [`Terms`], and encodes what the handler makes of it.
    async fn serve<R, F>(
        &'a self,
        body: Bytes,
        out: &mut Output,
        handler: impl FnOnce(&'a Self, R) -> F,
    ) -> Result<(), WireError>
    where
        R: Terms<Response: Guarded> + Guarded,
        F: Future<Output = R::Response>,
    {
        let request: R = decode_request(body, self.version)?;
        if let Some(refusal) = request.refusal(self) {
            return encode_response(&mut out.buffer, self.header.correlation_id, self.version, &refusal);
        }
        // Boxed, so that every connection does not carry room for the largest handler.
        let response = Box::pin(handler(self, request)).await;
        encode_response(&mut out.buffer, self.header.correlation_id, self.version, &response)
    }
}

impl Caller {
    /// Where this caller reaches a broker. A fenced one, or one without such a listener, is hidden.
    pub fn address_of<'a>(&self, broker: &'a Broker) -> Option<&'a Address> {
        broker.profile.listeners.get(&*self.listener).filter(|_| broker.state != BrokerState::Fenced)
    }

    /// Who leads instead of this broker. Its address is added to `endpoints`.
    fn leader_hint(&self, view: &View, state: &Partition, endpoints: &mut Vec<Endpoint>) -> Option<LeaderHint> {
        let broker = view.image.brokers.get(&state.leader?)?;
        let Address { host, port } = self.address_of(broker)?;
        let id = broker.id.0;
        if endpoints.iter().all(|endpoint| endpoint.id != id) {
            endpoints.push(Endpoint { id, host: host.clone(), port: *port, rack: broker.profile.rack.clone() });
        }
        Some(LeaderHint { id, epoch: state.leader_epoch.0 })
    }
}

/// Has the controller decide, and waits until this broker shows the outcome.
pub async fn administer(
    context: &Context,
    request: AdminRequest,
    validate_only: bool,
    timeout: Duration,
) -> Result<Reply, AdminError> {
    let deadline = Instant::now() + timeout.max(LEAST_ADMIN_TIMEOUT);
    Ok(consult(context, request, validate_only, deadline).await?.reply)
}

async fn consult(
    context: &Context,
    request: AdminRequest,
    validate_only: bool,
    deadline: Instant,
) -> Result<Answer, AdminError> {
    let timeout = deadline.saturating_duration_since(Instant::now());
    let answer = context.link.call(protocol::Request::Admin { request, validate_only }, timeout).await;
    let answer = answer.map_err(|error| AdminError::new(ResponseError::RequestTimedOut, error.to_string()))?;
    // It is committed, so the caller is told so even if this broker is slow to follow.
    _ = timeout_at(deadline, context.view_at(answer.position)).await;
    match answer.reply {
        Reply::Refused(refusal) => Err(refusal.into()),
        _ => Ok(answer),
    }
}

/// A duration from the wire, where a negative one means none.
pub fn millis(value: i32) -> Duration {
    Duration::from_millis(value.try_into().unwrap_or(0))
}

/// A leader epoch from the wire, where a negative one means that the client does not know.
fn known_epoch(epoch: i32) -> Option<LeaderEpoch> {
    (epoch >= 0).then_some(LeaderEpoch(epoch))
}

/// The partitions that a request names, each once. A name may be long, so it is not looked at again for each of them.
pub fn by_topic<'a, N: Ord>(topics: impl Iterator<Item = (N, &'a Vec<i32>)>) -> BTreeMap<N, BTreeSet<i32>> {
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    topics.for_each(|(topic, partitions)| wanted.entry(topic).or_default().extend(partitions));
    wanted
}

pub fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

fn broker_ids<T: From<i32>>(ids: impl IntoIterator<Item = NodeId>) -> Vec<T> {
    ids.into_iter().map(|id| id.0.into()).collect()
}
