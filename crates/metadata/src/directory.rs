//! A node's data directory: its lock, its stamp, and the way small files in it are written.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{NodeId, StorageId};

const LOCK_FILE: &str = ".lock";
const STAMP_FILE: &str = "node.json";
const STAMP_VERSION: u32 = 1;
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    cluster_id: Option<String>,
    quorum_id: Option<String>,
    node_id: NodeId,
    storage_id: StorageId,
}

impl DataDirectory {
    /// Locks `path`, creating and stamping it if it is new.
    pub fn open(path: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let unusable = |source| DirectoryError::Unusable { path: path.to_owned(), source };
        if path.join(KAFKA_STAMP_FILE).exists() {
            return Err(DirectoryError::Kafka(path.to_owned()));
        }
        fs::create_dir_all(path).map_err(unusable)?;
        let lock = File::create(path.join(LOCK_FILE)).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => DirectoryError::Locked(path.to_owned()),
            TryLockError::Error(source) => unusable(source),
        })?;
        let stamp_path = path.join(STAMP_FILE);
        let stamp = match read_versioned::<Stamp>(&stamp_path, STAMP_VERSION).map_err(unusable)? {
            Some(stamp) => stamp,
            None => {
                let stamp = Stamp { cluster_id: None, quorum_id: None, node_id, storage_id: StorageId(Uuid::new_v4()) };
                write_versioned(&stamp_path, STAMP_VERSION, &stamp).map_err(unusable)?;
                stamp
            }
        };
        if stamp.node_id != node_id {
            return Err(DirectoryError::OtherNode { path: path.to_owned(), found: stamp.node_id, wanted: node_id });
        }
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

    /// The quorum whose decisions this directory has followed, once it has.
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
            write_versioned(&path.join(STAMP_FILE), STAMP_VERSION, &new)
                .map_err(|source| DirectoryError::Unusable { path, source })?;
            *self.stamp.lock().unwrap_or_else(PoisonError::into_inner) = new;
        }
        Ok(())
    }
}

/// Replaces a file so that a crash leaves either the old or the new contents, and a return means that the new ones
/// are on disk.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = File::create(&temporary)?;
    file.write_all(contents)?;
    file.sync_data()?;
    fs::rename(&temporary, path)?;
    sync_directory(path.parent().unwrap_or(Path::new(".")))
}

/// Makes the creation, renaming and removal of a directory's entries durable.
pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// `contents` as a JSON file that names its format version.
pub fn encode_versioned<T: Serialize>(version: u32, contents: &T) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { version, contents })?)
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
    let damaged = |error| io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {error}", path.display()));
    let file: Versioned<&serde_json::value::RawValue> = serde_json::from_slice(&bytes).map_err(damaged)?;
    if file.version != version {
        let message =
            format!("{} has format version {}, and this release reads {version}", path.display(), file.version);
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    serde_json::from_str(file.contents.get()).map(Some).map_err(damaged)
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    contents: T,
}
