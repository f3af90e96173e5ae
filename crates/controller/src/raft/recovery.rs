//! Makes a stopped voter the only one, after a majority of the voters is gone for good.
//!
//! The store keeps its whole log, and gets one more entry with the new membership. It also starts a new generation, so
//! that no store from before, whose log may be longer, can vote with it or overwrite it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::{Address, MetadataOffset, NodeId, VoterDetails, VoterSet, VoterSetVersion, Voters};
use highwater_rpc::known_voters::KnownVoters;
use highwater_rpc::raft::v1::Admission;
use highwater_rpc::raft::v1::admission::Stage;
use openraft::EntryPayload;

use super::disk::{Change, Disk};
use super::folder::SNAPSHOT_FILE;
use super::snapshot::SnapshotFile;
use super::{LeaderId, LogEntry, LogId, Membership, StoreEngine, Vote, holds_store, node_id, raft_id, store_folder};
use crate::error::Failure;

/// An opened store, which is unchanged until [`Self::apply`].
pub struct Recovery {
    /// The last voters in the log.
    pub voters: Voters,
    /// The term and the position of the last entry. Of several stores, the greatest pair is the most complete.
    pub last_entry: (u64, MetadataOffset),
    directory: Arc<DataDirectory>,
    known: Arc<KnownVoters>,
    disk: Disk,
    /// The highest term that this store has seen.
    term: u64,
    generation: u64,
    /// The end of a snapshot that was installed, if the log has not been moved up to it yet.
    unpurged: Option<LogId>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("{0} holds none of the cluster's metadata; run this on a voter that has its data")]
    Empty(PathBuf),
    #[error("cannot use {0}: {1}")]
    Storage(PathBuf, io::Error),
    #[error("this controller's own address is not known; add it to controller.quorum.voters")]
    NoAddress,
}

impl Recovery {
    pub async fn open(
        env: &Env,
        engine: Arc<dyn StoreEngine>,
        directory: Arc<DataDirectory>,
        known: Arc<KnownVoters>,
    ) -> Result<Self, RecoveryError> {
        env.blocking(move || Self::read(&*engine, directory, known)).await
    }

    fn read(
        engine: &dyn StoreEngine,
        directory: Arc<DataDirectory>,
        known: Arc<KnownVoters>,
    ) -> Result<Self, RecoveryError> {
        let folder = store_folder(directory.path());
        let failed = |error| RecoveryError::Storage(folder.clone(), error);
        if directory.quorum_id().is_none() || !holds_store(directory.fs(), directory.path()).map_err(failed)? {
            return Err(RecoveryError::Empty(folder));
        }
        let host = directory.host();
        let (disk, contents) = Disk::open(host, engine, directory.path(), Failure::default()).map_err(failed)?;
        let snapshot = SnapshotFile::new(host.fs.clone(), folder.join(SNAPSHOT_FILE)).read().map_err(failed)?;
        let snapshot = snapshot.map(|snapshot| snapshot.meta);
        let log_end = contents.entries.last().map(|entry| entry.log_id).or(contents.purged);
        let unpurged = snapshot.as_ref().and_then(|meta| meta.last_log_id).filter(|end| Some(*end) > log_end);
        let Some(last) = unpurged.or(log_end).filter(|last| last.index > 0) else {
            return Err(RecoveryError::Empty(folder));
        };
        let in_log =
            contents.entries.iter().rev().filter(|_| unpurged.is_none()).find_map(|entry| match &entry.payload {
                EntryPayload::Membership(membership) => Some(membership),
                _ => None,
            });
        let membership = in_log.or(snapshot.as_ref().map(|meta| meta.last_membership.membership()));
        let membership = membership.cloned().unwrap_or_default();
        let voters = membership.voter_ids().filter_map(|id| {
            let committed = membership.get_node(&id)?.address.clone();
            Some((node_id(id), committed.or_else(|| known.address(node_id(id)))?))
        });
        Ok(Self {
            voters: voters.collect(),
            last_entry: (last.leader_id.term, MetadataOffset(last.index)),
            term: contents.vote.map_or(0, |vote| vote.leader_id.term).max(last.leader_id.term),
            generation: contents.admission.generation.max(known.get().generation()),
            directory,
            known,
            disk,
            unpurged,
        })
    }

    /// Returns every other voter that this node has heard of, at the address that it would dial.
    pub fn others(&self) -> Voters {
        let mut others = self.known.get().voters.clone();
        others.extend(self.voters.clone());
        others.remove(&self.directory.node_id());
        let dialled = |(id, address): (NodeId, Address)| (id, self.known.configured_address(id).unwrap_or(address));
        others.into_iter().map(dialled).collect()
    }

    /// Closes the store unchanged.
    pub async fn close(self) {
        self.disk.close().await;
    }

    /// Writes the change atomically, and closes the store.
    pub async fn apply(self, env: &Env) -> Result<(), RecoveryError> {
        let id = self.directory.node_id();
        let advertised = self.known.config.advertised.clone();
        let is_spread = self.voters.values().any(|address| !address.is_loopback());
        let own = self.voters.get(&id).filter(|own| !(is_spread && own.is_loopback())).cloned();
        let address = own.or(advertised).ok_or(RecoveryError::NoAddress)?;

        let leader_id = LeaderId { term: self.term + 1, node_id: raft_id(id) };
        let log_id = LogId::new(leader_id, self.last_entry.1.0 + 1);
        let details = VoterDetails { address: Some(address.clone()), storage: Some(self.directory.storage_id()) };
        let membership = Membership::new(vec![BTreeSet::from([raft_id(id)])], BTreeMap::from([(raft_id(id), details)]));
        let payload = EntryPayload::Membership(membership.expect("the voter has a node"));
        // With the time, two stores that are both recovered get different generations.
        let generation = u64::try_from(env.wall_clock().0).unwrap_or_default().max(self.generation + 1);
        let changes = self.unpurged.map(Change::Purged).into_iter().chain([
            Change::Admission(Admission { stage: Stage::Voting.into(), target: None, generation }),
            Change::Vote(Vote { leader_id, committed: false }),
            Change::Append(LogEntry { log_id, payload }),
            Change::Committed(Some(log_id)),
        ]);
        let written = self.disk.write(changes.collect()).await;
        self.disk.close().await;
        let failed = |error| RecoveryError::Storage(store_folder(self.directory.path()), error);
        written.map_err(failed)?;

        let version = Some(VoterSetVersion { generation, position: MetadataOffset(log_id.index) });
        self.known.learn(VoterSet { version, voters: [(id, address)].into() });
        let known = self.known.clone();
        env.blocking(move || known.save()).await.map_err(failed)
    }
}
