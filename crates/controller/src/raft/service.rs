//! The server side of the Raft service. It validates each request before passing it to openraft.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::keys;
use highwater_metadata::{FeatureLevel, Json, Reason};
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::json::{self, run_blocking_if_large};
use highwater_rpc::raft::v1::{self as proto, Envelope, raft_server};
use highwater_rpc::server::Connection;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest, VoteResponse};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::codec::{
    Malformed, read_entry, read_id, read_vote, write_append_response, write_id, write_membership, write_storage_id,
    write_vote, write_vote_response,
};
use super::{Phase, Types, Vote, Voter, bootstrap, node_id, raft_id, snapshot};
use crate::context::Context;

pub(crate) struct RaftService {
    context: Arc<Context>,
    phase: watch::Sender<Phase>,
    /// The voters whose refusal has been logged.
    refused: Mutex<BTreeSet<u64>>,
}

/// A request waits this long for a starting voter, which is usually ready sooner than the sender would retry.
const START_WAIT: Duration = Duration::from_millis(500);

type Answer<T> = Result<Response<T>, Status>;

impl RaftService {
    pub fn new(context: Arc<Context>, phase: watch::Sender<Phase>) -> Self {
        Self { context, phase, refused: Mutex::default() }
    }

    /// Checks that the request is meant for this voter. The sender need not be a voter in this log, which may be behind.
    fn check_receiver(&self, envelope: Option<Envelope>) -> Result<Envelope, Status> {
        let envelope = envelope.ok_or(Malformed("envelope"))?;
        let id = self.context.id;
        if envelope.to != raft_id(id) || envelope.from == envelope.to {
            return Err(Status::failed_precondition(format!("it is node {id}; correct controller.quorum.voters")));
        }
        Ok(envelope)
    }

    /// Checks that the sender would form a cluster with the same voters, unless this voter already belongs to one.
    fn check_founders(&self, envelope: &Envelope) -> Result<(), Status> {
        let voters = Vec::from_iter(self.context.voters.get().voters.keys().copied().map(raft_id));
        let is_forming = self.context.directory.quorum_id().is_none() && !envelope.voters_changed;
        if is_forming && (envelope.voters != voters || !voters.contains(&envelope.from)) {
            let message = format!("its voters are {voters:?}; controller.quorum.voters must name the same everywhere");
            return Err(Status::failed_precondition(message));
        }
        Ok(())
    }

    /// Also checks that the sender belongs to this cluster, and waits briefly for this voter to start.
    async fn voter_for(&self, envelope: Option<Envelope>) -> Result<Arc<Voter>, Status> {
        let envelope = self.check_receiver(envelope)?;
        self.check_founders(&envelope)?;
        let Envelope { identity, from, generation, .. } = envelope;
        let mut phase = self.phase.subscribe();
        let _ = timeout(START_WAIT, phase.wait_for(|phase| matches!(phase, Phase::Running(_)))).await;
        let own = Identity::of(&self.context.directory);
        let theirs = identity.unwrap_or_default();
        let other_cluster = own.contradicts(&theirs);
        if other_cluster && self.refused.lock().insert(from) {
            tracing::error!(
                "refusing controller {from}: it is in {theirs}, and this one is in {own} and keeps its data"
            );
        }
        // Any legitimate leader or candidate has the entry that created the cluster, and so knows the quorum id.
        if other_cluster || (!own.quorum_id.is_empty() && theirs.quorum_id.is_empty()) {
            return Err(Status::failed_precondition(format!("it is in {own}")));
        }
        match &*phase.borrow() {
            Phase::Running(voter) if voter.log.admission().generation != generation => {
                Err(Status::failed_precondition("the quorum has been recovered from only one of the two stores"))
            }
            Phase::Running(voter) => Ok(voter.clone()),
            Phase::Bootstrapping => {
                Err(Status::unavailable("its store is empty or lost, and it waits for the other voters"))
            }
            Phase::Closed => Err(stopped(())),
        }
    }
}

