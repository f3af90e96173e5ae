//! Transactions, in Kafka's protocol.
//!
//! A transactional id picks a partition of `__transaction_state`, and that partition's leader coordinates the id.
//! [`state`] holds the coordinator's rules, and [`shard`] plugs them into the [coordinator runtime](crate::coordinator).
//!
//! Coordinators and the leaders of partitions make [calls](calls) to each other, through [`peers`] to the other's
//! [`server`]. A coordinator sends [`markers`]. A leader asks for [`verification`] before a transaction's first batch,
//! and inquires about [`hanging`] transactions.

mod calls;
mod hanging;
mod markers;
mod peers;
mod server;
mod shard;
pub mod state;
mod verification;

use std::sync::Arc;

use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::{LeaderEpoch, NodeId, PartitionId};
use highwater_security::Credentials;
use kafka_protocol::ResponseError;

use self::calls::{Call, CallResult};
use self::peers::Peers;
use self::server::LatestStreams;
pub use self::shard::Command;
use self::shard::{TransactionShard, TransactionShared};
use self::state::TransactionConfig;
use crate::controller_channel::ControllerChannel;
use crate::coordinator::{ConnectionIds, CoordinatorRuntime};
use crate::replication::{AbortReports, BrokerSnapshot, Snapshots};

/// What the transactions of a broker work with.
pub struct TransactionContext {
    pub env: Env,
    pub directory: Arc<DataDirectory>,
    pub snapshots: Snapshots,
    pub controller: ControllerChannel,
    /// What this broker logs in to other brokers with.
    pub credentials: Credentials,
    pub connections: Arc<ConnectionIds>,
    pub aborts: Arc<AbortReports>,
}

pub struct TransactionCoordinator {
    pub runtime: CoordinatorRuntime<TransactionShard>,
    node_id: NodeId,
    env: Env,
    directory: Arc<DataDirectory>,
    snapshots: Snapshots,
    shared: Arc<TransactionShared>,
    peers: Peers,
    latest_streams: LatestStreams,
}

impl TransactionCoordinator {
    pub fn new(config: TransactionConfig, context: TransactionContext) -> Self {
        let TransactionContext { env, directory, snapshots, controller, credentials, connections, aborts } = context;
        let node_id = directory.node_id();
        let shared = Arc::new(TransactionShared::new(config, connections, aborts));
        Self {
            runtime: CoordinatorRuntime::new(node_id, env.clone(), snapshots.clone(), shared.clone()),
            peers: Peers::new(env.clone(), directory.clone(), controller, credentials),
            latest_streams: LatestStreams::default(),
            node_id,
            env,
            directory,
            snapshots,
            shared,
        }
    }

    /// Loads transactional ids as soon as this broker leads their partition, so that transactions end without requests.
    pub fn start(self: &Arc<Self>) {
        let this = self.clone();
        self.env.spawn(async move { this.runtime.run().await });
        self.env.spawn(self.clone().deliver_markers());
        self.env.spawn(self.clone().abort_hanging_transactions());
    }

    /// Makes a call to the leader of a partition, and gives up when the partition gets another leader epoch.
    async fn call_leader(&self, partition: PartitionId, call: impl FnOnce(LeaderEpoch) -> Call) -> CallResult {
        let leadership = |snapshot: &BrokerSnapshot| {
            let state = snapshot.image.partition(partition)?;
            Some((state.leader?, state.leader_epoch))
        };
        let snapshot = self.snapshots.current();
        let (leader, leader_epoch) = leadership(&snapshot).ok_or(ResponseError::LeaderNotAvailable)?;
        let call = call(leader_epoch);
        let result =
            if leader == self.node_id { self.serve(call) } else { self.peers.call(&snapshot.image, leader, call) };
        drop(snapshot);
        tokio::select! {
            biased;
            result = result => result,
            _ = self.snapshots.wait_for(|snapshot| leadership(snapshot) != Some((leader, leader_epoch))) => {
                Err(ResponseError::NotLeaderOrFollower)
            }
        }
    }
}
