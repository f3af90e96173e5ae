//! A transactional producer, for the steps `producer`, `send`, `commit` and `abort`.
//!
//! An error of the cluster does not fail a step. It is the step's answer, which a lesson can expect.

use std::time::Duration;

use highwater_client::{Producer, Record, TopicPartition};

use crate::Error;

/// How long each call may take.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct TransactionalProducer {
    producer: Producer,
    name: String,
    is_open: bool,
    sent: u64,
    answer: String,
}

impl TransactionalProducer {
    /// Takes over the transactional id from any earlier producer.
    pub async fn start(servers: &str, name: &str, transactional_id: &str, timeout: Duration) -> Result<Self, Error> {
        let builder = Producer::builder(servers)
            .client_id(name)
            .transactional_id(transactional_id)
            .transaction_timeout(timeout)
            .request_timeout(REQUEST_TIMEOUT)
            .delivery_timeout(CALL_TIMEOUT)
            .max_block(CALL_TIMEOUT);
        let producer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        producer.init_transactions().await.map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(Self { producer, name: name.to_owned(), is_open: false, sent: 0, answer: "started".to_owned() })
    }

    /// Returns the outcome of its latest step.
    pub fn answer(&self) -> &str {
        &self.answer
    }

    /// Sends records in the open transaction, or in a new one, and describes the outcome.
    pub async fn send(&mut self, partition: &TopicPartition, count: usize) -> String {
        self.answer = self.try_send(partition, count).await.unwrap_or_else(|failure| failure);
        self.answer.clone()
    }

    /// Commits or aborts the open transaction, and describes the outcome.
    pub async fn end(&mut self, commit: bool) -> String {
        let result = match commit {
            true => self.producer.commit_transaction().await.map(|()| "committed"),
            false => self.producer.abort_transaction().await.map(|()| "aborted"),
        };
        self.is_open &= result.is_err();
        self.answer = result.map_or_else(|error| failure(error.may_be_committed(), error), str::to_owned);
        self.answer.clone()
    }

    async fn try_send(&mut self, partition: &TopicPartition, count: usize) -> Result<String, String> {
        if !self.is_open {
            self.producer.begin_transaction().map_err(|error| failure(false, error))?;
            self.is_open = true;
        }
        let mut deliveries = Vec::new();
        for _ in 0..count {
            let value = format!("{} {}", self.name, self.sent);
            self.sent += 1;
            let record = Record::new(partition.topic()).partition(partition.partition()).value(&value);
            let delivery = self.producer.send(record).await;
            deliveries.push(delivery.map_err(|error| failure(!deliveries.is_empty(), error.cause()))?);
        }
        let mut offsets = Vec::new();
        for delivery in deliveries {
            offsets.extend(delivery.await.map_err(|error| failure(error.may_be_stored(), error.cause()))?.offset);
        }
        Ok(match offsets[..] {
            [] => "acknowledged".to_owned(),
            [only] => format!("acknowledged at offset {only}"),
            [first, .., last] => format!("acknowledged at offsets {first} to {last}"),
        })
    }
}

fn failure(may_have_effect: bool, cause: impl std::fmt::Display) -> String {
    format!("{}: {cause}", if may_have_effect { "unknown" } else { "refused" })
}