#[tonic::async_trait]
impl raft_server::Raft for RaftService {
    async fn append(&self, request: Request<proto::AppendRequest>) -> Answer<proto::AppendResponse> {
        let closed = closed(&request);
        let request = request.into_inner();
        let voter = self.voter_for(request.envelope).await?;
        let acknowledged = request.acknowledged.map(read_id);
        let request = AppendEntriesRequest::<Types> {
            vote: read_leader(request.vote)?,
            prev_log_id: request.previous.map(read_id),
            entries: request.entries.into_iter().map(read_entry).collect::<Result<_, _>>()?,
            leader_commit: request.committed.map(read_id),
        };
        let mut matched = request.prev_log_id;
        for entry in &request.entries {
            let follows = Some(entry.log_id.index) == matched.map_or(Some(0), |id| id.index.checked_add(1));
            if !follows || matched.replace(entry.log_id) > Some(entry.log_id) {
                return Err(Malformed("sequence of entries").into());
            }
        }
        if let Some(acknowledged) = acknowledged {
            voter.log.check_acknowledged(request.vote, acknowledged).await.map_err(stopped)?;
        }
        let counted = request.leader_commit.max(acknowledged);
        voter.on_leader_message(request.vote, closed);
        let leader = node_id(request.vote.leader_id.node_id);
        let response = voter.raft.append_entries(request).await.map_err(stopped)?;
        let is_accepted = response.is_ok();
        if is_accepted {
            bootstrap::note_progress(&voter.log, matched, counted).await.map_err(stopped)?;
        }
        let mut response = write_append_response(response);
        response.storage_id = write_storage_id(self.context.directory.storage_id());
        // Only a voter that could win an election offers itself.
        if is_accepted && voter.votes() {
            let reach = self.context.heartbeats.reach_beside(leader);
            response.cut_off_brokers = reach.cut_off.iter().map(|id| id.0).collect();
            response.reaching_brokers = reach.reaching.iter().map(|id| id.0).collect();
        }
        Ok(Response::new(response))
    }

    async fn pre_vote(&self, request: Request<proto::VoteRequest>) -> Answer<proto::VoteResponse> {
        let request = request.into_inner();
        let voter = self.voter_for(request.envelope).await?;
        let request = VoteRequest::<Types>::new(read_vote(request.vote)?, request.last.map(read_id));
        let candidate = request.vote.leader_id.node_id;
        let now = self.context.env.clock.now();
        if !voter.votes()
            || !voter.election_timer().grant_pre_vote(candidate, request.last_log_id, voter.log.last(), now)
        {
            return Ok(refusal(&voter));
        }
        voter.end_lease().await;
        Ok(Response::new(write_vote_response(voter.raft.pre_vote(request).await.map_err(stopped)?)))
    }

    async fn request_vote(&self, request: Request<proto::VoteRequest>) -> Answer<proto::VoteResponse> {
        let proto::VoteRequest { envelope, vote, last, handed_over } = request.into_inner();
        let voter = self.voter_for(envelope).await?;
        let vote = read_vote(vote)?;
        let last_log_id = last.map(read_id);
        let now = self.context.env.clock.now();
        if !voter.votes() || (!handed_over && voter.election_timer().has_leader(now)) {
            return Ok(refusal(&voter));
        }
        if last_log_id >= voter.log.last() && Some(vote) > voter.log.vote() {
            voter.election_timer().join_election(now);
        }
        voter.end_lease().await;
        // openraft ignores its lease only for a transfer from the leader that this voter knows.
        let leadership_transfer_from = voter.log.vote().filter(|_| handed_over);
        let request = VoteRequest { vote, last_log_id, leadership_transfer_from };
        Ok(Response::new(write_vote_response(voter.raft.vote(request).await.map_err(stopped)?)))
    }

    async fn install_snapshot(&self, request: Request<proto::SnapshotRequest>) -> Answer<proto::SnapshotResponse> {
        let closed = closed(&request);
        let proto::SnapshotRequest { envelope, vote, snapshot } = request.into_inner();
        let voter = self.voter_for(envelope).await?;
        let vote = read_leader(vote)?;
        voter.on_leader_message(vote, closed);
        let snapshot =
            run_blocking_if_large(&self.context.env, snapshot.len(), move || snapshot::parse(snapshot)).await;
        let snapshot = snapshot.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let response = voter.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
        Ok(Response::new(proto::SnapshotResponse { vote: Some(write_vote(response.vote)) }))
    }

