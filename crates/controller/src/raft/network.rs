//! openraft's network layer, which is the client side of the Raft service.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use highwater_metadata::{Address, NodeId, Reason, StorageId, VoterDetails};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::json;
use highwater_rpc::raft::v1::{self as proto, Envelope};
use openraft::async_runtime::watch::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::metrics::RaftServerMetrics;
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse, VoteRequest,
    VoteResponse,
};
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::codec::{
    read_append_response, read_feature_level, read_vote, read_vote_response, write_entry, write_id, write_vote,
};
use super::log::Log;
use super::peer::{Peer, PeerError};
use super::snapshot::Snapshot;
use super::{LogId, Raft, StoredMembership, Types, Vote, node_id, raft_id};
use crate::context::Context;
use crate::state::VoterReach;

#[derive(Clone)]
pub(super) struct Network {
    context: Arc<Context>,
    /// This is `None` while the voter's store is unusable and the voter only polls the others.
    log: Option<Log>,
    /// This is set once openraft runs.
    metrics: Arc<OnceLock<WatchReceiverOf<Types, RaftServerMetrics<Types>>>>,
    peers: Arc<Mutex<BTreeMap<u64, Arc<Peer>>>>,
    /// The storage that each follower last reported.
    storage_ids: Arc<Mutex<BTreeMap<u64, StorageId>>>,
    /// For each voter, the last entry of this voter's own leadership that it has acknowledged.
    acknowledged: Arc<Mutex<BTreeMap<u64, LogId>>>,
    /// This voter's latest election, and the other voters that have granted their vote in it.
    grants: watch::Sender<(Option<Vote>, BTreeSet<u64>)>,
    /// The encoded reason for the latest transfer of leadership, which openraft's request has no place for.
    hand_over_reason: Arc<Mutex<Option<Bytes>>>,
}

pub(super) struct Client {
    network: Network,
    target: u64,
    /// The address in the membership for which openraft made this client.
    address: Option<Address>,
    sends_heartbeats: bool,
}

/// Heartbeats detect a lost peer. This timeout only ends a transfer that is stuck on a working connection.
pub(super) const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);
const RESIGNATION_TIMEOUT: Duration = Duration::from_millis(200);
const RETRY_BACKOFF: Backoff = Backoff::doubling(Duration::from_millis(10), Duration::from_millis(250));

impl Network {
    pub fn new(context: Arc<Context>, log: Option<Log>) -> Self {
        Self {
            metrics: Arc::default(),
            peers: Arc::default(),
            storage_ids: Arc::default(),
            context,
            log,
            acknowledged: Arc::default(),
            grants: watch::Sender::default(),
            hand_over_reason: Arc::default(),
        }
    }

    pub fn attach(&self, raft: &Raft) {
        self.metrics.get_or_init(|| raft.server_metrics());
    }

    /// Returns the last membership in the log, which applies even before it is committed. It is empty until openraft
    /// runs.
    pub fn membership(&self) -> Arc<StoredMembership> {
        self.metrics.get().map(|metrics| metrics.borrow_watched().membership_config.clone()).unwrap_or_default()
    }

    /// Returns the connection to a controller, if this node has any address for it. `told` counts only if neither the
    /// configuration nor the log gives one.
    pub fn peer(&self, id: u64, told: Option<&Address>) -> Option<Arc<Peer>> {
        let known = &self.context.voters;
        let address = known
            .configured_address(node_id(id))
            .or_else(|| self.membership().get_node(&id)?.address.clone())
            .or_else(|| told.cloned())
            .or_else(|| known.address(node_id(id)))?;
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get(&id).filter(|peer| peer.address == address) {
            return Some(peer.clone());
        }
        let peer = Arc::new(Peer::new(node_id(id), address, self.context.clone()));
        peers.insert(id, peer.clone()).inspect(|replaced| replaced.disconnect());
        Some(peer)
    }

    /// Returns the connections to the other voters of the last membership.
    pub fn other_voters(&self) -> Vec<Arc<Peer>> {
        let membership = self.membership();
        let others = membership.voter_ids().filter(|id| node_id(*id) != self.context.id);
        others.filter_map(|id| self.peer(id, None)).collect()
    }

    pub fn reset_silence(&self) {
        self.peers.lock().values().for_each(|peer| peer.reset_silence());
    }

    /// Closes the connections to all controllers but these.
    pub fn disconnect_except(&self, kept: &[NodeId]) {
        self.storage_ids.lock().retain(|id, _| kept.contains(&node_id(*id)));
        for (_, peer) in self.peers.lock().extract_if(.., |_, peer| !kept.contains(&peer.id)) {
            peer.disconnect();
        }
    }

