//! Transactions, as their coordinators and their partitions see them.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeTransactionsRequest, ListTransactionsRequest, WriteTxnMarkersRequest,
};

use super::{Admin, only};
use crate::cluster::Topics;
use crate::connection::Call;
use crate::coordinator::Coordinator;
use crate::error::{Error, check, check_explained};
use crate::metadata::{Broker, known};
use crate::offsets::leadership_moves;
use crate::partition::{TopicPartition, topic_name};

/// How many transactional ids are described at a time. Each takes a connection.
const CONCURRENT_DESCRIPTIONS: usize = 8;

/// A transactional id, in brief.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransactionListing {
    /// The `transactional.id`.
    pub id: String,
    /// Kafka's name for the state of its latest transaction, such as `Ongoing` or `CompleteCommit`.
    pub state: String,
    /// The producer id that it has.
    pub producer_id: i64,
    /// The broker that coordinates it.
    pub coordinator: i32,
}

/// A transactional id and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransactionDescription {
    /// The `transactional.id`.
    pub id: String,
    /// Kafka's name for the state, such as `Ongoing` or `CompleteCommit`.
    pub state: String,
    /// The producer id that it has.
    pub producer_id: i64,
    /// The epoch of that producer.
    pub producer_epoch: i16,
    /// The broker that coordinates it.
    pub coordinator: i32,
    /// The producer's `transaction.timeout.ms`.
    pub timeout: Duration,
    /// When the transaction began, in milliseconds since 1970.
    pub started: Option<i64>,
    /// The partitions of a transaction that is not complete, in order.
    pub partitions: Vec<TopicPartition>,
}

/// A producer, as one partition's leader knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProducerDescription {
    /// Its producer id.
    pub producer_id: i64,
    /// Its latest epoch in the partition.
    pub producer_epoch: i16,
    /// The sequence number of its last record in that epoch.
    pub last_sequence: Option<i32>,
    /// When it last wrote, in milliseconds since 1970.
    pub last_timestamp: Option<i64>,
    /// The epoch of the coordinator that wrote its last marker.
    pub coordinator_epoch: Option<i32>,
    /// The first offset of its open transaction, if it has one.
    pub transaction_start: Option<i64>,
}

impl Admin {
    /// Lists the transactional ids of every coordinator, in order.
    pub async fn list_transactions(&self) -> Result<Vec<TransactionListing>, Error> {
        let attempt = || async {
            let brokers = self.live_brokers().await?.brokers;
            let asking: Vec<_> = brokers.iter().map(|broker| self.transactions_of(broker)).collect();
            try_join_all(asking).await
        };
        let mut listings = self.cluster.retry("listing transactions", attempt).await?.concat();
        listings.sort_unstable_by(|left, right| left.id.cmp(&right.id));
        listings.dedup_by(|left, right| left.id == right.id);
        Ok(listings)
    }

