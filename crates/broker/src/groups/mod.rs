//! Consumer groups, in Kafka's classic protocol.
//!
//! A group's id picks a partition of `__consumer_offsets`, and that partition's leader coordinates the group. The
//! [`coordinator`] holds the rules, a [`shard`] runs one on each partition that this broker leads, and [`api`]
//! translates requests.

pub mod coordinator;
mod limits;
mod refusal;
mod reports;
mod shard;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use highwater_metadata::protocol::BrokerRequest;
use highwater_metadata::{OFFSETS_TOPIC, Topic};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::coordinator::GroupOffset;
use self::coordinator::{Listing, Outcome, Request, SubscriptionCount};
use self::limits::Limits;
use self::refusal::{RequestKind, Role, refusal};
use self::reports::Reports;
use self::shard::{Command, Shard};
use crate::api::{Call, PATIENTLY};
use crate::context::Context;
use crate::view::View;

#[derive(Default)]
pub struct Groups {
    /// By partition of the offsets topic.
    shards: Mutex<BTreeMap<i32, Shard>>,
    limits: Arc<Limits>,
    reports: Mutex<Reports>,
    reported: Notify,
}

/// Starts a coordinator as soon as this broker leads its partition, so that sessions and retention run unasked.
pub async fn run(context: Arc<Context>) {
    let mut views = context.views.subscribe();
    loop {
        shards(&context);
        _ = views.changed().await;
    }
}

/// Takes rebalances to the cluster's history. While no controller answers, they wait or are dropped.
pub async fn report_rebalances(context: Arc<Context>) {
    /// Long enough for a new controller to take over.
    const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
    loop {
        let reports = context.groups.reports.lock().take();
        if reports.is_empty() {
            context.groups.reported.notified().await;
        } else {
            context.tell(BrokerRequest::Report(reports), TIMEOUT).await;
            tokio::time::sleep(reports::INTERVAL).await;
        }
    }
}

/// The committed offsets of the groups that this broker coordinates, without those that it is still loading.
///
/// It takes at most `limit` pairs of a group and a topic, groups with members first, and returns how many it left out.
pub async fn committed_offsets(context: &Arc<Context>, limit: usize) -> (Vec<GroupOffset>, usize) {
    let shards = shards(context);
    // Asking for none counts them, and copies nothing.
    let none = SubscriptionCount::default();
    let answers = join_all(shards.iter().map(|shard| shard.ask(move |reply| Command::Offsets(none, reply)))).await;
    let counted = shards.iter().zip(answers).filter_map(|(shard, answer)| Some((shard, answer.ok()?.left_out)));
    let (shards, counts): (Vec<_>, Vec<_>) = counted.unzip();

    let shares = shards.into_iter().zip(share_out(limit, counts));
    let samples = join_all(shares.map(|(shard, room)| shard.ask(move |reply| Command::Offsets(room, reply)))).await;
    let (mut offsets, mut left_out) = (Vec::new(), 0);
    for sample in samples.into_iter().flatten() {
        offsets.extend(sample.offsets);
        left_out += sample.left_out.with_members + sample.left_out.without_members;
    }
    (offsets, left_out)
}

/// Lowers the counts until their sum is within `limit`. Groups with members are served first.
fn share_out(mut limit: usize, mut counts: Vec<SubscriptionCount>) -> Vec<SubscriptionCount> {
    let mut grant = |wanted: &mut usize| {
        *wanted = limit.min(*wanted);
        limit -= *wanted;
    };
    counts.iter_mut().for_each(|count| grant(&mut count.with_members));
    counts.iter_mut().for_each(|count| grant(&mut count.without_members));
    counts
}