    async fn hand_over(&self, request: Request<proto::HandOverRequest>) -> Answer<proto::HandOverResponse> {
        let proto::HandOverRequest { envelope, vote, successor, last, reason } = request.into_inner();
        let voter = self.voter_for(envelope).await?;
        let vote = read_leader(vote)?;
        if voter.votes() && voter.log.vote() == Some(vote) {
            {
                let mut election_timer = voter.election_timer();
                election_timer.on_handed_over(reason.and_then(|reason| Reason::from_json(&reason).ok()));
                // The successor skips the pre-vote, and no voter should compete with it. A leader that names itself has
                // no successor.
                if successor != vote.leader_id.node_id {
                    election_timer.join_election(self.context.env.clock.now());
                }
            }
            self.context.changed.notify_waiters();
            let request = TransferLeaderRequest::new(vote, successor, last.map(read_id));
            let outcome = voter.raft.handle_transfer_leader(request).await.map_err(stopped)?;
            outcome.map_err(|error| Status::aborted(error.to_string()))?;
        }
        Ok(Response::new(proto::HandOverResponse {}))
    }

    async fn survey(&self, request: Request<proto::SurveyRequest>) -> Answer<proto::SurveyResponse> {
        let proto::SurveyRequest { envelope, voter_set } = request.into_inner();
        let envelope = self.check_receiver(envelope)?;
        let directory = &self.context.directory;
        if envelope.identity.as_ref().is_none_or(|theirs| theirs.quorum_id.is_empty()) {
            // A sender that is not in its own list only looks for a cluster to join.
            if envelope.voters.contains(&envelope.from) {
                self.check_founders(&envelope)?;
            }
        } else if directory.quorum_id().is_some() || (envelope.voters_changed && envelope.voters.contains(&envelope.to))
        {
            self.context.voters.learn_from(envelope.identity.as_ref(), voter_set.as_ref());
        }
        let mut phase = self.phase.subscribe();
        // This waits instead of failing. An error would look like a voter that is down, and might let a second cluster
        // form.
        let phase = phase.wait_for(|phase| !matches!(phase, Phase::Closed)).await.map_err(stopped)?;
        let mut answer = proto::SurveyResponse {
            identity: Some(Identity::of(directory)),
            voter_set: Some(json::encode(&*self.context.voters.get())),
            storage_id: write_storage_id(directory.storage_id()),
            feature_level: FeatureLevel::LATEST.0.into(),
            is_broker: self.context.settings.get(keys::PROCESS_ROLES).iter().any(|role| role == "broker"),
            ..Default::default()
        };
        if let Phase::Running(voter) = &*phase {
            answer.vote = voter.log.vote().map(write_vote);
            answer.last = voter.log.last().map(write_id);
            answer.stage = voter.log.admission().stage;
            answer.generation = voter.log.admission().generation;
            let metrics = voter.raft.server_metrics().borrow_watched().clone();
            answer.latest = Some(write_membership(metrics.membership_config.membership()));
            answer.committed = Some(write_membership(metrics.committed_membership_config.membership()));
        }
        Ok(Response::new(answer))
    }
}

fn closed<T>(request: &Request<T>) -> Option<CancellationToken> {
    Connection::of(request).map(|connection| connection.closed)
}

fn read_leader(vote: Option<proto::Vote>) -> Result<Vote, Malformed> {
    Some(read_vote(vote)?).filter(|vote| vote.committed).ok_or(Malformed("leader"))
}

fn refusal(voter: &Voter) -> Response<proto::VoteResponse> {
    let vote = voter.log.vote().unwrap_or(Vote::new(0, 0));
    Response::new(write_vote_response(VoteResponse::new(vote, voter.log.last(), false)))
}

fn stopped<E>(_: E) -> Status {
    Status::unavailable("it is starting or stopping, or its disk has failed")
}
