//! Decides whether a voter may be added or removed.

use std::collections::BTreeMap;

use highwater_metadata::display::List;
use highwater_metadata::protocol::{RequestError, RequestErrorKind};
use highwater_metadata::{Address, FeatureLevel, MetadataImage, NodeId, Record, StorageId, VoterSet};

use super::refusal;

/// Each further voter slows every commit, and nine already tolerate the loss of four.
const MOST_VOTERS: usize = 9;

/// The quorum, as the active controller has just found it.
pub struct QuorumSurvey {
    pub level: FeatureLevel,
    pub voters: BTreeMap<NodeId, SurveyedVoter>,
}

pub struct SurveyedVoter {
    pub address: Address,
    pub storage: Option<StorageId>,
    /// Whether it has answered, and has a store that it may vote from.
    pub can_vote: bool,
}

impl QuorumSurvey {
    /// Checks the addition of a controller that is running.
    pub fn check_addition(&self, id: NodeId, address: &Address) -> Result<(), RequestError> {
        self.check_level()?;
        if self.voters.contains_key(&id) {
            return Err(refusal(RequestErrorKind::DuplicateVoter, format!("controller {id} is already a voter")));
        }
        if self.voters.len() >= MOST_VOTERS {
            return Err(invalid(format!("a quorum has at most {MOST_VOTERS} voters; remove one first")));
        }
        for (other, voter) in &self.voters {
            if voter.address == *address {
                return Err(invalid(format!("{address} is the address of controller {other}; remove that one first")));
            }
            if voter.address.is_loopback() != address.is_loopback() {
                return Err(invalid(format!(
                    "controller {other} is at {}, and only one of that and {address} can be reached from another \
                     machine; every node must be able to dial every voter",
                    voter.address
                )));
            }
        }
        self.check_majority(self.voters.len() + 1, None)
    }

    pub fn check_removal(&self, id: NodeId, storage: Option<StorageId>) -> Result<(), RequestError> {
        self.check_level()?;
        let Some(voter) = self.voters.get(&id) else {
            let voters = Vec::from_iter(self.voters.keys());
            let message = format!("controller {id} is not a voter; the voters are {}", List(&voters));
            return Err(refusal(RequestErrorKind::VoterNotFound, message));
        };
        if let Some((wanted, found)) = storage.zip(voter.storage).filter(|(wanted, found)| wanted != found) {
            let message = format!("controller {id} has directory id {}, not {}", found.to_base64(), wanted.to_base64());
            return Err(refusal(RequestErrorKind::VoterNotFound, message));
        }
        if self.voters.len() == 1 {
            return Err(invalid(format!("controller {id} is the only voter; add another first")));
        }
        self.check_majority(self.voters.len() - 1, Some(id))
    }

    fn check_level(&self) -> Result<(), RequestError> {
        if self.level >= FeatureLevel::OPERATIONS {
            return Ok(());
        }
        let message = format!(
            "changing the voters needs feature level {}, and the cluster is at {}; upgrade every node first",
            FeatureLevel::OPERATIONS,
            self.level
        );
        Err(refusal(RequestErrorKind::LevelTooLow, message))
    }

    fn check_majority(&self, voters: usize, removed: Option<NodeId>) -> Result<(), RequestError> {
        let absent = self.voters.iter().filter(|(id, voter)| !voter.can_vote && Some(**id) != removed);
        let absent = Vec::from_iter(absent.map(|(id, _)| *id));
        let present = voters - absent.len();
        if present > voters / 2 {
            return Ok(());
        }
        Err(invalid(format!(
            "that would cost the quorum: only {present} of {voters} voters could vote. These are down or catching up: \
             {}. Start them, or remove them first",
            List(&absent)
        )))
    }
}

/// Returns the record that puts the committed voters into the history, unless they are there.
pub fn record_of(set: &VoterSet, image: &MetadataImage) -> Option<Record> {
    let is_recorded = set.voters.keys().eq(&image.voters) && image.quorum_generation == Some(set.generation());
    let is_due = set.is_changed() && !is_recorded && image.feature_level >= FeatureLevel::OPERATIONS;
    is_due.then(|| Record::VotersChanged { voters: set.voters.keys().copied().collect(), generation: set.generation() })
}

pub fn invalid(message: String) -> RequestError {
    refusal(RequestErrorKind::InvalidRequest, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: &str, port: u16) -> Address {
        Address { host: host.to_owned(), port }
    }

    fn storage(byte: u8) -> Option<StorageId> {
        StorageId::from_slice(&[byte; 16])
    }

    /// The first `up` of the voters can vote.
    fn quorum(voters: u8, up: u8) -> QuorumSurvey {
        let voter = |id: u8| SurveyedVoter { address: at("a", id.into()), storage: storage(id), can_vote: id <= up };
        let voters = (1..=voters).map(|id| (NodeId(id.into()), voter(id))).collect();
        QuorumSurvey { level: FeatureLevel::LATEST, voters }
    }

    fn kind(outcome: Result<(), RequestError>) -> Option<RequestErrorKind> {
        outcome.err().map(|error| error.kind)
    }

    #[test]
    fn a_change_must_leave_a_majority_that_can_vote() {
        let removes = |voters, up, id| quorum(voters, up).check_removal(NodeId(id), None).is_ok();
        assert!(removes(3, 3, 1) && removes(3, 2, 3) && removes(2, 2, 1) && removes(5, 4, 1) && removes(4, 3, 1));
        assert!(!removes(3, 2, 1) && !removes(5, 3, 2) && !removes(1, 1, 1));
        let adds = |voters, up| quorum(voters, up).check_addition(NodeId(20), &at("a", 20)).is_ok();
        assert!(adds(1, 1) && adds(3, 2) && adds(5, 3));
        assert!(!adds(3, 1) && !adds(9, 9));
    }

    #[test]
    fn ids_addresses_and_the_level_are_checked() {
        let three = quorum(3, 3);
        assert_eq!(kind(three.check_addition(NodeId(2), &at("b", 2))), Some(RequestErrorKind::DuplicateVoter));
        for address in [at("a", 2), at("localhost", 4)] {
            assert_eq!(kind(three.check_addition(NodeId(4), &address)), Some(RequestErrorKind::InvalidRequest));
        }
        assert_eq!(kind(three.check_removal(NodeId(4), None)), Some(RequestErrorKind::VoterNotFound));
        assert_eq!(kind(three.check_removal(NodeId(2), storage(3))), Some(RequestErrorKind::VoterNotFound));
        assert_eq!(kind(three.check_removal(NodeId(2), storage(2))), None);
        let old = QuorumSurvey { level: FeatureLevel::CONSUMER_GROUPS, ..three };
        assert_eq!(kind(old.check_removal(NodeId(2), None)), Some(RequestErrorKind::LevelTooLow));
        assert_eq!(kind(old.check_addition(NodeId(4), &at("a", 4))), Some(RequestErrorKind::LevelTooLow));
    }
}
