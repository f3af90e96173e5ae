//! Measures the consumer lag of the groups that a broker coordinates.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use highwater_broker::{Broker, GroupOffset};
use highwater_client::admin::RecordEnds;
use highwater_client::{Admin, OffsetSpec, TopicPartition};
use highwater_metadata::Address;
use highwater_security::Credentials;

/// A frozen leader must not make a scrape time out, and take every other metric with it.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The time that one scrape spends on skipping markers and aborted records. The next scrape goes on from there.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(250);

/// A broker can hold far more groups than a monitoring system should be given series.
const MOST_SERIES: usize = 20_000;

/// The lag in records, by group and topic.
type Series = BTreeMap<(Arc<str>, Arc<str>), i64>;

#[derive(Default)]
pub(crate) struct GroupLag {
    pub series: Series,
    /// How many series are past the limit.
    pub left_out: usize,
}

pub(crate) async fn measure(
    broker: &Broker,
    address: &Address,
    credentials: &Credentials,
    record_ends: &RecordEnds,
) -> GroupLag {
    let (committed, left_out) = broker.group_offsets(MOST_SERIES).await;
    GroupLag { series: sum_by_topic(committed, address, credentials, record_ends).await.unwrap_or_default(), left_out }
}

/// Only leaders know where their partitions end, so this asks them as a client of the broker at `address`. A topic
/// with a partition whose end is unknown is left out, since a partial sum would look like progress.
async fn sum_by_topic(
    committed: Vec<GroupOffset>,
    address: &Address,
    credentials: &Credentials,
    record_ends: &RecordEnds,
) -> Option<Series> {
    let partitions: BTreeSet<_> =
        committed.iter().map(|it| TopicPartition::new(it.topic.clone(), it.partition)).collect();
    if partitions.is_empty() {
        return None;
    }
    let admin =
        Admin::builder(address.to_string()).credentials(credentials.clone()).api_timeout(TIMEOUT).build().ok()?;
    let ends = admin.list_offsets(&Vec::from_iter(partitions), OffsetSpec::Latest).await;
    let mut unread = BTreeMap::<_, Range<i64>>::new();
    for it in &committed {
        let partition = TopicPartition::new(it.topic.clone(), it.partition);
        if let Some(&Ok(end)) = ends.get(&partition) {
            let range = unread.entry(partition).or_insert(end..end);
            range.start = range.start.min(it.offset.0);
        }
    }
    let ends = record_ends.find(&admin, &unread, SEARCH_TIMEOUT).await;
    let mut sums = BTreeMap::new();
    for it in committed {
        let end = ends.get(&TopicPartition::new(it.topic.clone(), it.partition));
        let lag = end.map(|end| end.saturating_sub(it.offset.0.max(0)).max(0));
        let sum = sums.entry((it.group, it.topic)).or_insert(Some(0_i64));
        *sum = sum.zip(lag).map(|(sum, lag)| sum.saturating_add(lag));
    }
    Some(sums.into_iter().filter_map(|(labels, sum)| Some((labels, sum?))).collect())
}
