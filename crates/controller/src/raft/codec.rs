//! Converts between openraft's types and the protobuf messages that are sent and stored.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bytes::Bytes;
use highwater_metadata::{Address, FeatureLevel, StorageId, VoterDetails};
use highwater_rpc::raft::v1::{self as proto, append_response, entry};
use openraft::EntryPayload;
use openraft::raft::{AppendError, AppendResult, VoteResponse};

use super::{LeaderId, LogEntry, LogId, Membership, Types, Vote};

/// The error for a message that lacks a required field.
#[derive(Debug, thiserror::Error)]
#[error("a Raft message has no valid {0}")]
pub(super) struct Malformed(pub &'static str);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Malformed> for io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

pub(super) fn write_vote(vote: Vote) -> proto::Vote {
    proto::Vote { term: vote.leader_id.term, node: vote.leader_id.node_id, committed: vote.committed }
}

pub(super) fn read_vote(vote: Option<proto::Vote>) -> Result<Vote, Malformed> {
    let vote = vote.ok_or(Malformed("vote"))?;
    Ok(Vote { leader_id: LeaderId { term: vote.term, node_id: vote.node }, committed: vote.committed })
}

pub(super) fn write_id(id: LogId) -> proto::LogId {
    proto::LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub(super) fn read_id(id: proto::LogId) -> LogId {
    LogId::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
}

pub(super) fn write_membership(membership: &Membership) -> proto::Membership {
    let configurations = membership.get_joint_config().iter();
    proto::Membership {
        configurations: configurations
            .map(|ids| proto::membership::Voters { ids: Vec::from_iter(ids.clone()) })
            .collect(),
        learners: membership.non_write_voter_ids().collect(),
        members: membership.nodes().filter_map(|(id, details)| write_member(*id, details)).collect(),
    }
}

fn write_member(id: u64, details: &VoterDetails) -> Option<proto::membership::Member> {
    let Address { host, port } = details.address.clone()?;
    let storage_id = details.storage.map(write_storage_id).unwrap_or_default();
    Some(proto::membership::Member { id, host, port: port.into(), storage_id })
}

pub(super) fn read_membership(membership: proto::Membership) -> Membership {
    let configurations = membership.configurations.into_iter().map(|voters| BTreeSet::from_iter(voters.ids));
    let configurations = Vec::from_iter(configurations);
    let ids = configurations.iter().flatten().copied().chain(membership.learners);
    let mut nodes = BTreeMap::from_iter(ids.map(|id| (id, VoterDetails::default())));
    for member in membership.members {
        if let Some(details) = nodes.get_mut(&member.id) {
            details.address = member.port.try_into().ok().map(|port| Address { host: member.host, port });
            details.storage = StorageId::from_slice(&member.storage_id);
        }
    }
    Membership::new(configurations, nodes).expect("every voter has a node")
}

pub(super) fn write_storage_id(id: StorageId) -> Bytes {
    Bytes::copy_from_slice(id.0.as_bytes())
}

pub(super) fn write_entry(entry: &LogEntry) -> proto::Entry {
    let payload = match &entry.payload {
        EntryPayload::Blank => entry::Payload::Blank(entry::Blank {}),
        EntryPayload::Membership(membership) => entry::Payload::Membership(write_membership(membership)),
        EntryPayload::Normal(decision) => entry::Payload::Decision(decision.clone()),
    };
    proto::Entry { id: Some(write_id(entry.log_id)), payload: Some(payload) }
}

pub(super) fn read_entry(entry: proto::Entry) -> Result<LogEntry, Malformed> {
    let payload = match entry.payload.ok_or(Malformed("payload"))? {
        entry::Payload::Blank(_) => EntryPayload::Blank,
        entry::Payload::Membership(membership) => EntryPayload::Membership(read_membership(membership)),
        // The bytes are copied, or the log would keep a whole receive buffer alive for each entry.
        entry::Payload::Decision(decision) => {
            EntryPayload::Normal(proto::Decision { entry: Bytes::copy_from_slice(&decision.entry), ..decision })
        }
    };
    Ok(LogEntry { log_id: read_id(entry.id.ok_or(Malformed("log id"))?), payload })
}

/// Writes the answer to a request whose entries were accepted whole, or not at all.
pub(super) fn write_append_response(result: AppendResult<Types>) -> proto::AppendResponse {
    use append_response::{Accepted, Conflict, Outcome};
    let outcome = match result {
        Ok(_) => Outcome::Accepted(Accepted {}),
        Err(AppendError::Conflict { .. }) => Outcome::Conflict(Conflict {}),
        Err(AppendError::HigherVote(vote)) => Outcome::HigherVote(write_vote(vote)),
    };
    proto::AppendResponse {
        outcome: Some(outcome),
        feature_level: FeatureLevel::LATEST.0.into(),
        cut_off_brokers: Vec::new(),
        reaching_brokers: Vec::new(),
        storage_id: Bytes::new(),
    }
}

/// Reads the answer to a request whose entries follow `previous` and end at `last`.
pub(super) fn read_append_response(
    response: proto::AppendResponse,
    previous: Option<LogId>,
    last: Option<LogId>,
) -> Result<AppendResult<Types>, Malformed> {
    use append_response::Outcome;
    Ok(match response.outcome.ok_or(Malformed("outcome"))? {
        Outcome::Accepted(_) => Ok(last),
        Outcome::Partial(partial) => Ok(partial.matched.map(read_id)),
        // Nothing conflicts with the start of the log.
        Outcome::Conflict(_) => {
            Err(AppendError::Conflict { log_id: previous.ok_or(Malformed("outcome"))?, hint: None })
        }
        Outcome::HigherVote(vote) => Err(AppendError::HigherVote(read_vote(Some(vote))?)),
    })
}

pub(super) fn read_feature_level(level: i32) -> FeatureLevel {
    FeatureLevel(level.try_into().unwrap_or_default()).max(FeatureLevel::INITIAL)
}

pub(super) fn write_vote_response(response: VoteResponse<Types>) -> proto::VoteResponse {
    let VoteResponse { vote, vote_granted, last_log_id } = response;
    proto::VoteResponse { vote: Some(write_vote(vote)), granted: vote_granted, last: last_log_id.map(write_id) }
}

pub(super) fn read_vote_response(response: proto::VoteResponse) -> Result<VoteResponse<Types>, Malformed> {
    Ok(VoteResponse::new(read_vote(response.vote)?, response.last.map(read_id), response.granted))
}
