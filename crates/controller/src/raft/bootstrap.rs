//! Bootstraps a voter whose store is empty. Such a voter may be new, or it may have lost its votes and its log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::NodeId;
use highwater_rpc::backoff::Backoff;
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::raft::v1::admission::Stage;
use highwater_rpc::raft::v1::{Admission, SurveyRequest, SurveyResponse};
use openraft::EntryPayload;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::codec::{read_id, read_vote, write_id};
use super::log::Log;
use super::network::Network;
use super::peer::Peer;
use super::{LeaderId, LogEntry, LogId, Membership, Phase, Vote, folder, raft_id, synced};
use crate::context::Context;
use crate::error::{ControllerError, how_to_accept_older_store};

/// A voter that has the cluster's data must answer within this time to prevent a second cluster from forming.
const POLL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_BACKOFF: Backoff = Backoff::gradual(Duration::from_millis(10), Duration::from_millis(250));
const WARN_AFTER: Duration = Duration::from_secs(3);

/// Polls the other voters until it is safe to join, and then writes the store's first contents.
pub(super) async fn initialize_store(context: &Context, log: &Log, network: &Network) -> Result<(), ControllerError> {
    let (admission, vote) = poll_peers(context, network, None).await?;
    // The first entry is the same on every voter, and older than anything that a leader writes.
    let voters = context.voters.keys().copied().map(raft_id).collect();
    let first = LogEntry {
        log_id: LogId::new(LeaderId { term: 0, node_id: 0 }, 0),
        payload: EntryPayload::Membership(Membership::new_with_defaults(vec![voters], [])),
    };
    log.begin(admission, vote, first).await.map_err(|error| context.storage_error(error))
}

/// Sets aside a damaged or rolled-back store, as soon as the other voters can replace it. Until then it stays in place,
/// because it may be the best copy that is left.
pub(crate) async fn replace_lost_store(
    context: &Arc<Context>,
    phase: &watch::Sender<Phase>,
    cause: &str,
) -> Result<(), ControllerError> {
    let folder = &context.folder;
    if context.voters.len() > 1 {
        tracing::error!("the controller does not trust {}, and will copy the others' log: {cause}", folder.display());
    }
    phase.send_replace(Phase::Bootstrapping);
    let network = Network::new(context.clone(), None);
    let outcome = poll_peers(context, &network, Some(cause)).await;
    network.peers().for_each(Peer::disconnect);
    outcome?;
    let directory = context.directory.clone();
    let moved = context.env.blocking(move || folder::set_aside(directory.host(), directory.path())).await;
    if let Some(path) = moved.map_err(|error| context.storage_error(error))? {
        tracing::warn!("the controller's store has been set aside as {}", path.display());
    }
    Ok(())
}

/// Polls the other voters until it is safe to join. Returns the stage and the vote to start with. `loss` says why an
/// existing store is not trusted.
async fn poll_peers(
    context: &Context,
    network: &Network,
    loss: Option<&str>,
) -> Result<(Admission, Option<Vote>), ControllerError> {
    let directory = context.directory.clone();
    let synced = context.env.blocking(move || folder::last_synced(directory.fs(), directory.path())).await;
    let recorded_vote = read_vote(synced.map_err(|error| context.storage_error(error))?.vote).ok();
    let mut peers =
        PeerStates { voters: context.voters.len(), own: Identity::default(), recorded_vote, answers: BTreeMap::new() };
    let record = context.directory.path().join(synced::FILE_NAME);
    let mut backoff = RETRY_BACKOFF;
    let mut warn_at = Some(Instant::now() + WARN_AFTER);
    loop {
        let answers = join_all(network.peers().map(|peer| ask(network, peer))).await;
        peers.answers.extend(answers.into_iter().flatten());
        peers.own = Identity::of(&context.directory);
        match peers.next_action() {
            BootstrapAction::Join(admission) => return Ok((admission, peers.highest_vote())),
            BootstrapAction::OtherCluster(voter, found) => {
                return Err(ControllerError::OtherCluster {
                    voter,
                    found: found.to_string(),
                    own: peers.own.to_string(),
                });
            }
            BootstrapAction::StoreLost => {
                let path = context.folder.clone();
                return Err(match loss.filter(|_| context.env.fs.exists(&path)) {
                    Some(cause) => ControllerError::StoreUntrusted { path, cause: cause.to_owned(), record },
                    None => ControllerError::StoreLost(path),
                });
            }
            BootstrapAction::Wait(why) if warn_at.take_if(|at| *at <= Instant::now()).is_some() => match loss {
                None => tracing::warn!("this controller's store is empty; {why}"),
                Some(_) => tracing::warn!(
                    "this controller's store is lost; {why}. If they never will, {}",
                    how_to_accept_older_store(&record)
                ),
            },
            BootstrapAction::Wait(_) => {}
        }
        sleep(backoff.next_delay()).await;
    }
}

