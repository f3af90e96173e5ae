//! Bootstraps a voter whose store is empty. Such a voter may be new, or it may have lost its votes and its log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::{Address, NodeId, VoterSet};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::raft::v1::admission::Stage;
use highwater_rpc::raft::v1::{Admission, SurveyResponse};
use openraft::EntryPayload;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::codec::{read_id, read_membership, read_vote, write_id};
use super::log::Log;
use super::network::Network;
use super::{LeaderId, LogEntry, LogId, Membership, Phase, Vote, folder, node_id, raft_id, synced};
use crate::context::Context;
use crate::error::{ControllerError, how_to_accept_older_store};

/// A voter that has the cluster's data must answer within this time to prevent a second cluster from forming.
const POLL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_BACKOFF: Backoff = Backoff::gradual(Duration::from_millis(10), Duration::from_millis(250));
const WARN_AFTER: Duration = Duration::from_secs(3);
/// A controller that would form a cluster alone first listens this long for one that has it as a voter.
pub(super) const FOUNDING_DELAY: Duration = Duration::from_millis(150);

/// Polls the other voters until it is safe to join, and then writes the store's first contents.
pub(super) async fn initialize_store(context: &Context, log: &Log, network: &Network) -> Result<(), ControllerError> {
    let (admission, peers) = poll_peers(context, network, None).await?;
    if !peers.is_founder()
        && let Some(identity) = peers.current_leader().and_then(|(_, answer)| answer.identity.as_ref())
    {
        // It may be long until the log tells this controller its cluster, and no other must claim it meanwhile.
        let saved = identity.save_to(&context.env, &context.directory).await;
        saved.map_err(|error| ControllerError::Directory(error.into()))?;
    }
    if context.is_observer() {
        let directory = context.directory.clone();
        if let Err(error) = context.env.blocking(move || directory.write_kafka_meta_file()).await {
            tracing::warn!("cannot write meta.properties, which only Kafka's own tools read: {error}");
        }
    }
    // The first entry is older than anything that a leader writes. It is the same on every voter until the voters are
    // changed. After that a later entry replaces it before this store may vote.
    let voters = peers.set.voters.keys().copied().map(raft_id).collect();
    let first = LogEntry {
        log_id: LogId::new(LeaderId { term: 0, node_id: 0 }, 0),
        payload: EntryPayload::Membership(Membership::new_with_defaults(vec![voters], [])),
    };
    log.begin(admission, peers.highest_vote(), first).await.map_err(|error| context.storage_error(error))
}

/// Sets aside a damaged or rolled-back store, as soon as the other voters can replace it. Until then it stays in place,
/// because it may be the best copy that is left.
pub(crate) async fn replace_lost_store(
    context: &Arc<Context>,
    phase: &watch::Sender<Phase>,
    cause: &str,
) -> Result<(), ControllerError> {
    let folder = &context.folder;
    if context.voters.get().voters.keys().any(|id| *id != context.id) {
        tracing::error!("the controller does not trust {}, and will copy the others' log: {cause}", folder.display());
    }
    phase.send_replace(Phase::Bootstrapping);
    let network = Network::new(context.clone(), None);
    let outcome = poll_peers(context, &network, Some(cause)).await;
    network.disconnect_except(&[]);
    outcome?;
    let directory = context.directory.clone();
    let moved = context.env.blocking(move || folder::set_aside(directory.host(), directory.path())).await;
    if let Some(path) = moved.map_err(|error| context.storage_error(error))? {
        tracing::warn!("the controller's store has been set aside as {}", path.display());
    }
    Ok(())
}

