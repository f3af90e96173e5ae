//! Which votes a candidate counts. The other voters are scripted.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use highwater_rpc::raft::v1::{self as proto, raft_server};
use parking_lot::Mutex;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::cluster::{Cluster, Process, until};

/// Grants every vote once.
#[derive(Default)]
struct ScriptedVoter {
    /// Otherwise it refuses to repeat a grant, like a voter that has lost its disk since.
    repeats: AtomicBool,
    granted_terms: Mutex<BTreeSet<u64>>,
    was_led: AtomicBool,
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl raft_server::Raft for ScriptedVoter {
    async fn append(&self, _: Request<proto::AppendRequest>) -> Answer<proto::AppendResponse> {
        self.was_led.store(true, Ordering::SeqCst);
        Err(Status::unavailable("it has no log"))
    }

    async fn pre_vote(&self, request: Request<proto::VoteRequest>) -> Answer<proto::VoteResponse> {
        Ok(Response::new(proto::VoteResponse { vote: request.into_inner().vote, granted: true, last: None }))
    }

    async fn request_vote(&self, request: Request<proto::VoteRequest>) -> Answer<proto::VoteResponse> {
        let vote = request.into_inner().vote;
        let is_first = self.granted_terms.lock().insert(vote.unwrap().term);
        if !is_first && !self.repeats.load(Ordering::SeqCst) {
            return Err(Status::unavailable("its store is empty"));
        }
        Ok(Response::new(proto::VoteResponse { vote, granted: true, last: None }))
    }

    async fn install_snapshot(&self, _: Request<proto::SnapshotRequest>) -> Answer<proto::SnapshotResponse> {
        Err(Status::unavailable("it has no log"))
    }

    async fn hand_over(&self, _: Request<proto::HandOverRequest>) -> Answer<proto::HandOverResponse> {
        Ok(Response::new(proto::HandOverResponse {}))
    }

    async fn survey(&self, _: Request<proto::SurveyRequest>) -> Answer<proto::SurveyResponse> {
        Ok(Response::new(proto::SurveyResponse::default()))
    }
}

#[test]
fn among_five_voters_a_grant_that_is_not_repeated_elects_nobody() {
    let mut cluster = Cluster::new(5, &[("controller.quorum.election.timeout.ms", "200")]);
    let process = Process::new();
    let [steady, wiped] = [2, 3].map(|id| {
        let voter = Arc::new(ScriptedVoter::default());
        let listener = cluster.listener(id, &process);
        let service = raft_server::RaftServer::from_arc(voter.clone());
        process.runtime.spawn(async move {
            let incoming = TcpIncoming::from(listener);
            Server::builder().add_service(service).serve_with_incoming(incoming).await
        });
        voter
    });
    steady.repeats.store(true, Ordering::SeqCst);
    cluster.start(1);
    let was_elected = || steady.was_led.load(Ordering::SeqCst);
    until("a third election", || (was_elected() || wiped.granted_terms.lock().len() >= 3).then_some(()));
    assert!(!was_elected());
    wiped.repeats.store(true, Ordering::SeqCst);
    until("it is elected", || was_elected().then_some(()));
}
