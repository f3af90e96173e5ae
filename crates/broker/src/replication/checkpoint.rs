//! Reads and writes the high watermark checkpoint and the clean shutdown file.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_env::versioned::{encode_versioned, read_versioned, write_versioned};
use highwater_metadata::{BrokerEpoch, LeaderEpoch, LogEnd, Offset, PartitionId, TopicId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tracing::{debug, warn};

use super::partition::{Partition, PartitionShared};
use super::snapshot::Snapshots;

const WATERMARKS_FILE: &str = "high-watermarks.json";
const CLEAN_STOP_FILE: &str = "clean-stop.json";
const VERSION: u32 = 1;

/// The file is written whole, so the pause between two writes grows with the number of partitions in it.
const PAUSE: Duration = Duration::from_millis(200);
const PAUSE_PER_PARTITION: Duration = Duration::from_millis(1);

/// A leader epoch and an offset, for each topic id and partition index.
#[derive(Default, Serialize, Deserialize)]
pub struct OffsetCheckpoint(BTreeMap<TopicId, BTreeMap<i32, (Option<LeaderEpoch>, Offset)>>);

/// Says that everything up to `ends` was on disk when this registration ended.
#[derive(Serialize, Deserialize)]
pub struct CleanShutdownFile {
    pub broker_epoch: BrokerEpoch,
    pub ends: OffsetCheckpoint,
}

impl OffsetCheckpoint {
    pub fn get(&self, id: PartitionId) -> Option<LogEnd> {
        self.0.get(&id.topic)?.get(&id.index).map(|&(epoch, offset)| LogEnd { epoch, offset })
    }

    pub fn iter(&self) -> impl Iterator<Item = (PartitionId, Offset)> {
        self.0.iter().flat_map(|(&topic, partitions)| {
            partitions.iter().map(move |(&index, &(_, offset))| (PartitionId { topic, index }, offset))
        })
    }
}

impl FromIterator<(PartitionId, LogEnd)> for OffsetCheckpoint {
    /// Leaves out what is at offset 0, which is what a missing entry means.
    fn from_iter<I: IntoIterator<Item = (PartitionId, LogEnd)>>(ends: I) -> Self {
        let mut offsets = Self::default();
        for (id, end) in ends.into_iter().filter(|(_, end)| end.offset > Offset(0)) {
            offsets.0.entry(id.topic).or_default().insert(id.index, (end.epoch, end.offset));
        }
        offsets
    }
}

impl CleanShutdownFile {
    /// Reads the marker and removes it, so that a crash from now on cannot pass for a clean stop.
    pub fn take(directory: &DataDirectory) -> io::Result<Option<Self>> {
        let fs = directory.fs();
        let path = directory.path().join(CLEAN_STOP_FILE);
        let marker = read_unless_damaged(directory, CLEAN_STOP_FILE)?;
        if fs.exists(&path) {
            fs.remove_file(&path)?;
            fs.sync_directory(directory.path())?;
        }
        Ok(marker)
    }

    pub fn write(&self, directory: &DataDirectory) -> io::Result<()> {
        write_versioned(directory.fs(), &directory.path().join(CLEAN_STOP_FILE), VERSION, self)
    }
}

pub fn read_watermarks(directory: &DataDirectory) -> io::Result<OffsetCheckpoint> {
    Ok(read_unless_damaged(directory, WATERMARKS_FILE)?.unwrap_or_default())
}

/// Writes the checkpoint without an fsync, because a lost high watermark is learnt again from the other replicas.
pub fn write_watermarks<'a>(
    directory: &DataDirectory,
    replicas: impl Iterator<Item = &'a Arc<Partition>>,
) -> io::Result<()> {
    let watermarks: OffsetCheckpoint = replicas.map(|partition| (partition.id, partition.committed_end())).collect();
    let path = directory.path().join(WATERMARKS_FILE);
    let temporary = path.with_added_extension("tmp");
    directory.fs().write(&temporary, &encode_versioned(VERSION, &watermarks)?)?;
    directory.fs().rename(&temporary, &path)
}

/// Saves the high watermarks soon after they move.
pub async fn run(shared: Arc<PartitionShared>, snapshots: Snapshots, directory: Arc<DataDirectory>) {
    loop {
        shared.checkpoint_due.notified().await;
        let snapshot = snapshots.current();
        let directory = directory.clone();
        let partitions = u32::try_from(snapshot.replicas().count()).unwrap_or(u32::MAX);
        if let Err(error) = shared.env.blocking(move || write_watermarks(&directory, snapshot.replicas())).await {
            // A disk in trouble is reported through the partitions that write to it.
            debug!("cannot save the high watermarks: {error}");
        }
        sleep(PAUSE + PAUSE_PER_PARTITION * partitions).await;
    }
}

/// Treats a damaged file as a missing one. That is safe, because both files only save work.
fn read_unless_damaged<T: DeserializeOwned>(directory: &DataDirectory, name: &str) -> io::Result<Option<T>> {
    match read_versioned(directory.fs(), &directory.path().join(name), VERSION) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            warn!("{error}; going on without it");
            Ok(None)
        }
        other => other,
    }
}
