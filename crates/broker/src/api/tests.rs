//! Requests from their frames to their responses, on real replicas and without a socket or a controller.

mod failover;
mod fetch;

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use highwater_metadata::settings::Settings;
use highwater_metadata::{NodeId, OFFSETS_TOPIC};
use highwater_wire::{HasLayout, WireError, decode_response, encode_request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::Coordinators;
use super::handlers::APIS;
use super::{ApiConfig, ApiServices, ClientConnection, ProducePipeline, ResponseBuffer, dispatch, parse_header, text};
use crate::coordinator::{ConnectionId, ConnectionIds};
use crate::group::GroupCoordinator;
use crate::group::state::GroupConfig;
use crate::replication::testing::{TestReplicas, absent_controller, batch, soon, until};
use crate::transaction::state::TransactionConfig;
use crate::transaction::{TransactionContext, TransactionCoordinator};

const WITH_ACLS: &[(&str, &str)] =
    &[("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer")];

/// Broker 1, which leads the one partition of a topic, and one client of it.
struct Rig {
    replicas: TestReplicas,
    client: ClientConnection,
}

impl Rig {
    fn new(topic: &'static str, settings: &[(&str, &str)]) -> Self {
        let settings = Arc::new(Settings::new(settings.iter().copied()).unwrap());
        let mut replicas = TestReplicas::new(1, topic);
        replicas.set_isr(1, &[1]);
        let TestReplicas { env, directory, snapshots, .. } = &replicas;
        let connections = Arc::new(ConnectionIds::default());
        let controller = absent_controller(directory);
        let groups = GroupCoordinator::new(
            GroupConfig::new(&settings),
            NodeId(1),
            env.clone(),
            snapshots.clone(),
            connections.clone(),
        );
        let context = TransactionContext {
            env: env.clone(),
            directory: directory.clone(),
            snapshots: snapshots.clone(),
            controller: controller.clone(),
            credentials: Default::default(),
            connections: connections.clone(),
            aborts: Arc::default(),
        };
        let transactions = Arc::new(TransactionCoordinator::new(TransactionConfig::new(&settings), context));
        let services = ApiServices::new(
            ApiConfig::new(&settings, |_, _| Err("there is no controller".to_owned())),
            env.clone(),
            directory.clone(),
            snapshots.clone(),
            Arc::default(),
            controller,
            Coordinators { groups: Arc::new(groups), transactions, connections },
        );
        let client = connection(Arc::new(services), ConnectionId(0));
        Self { replicas, client }
    }

    async fn send<R: Request<Response: HasLayout> + HasLayout>(&self, version: i16, request: R) -> R::Response {
        self.send_frame::<R>(version, frame(version, &request)).await
    }

    async fn send_frame<R: Request<Response: HasLayout>>(&self, version: i16, mut frame: BytesMut) -> R::Response {
        let header = parse_header(&mut frame).unwrap();
        let mut out = ResponseBuffer::default();
        soon(dispatch(&self.client, &header, frame.freeze(), &mut out)).await.unwrap();
        response::<R>(version, &mut out.buffer)
    }

    /// Stages and appends a batch, as the connection does.
    async fn produce(&self, pipeline: &mut ProducePipeline, topic: &str, acks: i16) {
        let partition = PartitionProduceData::default().with_records(Some(batch("a").freeze()));
        let topic = TopicProduceData::default().with_name(text(topic).into()).with_partition_data(vec![partition]);
        let request = ProduceRequest::default().with_acks(acks).with_timeout_ms(60_000).with_topic_data(vec![topic]);
        let mut frame = frame(9, &request);
        let header = parse_header(&mut frame).unwrap();
        pipeline.stage(&self.client, &header, frame, |_| async {}).await.unwrap();
        pipeline.append().unwrap();
    }

    /// Returns the error code and the base offset of each produce response that is ready.
    fn produced(&self, pipeline: &mut ProducePipeline) -> Vec<(i16, i64)> {
        let mut out = BytesMut::new();
        pipeline.write_ready(&self.client, &mut out).unwrap();
        let responses = std::iter::from_fn(|| (!out.is_empty()).then(|| response::<ProduceRequest>(9, &mut out)));
        responses
            .map(|mut it| it.responses[0].partition_responses.remove(0))
            .map(|it| (it.error_code, it.base_offset))
            .collect()
    }
}

fn connection(services: Arc<ApiServices>, id: ConnectionId) -> ClientConnection {
    ClientConnection {
        quota: crate::quota::ConnectionQuota::new(services.quotas.clone()),
        services,
        listener: "PLAINTEXT".into(),
        peer: ([127, 0, 0, 1], 1).into(),
        principal: "User:app".into(),
        known_topics: Default::default(),
        last_fetch: Default::default(),
        id,
        disconnect: Default::default(),
    }
}

/// Returns a request's frame without its size prefix.
fn frame<R: Request + HasLayout>(version: i16, request: &R) -> BytesMut {
    let mut frame = BytesMut::new();
    encode_request(&mut frame, 7, "test", version, request).unwrap();
    frame.split_off(4)
}

/// Takes the first response out of `out`.
fn response<R: Request<Response: HasLayout>>(version: i16, out: &mut BytesMut) -> R::Response {
    let size = out.get_u32() as usize;
    decode_response::<R>(out.split_to(size).freeze(), version).unwrap().1
}

#[tokio::test]
async fn api_versions_advertises_the_list_and_answers_a_newer_client_in_version_0() {
    let rig = Rig::new("orders", &[]);
    let ranges = |response: ApiVersionsResponse| {
        let ranges = response.api_keys.iter().map(|api| (api.api_key, api.min_version, api.max_version));
        (response.error_code, ranges.collect::<Vec<_>>())
    };
    for version in 0..=4 {
        let (error, ranges) = ranges(rig.send(version, ApiVersionsRequest::default()).await);
        assert_eq!((error, ranges.len(), ranges[0]), (0, APIS.len(), (0, 0, 13)));
    }
    let mut too_new = frame(4, &ApiVersionsRequest::default());
    too_new[3] = 99;
    assert_eq!(ranges(rig.send_frame::<ApiVersionsRequest>(99, too_new).await), (35, vec![(18, 0, 4)]));
}

#[test]
fn a_version_that_is_only_advertised_is_not_served() {
    let mut frame = frame(3, &ProduceRequest::default());
    frame[3] = 2;
    let expected = WireError::UnsupportedVersion { api: ApiKey::Produce, version: 2, min: 3, max: 13 };
    assert_eq!(parse_header(&mut frame), Err(expected));
}

#[tokio::test]
async fn a_right_on_the_cluster_is_checked_before_the_limits_and_the_limits_before_the_handler() {
    let users = Some(vec![Default::default(); 50_001]);
    let request = DescribeUserScramCredentialsRequest::default().with_users(users);
    let denied = Rig::new("orders", WITH_ACLS).send(0, request.clone()).await;
    assert_eq!(denied.error_code, ResponseError::ClusterAuthorizationFailed.code());
    let too_large = Rig::new("orders", &[]).send(0, request).await;
    assert_eq!((too_large.error_code, too_large.results.len()), (ResponseError::PolicyViolation.code(), 0));
}

#[tokio::test]
async fn a_denied_produce_looks_the_same_whether_or_not_the_topic_exists() {
    let rig = Rig::new("orders", WITH_ACLS);
    let mut pipeline = ProducePipeline::default();
    rig.produce(&mut pipeline, "orders", 1).await;
    rig.produce(&mut pipeline, "missing", 1).await;
    assert_eq!(rig.produced(&mut pipeline), [(ResponseError::TopicAuthorizationFailed.code(), -1); 2]);
}

#[tokio::test]
async fn produce_responses_keep_their_order_and_only_committed_records_are_visible() {
    let mut rig = Rig::new("orders", &[]);
    rig.replicas.set_isr(1, &[1, 2]);
    let mut pipeline = ProducePipeline::default();
    rig.produce(&mut pipeline, "orders", -1).await;
    rig.produce(&mut pipeline, "orders", 1).await;
    assert_eq!(rig.produced(&mut pipeline), [], "the second is complete, but must wait for the first");

    let latest = vec![ListOffsetsPartition::default().with_timestamp(-1)];
    let topic = ListOffsetsTopic::default().with_name(text("orders").into()).with_partitions(latest);
    let request = ListOffsetsRequest::default().with_topics(vec![topic]);
    assert_eq!(rig.send(5, request.clone()).await.topics[0].partitions[0].offset, 0);

    let partition = rig.replicas.set_isr(1, &[1]);
    until(|| partition.inspect(|state| state.log.staged_bytes() == 0));
    assert_eq!(rig.produced(&mut pipeline), [(0, 0), (0, 1)]);
    assert_eq!(rig.send(5, request).await.topics[0].partitions[0].offset, 2);
}

#[tokio::test]
async fn a_committed_offset_survives_a_new_leader_epoch() {
    let mut rig = Rig::new(OFFSETS_TOPIC, &[]);
    let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(42)];
    let topic = OffsetCommitRequestTopic::default().with_name(text(OFFSETS_TOPIC).into()).with_partitions(partitions);
    let commit = OffsetCommitRequest::default().with_group_id(text("group").into()).with_topics(vec![topic]);
    let is_loading = |code| code == ResponseError::CoordinatorLoadInProgress.code();
    let code = soon(async {
        loop {
            let code = rig.send(7, commit.clone()).await.topics[0].partitions[0].error_code;
            if !is_loading(code) {
                break code;
            }
        }
    });
    assert_eq!(code.await, 0);

    rig.replicas.set_isr(2, &[1]);
    let fetch = OffsetFetchRequest::default().with_group_id(text("group").into()).with_topics(None);
    let fetched = soon(async {
        loop {
            let response = rig.send(7, fetch.clone()).await;
            if !is_loading(response.error_code) {
                break response;
            }
        }
    });
    assert_eq!(fetched.await.topics[0].partitions[0].committed_offset, 42);
}

#[tokio::test]
async fn other_tasks_run_while_a_large_metadata_response_is_built() {
    let mut rig = Rig::new("orders", &[]);
    let mut image = rig.replicas.image_with(1, &[1]);
    let id = image.topic_ids["orders"];
    Arc::make_mut(image.topics.get_mut(&id).unwrap()).partitions.resize(20_000, Arc::default());
    rig.replicas.apply(image);

    let mut asking = std::pin::pin!(rig.send(12, MetadataRequest::default().with_topics(None)));
    for _ in 0..50 {
        assert!(futures_util::FutureExt::now_or_never(&mut asking).is_none());
        let permits = rig.client.services.large_metadata_responses.available_permits();
        assert_eq!(permits, 1, "the response counts against the limit");
        tokio::task::yield_now().await;
    }
    assert_eq!(asking.await.topics[0].partitions.len(), 20_000);
}