    /// Describes a transactional id. One that does not exist has the code
    /// [`TRANSACTIONAL_ID_NOT_FOUND`](crate::ErrorCode::TRANSACTIONAL_ID_NOT_FOUND).
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        let coordinator = Coordinator::of_transaction(self.cluster.clone(), id);
        let request =
            DescribeTransactionsRequest::default().with_transactional_ids(vec![coordinator.transactional_id()]);
        let attempt = || async {
            let described = only(coordinator.call(&request).await?.transaction_states, &coordinator)?;
            coordinator.check(described.error_code)?;
            Ok((described, coordinator.find().await?.id))
        };
        let (described, broker) = self.cluster.retry("describing a transaction", attempt).await?;
        let mut partitions: Vec<_> = (described.topics.iter())
            .flat_map(|topic| topic.partitions.iter().map(|index| TopicPartition::new(topic.topic.as_str(), *index)))
            .collect();
        partitions.sort_unstable();
        Ok(TransactionDescription {
            id: id.to_owned(),
            state: described.transaction_state.to_string(),
            producer_id: described.producer_id.0,
            producer_epoch: described.producer_epoch,
            coordinator: broker,
            timeout: Duration::from_millis(described.transaction_timeout_ms.try_into().unwrap_or(0)),
            started: known(described.transaction_start_time_ms),
            partitions,
        })
    }

    /// Describes several transactional ids. Each fails alone.
    pub async fn describe_transactions<T: AsRef<str>>(
        &self,
        ids: impl IntoIterator<Item = T>,
    ) -> BTreeMap<String, Result<TransactionDescription, Error>> {
        let describe = |id: String| async move {
            let described = self.describe_transaction(&id).await;
            (id, described)
        };
        let describing: Vec<_> = ids.into_iter().map(|id| describe(id.as_ref().to_owned())).collect();
        stream::iter(describing).buffer_unordered(CONCURRENT_DESCRIPTIONS).collect().await
    }

    /// Returns the broker that coordinates a transactional id, whether or not a producer has used that id.
    pub async fn transaction_coordinator(&self, id: &str) -> Result<Broker, Error> {
        let coordinator = Coordinator::of_transaction(self.cluster.clone(), id);
        self.cluster.retry("finding a transaction's coordinator", || coordinator.find()).await
    }

    /// Lists the idempotent and transactional producers that a partition's leader knows, in order of id.
    pub async fn describe_producers(&self, partition: &TopicPartition) -> Result<Vec<ProducerDescription>, Error> {
        let topic = TopicRequest::default()
            .with_name(topic_name(partition.topic()))
            .with_partition_indexes(vec![partition.partition]);
        let request = DescribeProducersRequest::default().with_topics(vec![topic]);
        let attempt = || async {
            let topic = only(self.call_leader(partition, &request).await?.topics, partition)?;
            let result = only(topic.partitions, partition)?;
            check_explained(result.error_code, &result.error_message, partition)?;
            Ok(result.active_producers)
        };
        let producers = self.cluster.retry("describing producers", attempt).await?;
        let mut producers: Vec<_> = (producers.iter())
            .map(|producer| ProducerDescription {
                producer_id: producer.producer_id.0,
                producer_epoch: producer.producer_epoch.try_into().unwrap_or(-1),
                last_sequence: known(producer.last_sequence),
                last_timestamp: known(producer.last_timestamp),
                coordinator_epoch: known(producer.coordinator_epoch),
                transaction_start: known(producer.current_txn_start_offset),
            })
            .collect();
        producers.sort_unstable_by_key(|producer| producer.producer_id);
        Ok(producers)
    }

    /// Aborts, as an operator, the transaction that this epoch of a producer has in a partition. It also succeeds if there
    /// is none, so it does not prove that a transaction which was seen earlier has not committed since.
    ///
    /// If a coordinator owns the transaction, Highwater aborts it in all its partitions and fences the producer. It
    /// refuses with [`INVALID_TXN_STATE`](crate::ErrorCode::INVALID_TXN_STATE) once the commit is decided. Apache Kafka
    /// writes the marker in this partition alone, so there it is safe only for a transaction that hangs.
    pub async fn abort_transaction(
        &self,
        partition: &TopicPartition,
        producer_id: i64,
        producer_epoch: i16,
    ) -> Result<(), Error> {
        let producers = self.describe_producers(partition).await?;
        let producer = producers.iter().find(|producer| producer.producer_id == producer_id);
        let topic = WritableTxnMarkerTopic::default()
            .with_name(topic_name(partition.topic()))
            .with_partition_indexes(vec![partition.partition]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(producer_id.into())
            .with_producer_epoch(producer_epoch)
            .with_coordinator_epoch(producer.and_then(|producer| producer.coordinator_epoch).unwrap_or(0))
            .with_transaction_result(false)
            .with_topics(vec![topic]);
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let attempt = || async {
            let marker = only(self.call_leader(partition, &request).await?.markers, partition)?;
            let result = only(only(marker.topics, partition)?.partitions, partition)?;
            check(result.error_code, format_args!("producer {producer_id} in {partition}"))
        };
        self.cluster.retry("aborting a transaction", attempt).await
    }

    async fn transactions_of(&self, broker: &Broker) -> Result<Vec<TransactionListing>, Error> {
        let response = self.cluster.call(&broker.target(), &ListTransactionsRequest::default()).await?;
        check(response.error_code, format_args!("broker {}", broker.id))?;
        let listings = response.transaction_states.iter().map(|listed| TransactionListing {
            id: listed.transactional_id.to_string(),
            state: listed.transaction_state.to_string(),
            producer_id: listed.producer_id.0,
            coordinator: broker.id,
        });
        Ok(listings.collect())
    }

    /// Makes one attempt at a partition's leader. The leader may hold the request, so this uses a connection of its own.
    async fn call_leader<R: Call>(&self, partition: &TopicPartition, request: &R) -> Result<R::Response, Error> {
        let metadata = self.cluster.refresh(Topics::existing(std::slice::from_ref(&partition.topic))).await?;
        let leader = metadata.leader(partition)?.id;
        let target = metadata.target(leader)?;
        tokio::select! {
            response = async { self.cluster.connect(&target).await?.call(request).await } => response,
            error = leadership_moves(&self.cluster, leader, std::slice::from_ref(partition)) => Err(error),
        }
    }
}
