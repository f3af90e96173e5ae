//! Consumers without a group, which read every partition from its start.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_client::consumer::{ConsumeError, OffsetReset};
use highwater_client::{Consumer, ConsumerRecord, IsolationLevel, OffsetSpec, TopicPartition};
use tokio::time::sleep;
use tracing::debug;

use super::{Client, Context, RETRY_PAUSE, decode_id};
use crate::whole_nodes::history::records::{Cursor, Read};
use crate::whole_nodes::history::{History, Violation};
use crate::whole_nodes::plan::Cleanup;
use crate::whole_nodes::{millis, pick};

pub const POLL_TIMEOUT: Duration = Duration::from_millis(200);

/// One reading of all partitions.
struct Pass {
    consumer: Consumer,
    cursors: BTreeMap<TopicPartition, Cursor>,
}

/// Follows the partitions, and starts again from time to time, so that old segments are read too.
pub async fn run(mut client: Client, isolation: IsolationLevel) {
    let activity = |name: &str, partition: &TopicPartition| format!("a new record for {name} from {partition}");
    for partition in client.context.plan.partitions() {
        client.history().expect_progress(activity(&client.name, &partition));
    }
    while !client.is_stopped() {
        let mut pass = Pass::new(&mut client, isolation);
        let end = client.history().now() + millis(&mut client.random, 10_000..40_000);
        while !client.is_stopped() && client.history().now() < end {
            for record in pass.poll(&client).await {
                let sent = Duration::from_millis((record.timestamp - crate::cluster::host::START.0) as u64);
                client.history().note_progress(activity(&client.name, &record.partition), sent);
            }
        }
    }
}

/// Waits until no transaction is open, reads every partition at both isolation levels, and returns their ends.
pub async fn read_everything(context: Arc<Context>) -> BTreeMap<TopicPartition, i64> {
    let mut client = Client::checker(context.clone());
    let history = &context.history;
    let ends = stable_ends(&client).await;
    for (partition, &end) in &ends {
        let known_end = history.records.lock().known_end(partition);
        if end < known_end {
            let detail = format!("{partition} ends at {end}, and had a record at {}", known_end - 1);
            history.fail(Violation::loss(partition, "a record was lost", detail));
        }
    }
    for isolation in [IsolationLevel::ReadUncommitted, IsolationLevel::ReadCommitted] {
        let mut pass = Pass::new(&mut client, isolation);
        let mut last_read = BTreeMap::<_, BTreeMap<_, _>>::new();
        while ends.iter().any(|(partition, &end)| pass.consumer.position(partition) < Some(end)) {
            for record in pass.poll(&client).await {
                last_read.entry(record.partition).or_default().insert(record.key, record.offset);
            }
        }
        let mut records = history.records.lock();
        ends.iter().for_each(|(partition, &end)| records.pass_over(&pass.cursors[partition], end, history.now()));
        for (partition, offsets) in last_read {
            if context.plan.cleanup(&partition) == Cleanup::Compaction && isolation == IsolationLevel::ReadCommitted {
                history.check(records.check_deleted_keys(&partition, &Vec::from_iter(offsets.into_values())));
            }
        }
    }
    ends
}

async fn stable_ends(client: &Client) -> BTreeMap<TopicPartition, i64> {
    let (admin, partitions) = (client.admin(), client.context.plan.partitions());
    let successes = |offsets: BTreeMap<_, Result<i64, _>>| {
        BTreeMap::from_iter(offsets.into_iter().filter_map(|(partition, offset)| Some((partition, offset.ok()?))))
    };
    loop {
        sleep(RETRY_PAUSE).await;
        let stable = successes(admin.last_stable_offsets(&partitions).await);
        let ends = successes(admin.list_offsets(&partitions, OffsetSpec::Latest).await);
        if stable == ends && ends.len() == partitions.len() {
            return ends;
        }
        debug!("the stable offsets are {stable:?}, and the ends {ends:?}");
    }
}

impl Pass {
    fn new(client: &mut Client, isolation: IsolationLevel) -> Self {
        let mut consumer = (client.consumer().isolation_level(isolation).offset_reset(OffsetReset::None))
            .max_partition_fetch_bytes(pick(&mut client.random, &[8000, 1 << 20]))
            .build()
            .expect("the settings are valid");
        let partitions = client.context.plan.partitions();
        consumer.assign(partitions.clone()).expect("it has no subscription");
        let cursor = |partition: TopicPartition| {
            consumer.seek(&partition, 0).expect("the partition is assigned");
            (partition.clone(), Cursor { reader: client.name.clone(), partition, isolation, next: Some(0) })
        };
        let cursors = partitions.into_iter().map(cursor).collect();
        Self { consumer, cursors }
    }

    async fn poll(&mut self, client: &Client) -> Vec<ConsumerRecord> {
        match self.consumer.poll(POLL_TIMEOUT).await {
            Ok(records) => {
                for record in &records {
                    note_read(
                        client.history(),
                        self.cursors.get_mut(&record.partition).expect("it is assigned"),
                        record,
                    );
                }
                return records;
            }
            Err(ConsumeError::OffsetOutOfRange { partition, offset, .. })
                if client.context.plan.cleanup(&partition) == Cleanup::Retention =>
            {
                let sought = self.consumer.seek_to(std::slice::from_ref(&partition), OffsetSpec::Earliest).await;
                // A new leader's log may start before the old one's did.
                if sought.is_err() || self.consumer.position(&partition) < Some(offset) {
                    self.consumer.seek(&partition, offset).expect("the partition is assigned");
                }
            }
            Err(error) => {
                if let Some(partition) = lost_in(&error) {
                    self.consumer.seek(partition, 0).expect("the partition is assigned");
                    self.cursors.get_mut(partition).expect("it is assigned").next = Some(0);
                }
                note_error(client, error).await;
            }
        }
        Vec::new()
    }
}

pub fn note_read(history: &History, cursor: &mut Cursor, record: &ConsumerRecord) {
    let id = record.headers.first().and_then(|header| decode_id(header.value.as_deref()?));
    let read = Read { offset: record.offset, id, key: record.key.as_deref(), value: record.value.as_deref() };
    history.check(history.records.lock().read(cursor, read, history.now()));
}

pub async fn note_error(client: &Client, error: ConsumeError) {
    let detail = format!("{}: {error}", client.name);
    if let Some(partition) = lost_in(&error) {
        client.history().fail(Violation::loss(partition, "a record was lost", detail));
    } else if let ConsumeError::Corrupt { .. } = error {
        client.history().fail(Violation::new("damage was served", detail));
    } else {
        debug!("{detail}");
    }
    sleep(RETRY_PAUSE).await;
}

fn lost_in(error: &ConsumeError) -> Option<&TopicPartition> {
    match error {
        ConsumeError::Truncated { partition, .. } | ConsumeError::OffsetOutOfRange { partition, .. } => Some(partition),
        _ => None,
    }
}
