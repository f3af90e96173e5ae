//! Adds or removes one voter, on the leader.
//!
//! Each change is one entry, after which every old majority overlaps every new one. So there is no joint configuration,
//! and a leader that dies leaves either the old voters or the new. A new voter first gets the log as a learner.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::protocol::{RequestError, RequestErrorKind, VoterChange};
use highwater_metadata::{Address, NodeId, Reason, StorageId, VoterDetails};
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::raft::v1::SurveyResponse;
use highwater_rpc::raft::v1::admission::Stage;
use openraft::{ChangeMembers, EntryPayload, Precondition};
use tokio::time::{Instant, sleep};

use super::codec::{read_feature_level, read_id};
use super::{LeaderId, Membership, NotLeading, StoredMembership, Types, Voter, raft_id};
use crate::state::voter_change::{QuorumSurvey, SurveyedVoter, invalid, record_of};

const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
/// A new controller may be starting or restarting for this long.
const ABSENCE_LIMIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const CLEAN_UP_PAUSE: Duration = Duration::from_secs(1);

/// The controller that is to be added.
struct Candidate {
    id: NodeId,
    address: Address,
    storage: Option<StorageId>,
}

enum ChangeError {
    Refused(RequestError),
    NotLeading,
}

impl From<RequestError> for ChangeError {
    fn from(refusal: RequestError) -> Self {
        Self::Refused(refusal)
    }
}

impl From<NotLeading> for ChangeError {
    fn from(_: NotLeading) -> Self {
        Self::NotLeading
    }
}

