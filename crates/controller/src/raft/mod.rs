//! One voter of the quorum: openraft, with its log in sled and its messages over gRPC.
//!
//! openraft keeps the log consistent. When to hold an election is decided here (`vigil`, `election`), as is whether a
//! voter with an empty store may take part (`admission`). A store that is not the one that was synced counts as
//! empty (`folder`, `synced`).

mod admission;
mod codec;
mod disk;
mod election;
mod folder;
mod log;
mod log_backup;
mod machine;
mod network;
mod peer;
mod relocation;
mod reserve;
mod service;
mod snapshot;
#[cfg(test)]
mod storage_tests;
mod summary;
mod synced;
mod trial;
mod vigil;
mod voter;

pub(crate) use admission::replace_lost_store;
pub(crate) use folder::FOLDER;
use highwater_metadata::NodeId;
use highwater_proto::raft::v1::Decision;
pub(crate) use machine::Committed;
use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, StoredMembershipOf, VoteOf};
pub use relocation::{carry_store_over, holds_store, store_folder};
pub(crate) use reserve::{free_bytes, release_spare};
pub(crate) use service::RaftService;
pub use trial::TRIAL_READ_COMMAND;
pub use trial::run_trial_read;
pub(crate) use voter::{NotLeading, Phase, Store, Voter};

openraft::declare_raft_types!(pub(crate) Types: D = Decision, R = (), Node = openraft::EmptyNode);

/// One voter's leadership in one term.
pub(crate) type LeaderId = LeaderIdOf<Types>;
type Raft = openraft::Raft<Types, machine::Machine>;
type Vote = VoteOf<Types>;
type LogId = LogIdOf<Types>;
type LogEntry = EntryOf<Types>;
type Membership = openraft::Membership<u64, openraft::EmptyNode>;
type StoredMembership = StoredMembershipOf<Types>;

fn raft_id(id: NodeId) -> u64 {
    id.0.cast_unsigned().into()
}

fn node_id(id: u64) -> NodeId {
    NodeId((id as u32).cast_signed())
}
