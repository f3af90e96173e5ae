//! A node's data directory: its lock, its stamp, and the way small files in it are written.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;
use uuid::Uuid;

use crate::{NodeId, StorageId};

/// For a directory that the node creates. Whoever can read the records needs no login and meets no access rule.
const DIRECTORY_MODE: u32 = 0o750;
const LOCK_FILE: &str = ".lock";
const STAMP_FILE: &str = "node.json";
/// It is written second, so it is never newer than [`STAMP_FILE`].
const STAMP_COPY_FILE: &str = "node.copy.json";
const STAMP_VERSION: u32 = 1;
/// The stamp holds the quorum id, which only the nodes may know.
const STAMP_MODE: u32 = 0o600;
/// Any of these shows that a node has used the directory, and so does a folder that holds [`TOPIC_FILE`].
const SIGNS_OF_USE: [&str; 5] =
    ["controller/log", "controller/snapshot", "high-watermarks.json", "clean-stop.json", "applied-metadata.json"];
const TOPIC_FILE: &str = "topic.json";
/// The only format version that was ever written without a checksum.
const UNCHECKED_VERSION: u32 = 1;
/// Apache Kafka's counterpart of the stamp.
const KAFKA_STAMP_FILE: &str = "meta.properties";

/// A data directory that this process has locked, and that belongs to this node.
#[derive(Debug)]
pub struct DataDirectory {
    path: PathBuf,
    node_id: NodeId,
    storage_id: StorageId,
    stamp: Mutex<Stamp>,
    /// Held while the stamp is written, so that its readers need not wait for the disk.
    writing: Mutex<()>,
    _lock: File,
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("cannot use the data directory {path}: {source}; make it writable, or set log.dirs to another")]
    Unusable { path: PathBuf, source: io::Error },
    #[error("the data directory {0} is locked by another process; stop that one, or set log.dirs to another")]
    Locked(PathBuf),
    #[error("the data directory {0} was written by Apache Kafka and is left untouched; set log.dirs to an empty one")]
    Kafka(PathBuf),
    #[error("the data directory {path} belongs to node {found}, not to node {wanted}; correct node.id or log.dirs")]
    OtherNode { path: PathBuf, found: NodeId, wanted: NodeId },
    #[error(
        "the data directory {path} belongs to cluster {found:?}, not to cluster {wanted:?}; \
         correct the cluster id, controller.quorum.voters or log.dirs"
    )]
    OtherCluster { path: PathBuf, found: String, wanted: String },
    #[error(
        "the data directory {0} belongs to another cluster with the same id, and is left untouched: the controllers \
         have started afresh; restore their data, or empty this directory to join them"
    )]
    OtherQuorum(PathBuf),
    #[error(
        "the data directory {path} is left untouched, because nothing says whose it is: {cause}, and there is no sound \
         {STAMP_COPY_FILE}; restore either file, or empty the directory. If the data is this node's, you can instead \
         have it count as new storage by writing this to {STAMP_FILE}: {replacement}"
    )]
    StampLost { path: PathBuf, cause: String, replacement: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    cluster_id: Option<String>,
    quorum_id: Option<String>,
    node_id: NodeId,
    storage_id: StorageId,
}

/// Whose a directory is, by its stamp.
#[derive(Debug)]
pub struct Owner {
    pub node_id: NodeId,
    pub cluster_id: Option<String>,
    pub quorum_id: Option<String>,
}

impl Owner {
    /// Takes no lock and writes nothing. `None` if neither copy of the stamp can be read.
    pub fn of(directory: &Path) -> Option<Self> {
        let read = |name| read_versioned::<Stamp>(&directory.join(name), STAMP_VERSION).ok().flatten();
        let Stamp { node_id, cluster_id, quorum_id, .. } = read(STAMP_FILE).or_else(|| read(STAMP_COPY_FILE))?;
        Some(Self { node_id, cluster_id, quorum_id })
    }
}