/// Lets a voter that is catching up vote again, once it has every entry that it may have acknowledged before the loss.
/// `matched` is durable here and agrees with the leader's log. `counted` is the last entry that the leader has
/// committed or counts this voter for.
pub(super) async fn note_progress(log: &Log, matched: Option<LogId>, counted: Option<LogId>) -> std::io::Result<()> {
    let admission = log.admission();
    // Since the poll, the leader may have committed more entries with an acknowledgement from before the loss.
    let caught_up = admission.stage() == Stage::CatchingUp && matched >= admission.target.map(read_id).max(counted);
    if caught_up && log.set_admission(VOTING).await? {
        tracing::info!("this controller began with an empty store, has caught up with the others, and votes");
    }
    Ok(())
}

const VOTING: Admission = Admission { stage: Stage::Voting as i32, target: None };

async fn ask(network: &Network, peer: &Peer) -> Option<(NodeId, SurveyResponse)> {
    let request = SurveyRequest { envelope: network.envelope(raft_id(peer.id)) };
    let call = peer.call(|mut client| async move { client.survey(request).await });
    Some((peer.id, timeout(POLL_TIMEOUT, call).await.ok()?.ok()?))
}

struct PeerStates {
    voters: usize,
    /// The cluster identity in this node's data directory.
    own: Identity,
    /// The last vote of the lost store, if `controller.synced` has survived.
    recorded_vote: Option<Vote>,
    /// The latest answer of each other voter. All of them were given after this store was lost.
    answers: BTreeMap<NodeId, SurveyResponse>,
}

#[derive(Debug, PartialEq)]
enum BootstrapAction {
    Join(Admission),
    Wait(String),
    /// That voter belongs to a different cluster from this node.
    OtherCluster(NodeId, Identity),
    /// This node belongs to a cluster, but there is no other voter to copy the log from.
    StoreLost,
}

impl PeerStates {
    fn next_action(&self) -> BootstrapAction {
        let identities = || self.answers.iter().filter_map(|(id, answer)| Some((*id, answer.identity.as_ref()?)));
        let founded = || identities().filter(|(_, identity)| !identity.quorum_id.is_empty());
        if let Some((voter, found)) = founded().find(|(_, identity)| identity.contradicts(&self.own)) {
            return BootstrapAction::OtherCluster(voter, found.clone());
        }
        if let Some((first, one)) = founded().next()
            && let Some((second, other)) = founded().find(|(_, other)| other.contradicts(one))
        {
            return BootstrapAction::Wait(format!(
                "controller {first} is in {one}, but controller {second} is in {other}"
            ));
        }
        let shows_cluster = |answer: &SurveyResponse| {
            answer.stage() == Stage::CatchingUp || answer.last.is_some_and(|last| last.term > 0)
        };
        let has_voted = self.recorded_vote.is_some_and(|vote| vote.leader_id.term > 0);
        let cluster_exists = has_voted
            || !self.own.quorum_id.is_empty()
            || founded().next().is_some()
            || self.answers.values().any(shows_cluster);
        let majority = self.voters / 2 + 1;
        if !cluster_exists {
            if self.answers.len() + 1 >= majority {
                return BootstrapAction::Join(VOTING);
            }
            return BootstrapAction::Wait(format!("a new cluster needs {majority} of its {} voters", self.voters));
        }
        if self.voters == 1 {
            return BootstrapAction::StoreLost;
        }
        // With this many, every majority that included this voter also included one of them.
        let needed = self.voters - majority + 1;
        let witnesses = self.answers.values().filter(|answer| answer.stage() == Stage::Voting);
        if witnesses.clone().count() < needed {
            return BootstrapAction::Wait(format!(
                "it may have forgotten its votes, and takes no part until {needed} voters that have their data answer"
            ));
        }
        let target = witnesses.filter_map(|answer| answer.last.map(read_id)).max();
        BootstrapAction::Join(Admission { stage: Stage::CatchingUp.into(), target: target.map(write_id) })
    }

    /// Returns the highest vote, marked as uncommitted. A committed vote for our own id would make this empty node
    /// start as the leader.
    fn highest_vote(&self) -> Option<Vote> {
        let leaders = self.answers.values().filter_map(|answer| Some(read_vote(answer.vote).ok()?.leader_id));
        leaders
            .chain(self.recorded_vote.map(|vote| vote.leader_id))
            .max()
            .map(|leader_id| Vote { leader_id, committed: false })
    }
}

