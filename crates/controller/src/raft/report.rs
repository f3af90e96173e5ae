//! What a voter says about itself, for the page: its role, the end of its log, its votes and the brokers that it hears.

use highwater_metadata::query::{EntrySummary, HeartbeatReport, VoteChange, VoterReport, VoterRole};
use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataOffset, millis};
use openraft::async_runtime::watch::WatchReceiver;
use openraft::{EntryPayload, ServerState};
use serde_json::Value;

use super::{LogEntry, Voter, node_id};
use crate::heartbeats::ago;

const REPORTED_ENTRIES: usize = 16;
/// A larger entry is not parsed for the kinds of its records.
const PARSED_BYTES: usize = 32 << 10;

impl Voter {
    pub async fn report(&self) -> VoterReport {
        let context = &self.context;
        let (state, term, committed) = {
            let metrics = self.raft.metrics();
            let metrics = metrics.borrow_watched();
            (metrics.state, metrics.current_term, metrics.local_committed)
        };
        let has_leader = context.status.borrow().leader.is_some();
        let role = match state {
            ServerState::Leader if has_leader => VoterRole::Leader,
            ServerState::Leader => VoterRole::LeaderWithoutMajority,
            ServerState::Candidate => VoterRole::Candidate,
            ServerState::Follower if self.votes() && has_leader => VoterRole::Follower,
            ServerState::Follower if self.votes() => VoterRole::Leaderless,
            _ => VoterRole::Learner,
        };
        let (entries, votes) = self.log.latest(REPORTED_ENTRIES);
        let votes = votes.into_iter().map(|(at, vote)| VoteChange {
            time: ago(&context.env, at.elapsed()),
            term: vote.leader_id.term,
            candidate: node_id(vote.leader_id.node_id),
            is_elected: vote.committed,
        });
        let image = context.committed.borrow().image.clone();
        let heartbeats = image.brokers.values().filter_map(|broker| {
            let heard = context.heartbeats.describe(broker)?;
            let last_heard_ms = u64::try_from(context.env.wall_clock().0 - heard.last_heard?.0).unwrap_or(0);
            Some(HeartbeatReport { broker: broker.id, last_heard_ms, applied: heard.position? })
        });
        VoterReport {
            role,
            term,
            committed: committed.map(|id| MetadataOffset(id.index)),
            votes: votes.collect(),
            heartbeats: heartbeats.collect(),
            session_timeout_ms: millis(context.settings.get(keys::BROKER_SESSION_TIMEOUT_MS)),
            entries: context.env.blocking(move || entries.iter().map(summarize).collect()).await,
        }
    }
}

fn summarize(entry: &LogEntry) -> EntrySummary {
    let kinds = match &entry.payload {
        EntryPayload::Blank => vec!["new_term".to_owned()],
        EntryPayload::Membership(_) => vec!["membership".to_owned()],
        EntryPayload::Normal(decision) if decision.entry.len() > PARSED_BYTES => Vec::new(),
        EntryPayload::Normal(decision) => record_kinds(&decision.entry),
    };
    EntrySummary { index: MetadataOffset(entry.log_id.index), term: entry.log_id.leader_id.term, kinds }
}

/// In JSON, a record is an object whose only key is its kind.
fn record_kinds(entry: &[u8]) -> Vec<String> {
    let entry: Value = serde_json::from_slice(entry).unwrap_or_default();
    let records = entry["records"].as_array().into_iter().flatten();
    let mut kinds = Vec::new();
    for kind in records.filter_map(|record| record.as_object()?.keys().next()) {
        if !kinds.contains(kind) {
            kinds.push(kind.clone());
        }
    }
    kinds
}