impl DataDirectory {
    /// Locks `path`, creating and stamping it if it is new.
    pub fn open(path: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let unusable = |source| DirectoryError::Unusable { path: path.to_owned(), source };
        if path.join(KAFKA_STAMP_FILE).exists() {
            return Err(DirectoryError::Kafka(path.to_owned()));
        }
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(unusable)?;
        DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path).map_err(unusable)?;
        let lock = File::create(path.join(LOCK_FILE)).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => DirectoryError::Locked(path.to_owned()),
            TryLockError::Error(source) => unusable(source),
        })?;
        let stamp = Stamp::read_or_create(path, node_id)?;
        if stamp.node_id != node_id {
            return Err(DirectoryError::OtherNode { path: path.to_owned(), found: stamp.node_id, wanted: node_id });
        }
        stamp.mend_copies(path);
        let (storage_id, stamp) = (stamp.storage_id, Mutex::new(stamp));
        Ok(Self { path: path.to_owned(), node_id, storage_id, stamp, writing: Mutex::new(()), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn node_id(&self) -> NodeId {
        self.node_id
    }

    pub fn storage_id(&self) -> StorageId {
        self.storage_id
    }

    /// The cluster that this directory belongs to, once it has joined one.
    pub fn cluster_id(&self) -> Option<String> {
        self.stamp().cluster_id
    }

    /// The quorum whose decisions this directory has followed, once it has. The id is random, and no client is told
    /// it, so it also serves as a secret that all nodes share.
    pub fn quorum_id(&self) -> Option<String> {
        self.stamp().quorum_id
    }

    /// Stamps the directory as part of this cluster, unless it is part of another.
    pub fn join(&self, cluster_id: &str) -> Result<(), DirectoryError> {
        self.restamp(cluster_id, None)
    }

    /// Also ties it to one quorum. A quorum that starts afresh gets a new id, even under the same cluster id.
    pub fn join_quorum(&self, cluster_id: &str, quorum_id: &str) -> Result<(), DirectoryError> {
        self.restamp(cluster_id, Some(quorum_id))
    }

    fn stamp(&self) -> Stamp {
        self.stamp.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn restamp(&self, cluster_id: &str, quorum_id: Option<&str>) -> Result<(), DirectoryError> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let (old, path) = (self.stamp(), self.path.clone());
        let mut new = old.clone();
        let found = new.cluster_id.get_or_insert_with(|| cluster_id.to_owned());
        if found != cluster_id {
            return Err(DirectoryError::OtherCluster { path, found: found.clone(), wanted: cluster_id.to_owned() });
        }
        if quorum_id.is_some_and(|wanted| new.quorum_id.get_or_insert_with(|| wanted.to_owned()) != wanted) {
            return Err(DirectoryError::OtherQuorum(path));
        }
        if new != old {
            new.write(&path).map_err(|source| DirectoryError::Unusable { path, source })?;
            *self.stamp.lock().unwrap_or_else(PoisonError::into_inner) = new;
        }
        Ok(())
    }
}

impl Stamp {
    fn read_or_create(directory: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let unusable = |source| DirectoryError::Unusable { path: directory.to_owned(), source };
        let [first, second] = [STAMP_FILE, STAMP_COPY_FILE].map(|name| directory.join(name));
        let problem = |path: &Path, read: &io::Result<Option<Self>>| match read {
            Ok(_) => format!("{} is missing", path.display()),
            Err(error) => error.to_string(),
        };
        match [&first, &second].map(|path| read_versioned::<Self>(path, STAMP_VERSION)) {
            [Err(error), _] if error.kind() == io::ErrorKind::Unsupported => Err(unusable(error)),
            [Ok(Some(stamp)), copy] => {
                if copy.is_err() {
                    warn!("{}; restoring it from {STAMP_FILE}", problem(&second, &copy));
                }
                Ok(stamp)
            }
            [original, Ok(Some(stamp))] => {
                warn!("{}; restoring it from {STAMP_COPY_FILE}", problem(&first, &original));
                Ok(stamp)
            }
            [Err(error), _] | [_, Err(error)] if error.kind() != io::ErrorKind::InvalidData => Err(unusable(error)),
            [original, copy] => {
                let stamp = Self { cluster_id: None, quorum_id: None, node_id, storage_id: StorageId(Uuid::new_v4()) };
                if original.is_err() || copy.is_err() || has_been_used(directory).map_err(unusable)? {
                    let replacement = encode_versioned(STAMP_VERSION, &stamp).map_err(unusable)?;
                    return Err(DirectoryError::StampLost {
                        path: directory.to_owned(),
                        cause: problem(&first, &original),
                        replacement: String::from_utf8_lossy(&replacement).into_owned(),
                    });
                }
                stamp.write(directory).map_err(unusable)?;
                Ok(stamp)
            }
        }
    }

    /// It succeeds if the first copy is on disk.
    fn write(&self, directory: &Path) -> io::Result<()> {
        self.write_copy(&directory.join(STAMP_FILE))?;
        self.mend_copies(directory);
        Ok(())
    }

    /// Rewrites each copy that differs. One sound copy is enough to run on, so a full disk is no failure.
    fn mend_copies(&self, directory: &Path) {
        for path in [STAMP_FILE, STAMP_COPY_FILE].map(|name| directory.join(name)) {
            if let Err(error) = self.write_copy(&path) {
                warn!("cannot write {}: {error}; the next start tries again", path.display());
            }
        }
    }

    fn write_copy(&self, path: &Path) -> io::Result<()> {
        let contents = encode_versioned(STAMP_VERSION, self)?;
        if fs::read(path).is_ok_and(|found| found == contents) {
            return Ok(());
        }
        replace_file_with_mode(path, &contents, STAMP_MODE)
    }
}

fn has_been_used(directory: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(directory)? {
        if entry?.path().join(TOPIC_FILE).exists() {
            return Ok(true);
        }
    }
    Ok(SIGNS_OF_USE.iter().any(|name| directory.join(name).exists()))
}

/// Replaces a file so that a crash leaves either the old or the new contents, and a return means that the new ones
/// are on disk.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace_file_with_mode(path, contents, 0o666)
}

