//! The receiving side of the Raft service. It lets through to openraft only what this voter may take part in.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use highwater_proto::controller::v1::Identity;
use highwater_proto::json::by_size;
use highwater_proto::raft::v1::{self as proto, Envelope, raft_server};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest, VoteResponse};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::codec::{
    Malformed, read_entry, read_id, read_vote, write_append_response, write_id, write_vote, write_vote_response,
};
use super::vigil::Departure;
use super::{Phase, Types, Vote, Voter, admission, raft_id, snapshot};
use crate::context::Context;
use crate::listener::Connection;

pub(crate) struct RaftService {
    context: Arc<Context>,
    /// The voters whose refusal has been logged.
    refused: Mutex<BTreeSet<u64>>,
}

/// A voter that is starting is usually ready sooner than the sender would try again.
const START_WAIT: Duration = Duration::from_millis(500);

type Answer<T> = Result<Response<T>, Status>;

impl RaftService {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, refused: Mutex::default() }
    }

    /// Checks that the sender is a fellow voter, by its configuration.
    fn fellow(&self, envelope: Option<Envelope>) -> Result<Envelope, Status> {
        let envelope = envelope.ok_or(Malformed("envelope"))?;
        let (id, voters) = (self.context.id, Vec::from_iter(self.context.voters.keys().copied().map(raft_id)));
        if envelope.to != raft_id(id) {
            return Err(Status::failed_precondition(format!("it is node {id}; correct controller.quorum.voters")));
        }
        if envelope.voters != voters || !voters.contains(&envelope.from) || envelope.from == envelope.to {
            let message = format!("its voters are {voters:?}; controller.quorum.voters must name the same everywhere");
            return Err(Status::failed_precondition(message));
        }
        Ok(envelope)
    }

    /// Checks that the sender is also of this cluster, and waits briefly for this voter to run.
    async fn voter_for(&self, envelope: Option<Envelope>) -> Result<Arc<Voter>, Status> {
        let Envelope { identity, from, .. } = self.fellow(envelope)?;
        let mut phase = self.context.phase.subscribe();
        let _ = timeout(START_WAIT, phase.wait_for(|phase| matches!(phase, Phase::Running(_)))).await;
        let (own, theirs) = (Identity::of(&self.context.directory), identity.unwrap_or_default());
        let stranger = own.contradicts(&theirs);
        if stranger && self.refused.lock().insert(from) {
            tracing::error!(
                "refusing controller {from}: it is in {theirs}, and this one is in {own} and keeps its data"
            );
        }
        // Whoever may lead this cluster holds the entry that created it.
        if stranger || (!own.quorum_id.is_empty() && theirs.quorum_id.is_empty()) {
            return Err(Status::failed_precondition(format!("it is in {own}")));
        }
        match &*phase.borrow() {
            Phase::Running(voter) => Ok(voter.clone()),
            Phase::Surveying => {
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
        voter.heard_leader(request.vote, closed);
        let response = voter.raft.append_entries(request).await.map_err(stopped)?;
        if matches!(response, AppendEntriesResponse::Success) {
            admission::note_progress(&voter.log, matched, counted).await.map_err(stopped)?;
        }
        Ok(Response::new(write_append_response(response)))
    }

    async fn pre_vote(&self, request: Request<proto::VoteRequest>) -> Answer<proto::VoteResponse> {
        let request = request.into_inner();
        let voter = self.voter_for(request.envelope).await?;
        let request = VoteRequest::<Types>::new(read_vote(request.vote)?, request.last.map(read_id));
        let (candidate, now) = (request.vote.leader_id.node_id, self.context.clock.now());
        if !voter.votes() || !voter.vigil().support(candidate, request.last_log_id, voter.log.last(), now) {
            return Ok(refusal(&voter));
        }
        voter.end_lease().await;
        Ok(Response::new(write_vote_response(voter.raft.pre_vote(request).await.map_err(stopped)?)))
    }

    async fn request_vote(&self, request: Request<proto::VoteRequest>) -> Answer<proto::VoteResponse> {
        let proto::VoteRequest { envelope, vote, last, handed_over } = request.into_inner();
        let voter = self.voter_for(envelope).await?;
        let (vote, last_log_id, now) = (read_vote(vote)?, last.map(read_id), self.context.clock.now());
        if !voter.votes() || (!handed_over && voter.vigil().has_leader(now)) {
            return Ok(refusal(&voter));
        }
        if last_log_id >= voter.log.last() && Some(vote) > voter.log.vote() {
            voter.vigil().join_election(now);
        }
        voter.end_lease().await;
        let request = VoteRequest { vote, last_log_id, leadership_transfer: handed_over };
        Ok(Response::new(write_vote_response(voter.raft.vote(request).await.map_err(stopped)?)))
    }

    async fn install_snapshot(&self, request: Request<proto::SnapshotRequest>) -> Answer<proto::SnapshotResponse> {
        let closed = closed(&request);
        let proto::SnapshotRequest { envelope, vote, snapshot } = request.into_inner();
        let (voter, vote) = (self.voter_for(envelope).await?, read_leader(vote)?);
        voter.heard_leader(vote, closed);
        let snapshot = by_size(snapshot.len(), move || snapshot::parse(snapshot)).await;
        let snapshot = snapshot.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let response = voter.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
        Ok(Response::new(proto::SnapshotResponse { vote: Some(write_vote(response.vote)) }))
    }

    async fn hand_over(&self, request: Request<proto::HandOverRequest>) -> Answer<proto::HandOverResponse> {
        let proto::HandOverRequest { envelope, vote, successor, last } = request.into_inner();
        let (voter, vote) = (self.voter_for(envelope).await?, read_leader(vote)?);
        if voter.votes() && voter.log.vote() == Some(vote) {
            {
                let mut vigil = voter.vigil();
                vigil.departed(Departure::HandedOver);
                // A successor needs no pre-vote, and nobody is to bid against it. A leader that names itself has none.
                if successor != vote.leader_id.node_id {
                    vigil.join_election(self.context.clock.now());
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
        self.fellow(request.into_inner().envelope)?;
        let mut phase = self.context.phase.subscribe();
        // No answer here would count as a voter that is down, and might let a second cluster form.
        let phase = phase.wait_for(|phase| !matches!(phase, Phase::Closed)).await.map_err(stopped)?;
        let mut answer =
            proto::SurveyResponse { identity: Some(Identity::of(&self.context.directory)), ..Default::default() };
        if let Phase::Running(voter) = &*phase {
            answer.vote = voter.log.vote().map(write_vote);
            answer.last = voter.log.last().map(write_id);
            answer.stage = voter.log.admission().stage;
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