/// Polls the other voters until it is safe to join. Returns the stage to start with, and their answers. `loss` says why an
/// existing store is not trusted.
async fn poll_peers(
    context: &Context,
    network: &Network,
    loss: Option<&str>,
) -> Result<(Admission, PeerStates), ControllerError> {
    let directory = context.directory.clone();
    let synced = context.env.blocking(move || folder::last_synced(directory.fs(), directory.path())).await;
    let recorded_vote = read_vote(synced.map_err(|error| context.storage_error(error))?.vote).ok();
    let mut peers = PeerStates {
        id: context.id,
        set: context.voters.get(),
        own: Identity::default(),
        recorded_vote,
        answers: BTreeMap::new(),
    };
    if peers.set.voters.keys().eq([&context.id]) && !context.voters.config.is_private && loss.is_none() {
        _ = timeout(FOUNDING_DELAY, context.voters.subscribe().wait_for(|set| set.is_changed())).await.map(drop);
    }
    let record = context.directory.path().join(synced::FILE_NAME);
    let mut backoff = RETRY_BACKOFF;
    let mut warn_at = Some(Instant::now() + WARN_AFTER);
    loop {
        let asked = peers.to_ask(&context.voters.get());
        let answers = join_all(asked.iter().map(|(id, address)| ask(network, *id, address.as_ref()))).await;
        let answers = BTreeMap::from_iter(answers.into_iter().flatten());
        peers.set = context.voters.get();
        if !peers.is_founder() {
            // The last answer of a controller that is gone must not hide a later leader.
            peers.answers.clear();
        }
        peers.answers.extend(answers);
        peers.own = Identity::of(&context.directory);
        match peers.next_action() {
            BootstrapAction::Join(admission) => return Ok((admission, peers)),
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
    if caught_up && log.set_admission(Admission { generation: admission.generation, ..VOTING }).await? {
        tracing::info!("this controller began with an empty store, has caught up with the others, and votes");
    }
    Ok(())
}

const VOTING: Admission = Admission { stage: Stage::Voting as i32, target: None, generation: 0 };

async fn ask(network: &Network, id: NodeId, address: Option<&Address>) -> Option<(NodeId, SurveyResponse)> {
    let peer = network.peer(raft_id(id), address)?;
    Some((id, network.survey(&peer, POLL_TIMEOUT).await.ok()?))
}

struct PeerStates {
    id: NodeId,
    /// The newest voters that this node has heard of.
    set: Arc<VoterSet>,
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
    /// Returns the voters of `set`, and those that the answers name besides.
    fn to_ask(&self, set: &VoterSet) -> BTreeMap<NodeId, Option<Address>> {
        let mut asked = BTreeMap::new();
        for membership in self.answers.values().filter_map(|answer| answer.latest.clone()).map(read_membership) {
            let address = |id| membership.get_node(&id)?.address.clone();
            asked.extend(membership.voter_ids().map(|id| (node_id(id), address(id))));
        }
        asked.extend(set.voters.keys().map(|id| (*id, None)));
        asked.remove(&self.id);
        asked
    }

    /// Returns whether this is one of the voters that the cluster is or was formed with, and no change is in sight.
    fn is_founder(&self) -> bool {
        let shows_change = |answer: &SurveyResponse| answer.latest.as_ref().is_some_and(|it| !it.members.is_empty());
        self.set.voters.contains_key(&self.id) && !self.set.is_changed() && !self.answers.values().any(shows_change)
    }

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
            || self.set.version.is_some()
            || !self.own.quorum_id.is_empty()
            || founded().next().is_some()
            || self.answers.values().any(shows_cluster);
        let voters = self.set.voters.len();
        let majority = voters / 2 + 1;
        if cluster_exists && self.set.voters.keys().eq([&self.id]) {
            return BootstrapAction::StoreLost;
        }
        if !self.is_founder() {
            return self.join_under_leader();
        }
        let answers = self.answers.iter().filter(|(id, _)| self.set.voters.contains_key(id)).map(|(_, answer)| answer);
        if !cluster_exists {
            if answers.count() + 1 >= majority {
                return BootstrapAction::Join(VOTING);
            }
            return BootstrapAction::Wait(format!("a new cluster needs {majority} of its {voters} voters"));
        }
        let witnesses = answers.filter(|answer| answer.stage() == Stage::Voting);
        if witnesses.clone().count() < witnesses_needed(voters) {
            return await_witnesses(voters);
        }
        let target = witnesses.filter_map(|answer| answer.last.map(read_id)).max();
        BootstrapAction::Join(Admission {
            stage: Stage::CatchingUp.into(),
            target: target.map(write_id),
            generation: 0,
        })
    }

    /// Decides for a controller whose quorum may have changed, so that only a leader's log can say who the witnesses
    /// must be. The next leader after that one is elected by one of the last two memberships in its log. So if
    /// witnesses in both know of no later election, there has been none that this controller could have forgotten.
    fn join_under_leader(&self) -> BootstrapAction {
        let Some((leadership, leader)) = self.current_leader() else {
            let voters = Vec::from_iter(self.set.voters.keys().map(NodeId::to_string)).join(", ");
            return BootstrapAction::Wait(format!(
                "it joins once an active controller answers, and has asked {voters}"
            ));
        };
        let memberships = leader.latest.iter().chain(&leader.committed);
        for voters in memberships.flat_map(|membership| &membership.configurations) {
            let voters = BTreeSet::from_iter(voters.ids.iter().copied().map(node_id));
            let witnesses =
                self.of_generation().filter(|(id, answer)| voters.contains(id) && answer.stage() == Stage::Voting);
            let votes = Vec::from_iter(witnesses.map(|(_, answer)| read_vote(answer.vote).ok().map(|it| it.leader_id)));
            if votes.iter().any(|vote| *vote > Some(leadership)) {
                return BootstrapAction::Wait("it joins once the voters have elected a leader".to_owned());
            }
            // This holds for a controller outside the membership too, which may be that of a leader long removed.
            if votes.len() < witnesses_needed(voters.len()) {
                return await_witnesses(voters.len());
            }
        }
        BootstrapAction::Join(Admission {
            stage: Stage::CatchingUp.into(),
            target: leader.last,
            generation: leader.generation,
        })
    }

    /// Returns the latest leadership that its own holder has reported, and that answer.
    fn current_leader(&self) -> Option<(LeaderId, &SurveyResponse)> {
        let leaders = self.of_generation().filter_map(|(id, answer)| {
            let vote = read_vote(answer.vote).ok()?;
            let has_cluster = answer.identity.as_ref().is_some_and(|identity| !identity.quorum_id.is_empty());
            let leads = vote.committed && vote.leader_id.node_id == raft_id(id) && answer.latest.is_some();
            (leads && has_cluster).then_some((vote.leader_id, answer))
        });
        leaders.max_by_key(|(leadership, _)| *leadership)
    }

    /// Returns the answers from stores that no recovery of the quorum has left behind.
    fn of_generation(&self) -> impl Iterator<Item = (NodeId, &SurveyResponse)> {
        let generation = self.answers.values().map(|answer| answer.generation).fold(self.set.generation(), u64::max);
        self.answers.iter().filter(move |(_, answer)| answer.generation == generation).map(|(id, answer)| (*id, answer))
    }

    /// Returns the highest vote, marked as uncommitted. A committed vote for our own id would make this empty node
    /// start as the leader.
    fn highest_vote(&self) -> Option<Vote> {
        let leaders = self.of_generation().filter_map(|(_, answer)| Some(read_vote(answer.vote).ok()?.leader_id));
        leaders
            .chain(self.recorded_vote.map(|vote| vote.leader_id))
            .max()
            .map(|leader_id| Vote { leader_id, committed: false })
    }
}

/// With this many, every majority that included this voter also included one of them.
fn witnesses_needed(voters: usize) -> usize {
    voters - voters / 2
}

fn await_witnesses(voters: usize) -> BootstrapAction {
    let needed = witnesses_needed(voters);
    BootstrapAction::Wait(format!(
        "it may have forgotten its votes, and takes no part until {needed} voters that have their data answer"
    ))
}

#[cfg(test)]
mod tests {
    use highwater_rpc::raft::v1 as proto;

    use super::*;

    fn peer_states(voters: usize, answers: impl IntoIterator<Item = SurveyResponse>) -> PeerStates {
        let address = |id| (NodeId(id), Address { host: "a".to_owned(), port: 1 });
        PeerStates {
            id: NodeId(1),
            set: Arc::new(VoterSet { version: None, voters: (1..).take(voters).map(address).collect() }),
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
            ..SurveyResponse::default()
        }
    }

    /// Returns a voter that follows `leader`, and whose log has these memberships after a change.
    fn changed(term: u64, leader: u64, committed: &[u64], latest: &[u64]) -> SurveyResponse {
        let membership = |ids: &[u64]| proto::Membership {
            configurations: vec![proto::membership::Voters { ids: ids.to_vec() }],
            learners: Vec::new(),
            members: vec![proto::membership::Member::default()],
        };
        SurveyResponse {
            committed: Some(membership(committed)),
            latest: Some(membership(latest)),
            ..veteran(term, leader, 9)
        }
    }

    #[test]
    fn a_controller_that_is_not_in_its_own_list_never_forms_a_cluster() {
        let outsider = |answers: Vec<_>| PeerStates { id: NodeId(9), ..peer_states(3, answers) };
        assert!(waits(&outsider(vec![SurveyResponse::default(); 2])));
        assert!(!waits(&outsider(vec![changed(1, 2, &[2, 3, 4], &[2, 3, 4]); 2])));
    }

    #[test]
    fn the_word_of_one_former_leader_is_not_enough() {
        let former_leader = changed(1, 2, &[2, 3, 4], &[2, 3, 4]);
        assert!(waits(&PeerStates { id: NodeId(9), ..peer_states(3, [former_leader]) }));
    }

    #[test]
    fn after_a_change_a_wiped_voter_needs_the_leader_and_witnesses_in_both_its_memberships() {
        let growing = |leader| changed(4, leader, &[1, 2, 3, 4], &[1, 2, 3, 4, 5]);
        assert!(waits(&peer_states(3, vec![growing(2); 2])));
        assert!(!waits(&peer_states(3, vec![growing(2); 3])));
        assert!(waits(&peer_states(3, vec![growing(5); 3])), "the leader has not answered");
        let later_election =
            SurveyResponse { vote: Some(proto::Vote { term: 5, node: 5, committed: false }), ..growing(2) };
        assert!(waits(&peer_states(3, [growing(2), growing(2), later_election])));
        let leaving = changed(4, 2, &[1, 2, 3], &[2, 3]);
        assert!(waits(&peer_states(3, [leaving])), "its removal may yet be undone");
    }

    #[test]
    fn stores_from_before_a_recovery_are_not_believed() {
        let recovered = SurveyResponse { generation: 7, ..changed(2, 3, &[3], &[3]) };
        let peers = peer_states(3, [changed(8, 2, &[1, 2, 3], &[1, 2, 3]), recovered]);
        assert!(matches!(peers.next_action(), BootstrapAction::Join(Admission { generation: 7, .. })));
        assert_eq!(peers.highest_vote(), Some(Vote::new(2, 3)));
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
