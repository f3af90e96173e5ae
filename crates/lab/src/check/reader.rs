//! Reads the committed records of the output into the journal.

use std::time::{Duration, Instant};

use highwater_client::consumer::OffsetReset;
use highwater_client::{Consumer, IsolationLevel};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{OutputCopy, SharedJournal};
use super::output_key::RecordParts;
use super::{Check, topology};
use crate::client_relay::LAB_CLIENT_ID;
use crate::{Cluster, Error};

/// A transaction's marker moves the position without a record, which shows only after a poll.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);

/// Starts the reader. It runs until the handle is dropped.
pub(super) fn start(check: &Check, cluster: &Cluster, journal: SharedJournal) -> Result<AbortOnDropHandle<()>, Error> {
    let builder = Consumer::builder(cluster.bootstrap_servers()).client_id(LAB_CLIENT_ID);
    let builder = builder.isolation_level(IsolationLevel::ReadCommitted).offset_reset(OffsetReset::Earliest);
    let mut consumer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
    consumer.assign(topology::output_partitions(check)).expect("the consumer has no subscription");
    Ok(AbortOnDropHandle::new(tokio::spawn(follow(consumer, journal))))
}

async fn follow(mut consumer: Consumer, journal: SharedJournal) {
    loop {
        // An error that lasts keeps the reader from the end of the output, and is reported as that.
        let Ok(records) = consumer.poll(POLL_TIMEOUT).await else {
            sleep(POLL_TIMEOUT).await;
            continue;
        };
        let mut journal = journal.lock();
        for record in &records {
            let headers = record.headers.iter().map(|header| (&header.name[..], header.value.as_deref())).collect();
            let parts = RecordParts { key: record.key.as_deref(), value: record.value.as_deref(), headers };
            let partition = record.partition.partition();
            journal.add_output(&parts, OutputCopy { partition, offset: record.offset, seen_at: Instant::now() });
        }
        journal.read_to.extend(consumer.positions().iter().map(|(partition, &offset)| (partition.partition(), offset)));
    }
}