    /// Returns a member's storage, as it last reported it or else as the log has it.
    pub fn storage_id(&self, id: u64) -> Option<StorageId> {
        if node_id(id) == self.context.id {
            return Some(self.context.directory.storage_id());
        }
        let reported = self.storage_ids.lock().get(&id).copied();
        reported.or_else(|| self.membership().get_node(&id)?.storage)
    }

    /// Asks a controller for its state, which needs no disk. Each tells the other the voters.
    pub async fn survey(&self, peer: &Peer, limit: Duration) -> Result<proto::SurveyResponse, PeerError> {
        let voter_set = Some(json::encode(&*self.context.voters.get()));
        let request = proto::SurveyRequest { envelope: self.envelope(raft_id(peer.id)), voter_set };
        let call = peer.call(|mut client| async move { client.survey(request).await });
        let answer = tokio::time::timeout(limit, call).await.unwrap_or(Err(PeerError::Silent))?;
        self.context.voters.learn_from(answer.identity.as_ref(), answer.voter_set.as_ref());
        Ok(answer)
    }

    /// Builds the envelope of a request. It names the cluster that this log belongs to, even if the entry that creates
    /// it is not known to be committed. So a voter that knows its cluster can require that name from every leader and
    /// candidate.
    pub fn envelope(&self, to: u64) -> Option<Envelope> {
        let applied = self.context.committed.borrow().identity.clone();
        let unfounded = || Identity { quorum_id: String::new(), ..Identity::of(&self.context.directory) };
        let identity = applied.or_else(|| self.log.as_ref()?.cluster_identity()).unwrap_or_else(unfounded);
        let membership = self.membership();
        let (voters, voters_changed) = match membership.log_id() {
            Some(id) => (membership.voter_ids().collect(), id.index > 0),
            None => {
                let set = self.context.voters.get();
                (set.voters.keys().copied().map(raft_id).collect(), set.is_changed())
            }
        };
        let generation = self.log.as_ref().map_or(0, |log| log.admission().generation);
        let from = raft_id(self.context.id);
        Some(Envelope { identity: Some(identity), from, to, voters, voters_changed, generation })
    }

    /// Tells the other voters to elect a new leader, if this voter leads. This works without openraft, which stops when
    /// the disk fails.
    pub async fn resign(&self) {
        let id = raft_id(self.context.id);
        let vote = self.log.as_ref().and_then(Log::vote);
        let Some(vote) = vote.filter(|vote| vote.committed && vote.leader_id.node_id == id) else { return };
        let peers = self.other_voters();
        let notices = peers.iter().map(|peer| {
            let envelope = self.envelope(raft_id(peer.id));
            let vote = Some(write_vote(vote));
            let request = proto::HandOverRequest { envelope, vote, successor: id, last: None, reason: None };
            within(RESIGNATION_TIMEOUT, peer.call(|mut client| async move { client.hand_over(request).await }))
        });
        join_all(notices).await;
    }

    pub fn set_hand_over_reason(&self, reason: Option<&Reason>) {
        *self.hand_over_reason.lock() = reason.map(json::encode);
    }

    /// Returns whether enough voters for a majority answer a request that needs no disk.
    pub async fn majority_answers(&self, limit: Duration) -> bool {
        let peers = self.other_voters();
        let mut calls = FuturesUnordered::from_iter(peers.iter().map(|peer| self.survey(peer, limit)));
        let mut missing = self.voter_count() / 2;
        while missing > 0
            && let Some(answer) = calls.next().await
        {
            missing -= usize::from(answer.is_ok());
        }
        missing == 0
    }

    pub fn voter_count(&self) -> usize {
        self.membership().voter_ids().count()
    }

    /// Counts a granted vote, and waits until a majority has granted the same vote.
    async fn await_majority(&self, vote: Vote, granter: u64) {
        self.grants.send_modify(|(election, granters)| {
            if *election < Some(vote) {
                *election = Some(vote);
                granters.clear();
            }
            if *election == Some(vote) {
                granters.insert(granter);
            }
        });
        let others_needed = self.voter_count() / 2;
        let mut grants = self.grants.subscribe();
        let _ =
            grants.wait_for(|(election, granters)| *election == Some(vote) && granters.len() >= others_needed).await;
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: u64, details: &VoterDetails) -> Client {
        Client { network: self.clone(), target, address: details.address.clone(), sends_heartbeats: false }
    }

    async fn new_heartbeat_client(&mut self, target: u64, details: &VoterDetails) -> Client {
        Client { network: self.clone(), target, address: details.address.clone(), sends_heartbeats: true }
    }
}

impl Client {
    fn peer(&self) -> Result<Arc<Peer>, Unreachable<Types>> {
        let peer = self.network.peer(self.target, self.address.as_ref());
        peer.ok_or_else(|| Unreachable::from_string("its address is not known"))
    }

