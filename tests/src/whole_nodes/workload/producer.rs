//! Producers that write to every partition, and the sending of one record.

use std::time::Duration;

use highwater_client::producer::{Acks, Compression, Delivery, ProducerBuilder, Receipt, SendError};
use highwater_client::{Producer, Record, TopicPartition};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::debug;

use super::{Client, Context};
use crate::cluster::host::START;
use crate::whole_nodes::history::records::{RecordId, Sent, TransactionId};
use crate::whole_nodes::plan::Cleanup;
use crate::whole_nodes::{millis, pick};

const KEYS: u8 = 40;

/// The id of an idempotent producer, which no other has had, and its open transaction.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub producer: Option<u64>,
    pub transaction: Option<TransactionId>,
}

pub async fn run(mut client: Client, is_idempotent: bool) {
    let partitions = client.context.plan.partitions();
    let activity = |name: &str, partition: &TopicPartition| format!("a write of {name} to {partition}");
    partitions.iter().for_each(|partition| client.history().expect_progress(activity(&client.name, partition)));
    let acks = if is_idempotent { Acks::All } else { Acks::Leader };
    let producer = draw_builder(&mut client).idempotence(is_idempotent).acks(acks).build().expect("it is valid");
    let origin = Origin { producer: is_idempotent.then(|| client.random.u64(..)), transaction: None };
    let longest_pause = pick(&mut client.random, &[250, 700]);
    // Many such writes make the log of a leader that is cut off longer than its successor's.
    let burst = if is_idempotent { 1 } else { pick(&mut client.random, &[1, 4]) };
    let mut deliveries = JoinSet::new();
    while !client.is_stopped() {
        for _ in 0..burst * pick(&mut client.random, &[1, 1, 2, 6]) {
            let partition = pick(&mut client.random, &partitions);
            let began = client.history().now();
            let Some((id, delivery)) = send(&mut client, &producer, &partition, origin).await else { continue };
            let (context, activity) = (client.context.clone(), activity(&client.name, &partition));
            deliveries.spawn(async move {
                let outcome = delivery.await;
                if outcome.is_ok() {
                    context.history.note_progress(activity, began);
                }
                if is_idempotent {
                    note_outcome(&context, id, outcome);
                }
            });
        }
        while deliveries.try_join_next().is_some() {}
        sleep(millis(&mut client.random, 1..longest_pause)).await;
    }
    deliveries.join_all().await;
}

pub fn draw_builder(client: &mut Client) -> ProducerBuilder {
    let builder = client.producer();
    let random = &mut client.random;
    let codecs = [Compression::None, Compression::None, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    builder
        .compression(pick(random, &codecs))
        .linger(Duration::from_millis(pick(random, &[0, 0, 20])))
        .batch_size(pick(random, &[200, 1000]))
        .max_in_flight(pick(random, &[1, 5, 5]))
        .delivery_timeout(Duration::from_secs(pick(random, &[5, 20])))
}

/// Sends a new record. Returns nothing if the producer has refused it.
pub async fn send(
    client: &mut Client,
    producer: &Producer,
    partition: &TopicPartition,
    origin: Origin,
) -> Option<(RecordId, Delivery)> {
    let Client { context, random, .. } = client;
    let is_tombstone = context.plan.cleanup(partition) == Cleanup::Compaction && random.u8(..4) == 0;
    let key = vec![b'k', random.u8(..KEYS)];
    // The records that come in bursts are small, because a log of many segments is slow to simulate.
    let sizes = if origin.producer.is_some() { &[0, 10, 50, 600][..] } else { &[0, 10] };
    let mut value = vec![0; pick(random, sizes)];
    random.fill(&mut value);
    let value = (!is_tombstone).then_some(value);
    let time = context.history.now();
    let Origin { producer: sender, transaction } = origin;
    let sent = Sent { partition: partition.clone(), key, value, time, producer: sender, transaction };
    let id = context.history.records.lock().send(sent.clone());
    let header = (id as u64).to_be_bytes();
    let record = Record::new(partition.topic())
        .partition(partition.partition())
        .timestamp(START.0 + time.as_millis() as i64)
        .header("id", &header)
        .key(&sent.key)
        .value(sent.value.as_ref());
    match producer.send(record).await {
        Ok(delivery) => Some((id, delivery)),
        Err(error) => {
            note_outcome(context, id, Err(error));
            None
        }
    }
}

pub fn note_outcome(context: &Context, id: RecordId, outcome: Result<Receipt, SendError>) {
    let mut records = context.history.records.lock();
    context.history.check(match outcome {
        Ok(Receipt { offset: Some(offset), .. }) => records.acknowledge(id, offset),
        // The broker has recognized a repeated batch, and no longer knows its offset.
        Ok(_) => Ok(()),
        Err(error) => {
            debug!("record {id} has failed: {error}");
            if error.may_be_stored() { Ok(()) } else { records.refuse(id) }
        }
    });
}

/// Reads the value of a record's header.
pub fn decode_id(header: &[u8]) -> Option<RecordId> {
    Some(u64::from_be_bytes(header.try_into().ok()?) as RecordId)
}
