//! The size-capped folder that keeps what truncations cut, each tail with a description for its report.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use highwater_metadata::Timestamp;
use highwater_metadata::directory::{read_versioned, write_versioned};
use highwater_metadata::protocol::Truncation;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::LogError;
use crate::error::Context;
use crate::files::{FileCache, Handle, Kind, Name};

const FOLDER: &str = "set-aside";
const DESCRIPTION_FILE: &str = "truncation.json";
const VERSION: u32 = 1;
/// What a tail is charged besides its records, so that the cap also bounds their number.
const OVERHEAD_BYTES: u64 = 16 << 10;

/// A truncation, as it is to be reported.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    /// The name of its folder.
    pub id: String,
    pub truncation: Truncation,
}

/// The part of one segment that is cut.
#[derive(Debug)]
pub(crate) struct Piece {
    pub file: Arc<Handle>,
    pub name: Name,
    pub position: u64,
    pub length: u64,
}

#[derive(Debug)]
pub(crate) struct SetAside {
    path: PathBuf,
    limit: u64,
    cache: Arc<FileCache>,
    /// Oldest first. This lock is never held during I/O.
    tails: Mutex<Vec<(String, Description)>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    /// The name of the partition's directory.
    pub log: String,
    pub time: Timestamp,
    pub truncation: Truncation,
    /// The size of the records that are kept.
    bytes: u64,
    reported: bool,
}

impl Description {
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        read_versioned(&folder.join(DESCRIPTION_FILE), VERSION)
    }
}

impl SetAside {
    pub fn open(data_directory: &Path, limit: u64, cache: &Arc<FileCache>) -> Result<Self, LogError> {
        let path = data_directory.join(FOLDER);
        let mut tails = Vec::new();
        for id in if path.is_dir() { cache.list(&path)? } else { Vec::new() } {
            let folder = path.join(&id);
            match Description::read(&folder) {
                Ok(Some(description)) => tails.push((id, description)),
                // A crash came while the tail was being copied, so the log still has it.
                Ok(None) if id.contains(".cut-") => fs::remove_dir_all(&folder).context("remove", &folder)?,
                Ok(None) => {}
                Err(error) => tracing::warn!("ignoring {}: {error}", folder.display()),
            }
        }
        tails.sort_by_key(|(_, description)| description.time);
        Ok(Self { path, limit, cache: cache.clone(), tails: Mutex::new(tails) })
    }

    /// Copies a tail that is about to be cut. If that fails, the cut has no `kept_at`, and nothing is on disk until
    /// [`describe`](Self::describe) is called.
    pub fn keep(&self, log: &str, truncation: Truncation, pieces: &[Piece]) -> Cut {
        // The same cut, repeated after a crash, gets the same name. The log's is shortened to fit a file name.
        let Truncation { partition, from, to, leader_epoch, .. } = truncation;
        let id = format!("{log:.150}.cut-{from}-{to}.epoch-{leader_epoch}.{}-{}", partition.topic, partition.index);
        let folder = self.path.join(&id);
        let bytes = pieces.iter().map(|piece| piece.length).sum();
        let time = SystemTime::now().into();
        let mut description = Description { log: log.to_owned(), time, truncation, bytes, reported: false };
        description.truncation.kept_at = Some(folder.display().to_string());
        self.tails.lock().retain(|(other, _)| *other != id);
        let kept = if self.make_room(bytes) {
            self.copy(&folder, pieces).and_then(|()| self.write(&id, &description))
        } else {
            Err(io::Error::other("they are larger than the whole folder may be"))
                .context("keep the records in", &folder)
        };
        if let Err(error) = kept {
            tracing::warn!("the records cut from {log} are not kept: {error}");
            let _ = fs::remove_dir_all(&folder);
            (description.bytes, description.truncation.kept_at) = (0, None);
        }
        let cut = Cut { id: id.clone(), truncation: description.truncation.clone() };
        self.tails.lock().push((id, description));
        cut
    }

    /// Stores the description of a tail that could not be kept. Without room for it, only this run can report it.
    pub fn describe(&self, cut: &Cut) -> bool {
        self.find(&cut.id).is_some_and(|description| self.write(&cut.id, &description).is_ok())
    }

    pub fn unreported(&self) -> Vec<Cut> {
        let tails = self.tails.lock();
        let unreported = tails.iter().filter(|(_, description)| !description.reported);
        unreported.map(|(id, description)| Cut { id: id.clone(), truncation: description.truncation.clone() }).collect()
    }

    pub fn mark_reported(&self, cut: &Cut) -> Result<(), LogError> {
        let marked = self.tails.lock().iter_mut().find(|(id, _)| *id == cut.id).map(|(_, description)| {
            description.reported = true;
            description.clone()
        });
        marked.map_or(Ok(()), |description| self.write(&cut.id, &description))
    }

    fn find(&self, id: &str) -> Option<Description> {
        self.tails.lock().iter().find(|(other, _)| other == id).map(|(_, description)| description.clone())
    }

    /// Drops the oldest tails. One that has not been reported keeps its description.
    fn make_room(&self, bytes: u64) -> bool {
        let Some(room) = self.limit.checked_sub(bytes + OVERHEAD_BYTES) else { return false };
        let mut dropped = Vec::new();
        let mut tails = self.tails.lock();
        let mut used: u64 = tails.iter().map(|(_, description)| description.bytes + OVERHEAD_BYTES).sum();
        tails.retain_mut(|(id, description)| {
            if used <= room || (description.bytes == 0 && !description.reported) {
                return true;
            }
            used -= description.bytes + if description.reported { OVERHEAD_BYTES } else { 0 };
            (description.bytes, description.truncation.kept_at) = (0, None);
            dropped.push((id.clone(), description.clone()));
            !description.reported
        });
        drop(tails);
        for (id, description) in dropped {
            if let Err(error) = self.drop_records(&id, &description) {
                tracing::warn!("{error}");
            }
        }
        true
    }

    fn drop_records(&self, id: &str, description: &Description) -> Result<(), LogError> {
        let folder = self.path.join(id);
        if description.reported {
            return self.cache.with_room(|| fs::remove_dir_all(&folder)).context("remove", &folder);
        }
        for name in self.cache.list(&folder)? {
            if Name::parse(&name).is_some_and(|name| name.kind == Kind::Log) {
                crate::files::remove_if_present(&folder.join(name))?;
            }
        }
        self.write(id, description)
    }

    fn copy(&self, folder: &Path, pieces: &[Piece]) -> Result<(), LogError> {
        fs::create_dir_all(folder).context("create", folder)?;
        pieces.iter().try_for_each(|piece| {
            let path = folder.join(piece.name.to_string());
            let copy = self.cache.with_room(|| File::create(&path)).context("create", &path)?;
            copy_range(&*piece.file.file()?, piece.position, piece.length, &copy).context("write", &path)
        })
    }

    fn write(&self, id: &str, description: &Description) -> Result<(), LogError> {
        let folder = self.path.join(id);
        let path = folder.join(DESCRIPTION_FILE);
        fs::create_dir_all(&folder).context("create", &folder)?;
        self.cache.with_room(|| write_versioned(&path, VERSION, description)).context("write", &path)?;
        self.path.ancestors().take(2).try_for_each(|directory| self.cache.sync_directory(directory))
    }
}

/// Copies into an empty file, and flushes that. Only a truncation uses a segment file's own position.
pub(crate) fn copy_range(mut from: &File, position: u64, length: u64, mut to: &File) -> io::Result<()> {
    from.seek(SeekFrom::Start(position))?;
    io::copy(&mut from.take(length), &mut to)?;
    to.sync_data()
}
