//! The log store and the state machine, on real files.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use highwater_env::directory::DataDirectory;
use highwater_env::{Env, os};
use highwater_metadata::NodeId;
use highwater_rpc::raft::v1::{self as proto, Decision};
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, RaftLogReader, StorageError};
use tempfile::{TempDir, tempdir};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::codec::write_id;
use super::log::Log;
use super::snapshot::{self, SnapshotFile};
use super::state_machine::StateMachine;
use super::{LeaderId, LogEntry, LogId, Sled, Types, Vote, folder};
use crate::error::Failure;

struct OnDisk;

impl StoreBuilder<Types, Log, StateMachine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
        let root = tempdir().unwrap();
        let directory = Arc::new(DataDirectory::open(os::host(), root.path(), NodeId(1)).unwrap());
        let log = open(root.path());
        let snapshot = Arc::new(SnapshotFile::new(os::host().fs.clone(), root.path().join("controller/snapshot")));
        let env = Env::new(os::host(), Handle::current());
        let machine = StateMachine::open(env, snapshot, directory, watch::Sender::default(), Failure::default()).await;
        Ok((root, log, machine.unwrap()))
    }
}

fn open(root: &Path) -> Log {
    Log::open(&os::host(), &Sled::default(), root, Failure::default()).unwrap()
}

/// Returns a new log of a voter that may vote.
async fn begun(root: &Path, first: LogEntry) -> Log {
    let log = open(root);
    log.begin(proto::Admission { stage: proto::admission::Stage::Voting.into(), ..Default::default() }, None, first)
        .await
        .unwrap();
    log
}

fn save_snapshot(root: &Path, last: LogId) {
    let contents = proto::Snapshot { last: Some(write_id(last)), ..Default::default() };
    SnapshotFile::new(os::host().fs.clone(), root.join("controller/snapshot"))
        .write(&snapshot::encode(&contents))
        .unwrap();
}

/// Copies the files that exist, as a kill would leave them.
fn copy_files(from: &Path, to: &Path, files: &[&str]) {
    fs::create_dir_all(to.join("controller/log")).unwrap();
    for file in files.iter().filter(|file| from.join(file).exists()) {
        fs::copy(from.join(file), to.join(file)).unwrap();
    }
}

const STORE_FILES: &[&str] = &["controller/log/conf", "controller/log/db", "controller/snapshot"];
const RECORD_FILE: &[&str] = &["controller.synced"];

pub(super) fn id(term: u64, index: u64) -> LogId {
    LogId::new(LeaderId { term, node_id: 1 }, index)
}

