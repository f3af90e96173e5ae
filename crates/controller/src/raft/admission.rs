//! What a voter with an empty store may do. It may be new, or it may have forgotten its votes and its log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::NodeId;
use highwater_proto::controller::v1::Identity;
use highwater_proto::json::aside;
use highwater_proto::raft::v1::admission::Stage;
use highwater_proto::raft::v1::{Admission, SurveyRequest, SurveyResponse};
use openraft::EntryPayload;
use tokio::time::{Instant, sleep, timeout};

use super::codec::{read_id, read_vote, write_id};
use super::log::Log;
use super::network::Network;
use super::peer::Peer;
use super::{LeaderId, LogEntry, LogId, Membership, Phase, Vote, folder, raft_id, synced};
use crate::context::Context;
use crate::error::{ControllerError, how_to_accept_older_store};

/// A voter that holds the cluster's data has this long to prevent a second cluster.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const QUIET_WAIT: Duration = Duration::from_secs(3);

/// Asks the other voters until it is safe to take part, and then gives the store its first contents.
pub(super) async fn admit(context: &Context, log: &Log, network: &Network) -> Result<(), ControllerError> {
    let (admission, vote) = survey(context, network, None).await?;
    // The same on every voter, and older than anything that a leader writes.
    let voters = context.voters.keys().copied().map(raft_id).collect();
    let first = LogEntry {
        log_id: LogId::new(LeaderId { term: 0, node_id: 0 }, 0),
        payload: EntryPayload::Membership(Membership::new_with_defaults(vec![voters], [])),
    };
    log.begin(admission, vote, first).await.map_err(|error| context.storage_error(error))
}

/// Sets aside a store that is damaged or went back, as soon as the other voters can replace it. Until then it stays
/// where it is, since it may be the best that is left.
pub(crate) async fn replace_lost_store(context: &Arc<Context>, cause: &str) -> Result<(), ControllerError> {
    let folder = context.folder();
    if context.voters.len() > 1 {
        tracing::error!("the controller does not trust {}, and will copy the others' log: {cause}", folder.display());
    }
    context.phase.send_replace(Phase::Surveying);
    let network = Network::new(context.clone(), None);
    let outcome = survey(context, &network, Some(cause)).await;
    network.peers().for_each(Peer::hang_up);
    outcome?;
    let directory = context.directory.clone();
    let moved = aside(move || folder::set_aside(directory.path())).await;
    if let Some(path) = moved.map_err(|error| context.storage_error(error))? {
        tracing::warn!("the controller's store has been set aside as {}", path.display());
    }
    Ok(())
}

/// Asks the other voters until it is safe to take part, and returns as what and with which vote. `loss` says why the
/// store is not trusted, if there is one.
async fn survey(
    context: &Context,
    network: &Network,
    loss: Option<&str>,
) -> Result<(Admission, Option<Vote>), ControllerError> {
    let directory = context.directory.clone();
    let synced = aside(move || folder::last_synced(directory.path())).await;
    let recorded_vote = read_vote(synced.map_err(|error| context.storage_error(error))?.vote).ok();
    let mut survey =
        Survey { voters: context.voters.len(), own: Identity::default(), recorded_vote, answers: BTreeMap::new() };
    let record = context.directory.path().join(synced::FILE_NAME);
    let (mut pause, mut speak_at) = (FIRST_PAUSE, Some(Instant::now() + QUIET_WAIT));
    loop {
        let answers = join_all(network.peers().map(|peer| ask(network, peer))).await;
        survey.answers.extend(answers.into_iter().flatten());
        survey.own = Identity::of(&context.directory);
        match survey.verdict() {
            Verdict::Admit(admission) => return Ok((admission, survey.highest_vote())),
            Verdict::Stranger(voter, found) => {
                return Err(ControllerError::OtherCluster {
                    voter,
                    found: found.to_string(),
                    own: survey.own.to_string(),
                });
            }
            Verdict::Orphan => {
                let path = context.folder();
                return Err(match loss.filter(|_| path.exists()) {
                    Some(cause) => ControllerError::StoreUntrusted { path, cause: cause.to_owned(), record },
                    None => ControllerError::StoreLost(path),
                });
            }
            Verdict::Wait(why) if speak_at.take_if(|at| *at <= Instant::now()).is_some() => match loss {
                None => tracing::warn!("this controller's store is empty; {why}"),
                Some(_) => tracing::warn!(
                    "this controller's store is lost; {why}. If they never will, {}",
                    how_to_accept_older_store(&record)
                ),
            },
            Verdict::Wait(_) => {}
        }
        sleep(pause).await;
        pause = (pause * 5 / 4).min(LONGEST_PAUSE);
    }
}

/// Lets a voter that is catching up vote again, if it now holds all that it may have acknowledged before. `matched` is
/// durable here and agrees with the leader's log. The leader has committed `counted`, or counts on this voter for it.
pub(super) async fn note_progress(log: &Log, matched: Option<LogId>, counted: Option<LogId>) -> std::io::Result<()> {
    let admission = log.admission();
    // The leader may have committed more since the survey, on the strength of an acknowledgement from before the loss.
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
    Some((peer.id, timeout(SURVEY_TIMEOUT, call).await.ok()?.ok()?))
}

