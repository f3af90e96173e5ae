//! One voter of the quorum: openraft, with its log in sled and its messages over gRPC.
//!
//! openraft keeps the log consistent. This module decides when to hold an election (`election_timer`, `election`), and
//! when a voter with an empty store may join (`bootstrap`). A store that is damaged or was rolled back counts as empty
//! (`folder`, `synced`). The leader changes the voters one at a time (`voter_change`), and every voter acts on the
//! outcome (`membership`). An operator can make a stopped voter the only one (`recovery`).

mod bootstrap;
mod codec;
mod disk;
mod election;
mod election_timer;
mod engine;
mod folder;
mod log;
mod log_backup;
mod membership;
mod network;
mod peer;
mod recovery;
mod relocation;
mod report;
mod reserve;
mod service;
#[expect(clippy::disallowed_methods, reason = "sled uses real files and threads, and is replaced as a whole")]
mod sled;
mod snapshot;
mod state_machine;
#[cfg(test)]
mod storage_tests;
mod summary;
mod synced;
mod voter;
mod voter_change;

pub use self::sled::{Sled, TRIAL_READ_COMMAND, run_trial_read};
pub(crate) use bootstrap::replace_lost_store;
pub use engine::{DATA_FILE, KeyValue, KeyValueStore, StoreEngine, Update};
use highwater_metadata::{NodeId, VoterDetails};
use highwater_rpc::raft::v1::Decision;
use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, StoredMembershipOf, VoteOf};
pub use recovery::{Recovery, RecoveryError};
pub use relocation::{carry_store_over, holds_store, store_folder};
pub(crate) use reserve::release_spare;
pub(crate) use service::RaftService;
pub(crate) use voter::{NotLeading, Phase, Store, Voter};

openraft::declare_raft_types!(pub(crate) Types: D = Decision, R = (), Node = VoterDetails);

/// One voter's leadership in one term.
pub(crate) type LeaderId = LeaderIdOf<Types>;
type Raft = openraft::Raft<Types, state_machine::StateMachine>;
type Vote = VoteOf<Types>;
type LogId = LogIdOf<Types>;
type LogEntry = EntryOf<Types>;
type Membership = openraft::Membership<u64, VoterDetails>;
type StoredMembership = StoredMembershipOf<Types>;

fn raft_id(id: NodeId) -> u64 {
    id.0.cast_unsigned().into()
}

fn node_id(id: u64) -> NodeId {
    NodeId((id as u32).cast_signed())
}