    fn vote_request(&self, request: VoteRequest<Types>) -> proto::VoteRequest {
        proto::VoteRequest {
            envelope: self.network.envelope(self.target),
            vote: Some(write_vote(request.vote)),
            last: request.last_log_id.map(write_id),
            handed_over: request.leadership_transfer_from.is_some(),
        }
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let leader = request.vote.leader_id;
        // Only this leader's own entries are tracked. An earlier leader's entry may be missing briefly while a snapshot
        // replaces the log.
        let is_own = |id: &LogId| id.leader_id == leader;
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        let acknowledged = self.network.acknowledged.lock().get(&self.target).copied().filter(is_own);
        let request = proto::AppendRequest {
            envelope: self.network.envelope(self.target),
            vote: Some(write_vote(request.vote)),
            previous: previous.map(write_id),
            entries: request.entries.iter().map(write_entry).collect(),
            committed: request.leader_commit.map(write_id),
            acknowledged: acknowledged.map(write_id),
        };
        let peer = self.peer()?;
        let call = peer.call(|mut client| async move { client.append(request).await });
        // openraft sends no heartbeat while one is unanswered, and only a new request replaces a silent connection.
        let limit = if self.sends_heartbeats { option.hard_ttl() } else { TRANSFER_TIMEOUT };
        let response = within(limit, call).await?;
        self.network.context.heartbeats.voter_supports(peer.id, read_feature_level(response.feature_level));
        self.network.storage_ids.lock().extend(StorageId::from_slice(&response.storage_id).map(|it| (self.target, it)));
        let ids = |brokers: &[i32]| brokers.iter().copied().map(NodeId).collect();
        let reach = VoterReach { cut_off: ids(&response.cut_off_brokers), reaching: ids(&response.reaching_brokers) };
        self.network.context.heartbeats.voter_reached_by(peer.id, reach);
        let response = read_append_response(response, previous, last).map_err(unreachable)?;
        if let Ok(Some(id)) = response
            && is_own(&id)
        {
            let mut acknowledged = self.network.acknowledged.lock();
            acknowledged.entry(self.target).and_modify(|known| *known = id.max(*known)).or_insert(id);
        }
        Ok(response)
    }

    /// Requests a vote. With more than three voters, a voter could grant its vote, lose its store, and rejoin before
    /// anybody but this candidate knows of the election. So a grant counts only when it is repeated after a majority
    /// has granted. A voter that loses its store after that learns the vote from the others.
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let vote = request.vote;
        let peer = self.peer()?;
        let request = self.vote_request(request);
        let ask = || {
            let request = request.clone();
            peer.call(|mut client| async move { client.request_vote(request).await })
        };
        let call = async {
            let response = ask().await?;
            if !response.granted || self.network.voter_count() <= 3 {
                return Ok(response);
            }
            self.network.await_majority(vote, self.target).await;
            ask().await
        };
        Ok(read_vote_response(within(option.hard_ttl(), call).await?).map_err(unreachable)?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let request = self.vote_request(request);
        let peer = self.peer()?;
        let call = peer.call(|mut client| async move { client.pre_vote(request).await });
        Ok(read_vote_response(within(option.hard_ttl(), call).await?).map_err(unreachable)?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let envelope = self.network.envelope(self.target);
        let request = proto::SnapshotRequest { envelope, vote: Some(write_vote(vote)), snapshot: snapshot.snapshot };
        let peer = self.peer()?;
        let call = peer.call(|mut client| async move { client.install_snapshot(request).await });
        tokio::select! {
            closed = cancel => Err(closed.into()),
            response = within(TRANSFER_TIMEOUT, call) => {
                Ok(SnapshotResponse::new(read_vote(response?.vote).map_err(unreachable)?))
            }
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = proto::HandOverRequest {
            envelope: self.network.envelope(self.target),
            vote: Some(write_vote(*request.from_leader())),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(write_id),
            reason: self.network.hand_over_reason.lock().clone(),
        };
        let peer = self.peer()?;
        let call = peer.call(|mut client| async move { client.hand_over(request).await });
        within(option.hard_ttl(), call).await?;
        Ok(Ok(()))
    }

    fn backoff(&self) -> Option<openraft::network::Backoff> {
        Some(openraft::network::Backoff::new(RETRY_BACKOFF))
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, PeerError>>) -> Result<T, Unreachable<Types>> {
    tokio::time::timeout(limit, call).await.unwrap_or(Err(PeerError::Silent)).map_err(unreachable)
}

fn unreachable(error: impl Error + 'static) -> Unreachable<Types> {
    Unreachable::new(&error)
}
