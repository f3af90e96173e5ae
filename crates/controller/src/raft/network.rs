//! openraft's network layer, which is the client side of the Raft service.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use highwater_metadata::{NodeId, Reason};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::json;
use highwater_rpc::raft::v1::{self as proto, Envelope};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse, VoteRequest,
    VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::codec::{
    read_append_response, read_feature_level, read_vote, read_vote_response, write_entry, write_id, write_vote,
};
use super::log::Log;
use super::peer::{Peer, PeerError};
use super::snapshot::Snapshot;
use super::{LogId, Types, Vote, raft_id};
use crate::context::Context;
use crate::state::VoterReach;

#[derive(Clone)]
pub(super) struct Network {
    context: Arc<Context>,
    /// This is `None` while the voter's store is unusable and the voter only polls the others.
    log: Option<Log>,
    peers: Arc<BTreeMap<u64, Peer>>,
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
    sends_heartbeats: bool,
}

/// Heartbeats detect a lost peer. This timeout only ends a transfer that is stuck on a working connection.
pub(super) const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);
const RESIGNATION_TIMEOUT: Duration = Duration::from_millis(200);
const RETRY_BACKOFF: Backoff = Backoff::doubling(Duration::from_millis(10), Duration::from_millis(250));

impl Network {
    pub fn new(context: Arc<Context>, log: Option<Log>) -> Self {
        let others = context.voters.iter().filter(|(id, _)| **id != context.id);
        let peers = others.map(|(&id, address)| (raft_id(id), Peer::new(id, address.clone(), context.clone())));
        Self {
            peers: Arc::new(peers.collect()),
            context,
            log,
            acknowledged: Arc::default(),
            grants: watch::Sender::default(),
            hand_over_reason: Arc::default(),
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values()
    }

    /// Builds the envelope of a request. It names the cluster that this log belongs to, even if the entry that creates
    /// it is not known to be committed. So a voter that knows its cluster can require that name from every leader and
    /// candidate.
    pub fn envelope(&self, to: u64) -> Option<Envelope> {
        let applied = self.context.committed.borrow().identity.clone();
        let unfounded = || Identity { quorum_id: String::new(), ..Identity::of(&self.context.directory) };
        let identity = applied.or_else(|| self.log.as_ref()?.cluster_identity()).unwrap_or_else(unfounded);
        let voters = self.context.voters.keys().copied().map(raft_id).collect();
        Some(Envelope { identity: Some(identity), from: raft_id(self.context.id), to, voters })
    }

    /// Tells the other voters to elect a new leader, if this voter leads. This works without openraft, which stops when
    /// the disk fails.
    pub async fn resign(&self) {
        let id = raft_id(self.context.id);
        let vote = self.log.as_ref().and_then(Log::vote);
        let Some(vote) = vote.filter(|vote| vote.committed && vote.leader_id.node_id == id) else { return };
        let notices = self.peers.iter().map(|(&to, peer)| {
            let envelope = self.envelope(to);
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
        let mut calls = FuturesUnordered::new();
        for (&to, peer) in self.peers.iter() {
            let request = proto::SurveyRequest { envelope: self.envelope(to) };
            calls.push(within(limit, peer.call(|mut client| async move { client.survey(request).await })));
        }
        let mut missing = self.context.voters.len() / 2;
        while missing > 0
            && let Some(answer) = calls.next().await
        {
            missing -= usize::from(answer.is_ok());
        }
        missing == 0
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
        let others_needed = self.context.voters.len() / 2;
        let mut grants = self.grants.subscribe();
        let _ =
            grants.wait_for(|(election, granters)| *election == Some(vote) && granters.len() >= others_needed).await;
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Client {
        Client { network: self.clone(), target, sends_heartbeats: false }
    }

    async fn new_heartbeat_client(&mut self, target: u64, _: &EmptyNode) -> Client {
        Client { network: self.clone(), target, sends_heartbeats: true }
    }
}

impl Client {
    fn peer(&self) -> Result<&Peer, Unreachable<Types>> {
        self.network.peers.get(&self.target).ok_or_else(|| Unreachable::from_string("not a configured voter"))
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
        let call = self.peer()?.call(|mut client| async move { client.append(request).await });
        // openraft sends no heartbeat while one is unanswered, and only a new request replaces a silent connection.
        let limit = if self.sends_heartbeats { option.hard_ttl() } else { TRANSFER_TIMEOUT };
        let response = within(limit, call).await?;
        self.network.context.heartbeats.voter_supports(self.peer()?.id, read_feature_level(response.feature_level));
        let ids = |brokers: &[i32]| brokers.iter().copied().map(NodeId).collect();
        let reach = VoterReach { cut_off: ids(&response.cut_off_brokers), reaching: ids(&response.reaching_brokers) };
        self.network.context.heartbeats.voter_reached_by(self.peer()?.id, reach);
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
            if !response.granted || self.network.context.voters.len() <= 3 {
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
        let call = self.peer()?.call(|mut client| async move { client.pre_vote(request).await });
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
        let call = self.peer()?.call(|mut client| async move { client.install_snapshot(request).await });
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
        let call = self.peer()?.call(|mut client| async move { client.hand_over(request).await });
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
