//! A transactional producer that commits and aborts records and offsets, and is sometimes replaced in mid-transaction.

use std::time::Duration;

use highwater_client::producer::{Delivery, TransactionProtocol};
use highwater_client::{Consumer, Producer, TopicPartition, TransactionError};
use tokio::time::sleep;
use tracing::debug;

use super::producer::{Origin, draw_builder, note_outcome, send};
use super::{Client, RETRY_PAUSE};
use crate::whole_nodes::history::Violation;
use crate::whole_nodes::history::offsets::CommitId;
use crate::whole_nodes::history::records::{RecordId, Transaction, TransactionId};
use crate::whole_nodes::{millis, pick};

const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The client's name is its transactional id, and the group for which it commits offsets.
struct Writer {
    client: Client,
    partitions: Vec<TopicPartition>,
    offset_reader: Consumer,
}

struct Open {
    id: TransactionId,
    began: Duration,
    has_written: bool,
    offset_commit: Option<CommitId>,
}

pub async fn run(client: Client) {
    let offset_reader = client.consumer().group(&client.name).build().expect("the settings are valid");
    let mut writer = Writer { partitions: client.context.plan.partitions(), client, offset_reader };
    writer.client.history().expect_progress(writer.activity());
    let mut abandoned = None;
    while !writer.client.is_stopped() {
        let producer = writer.new_producer().await;
        if let Some((zombie, transaction)) = abandoned.take() {
            writer.commit_as_zombie(zombie, transaction).await;
        }
        let sender = writer.client.random.u64(..);
        while !writer.client.is_stopped() && producer.begin_transaction().is_ok() {
            let transaction = writer.write(&producer, sender).await;
            let may_go_on = match writer.client.random.u8(..20) {
                0 => {
                    debug!("{} abandons transaction {}", writer.client.name, transaction.id);
                    abandoned = Some((producer, transaction));
                    break;
                }
                1..5 => abort(&producer).await,
                _ => writer.commit(&producer, &transaction).await,
            };
            if !may_go_on {
                break;
            }
            if writer.client.random.u8(..3) == 0 {
                writer.fetch_offset().await;
            }
            sleep(millis(&mut writer.client.random, 1..600)).await;
        }
    }
}

impl Writer {
    fn activity(&self) -> String {
        format!("a commit of {}", self.client.name)
    }

    async fn new_producer(&mut self) -> Producer {
        let protocol = pick(&mut self.client.random, &[TransactionProtocol::Negotiated, TransactionProtocol::V1]);
        loop {
            let builder = draw_builder(&mut self.client).transactional_id(&self.client.name);
            let builder = builder.transaction_protocol(protocol).transaction_timeout(TRANSACTION_TIMEOUT);
            let producer = builder.build().expect("the settings are valid");
            match producer.init_transactions().await {
                Ok(()) => return producer,
                Err(error) => debug!("{}: {error}", self.client.name),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn write(&mut self, producer: &Producer, sender: u64) -> Open {
        let context = self.client.context.clone();
        let history = &context.history;
        let id = history.records.lock().begin_transaction();
        let mut transaction = Open { id, began: history.now(), has_written: false, offset_commit: None };
        let origin = Origin { producer: Some(sender), transaction: Some(id) };
        for _ in 0..self.client.random.usize(1..5) {
            let partition = pick(&mut self.client.random, &self.partitions);
            if let Some(sent) = send(&mut self.client, producer, &partition, origin).await {
                transaction.has_written = true;
                self.follow(sent);
            }
            sleep(millis(&mut self.client.random, 0..40)).await;
        }
        if self.client.random.bool() {
            // The offset is the transaction's number, so a fetch shows which transaction has committed it.
            let (group, partition, offset) = (self.client.name.as_str(), &self.partitions[0], id as i64);
            let commit = history.offsets.lock().begin(group, partition, offset, Some(id), history.now());
            if producer.send_offsets_to_transaction([(partition.clone(), offset)], group).await.is_ok() {
                transaction.offset_commit = Some(commit);
            }
        }
        transaction
    }

    fn follow(&self, (id, delivery): (RecordId, Delivery)) {
        let context = self.client.context.clone();
        tokio::spawn(async move { note_outcome(&context, id, delivery.await) });
    }

    fn advance(&self, transaction: &Open, next: Transaction) {
        debug!("transaction {} of {} is {next:?}", transaction.id, self.client.name);
        let history = self.client.history();
        history.check(history.records.lock().advance_transaction(transaction.id, next));
    }

    /// Returns whether the producer can go on.
    async fn commit(&mut self, producer: &Producer, transaction: &Open) -> bool {
        let history = self.client.history();
        self.advance(transaction, Transaction::CommitRequested);
        let error = loop {
            match producer.commit_transaction().await {
                Ok(()) => {
                    self.advance(transaction, Transaction::Committed);
                    if let Some(commit) = &transaction.offset_commit {
                        history.offsets.lock().acknowledge(commit, history.now());
                    }
                    history.note_progress(self.activity(), transaction.began);
                    return true;
                }
                Err(TransactionError::CommitUnknown { .. }) => sleep(RETRY_PAUSE).await,
                Err(error) => break error,
            }
        };
        debug!("{}: {error}", self.client.name);
        if !error.may_be_committed() {
            self.advance(transaction, Transaction::Aborted);
        }
        matches!(error, TransactionError::Abortable { .. }) && abort(producer).await
    }

    /// Another producer has taken the transactional id since this one began its transaction.
    async fn commit_as_zombie(&mut self, zombie: Producer, transaction: Open) {
        if self.client.random.bool() && zombie.commit_transaction().await.is_ok() && transaction.has_written {
            let detail = format!("transaction {} of {}", transaction.id, self.client.name);
            self.client.history().fail(Violation::new("a fenced producer has committed", detail));
        }
    }

    async fn fetch_offset(&mut self) {
        let history = self.client.history();
        let began = history.now();
        let Ok(fetched) = self.offset_reader.committed(&self.partitions[..1]).await else { return };
        let partition = &self.partitions[0];
        let checked =
            history.offsets.lock().check_fetch(&self.client.name, partition, fetched.get(partition).copied(), began);
        history.check(checked.and_then(|transaction| {
            transaction.map_or(Ok(()), |id| history.records.lock().advance_transaction(id, Transaction::Committed))
        }));
    }
}

/// Returns whether the producer can go on.
async fn abort(producer: &Producer) -> bool {
    loop {
        match producer.abort_transaction().await {
            Err(TransactionError::Abortable { .. }) => sleep(RETRY_PAUSE).await,
            outcome => return outcome.is_ok(),
        }
    }
}