pub(super) fn entry(term: u64, index: u64, bytes: usize) -> LogEntry {
    let entry = (0..bytes).map(|at| (at as u64 * 31 / 7 + index) as u8).collect();
    LogEntry { log_id: id(term, index), payload: EntryPayload::Normal(Decision { entry, founding: None }) }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

#[tokio::test]
async fn a_reopened_log_has_what_was_appended_and_not_what_was_removed() {
    let root = tempdir().unwrap();
    let mut log = begun(root.path(), entry(1, 0, 9000)).await;
    log.save_vote(&Vote::new_committed(2, 1)).await.unwrap();
    log.blocking_append([entry(1, 1, 0), entry(1, 2, 4096), entry(1, 3, 50_000)]).await.unwrap();
    log.truncate_after(Some(id(1, 2))).await.unwrap();
    log.blocking_append([entry(2, 3, 10)]).await.unwrap();
    log.save_committed(Some(id(1, 2))).await.unwrap();
    save_snapshot(root.path(), id(1, 0));
    log.purge(id(1, 0)).await.unwrap();
    log.close().await;

    let mut log = open(root.path());
    assert_eq!(log.vote(), Some(Vote::new_committed(2, 1)));
    assert_eq!(log.read_committed().await.unwrap(), Some(id(1, 2)));
    assert_eq!(log.get_log_state().await.unwrap().last_purged_log_id, Some(id(1, 0)));
    assert_eq!(log.try_get_log_entries(..).await.unwrap(), [entry(1, 1, 0), entry(1, 2, 4096), entry(2, 3, 10)]);
}

#[tokio::test]
async fn a_purge_outlives_a_kill_that_comes_before_the_next_entry() {
    let root = tempdir().unwrap();
    let killed = tempdir().unwrap();
    let mut log = begun(root.path(), entry(1, 0, 10)).await;
    log.blocking_append([entry(1, 1, 10)]).await.unwrap();
    save_snapshot(root.path(), id(1, 0));
    log.purge(id(1, 0)).await.unwrap();
    copy_files(root.path(), killed.path(), &[STORE_FILES, RECORD_FILE].concat());
    assert_eq!(open(killed.path()).try_get_log_entries(..).await.unwrap(), [entry(1, 1, 10)]);
}

#[tokio::test]
async fn a_large_entry_stays_in_the_file_that_is_synced() {
    let root = tempdir().unwrap();
    let log = begun(root.path(), entry(1, 0, 2 << 20)).await;
    assert_eq!(fs::read_dir(root.path().join("controller/log/blobs")).unwrap().count(), 0);
    log.close().await;
    assert!(open(root.path()).try_get_log_entries(..).await.unwrap() == [entry(1, 0, 2 << 20)]);
}

#[tokio::test]
async fn what_a_kill_leaves_of_sleds_own_snapshot_does_not_prevent_a_start() {
    let root = tempdir().unwrap();
    let log = begun(root.path(), entry(1, 0, 10)).await;
    log.close().await;
    fs::write(root.path().join("controller/log/snap.00000000FFFFFFFF.generating"), b"half").unwrap();
    assert_eq!(open(root.path()).last(), Some(id(1, 0)));
}

#[test]
fn a_snapshot_is_checked_and_never_replaced_by_an_older_one() {
    let root = tempdir().unwrap();
    let path = root.path().join("snapshot");
    let file = SnapshotFile::new(os::host().fs.clone(), path.clone());
    for index in [9, 5] {
        let contents = proto::Snapshot { last: Some(write_id(id(1, index))), ..Default::default() };
        file.write(&snapshot::encode(&contents)).unwrap();
    }
    assert_eq!(file.read().unwrap().unwrap().meta.last_log_id, Some(id(1, 9)));

    let intact = fs::read(&path).unwrap();
    for at in 0..intact.len() {
        let mut changed = intact.clone();
        changed[at] ^= 1;
        assert_eq!(snapshot::parse(changed.into()).unwrap_err().kind(), io::ErrorKind::InvalidData, "byte {at}");
        assert!(snapshot::parse(intact[..at].to_vec().into()).is_err(), "cut at {at}");
    }

    let covered = [&2u32.to_be_bytes(), &intact[16..]].concat();
    let later = [&intact[..8], &covered[..4], &crc32c::crc32c(&covered).to_be_bytes(), &covered[4..]].concat();
    assert_eq!(snapshot::parse(later.into()).unwrap_err().kind(), io::ErrorKind::Unsupported);
}

#[tokio::test]
async fn a_store_opens_with_its_own_record_or_the_one_before_and_with_no_later_one() {
    let root = tempdir().unwrap();
    let mut log = begun(root.path(), entry(1, 0, 10)).await;
    let mut stages = Vec::new();
    for step in 0..6 {
        match step {
            0 => log.blocking_append([entry(1, 1, 5000), entry(1, 2, 10)]).await.unwrap(),
            1 => log.save_vote(&Vote::new(2, 1)).await.unwrap(),
            2 => log.truncate_after(Some(id(1, 1))).await.unwrap(),
            3 => log.blocking_append([entry(2, 2, 10)]).await.unwrap(),
            4 => {
                save_snapshot(root.path(), id(1, 1));
                log.purge(id(1, 1)).await.unwrap();
            }
            _ => log.blocking_append([entry(2, 3, 10)]).await.unwrap(),
        }
        let stage = tempdir().unwrap();
        copy_files(root.path(), stage.path(), &[STORE_FILES, RECORD_FILE].concat());
        stages.push(stage);
    }
    let opens = |store: usize, record: usize| {
        let mixed = tempdir().unwrap();
        copy_files(stages[store].path(), mixed.path(), STORE_FILES);
        copy_files(stages[record].path(), mixed.path(), RECORD_FILE);
        let opened = folder::open(&os::host(), &Sled::default(), mixed.path()).map(|(database, ..)| database.close());
        opened.map_err(|error| assert_eq!(error.kind(), io::ErrorKind::InvalidData)).is_ok()
    };
    for step in 1..6 {
        // A truncation is recorded before it is made, and everything else afterwards.
        let (ahead, behind) = if step == 2 { (step - 1, step) } else { (step, step - 1) };
        assert!(opens(step, step) && opens(ahead, behind) && !opens(behind, ahead), "step {step}");
    }
}