impl Voter {
    /// Returns once the change is committed and in the history. After [`NotLeading`], it may still take effect.
    pub async fn change_voters(&self, change: VoterChange) -> Result<Result<(), RequestError>, NotLeading> {
        let _changing = self.changing.lock().await;
        let leadership = self.leadership().ok_or(NotLeading)?;
        let work = async {
            // A change whose caller has given up may still be on its way to a majority.
            self.until(|| self.is_settled()).await;
            self.confirm(leadership).await?;
            match change {
                VoterChange::Add { id, address, storage } => {
                    self.add_voter(leadership, Candidate { id, address, storage }).await
                }
                VoterChange::Remove { id, storage } => self.remove_voter(leadership, id, storage).await,
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.deposed(leadership) => Err(ChangeError::NotLeading),
        };
        match outcome {
            Ok(()) => Ok(Ok(())),
            Err(ChangeError::Refused(refusal)) => Ok(Err(refusal)),
            Err(ChangeError::NotLeading) => Err(NotLeading),
        }
    }

    /// Removes the learner of an addition that failed or was given up. This runs for as long as the voter does.
    pub(super) async fn remove_abandoned_learners(&self) {
        let has_learner = || self.network.membership().membership().non_write_voter_ids().next().is_some();
        loop {
            self.until(|| self.leadership().is_some() && has_learner()).await;
            let changing = self.changing.lock().await;
            if let Some(leadership) = self.leadership().filter(|_| has_learner()) {
                _ = self.commit_membership(leadership, |voters, nodes| nodes.retain(|id, _| voters.contains(id))).await;
            }
            drop(changing);
            sleep(CLEAN_UP_PAUSE).await;
        }
    }

    async fn add_voter(&self, leadership: LeaderId, candidate: Candidate) -> Result<(), ChangeError> {
        let id = raft_id(candidate.id);
        if self.context.voters.config.is_private {
            return Err(ChangeError::Refused(invalid(format!(
                "controller {} has no listener that another node could dial; add CONTROLLER://HOST:PORT to its \
                 listeners, and restart it",
                self.context.id
            ))));
        }
        let quorum = self.survey_quorum(Some(&candidate.address)).await;
        quorum.check_addition(candidate.id, &candidate.address)?;
        self.check_address(&candidate)?;
        // A learner that is left over may have another address or disk.
        if self.network.membership().get_node(&id).is_some() {
            self.commit_membership(leadership, |_, nodes| _ = nodes.remove(&id)).await?;
        }
        let answer = self.await_candidate(&candidate, |answer| answer.stage() != Stage::Empty).await?;
        let storage = StorageId::from_slice(&answer.storage_id);
        let candidate = Candidate { storage, ..candidate };

        self.commit_addresses(leadership, &quorum).await?;
        let details = VoterDetails { address: Some(candidate.address.clone()), storage };
        self.commit_membership(leadership, |_, nodes| _ = nodes.insert(id, details)).await?;
        // Commits will wait for the new voter, so it must be level with a recent end of the log.
        for _ in 0..2 {
            let end = self.log.last();
            let is_level = |answer: &SurveyResponse| answer.stage() == Stage::Voting && answer.last.map(read_id) >= end;
            self.await_candidate(&candidate, is_level).await?;
        }
        self.survey_quorum(None).await.check_addition(candidate.id, &candidate.address)?;
        self.await_candidate(&candidate, |answer| answer.stage() == Stage::Voting).await?;
        Ok(self.commit_membership(leadership, |voters, _| _ = voters.insert(id)).await?)
    }

    /// This voter dials the address in its own list, so it could not check another before that is committed.
    fn check_address(&self, Candidate { id, address, .. }: &Candidate) -> Result<(), RequestError> {
        let config = &self.context.voters.config;
        match config.voters.get(id).filter(|listed| *listed != address && !config.addresses.contains_key(id)) {
            Some(listed) => Err(invalid(format!(
                "controller.quorum.voters of controller {} has controller {id} at {listed}, not {address}; give that \
                 address, or change the setting on every node",
                self.context.id
            ))),
            None => Ok(()),
        }
    }

    async fn remove_voter(
        &self,
        leadership: LeaderId,
        id: NodeId,
        storage: Option<StorageId>,
    ) -> Result<(), ChangeError> {
        let quorum = self.survey_quorum(None).await;
        quorum.check_removal(id, storage)?;
        if id == self.context.id {
            // The request is repeated at the successor, so no leader ever has a membership that lacks it.
            let can_vote = |id: NodeId| quorum.voters.get(&id).is_some_and(|voter| voter.can_vote);
            if let Some(successor) = self.best_successor(can_vote) {
                self.hand_over_to(successor, Some(&Reason::ControllerLeaving { previous: id })).await;
            }
            let message = "the active controller is handing over".to_owned();
            return Err(RequestError { kind: RequestErrorKind::NotYet, message }.into());
        }
        self.commit_addresses(leadership, &quorum).await?;
        let removed = raft_id(id);
        let remove = |voters: &mut BTreeSet<u64>, nodes: &mut BTreeMap<u64, VoterDetails>| {
            voters.remove(&removed);
            nodes.remove(&removed);
        };
        self.commit_membership(leadership, remove).await?;
        // It gets no more entries. If this does not tell it either, it asks when it misses its leader.
        if let Some(voter) = quorum.voters.get(&id).filter(|voter| voter.can_vote)
            && let Some(peer) = self.network.peer(removed, Some(&voter.address))
        {
            _ = self.network.survey(&peer, SURVEY_TIMEOUT).await;
            peer.disconnect();
        }
        Ok(())
    }

    /// Asks each voter whether it can vote now. `newcomer` is the address of one that is to be added.
    async fn survey_quorum(&self, newcomer: Option<&Address>) -> QuorumSurvey {
        let peers = self.network.other_voters();
        let answers = join_all(peers.iter().map(|peer| self.network.survey(peer, SURVEY_TIMEOUT))).await;
        let votes = |answer: &SurveyResponse| answer.stage() == Stage::Voting && self.is_of_this_quorum(answer);
        let voting = peers.iter().zip(answers).filter(|(_, answer)| answer.as_ref().is_ok_and(votes));
        let voting = BTreeSet::from_iter(voting.map(|(peer, _)| peer.id).chain([self.context.id]));

        let set = self.committed_voters();
        let mut addresses = set.voters.clone();
        // A controller may know itself only by an address that means nothing on another machine.
        if !set.is_changed()
            && set.voters.values().chain(newcomer).any(|address| !address.is_loopback())
            && let Some(own) = addresses.get_mut(&self.context.id).filter(|own| own.is_loopback())
            && let Some(advertised) = &self.context.voters.config.advertised
        {
            own.clone_from(advertised);
        }
        let voters = addresses.into_iter().map(|(id, address)| {
            (
                id,
                SurveyedVoter {
                    address,
                    storage: self.network.storage_id(raft_id(id)),
                    can_vote: voting.contains(&id),
                },
            )
        });
        QuorumSurvey { level: self.context.committed.borrow().image.feature_level, voters: voters.collect() }
    }

    fn is_of_this_quorum(&self, answer: &SurveyResponse) -> bool {
        answer.identity == Some(Identity::of(&self.context.directory))
            && answer.generation == self.log.admission().generation
    }

    /// Asks the candidate until its answer is ready. That may take any time while it holds a store of this quorum.
    async fn await_candidate(
        &self,
        candidate: &Candidate,
        is_ready: impl Fn(&SurveyResponse) -> bool,
    ) -> Result<SurveyResponse, RequestError> {
        let id = candidate.id;
        let peer = self.network.peer(raft_id(id), Some(&candidate.address)).expect("it is given an address");
        let mut seen = Instant::now();
        loop {
            let obstacle = match self.network.survey(&peer, SURVEY_TIMEOUT).await {
                Ok(answer) => {
                    self.check_candidate(candidate, &answer)?;
                    if self.is_of_this_quorum(&answer) && is_ready(&answer) {
                        return Ok(answer);
                    }
                    if self.is_of_this_quorum(&answer) && answer.stage() != Stage::Empty {
                        seen = Instant::now();
                    }
                    "it has not found this cluster; its log says why".to_owned()
                }
                Err(error) => error.to_string(),
            };
            if seen.elapsed() > ABSENCE_LIMIT {
                return Err(invalid(format!(
                    "controller {id} at {} cannot be added: {obstacle}. It must be running, with a current voter in its \
                     controller.quorum.bootstrap.servers",
                    peer.address
                )));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn check_candidate(&self, candidate: &Candidate, answer: &SurveyResponse) -> Result<(), RequestError> {
        let id = candidate.id;
        let own = Identity::of(&self.context.directory);
        if answer.identity.as_ref().is_some_and(|theirs| theirs.contradicts(&own)) {
            return Err(invalid(format!(
                "controller {id} belongs to another cluster, as it does if its configuration named no controller but \
                 itself; start it on an empty directory, with a current voter in its controller.quorum.bootstrap.servers"
            )));
        }
        let image = self.context.committed.borrow().image.clone();
        if image.brokers.contains_key(&id) && !answer.is_broker {
            return Err(invalid(format!(
                "a broker is registered as node {id}; give the controller another node.id, or remove that broker"
            )));
        }
        let level = image.feature_level;
        if read_feature_level(answer.feature_level) < level {
            return Err(invalid(format!("controller {id} does not support feature level {level}; upgrade it first")));
        }
        match candidate.storage.zip(StorageId::from_slice(&answer.storage_id)) {
            Some((wanted, found)) if wanted != found => Err(invalid(format!(
                "controller {id} has directory id {}, not {}",
                found.to_base64(),
                wanted.to_base64()
            ))),
            _ => Ok(()),
        }
    }

    /// Before the first change, puts the voters' addresses into the log. Until then only configurations hold them.
    async fn commit_addresses(&self, leadership: LeaderId, quorum: &QuorumSurvey) -> Result<(), NotLeading> {
        let current = self.network.membership();
        if current.nodes().all(|(_, details)| details.address.is_some()) {
            return Ok(());
        }
        let nodes = quorum.voters.iter().map(|(id, voter)| {
            (raft_id(*id), VoterDetails { address: Some(voter.address.clone()), storage: voter.storage })
        });
        let change = ChangeMembers::SetNodes(nodes.collect());
        let written = self.raft.change_membership_if(change, true, unchanged(leadership, &current)).await;
        self.await_settled(leadership, written.map_err(|_| NotLeading)?.log_id.index).await
    }

    /// Commits an edit of the voters and of all members, which include the learners.
    async fn commit_membership(
        &self,
        leadership: LeaderId,
        edit: impl FnOnce(&mut BTreeSet<u64>, &mut BTreeMap<u64, VoterDetails>),
    ) -> Result<(), NotLeading> {
        let current = self.network.membership();
        let mut voters = BTreeSet::from_iter(current.voter_ids());
        let mut nodes = BTreeMap::from_iter(current.nodes().map(|(id, details)| (*id, details.clone())));
        edit(&mut voters, &mut nodes);
        let next = Membership::new(vec![voters], nodes).map_err(|_| NotLeading)?;
        let written = self.raft.append_membership(next, EntryPayload::Blank, unchanged(leadership, &current)).await;
        self.await_settled(leadership, written.map_err(|_| NotLeading)?.log_id.index).await
    }

    async fn await_settled(&self, leadership: LeaderId, index: u64) -> Result<(), NotLeading> {
        let is_shown = || self.network.membership().log_id().is_some_and(|id| id.index >= index) && self.is_settled();
        while !is_shown() {
            if self.leadership() != Some(leadership) {
                return Err(NotLeading);
            }
            sleep(POLL_INTERVAL / 5).await;
        }
        Ok(())
    }

    /// Returns whether the last membership is committed, and the history shows it.
    fn is_settled(&self) -> bool {
        let set = self.committed_voters();
        let latest = self.network.membership().log_id().map(|id| id.index);
        set.version.map(|version| version.position.0) == latest
            && record_of(&set, &self.context.committed.borrow().image).is_none()
    }
}

/// A change holds only for the leadership and the membership under which it was checked.
fn unchanged(leadership: LeaderId, membership: &StoredMembership) -> [Precondition<Types>; 2] {
    [
        Precondition::CommittedLeaderId { committed_leader_id: leadership },
        Precondition::LastMembershipLogId { last_membership_log_id: *membership.log_id() },
    ]
}