fn replace_file_with_mode(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
    if let Err(error) = file.write_all(contents).and_then(|()| file.sync_data()) {
        // On a full disk, the part that was written would hold on to the last room.
        _ = fs::remove_file(&temporary);
        return Err(error);
    }
    fs::rename(&temporary, path)?;
    drop(file);
    sync_directory(path.parent().unwrap_or(Path::new(".")))
}

/// Makes the creation, renaming and removal of a directory's entries durable.
pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// `contents` as a JSON file that names its format version, with a checksum of both.
pub fn encode_versioned<T: Serialize>(version: u32, contents: &T) -> io::Result<Vec<u8>> {
    let contents = &serde_json::value::to_raw_value(contents)?;
    Ok(serde_json::to_vec(&Versioned { version, contents, crc32c: Some(checksum(version, contents)) })?)
}

/// Durably replaces a JSON file that names its format version.
pub fn write_versioned<T: Serialize>(path: &Path, version: u32, contents: &T) -> io::Result<()> {
    replace_file(path, &encode_versioned(version, contents)?)
}

/// Reads what [`write_versioned`] wrote, or `None` if there is no such file. Damage is
/// [`InvalidData`](io::ErrorKind::InvalidData), and another version is [`Unsupported`](io::ErrorKind::Unsupported).
pub fn read_versioned<T: DeserializeOwned>(path: &Path, version: u32) -> io::Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    let damaged = |cause: &dyn Display| {
        io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {cause}", path.display()))
    };
    let file: Versioned = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
    match file.crc32c {
        Some(stored) if stored != checksum(file.version, file.contents) => {
            return Err(damaged(&"its checksum is wrong"));
        }
        None if file.version != UNCHECKED_VERSION => return Err(damaged(&"it has no checksum")),
        _ => {}
    }
    if file.version != version {
        let message =
            format!("{} has format version {}, and this release reads {version}", path.display(), file.version);
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    serde_json::from_str(file.contents.get()).map(Some).map_err(|error| damaged(&error))
}

/// Every format version has this envelope. An unknown field is damage: it may be the checksum under a spoilt name.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Versioned<'a> {
    version: u32,
    #[serde(borrow)]
    contents: &'a RawValue,
    crc32c: Option<u32>,
}

fn checksum(version: u32, contents: &RawValue) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&version.to_be_bytes()), contents.get().as_bytes())
}
