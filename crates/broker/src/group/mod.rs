//! Consumer groups, in Kafka's classic protocol and in the consumer protocol of KIP-848.
//!
//! A group's id picks a partition of `__consumer_offsets`, and that partition's leader coordinates the group. [`state`]
//! holds the rules, and [`shard`] plugs them into the [coordinator runtime](crate::coordinator).

mod limits;
mod reports;
mod shard;
pub mod state;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_env::Env;
use highwater_metadata::NodeId;
use highwater_metadata::protocol::BrokerRequest;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::shard::Command;
use self::shard::{GroupShard, GroupShared};
use self::state::{GroupConfig, GroupOffset, Listing, SubscriptionCount};
use crate::controller_channel::ControllerChannel;
use crate::coordinator::{ConnectionIds, CoordinatorRuntime};
use crate::replication::Snapshots;

/// This is long enough for a new controller to take over.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct GroupCoordinator {
    pub runtime: CoordinatorRuntime<GroupShard>,
    shared: Arc<GroupShared>,
}

impl GroupCoordinator {
    pub fn new(
        config: GroupConfig,
        node_id: NodeId,
        env: Env,
        snapshots: Snapshots,
        connections: Arc<ConnectionIds>,
    ) -> Self {
        let shared = Arc::new(GroupShared {
            config,
            connections,
            limits: Arc::default(),
            random: env.random.clone(),
            reports: Mutex::default(),
            reported: Notify::new(),
        });
        Self { runtime: CoordinatorRuntime::new(node_id, env, snapshots, shared.clone()), shared }
    }

    pub fn config(&self) -> &GroupConfig {
        &self.shared.config
    }

    /// Loads groups as soon as this broker leads their partition, so that sessions and retention run without requests.
    pub async fn run(self: Arc<Self>) {
        self.runtime.run().await;
    }

    /// Sends rebalances to the cluster's history. While no controller answers, they wait or are dropped.
    pub async fn report_rebalances(self: Arc<Self>, controller: ControllerChannel) {
        loop {
            let reports = self.shared.reports.lock().take();
            if reports.is_empty() {
                self.shared.reported.notified().await;
            } else {
                controller.try_request(BrokerRequest::Report(reports), REPORT_TIMEOUT).await;
                tokio::time::sleep(reports::INTERVAL).await;
            }
        }
    }

    /// Returns the groups of each partition. A partition that this broker leads is never left out without an error.
    pub async fn list(&self) -> Vec<Result<Vec<Listing>, ResponseError>> {
        self.runtime.list(Command::List).await
    }

    /// Returns the committed offsets of the groups that this broker coordinates, without those that are still loading.
    ///
    /// At most `limit` pairs of a group and a topic are included, groups with members first. The second value is the
    /// number of pairs that were left out.
    pub async fn committed_offsets(&self, limit: usize) -> (Vec<GroupOffset>, usize) {
        let shards = self.runtime.shards();
        // The first pass asks for no offsets, which only counts them.
        let none = SubscriptionCount::default();
        let answers =
            join_all(shards.iter().map(|shard| shard.request(move |reply| Command::Offsets(none, reply)))).await;
        let counted = shards.iter().zip(answers).filter_map(|(shard, answer)| Some((shard, answer.ok()?.left_out)));
        let (shards, counts): (Vec<_>, Vec<_>) = counted.unzip();

        let shares = shards.into_iter().zip(share_out(limit, counts));
        let samples =
            join_all(shares.map(|(shard, room)| shard.request(move |reply| Command::Offsets(room, reply)))).await;
        let mut offsets = Vec::new();
        let mut left_out = 0;
        for sample in samples.into_iter().flatten() {
            offsets.extend(sample.offsets);
            left_out += sample.left_out.with_members + sample.left_out.without_members;
        }
        (offsets, left_out)
    }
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
}