#[cfg(test)]
mod tests {
    use highwater_rpc::raft::v1 as proto;

    use super::*;

    fn peer_states(voters: usize, answers: impl IntoIterator<Item = SurveyResponse>) -> PeerStates {
        PeerStates {
            voters,
            own: Identity::default(),
            recorded_vote: None,
            answers: (2..).map(NodeId).zip(answers).collect(),
        }
    }

    fn quorum(id: &str) -> Identity {
        Identity { cluster_id: "cluster".into(), quorum_id: id.into() }
    }

    fn veteran(term: u64, node: u64, index: u64) -> SurveyResponse {
        SurveyResponse {
            identity: Some(quorum("first")),
            vote: Some(proto::Vote { term, node, committed: true }),
            last: Some(proto::LogId { term, leader: node, index }),
            stage: Stage::Voting.into(),
        }
    }

    fn waits(peers: &PeerStates) -> bool {
        matches!(peers.next_action(), BootstrapAction::Wait(_))
    }

    #[test]
    fn a_majority_of_empty_voters_starts_a_cluster() {
        assert_eq!(peer_states(1, []).next_action(), BootstrapAction::Join(VOTING));
        assert!(waits(&peer_states(3, [])));
        assert_eq!(peer_states(3, [SurveyResponse::default()]).next_action(), BootstrapAction::Join(VOTING));
        assert!(waits(&peer_states(5, [SurveyResponse::default()])));
    }

    #[test]
    fn any_trace_of_a_cluster_prevents_a_second_one() {
        let unstamped = SurveyResponse { identity: None, ..veteran(1, 2, 1) };
        let catching_up = SurveyResponse { stage: Stage::CatchingUp.into(), ..SurveyResponse::default() };
        let stamped = SurveyResponse { identity: Some(quorum("first")), ..SurveyResponse::default() };
        for trace in [unstamped, catching_up, stamped] {
            assert!(waits(&peer_states(3, [SurveyResponse::default(), trace])));
        }
        assert!(waits(&PeerStates { own: quorum("first"), ..peer_states(3, [SurveyResponse::default()]) }));
        assert_eq!(PeerStates { own: quorum("first"), ..peer_states(1, []) }.next_action(), BootstrapAction::StoreLost);
    }

    #[test]
    fn a_wiped_voter_needs_witnesses_in_every_quorum() {
        for (voters, needed) in [(2, 1), (3, 2), (4, 2), (5, 3)] {
            let stamped =
                |count| PeerStates { own: quorum("first"), ..peer_states(voters, vec![veteran(1, 2, 9); count]) };
            assert!(waits(&stamped(needed - 1)), "{voters} voters");
            assert!(
                matches!(stamped(needed).next_action(), BootstrapAction::Join(it) if it.stage() == Stage::CatchingUp)
            );
        }
        let catching_up = SurveyResponse { stage: Stage::CatchingUp.into(), ..veteran(1, 2, 9) };
        assert!(waits(&peer_states(3, [veteran(1, 2, 9), catching_up])));
    }

    #[test]
    fn it_adopts_the_highest_vote_and_aims_at_the_latest_log() {
        let peers = peer_states(5, [veteran(4, 3, 90), veteran(5, 1, 70), veteran(5, 2, 71)]);
        assert_eq!(peers.highest_vote(), Some(Vote::new(5, 2)));
        let BootstrapAction::Join(admission) = peers.next_action() else { panic!("three witnesses are enough") };
        assert_eq!(admission.target, Some(proto::LogId { term: 5, leader: 2, index: 71 }));
    }

    #[test]
    fn a_recorded_vote_is_kept_and_prevents_a_second_cluster() {
        let recorded_vote = Some(Vote::new_committed(7, 1));
        let peers = PeerStates { recorded_vote, ..peer_states(3, [SurveyResponse::default()]) };
        assert!(waits(&peers));
        assert_eq!(peers.highest_vote(), Some(Vote::new(7, 1)));
    }

    #[test]
    fn it_joins_no_other_cluster_and_does_not_choose_between_two() {
        let second = SurveyResponse { identity: Some(quorum("second")), ..veteran(1, 3, 9) };
        let split = peer_states(3, [veteran(1, 2, 9), second]);
        assert!(waits(&split));
        assert_eq!(
            PeerStates { own: quorum("first"), ..split }.next_action(),
            BootstrapAction::OtherCluster(NodeId(3), quorum("second"))
        );
    }
}