/// Puts a request to the group's coordinator, if that is here.
pub async fn ask(call: &Call<'_>, group: &str, request: Request) -> Outcome {
    let kind = RequestKind::of(&request);
    let mut shard = shard_of(call.context, group);
    if shard.is_none() {
        // The client may have heard of this broker's job sooner than the broker.
        call.catch_up(PATIENTLY).await;
        shard = shard_of(call.context, group);
    }
    if let Some(shard) = shard {
        match shard.ask(|reply| Command::Request { group: group.into(), request, reply }).await {
            // The epoch has ended, or may have. That does not say who leads in the next.
            Err(ResponseError::NotCoordinator) => {}
            outcome => return outcome,
        }
    }
    let freshness = call.catch_up(PATIENTLY).await;
    let view = call.context.view();
    let partition = view.image.topic_named(OFFSETS_TOPIC).and_then(|topic| topic.partition(partition_of(group, topic)));
    Err(refusal(kind, Role::in_partition(partition.map(Arc::as_ref), call.context.me), freshness))
}

/// Each coordinator's groups. A partition that this broker leads is never left out without an error.
pub async fn list(context: &Arc<Context>) -> Vec<Result<Vec<Listing>, ResponseError>> {
    let view = context.view();
    let count = view.image.topic_named(OFFSETS_TOPIC).map_or(0, |topic| topic.partitions.len());
    let shards: Vec<_> = (0..count as i32).map(|index| (index, shard(context, &view, index))).collect();
    drop(view);
    let listings = shards.into_iter().map(|(index, shard)| async move {
        if let Some(shard) = shard {
            match shard.ask(Command::List).await {
                Err(ResponseError::NotCoordinator) => {}
                listing => return listing,
            }
        }
        let view = context.view();
        let leader = view.image.topic_named(OFFSETS_TOPIC).and_then(|topic| topic.partition(index)?.leader);
        if leader == Some(context.me) { Err(ResponseError::CoordinatorLoadInProgress) } else { Ok(Vec::new()) }
    });
    join_all(listings).await
}

fn shard_of(context: &Arc<Context>, group: &str) -> Option<Shard> {
    let view = context.view();
    shard(context, &view, partition_of(group, view.image.topic_named(OFFSETS_TOPIC)?))
}

fn shards(context: &Arc<Context>) -> Vec<Shard> {
    let view = context.view();
    let count = view.image.topic_named(OFFSETS_TOPIC).map_or(0, |topic| topic.partitions.len());
    (0..count as i32).filter_map(|index| shard(context, &view, index)).collect()
}

/// The partition's coordinator, if this broker leads it. It is started if the leader epoch is new.
fn shard(context: &Arc<Context>, view: &View, index: i32) -> Option<Shard> {
    let topic = view.topic_named(OFFSETS_TOPIC).ok()?;
    let state = topic.topic.partition(index).filter(|state| state.leader == Some(context.me))?;
    let (replica, epoch) = (topic.replica(index)?, state.leader_epoch);
    let mut shards = context.groups.shards.lock();
    if let Some(shard) = shards.get(&index).filter(|shard| shard.serves(replica.id, epoch)) {
        return Some(shard.clone());
    }
    // The replica is never behind a view. So the caller of an outdated one cannot displace a newer coordinator.
    replica.inspect(|state| state.check_leader(Some(epoch))).ok()?;
    let shard = Shard::start(context, replica.clone(), epoch);
    shards.insert(index, shard.clone());
    Some(shard)
}

/// As in Kafka, by Java's hash of the id, so that tools which work it out for themselves find the same partition.
pub fn partition_of(group: &str, topic: &Topic) -> i32 {
    java_hash(group).checked_abs().unwrap_or(0) % topic.partitions.len() as i32
}

fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

#[cfg(test)]
mod tests {
    use super::{SubscriptionCount, share_out};

    #[test]
    fn groups_with_members_get_their_share_first_in_whichever_partition() {
        let count = |with_members, without_members| SubscriptionCount { with_members, without_members };
        let wanted = vec![count(1, 100), count(5, 100)];
        assert_eq!(share_out(10, wanted.clone()), [count(1, 4), count(5, 0)]);
        assert_eq!(share_out(3, wanted.clone()), [count(1, 0), count(2, 0)]);
        assert_eq!(share_out(1000, wanted.clone()), wanted);
    }

    #[test]
    fn group_ids_hash_as_in_java() {
        let hashes = ["", "hello", "polygenelubricants", "\u{1f600}"].map(super::java_hash);
        assert_eq!(hashes, [0, 99_162_322, i32::MIN, 1_772_899]);
    }
}