struct Survey {
    voters: usize,
    /// This node's stamp.
    own: Identity,
    /// The last vote of the lost store, if its record has survived.
    recorded_vote: Option<Vote>,
    /// The latest answer of each other voter. All of them were given after this store was lost.
    answers: BTreeMap<NodeId, SurveyResponse>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Admit(Admission),
    Wait(String),
    /// This voter has formed a cluster that is not this node's.
    Stranger(NodeId, Identity),
    /// The node belongs to a cluster, and there is no other voter to learn it from.
    Orphan,
}

impl Survey {
    fn verdict(&self) -> Verdict {
        let identities = || self.answers.iter().filter_map(|(id, answer)| Some((*id, answer.identity.as_ref()?)));
        let founded = || identities().filter(|(_, identity)| !identity.quorum_id.is_empty());
        if let Some((voter, found)) = founded().find(|(_, identity)| identity.contradicts(&self.own)) {
            return Verdict::Stranger(voter, found.clone());
        }
        if let Some((first, one)) = founded().next()
            && let Some((second, other)) = founded().find(|(_, other)| other.contradicts(one))
        {
            return Verdict::Wait(format!("controller {first} is in {one}, but controller {second} is in {other}"));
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
                return Verdict::Admit(VOTING);
            }
            return Verdict::Wait(format!("a new cluster needs {majority} of its {} voters", self.voters));
        }
        if self.voters == 1 {
            return Verdict::Orphan;
        }
        // So many that every majority which included this voter also included one of them.
        let needed = self.voters - majority + 1;
        let witnesses = self.answers.values().filter(|answer| answer.stage() == Stage::Voting);
        if witnesses.clone().count() < needed {
            return Verdict::Wait(format!(
                "it may have forgotten its votes, and takes no part until {needed} voters that have their data answer"
            ));
        }
        let target = witnesses.filter_map(|answer| answer.last.map(read_id)).max();
        Verdict::Admit(Admission { stage: Stage::CatchingUp.into(), target: target.map(write_id) })
    }

    /// Never as a won election, which for this voter's own id would make it a leader without a log.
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
    use highwater_proto::raft::v1 as proto;

    use super::*;

    fn survey(voters: usize, answers: impl IntoIterator<Item = SurveyResponse>) -> Survey {
        Survey {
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

    fn waits(survey: &Survey) -> bool {
        matches!(survey.verdict(), Verdict::Wait(_))
    }

    #[test]
    fn a_majority_of_empty_voters_starts_a_cluster() {
        assert_eq!(survey(1, []).verdict(), Verdict::Admit(VOTING));
        assert!(waits(&survey(3, [])));
        assert_eq!(survey(3, [SurveyResponse::default()]).verdict(), Verdict::Admit(VOTING));
        assert!(waits(&survey(5, [SurveyResponse::default()])));
    }

    #[test]
    fn any_trace_of_a_cluster_prevents_a_second_one() {
        let unstamped = SurveyResponse { identity: None, ..veteran(1, 2, 1) };
        let catching_up = SurveyResponse { stage: Stage::CatchingUp.into(), ..SurveyResponse::default() };
        let stamped = SurveyResponse { identity: Some(quorum("first")), ..SurveyResponse::default() };
        for trace in [unstamped, catching_up, stamped] {
            assert!(waits(&survey(3, [SurveyResponse::default(), trace])));
        }
        assert!(waits(&Survey { own: quorum("first"), ..survey(3, [SurveyResponse::default()]) }));
        assert_eq!(Survey { own: quorum("first"), ..survey(1, []) }.verdict(), Verdict::Orphan);
    }

    #[test]
    fn a_wiped_voter_needs_witnesses_in_every_quorum() {
        for (voters, needed) in [(2, 1), (3, 2), (4, 2), (5, 3)] {
            let stamped = |count| Survey { own: quorum("first"), ..survey(voters, vec![veteran(1, 2, 9); count]) };
            assert!(waits(&stamped(needed - 1)), "{voters} voters");
            assert!(matches!(stamped(needed).verdict(), Verdict::Admit(it) if it.stage() == Stage::CatchingUp));
        }
        let catching_up = SurveyResponse { stage: Stage::CatchingUp.into(), ..veteran(1, 2, 9) };
        assert!(waits(&survey(3, [veteran(1, 2, 9), catching_up])));
    }

    #[test]
    fn it_adopts_the_highest_vote_and_aims_at_the_latest_log() {
        let survey = survey(5, [veteran(4, 3, 90), veteran(5, 1, 70), veteran(5, 2, 71)]);
        assert_eq!(survey.highest_vote(), Some(Vote::new(5, 2)));
        let Verdict::Admit(admission) = survey.verdict() else { panic!("three witnesses are enough") };
        assert_eq!(admission.target, Some(proto::LogId { term: 5, leader: 2, index: 71 }));
    }

    #[test]
    fn a_recorded_vote_is_kept_and_prevents_a_second_cluster() {
        let recorded_vote = Some(Vote::new_committed(7, 1));
        let survey = Survey { recorded_vote, ..survey(3, [SurveyResponse::default()]) };
        assert!(waits(&survey));
        assert_eq!(survey.highest_vote(), Some(Vote::new(7, 1)));
    }

    #[test]
    fn it_joins_no_other_cluster_and_does_not_choose_between_two() {
        let second = SurveyResponse { identity: Some(quorum("second")), ..veteran(1, 3, 9) };
        let split = survey(3, [veteran(1, 2, 9), second]);
        assert!(waits(&split));
        assert_eq!(Survey { own: quorum("first"), ..split }.verdict(), Verdict::Stranger(NodeId(3), quorum("second")));
    }
}
