//! What clients are told around the death of broker 2. Time is paused, so each wait is exact.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use highwater_metadata::{BrokerEpoch, BrokerState, MetadataImage};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use tokio::time::{Instant, advance};

use super::*;
use crate::replication::SUSPECTED_FOR;
use crate::replication::testing::register;

const EPOCH: BrokerEpoch = BrokerEpoch(1);

impl Rig {
    /// Broker 2 leads in epoch 2.
    fn following(topic: &'static str, settings: &[(&str, &str)]) -> Self {
        let mut rig = Self::new(topic, settings);
        let image = rig.image(2, &[2, 1], BrokerState::Active);
        rig.replicas.apply(image);
        rig
    }

    fn image(&mut self, leader_epoch: i32, isr: &[i32], second: BrokerState) -> MetadataImage {
        let mut image = self.replicas.image_with(leader_epoch, isr);
        register(&mut image, NodeId(1), EPOCH, BrokerState::Active);
        register(&mut image, NodeId(2), EPOCH, second);
        image
    }

    fn close_stream(&self) {
        self.client.services.closed_streams.on_closed(NodeId(2), EPOCH);
    }

    /// Broker 2 is fenced, and broker 1 leads in epoch 3.
    fn take_over(&mut self) {
        let image = self.image(3, &[1], BrokerState::Fenced);
        self.replicas.apply(image);
    }

    /// Sends a request that must have to wait, and returns its response after `change`.
    async fn send_before<R: Request<Response: HasLayout> + HasLayout>(
        &mut self,
        version: i16,
        request: R,
        change: impl FnOnce(&mut Self),
    ) -> R::Response {
        let client = connection(self.client.services.clone(), ConnectionId(1));
        let mut frame = frame(version, &request);
        let header = parse_header(&mut frame).unwrap();
        let mut out = ResponseBuffer::default();
        {
            let mut answering = pin!(dispatch(&client, &header, frame.freeze(), &mut out));
            assert!(answering.as_mut().now_or_never().is_none(), "the request was answered at once");
            change(self);
            answering.await.unwrap();
        }
        response::<R>(version, &mut out.buffer)
    }

    fn listed_brokers(&self, version: i16, topics: &[&str]) -> Vec<i32> {
        let response = self.send(version, metadata(topics)).now_or_never().unwrap();
        response.brokers.iter().map(|broker| broker.node_id.0).collect()
    }
}

fn metadata(topics: &[&str]) -> MetadataRequest {
    let topics = topics.iter().map(|name| MetadataRequestTopic::default().with_name(Some(text(*name).into())));
    MetadataRequest::default().with_topics(Some(topics.collect()))
}

fn leader(response: MetadataResponse) -> i32 {
    response.topics[0].partitions[0].leader_id.0
}

fn fetch(leader_epoch: i32) -> FetchRequest {
    let partition = FetchPartition::default().with_current_leader_epoch(leader_epoch).with_partition_max_bytes(1000);
    let topic = FetchTopic::default().with_topic(text("orders").into()).with_partitions(vec![partition]);
    FetchRequest::default().with_max_wait_ms(20_000).with_min_bytes(1).with_topics(vec![topic])
}

