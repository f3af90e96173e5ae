//! openraft's log store. Reads come from memory, and writes go through to the disk. Snapshots keep the log short.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;

use highwater_env::Host;
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::raft::v1::Admission;
use highwater_rpc::raft::v1::admission::Stage;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::disk::{Change, Disk};
use super::{LogEntry, LogId, StoreEngine, Types, Vote};
use crate::error::Failure;

/// The size limit of one AppendEntries request, unless a single entry is larger.
const APPEND_BYTES: usize = 1 << 20;
const REMEMBERED_VOTES: usize = 16;

#[derive(Clone)]
pub(super) struct Log {
    memory: Arc<Mutex<Memory>>,
    disk: Disk,
}

struct Memory {
    admission: Admission,
    vote: Option<Vote>,
    /// The latest changes of the vote, for the page.
    votes: VecDeque<(Instant, Vote)>,
    committed: Option<LogId>,
    purged: Option<LogId>,
    entries: BTreeMap<u64, LogEntry>,
}

impl Memory {
    fn last(&self) -> Option<LogId> {
        self.entries.last_key_value().map(|(_, entry)| entry.log_id).or(self.purged)
    }

    fn set_vote(&mut self, vote: Vote) {
        if self.vote.replace(vote) != Some(vote) {
            self.votes.drain(..self.votes.len().saturating_sub(REMEMBERED_VOTES - 1));
            self.votes.push_back((Instant::now(), vote));
        }
    }
}

impl Log {
    /// Opens the log. This call blocks.
    pub fn open(host: &Arc<Host>, engine: &dyn StoreEngine, directory: &Path, failure: Failure) -> io::Result<Self> {
        let (disk, stored) = Disk::open(host, engine, directory, failure)?;
        let memory = Memory {
            admission: stored.admission,
            vote: stored.vote,
            votes: VecDeque::new(),
            committed: stored.committed,
            purged: stored.purged,
            entries: stored.entries.into_iter().map(|entry| (entry.log_id.index, entry)).collect(),
        };
        Ok(Self { memory: Arc::new(Mutex::new(memory)), disk })
    }

    pub async fn close(&self) {
        self.disk.close().await;
    }

    pub fn vote(&self) -> Option<Vote> {
        self.memory.lock().vote
    }

    pub fn last(&self) -> Option<LogId> {
        self.memory.lock().last()
    }

    /// Returns the last `count` entries and the latest changes of the vote, both oldest first.
    pub fn latest(&self, count: usize) -> (Vec<LogEntry>, VecDeque<(Instant, Vote)>) {
        let memory = self.memory.lock();
        let mut entries = Vec::from_iter(memory.entries.values().rev().take(count).cloned());
        entries.reverse();
        (entries, memory.votes.clone())
    }

    /// Runs periodic maintenance. Call this about once a second.
    pub fn maintain(&self) {
        self.disk.maintain();
    }

    /// Fails the store if it lacks an entry that this voter has acknowledged to `leader`, as when the whole data
    /// directory was restored from a backup.
    pub async fn check_acknowledged(&self, leader: Vote, acknowledged: LogId) -> io::Result<()> {
        let went_back = {
            let memory = self.memory.lock();
            // Only a later leader may have truncated the entry. A voter that is catching up already knows of its loss.
            memory.admission.stage() == Stage::Voting
                && memory.vote <= Some(leader)
                && memory.last() < Some(acknowledged)
        };
        if went_back {
            self.disk.report_lost(acknowledged).await;
            return Err(io::Error::other("the Raft log went back"));
        }
        Ok(())
    }

    pub fn admission(&self) -> Admission {
        self.memory.lock().admission
    }

    /// Returns the identity in the entry that creates the cluster, if this log has that entry, committed or not.
    pub fn cluster_identity(&self) -> Option<Identity> {
        self.memory.lock().entries.values().find_map(|entry| match &entry.payload {
            EntryPayload::Normal(decision) => decision.founding.clone(),
            _ => None,
        })
    }

    /// Writes the first contents of an empty store, atomically.
    pub async fn begin(&self, admission: Admission, vote: Option<Vote>, first: LogEntry) -> io::Result<()> {
        let changes = [Change::Admission(admission), Change::Append(first.clone())];
        self.disk.write(changes.into_iter().chain(vote.map(Change::Vote)).collect()).await?;
        let mut memory = self.memory.lock();
        memory.admission = admission;
        memory.vote = vote;
        memory.entries.insert(first.log_id.index, first);
        Ok(())
    }

    /// Stores the bootstrap stage, and returns whether it changed.
    pub async fn set_admission(&self, admission: Admission) -> io::Result<bool> {
        self.disk.write(vec![Change::Admission(admission)]).await?;
        Ok(std::mem::replace(&mut self.memory.lock().admission, admission) != admission)
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<LogEntry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let memory = self.memory.lock();
        // openraft may ask for a range that ends before it starts, which would make `BTreeMap::range` panic.
        let from = memory.entries.range((range.start_bound(), Bound::Unbounded));
        Ok(from.take_while(|(index, _)| range.contains(index)).map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<LogEntry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut bytes = 0;
        let fitting = entries.iter().take_while(|entry| {
            if let EntryPayload::Normal(decision) = &entry.payload {
                bytes += decision.entry.len();
            }
            bytes <= APPEND_BYTES
        });
        entries.truncate(fitting.count().max(1));
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.vote())
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_log_id = self.last();
        Ok(LogState { last_purged_log_id: self.memory.lock().purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.memory.lock().set_vote(*vote);
        self.disk.write(vec![Change::Vote(*vote)]).await
    }

    /// Saves the committed index lazily, as a hint for the next start. No voter serves brokers before a quorum has
    /// confirmed its log.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.memory.lock().committed = committed;
        self.disk.write_lazily(vec![Change::Committed(committed)]).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.memory.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = LogEntry> + Send,
    {
        let entries = Vec::from_iter(entries);
        self.memory.lock().entries.extend(entries.iter().map(|entry| (entry.log_id.index, entry.clone())));
        let changes = entries.into_iter().map(Change::Append).collect();
        self.disk.write_then(changes, |outcome| callback.io_completed(outcome)).await
    }

    /// Truncates the log and waits for the disk, because a snapshot that contradicts the removed entries may be
    /// installed next.
    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first = last.map_or(0, |id| id.index + 1);
        self.memory.lock().entries.split_off(&first);
        self.disk.write(vec![Change::Truncate(first)]).await
    }

    /// Purges the log and waits for the disk. openraft does not repeat a purge after a restart, so a voter that is
    /// killed after each snapshot would otherwise keep its whole log.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        {
            let mut memory = self.memory.lock();
            memory.purged = Some(last);
            memory.entries = memory.entries.split_off(&(last.index + 1));
        }
        self.disk.write(vec![Change::Purged(last)]).await
    }
}
