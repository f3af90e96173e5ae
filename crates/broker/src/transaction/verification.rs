//! Asks a coordinator whether a batch may begin a transaction in a partition. Without that, a late or unannounced batch
//! would open a transaction that no marker ever ends.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{PartitionId, TRANSACTIONS_TOPIC};
use kafka_protocol::ResponseError;
use tokio::time::timeout;

use super::TransactionCoordinator;
use super::calls::Call;
use super::state::{OVER_LIMIT, PartitionToVerify};
use crate::coordinator::partition_for;
use crate::error::PartitionError;
use crate::replica::transactions::{ProducerIdAndEpoch, TransactionError, Verification, begins_transaction};
use crate::replication::Partition;

/// The producer's connection waits for this long at most, and the producer then tries again.
const TIMEOUT: Duration = Duration::from_secs(5);

/// This is `Ok(None)` if the transaction is open in the partition already.
pub type Verified = Result<Option<Verification>, PartitionError>;

impl TransactionCoordinator {
    /// Returns a result for each partition. With `add`, the coordinator adds the partitions to the transaction.
    pub async fn verify(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[Arc<Partition>],
        add: bool,
    ) -> Vec<Verified> {
        let results = self.verify_once(id, producer, partitions, add).await;
        // A producer with an epoch for each transaction writes as soon as the last one is decided. The marker of that
        // one then comes between question and answer.
        let is_void = |(partition, result): (&Arc<Partition>, &Verified)| {
            let Ok(Some(asked)) = result else { return false };
            !partition.inspect(|state| asked.holds(state.log.producer(producer.id).as_ref(), asked.leader_epoch))
        };
        if partitions.iter().zip(&results).any(is_void) {
            self.verify_once(id, producer, partitions, add).await
        } else {
            results
        }
    }

    async fn verify_once(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[Arc<Partition>],
        add: bool,
    ) -> Vec<Verified> {
        let mut questions = Vec::new();
        let begin = |partition: &Arc<Partition>| {
            partition.inspect(|state| {
                if !begins_transaction(state.log.producer(producer.id).as_ref(), producer.epoch) {
                    return Ok(None);
                }
                let asked = state.verification()?;
                questions
                    .push(PartitionToVerify { id: partition.id, unclean_epoch: state.replica.state().unclean_epoch() });
                Ok(Some(asked))
            })
        };
        let mut results: Vec<Verified> = partitions.iter().map(begin).collect();
        if questions.is_empty() {
            return results;
        }
        let answers = self.ask(id, producer, questions, add).await;
        for (index, result) in results.iter_mut().filter(|result| matches!(result, Ok(Some(_)))).enumerate() {
            match &answers {
                Ok(included) if included.get(index) == Some(&true) => {}
                Ok(_) => *result = Err(TransactionError::NotInTransaction.into()),
                Err(error) => *result = Err(error.clone()),
            }
        }
        results
    }

    async fn ask(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: Vec<PartitionToVerify>,
        add: bool,
    ) -> Result<Vec<bool>, PartitionError> {
        let topic = self.snapshots.current().image.topic_named(TRANSACTIONS_TOPIC).cloned();
        let topic = topic.ok_or(TransactionError::Unverified)?;
        let coordinator = PartitionId { topic: topic.id, index: partition_for(id, &topic) };
        let call = self.call_leader(coordinator, |_| Call::Verify { id: id.into(), producer, partitions, add });
        timeout(TIMEOUT, call).await.map_err(|_| TransactionError::Unverified)?.map_err(|error| match error {
            ResponseError::ProducerFenced => TransactionError::Fenced.into(),
            ResponseError::InvalidProducerIdMapping => TransactionError::WrongProducerId.into(),
            ResponseError::FencedLeaderEpoch => PartitionError::NotLeader,
            OVER_LIMIT => TransactionError::OverLimit.into(),
            _ => TransactionError::Unverified.into(),
        })
    }
}