#[tokio::test(start_paused = true)]
async fn metadata_waits_for_the_successor_of_a_leader_whose_stream_has_closed() {
    for request in [metadata(&["orders"]), MetadataRequest::default().with_topics(None)] {
        let mut rig = Rig::following("orders", &[]);
        assert_eq!(rig.send(12, request.clone()).now_or_never().map(leader), Some(2));
        rig.close_stream();
        let began = Instant::now();
        assert_eq!(leader(rig.send_before(12, request, Rig::take_over).await), 1);
        assert_eq!(began.elapsed(), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn metadata_names_the_old_leader_if_no_election_follows() {
    let rig = Rig::following("orders", &[]);
    rig.close_stream();
    let began = Instant::now();
    assert_eq!(leader(rig.send(12, metadata(&["orders"])).await), 2);
    assert!((SUSPECTED_FOR..2 * SUSPECTED_FOR).contains(&began.elapsed()));
    assert_eq!(rig.send(12, metadata(&["orders"])).now_or_never().map(leader), Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_new_stream_releases_the_answer() {
    let mut rig = Rig::following("orders", &[]);
    rig.close_stream();
    let began = Instant::now();
    let reopen = |rig: &mut Rig| rig.client.services.closed_streams.on_opened(NodeId(2));
    assert_eq!(leader(rig.send_before(12, metadata(&["orders"]), reopen).await), 2);
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_names_no_suspect_as_a_leader_does_not_wait() {
    let mut rig = Rig::following("orders", &[]);
    rig.close_stream();
    assert_eq!(rig.listed_brokers(12, &[]), [1, 2]);
    let image = rig.image(3, &[1, 2], BrokerState::Active);
    rig.replicas.apply(image);
    assert_eq!(rig.listed_brokers(12, &["orders"]), [1, 2]);

    let hidden = Rig::following("orders", WITH_ACLS);
    hidden.close_stream();
    assert_eq!(hidden.listed_brokers(12, &["orders"]), [1, 2], "a wait would show that the topic exists");
}

#[tokio::test(start_paused = true)]
async fn find_coordinator_waits_for_the_successor() {
    let mut rig = Rig::following(OFFSETS_TOPIC, &[]);
    rig.close_stream();
    let request = FindCoordinatorRequest::default().with_key(text("group"));
    assert_eq!(rig.send_before(2, request, Rig::take_over).await.node_id.0, 1);
}

#[tokio::test(start_paused = true)]
async fn a_dead_broker_stays_listed_briefly_and_only_beside_its_partitions() {
    let mut rig = Rig::following("orders", &[]);
    rig.take_over();
    assert_eq!(rig.listed_brokers(12, &["orders"]), [1], "a broker that was fenced for its silence");
    rig.close_stream();
    assert_eq!(rig.listed_brokers(12, &["orders"]), [1, 2]);
    assert_eq!(rig.listed_brokers(11, &["orders"]), [1]);
    assert_eq!(rig.listed_brokers(12, &[]), [1]);
    assert_eq!(rig.send(1, DescribeClusterRequest::default()).await.brokers.len(), 1);
    advance(Duration::from_secs(2)).await;
    assert_eq!(rig.listed_brokers(12, &["orders"]), [1]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_fetch_is_answered_early_only_during_a_failover() {
    let mut rig = Rig::new("orders", &[]);
    let began = Instant::now();
    rig.send_before(12, fetch(1), |rig| rig.close_stream()).await;
    assert!(began.elapsed() < SUSPECTED_FOR);
    advance(SUSPECTED_FOR).await;
    rig.send(12, fetch(1)).await;
    assert!(began.elapsed() > Duration::from_secs(20));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_hears_of_an_election_before_the_new_leader_is_served() {
    let mut rig = Rig::following("orders", &[]);
    let response = rig.send_before(12, fetch(3).with_max_wait_ms(500), Rig::take_over).await;
    assert_eq!(response.responses[0].partitions[0].error_code, 0);

    let mut rig = Rig::following("orders", &[]);
    let partition = OffsetForLeaderPartition::default().with_current_leader_epoch(3).with_leader_epoch(2);
    let topic = OffsetForLeaderTopic::default().with_topic(text("orders").into()).with_partitions(vec![partition]);
    let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
    assert_eq!(rig.send_before(3, request, Rig::take_over).await.topics[0].partitions[0].error_code, 0);

    let mut rig = Rig::following("orders", &[]);
    let partition = ListOffsetsPartition::default().with_current_leader_epoch(3).with_timestamp(-2);
    let topic = ListOffsetsTopic::default().with_name(text("orders").into()).with_partitions(vec![partition]);
    let request = ListOffsetsRequest::default().with_topics(vec![topic]);
    assert_eq!(rig.send_before(5, request, Rig::take_over).await.topics[0].partitions[0].error_code, 0);
}

#[tokio::test]
async fn a_leader_that_hands_over_names_its_successor_before_the_snapshot_does() {
    let mut rig = Rig::new("orders", &[]);
    let image = rig.image(1, &[1], BrokerState::Active);
    rig.replicas.apply(image);
    let image = rig.image(2, &[2, 1], BrokerState::Active);
    rig.replicas.apply_to_replica(image);
    let refused = rig.send(12, fetch(1)).await.responses.remove(0).partitions.remove(0);
    assert_eq!(refused.error_code, ResponseError::FencedLeaderEpoch.code());
    assert_eq!((refused.current_leader.leader_id.0, refused.current_leader.leader_epoch), (2, 2));
}
