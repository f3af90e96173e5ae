//! A node's data directory: its lock, its `node.json` (Kafka's `meta.properties`), and atomic writes of small files.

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

/// The mode of a directory that the node creates. Other users are kept out, because reading the files bypasses
/// authentication and ACLs.
const DIRECTORY_MODE: u32 = 0o750;
const LOCK_FILE: &str = ".lock";
const NODE_FILE: &str = "node.json";
/// The copy is written second, so it is never newer than [`NODE_FILE`].
const NODE_COPY_FILE: &str = "node.copy.json";
const NODE_FILE_VERSION: u32 = 1;
/// The file holds the quorum id, which only the nodes may know.
const NODE_FILE_MODE: u32 = 0o600;
/// Any of these shows that a node has used the directory, and so does a folder that holds [`TOPIC_FILE`].
const SIGNS_OF_USE: [&str; 5] =
    ["controller/log", "controller/snapshot", "high-watermarks.json", "clean-stop.json", "applied-metadata.json"];
const TOPIC_FILE: &str = "topic.json";
/// The only format version that was ever written without a checksum.
const UNCHECKED_VERSION: u32 = 1;
/// Apache Kafka's counterpart of `node.json`.
const KAFKA_META_FILE: &str = "meta.properties";

/// A data directory that this process has locked, and that belongs to this node.
#[derive(Debug)]
pub struct DataDirectory {
    path: PathBuf,
    node_id: NodeId,
    storage_id: StorageId,
    properties: Mutex<MetaProperties>,
    /// This is held while `node.json` is written, so that readers of its contents need not wait for the disk.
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
         {NODE_COPY_FILE}; restore either file, or empty the directory. If the data is this node's, you can instead \
         have it count as new storage by writing this to {NODE_FILE}: {replacement}"
    )]
    NodeFileLost { path: PathBuf, cause: String, replacement: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct MetaProperties {
    cluster_id: Option<String>,
    quorum_id: Option<String>,
    node_id: NodeId,
    storage_id: StorageId,
}

/// The node and the cluster that a directory belongs to, according to its `node.json`.
#[derive(Debug)]
pub struct Owner {
    pub node_id: NodeId,
    pub cluster_id: Option<String>,
    pub quorum_id: Option<String>,
}

impl Owner {
    /// Reads `node.json` without locking or writing anything. Returns `None` if neither copy can be read.
    pub fn of(directory: &Path) -> Option<Self> {
        let read = |name| read_versioned::<MetaProperties>(&directory.join(name), NODE_FILE_VERSION).ok().flatten();
        let MetaProperties { node_id, cluster_id, quorum_id, .. } = read(NODE_FILE).or_else(|| read(NODE_COPY_FILE))?;
        Some(Self { node_id, cluster_id, quorum_id })
    }
}

impl DataDirectory {
    /// Locks `path`. A new directory is created and gets a `node.json`.
    pub fn open(path: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let unusable = |source| DirectoryError::Unusable { path: path.to_owned(), source };
        if path.join(KAFKA_META_FILE).exists() {
            return Err(DirectoryError::Kafka(path.to_owned()));
        }
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(unusable)?;
        DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path).map_err(unusable)?;
        let lock = File::create(path.join(LOCK_FILE)).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => DirectoryError::Locked(path.to_owned()),
            TryLockError::Error(source) => unusable(source),
        })?;
        let properties = MetaProperties::read_or_create(path, node_id)?;
        if properties.node_id != node_id {
            return Err(DirectoryError::OtherNode {
                path: path.to_owned(),
                found: properties.node_id,
                wanted: node_id,
            });
        }
        properties.repair_copies(path);
        let storage_id = properties.storage_id;
        let properties = Mutex::new(properties);
        Ok(Self { path: path.to_owned(), node_id, storage_id, properties, writing: Mutex::new(()), _lock: lock })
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

    /// Returns the cluster that this directory belongs to, once it has joined one.
    pub fn cluster_id(&self) -> Option<String> {
        self.properties().cluster_id
    }

    /// Returns the id of the quorum that this directory has joined, if any. The id is random and never sent to clients,
    /// so it also serves as a secret that all nodes share.
    pub fn quorum_id(&self) -> Option<String> {
        self.properties().quorum_id
    }

    /// Records the cluster id, and fails if the directory belongs to another cluster.
    pub fn join(&self, cluster_id: &str) -> Result<(), DirectoryError> {
        self.store_identity(cluster_id, None)
    }

    /// Records the cluster id and the quorum id. A quorum that is formed again gets a new id, even under the same
    /// cluster id.
    pub fn join_quorum(&self, cluster_id: &str, quorum_id: &str) -> Result<(), DirectoryError> {
        self.store_identity(cluster_id, Some(quorum_id))
    }

    fn properties(&self) -> MetaProperties {
        self.properties.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn store_identity(&self, cluster_id: &str, quorum_id: Option<&str>) -> Result<(), DirectoryError> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let old = self.properties();
        let path = self.path.clone();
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
            *self.properties.lock().unwrap_or_else(PoisonError::into_inner) = new;
        }
        Ok(())
    }
}

impl MetaProperties {
    fn read_or_create(directory: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let unusable = |source| DirectoryError::Unusable { path: directory.to_owned(), source };
        let [first, second] = [NODE_FILE, NODE_COPY_FILE].map(|name| directory.join(name));
        let problem = |path: &Path, read: &io::Result<Option<Self>>| match read {
            Ok(_) => format!("{} is missing", path.display()),
            Err(error) => error.to_string(),
        };
        match [&first, &second].map(|path| read_versioned::<Self>(path, NODE_FILE_VERSION)) {
            [Err(error), _] if error.kind() == io::ErrorKind::Unsupported => Err(unusable(error)),
            [Ok(Some(properties)), copy] => {
                if copy.is_err() {
                    warn!("{}; restoring it from {NODE_FILE}", problem(&second, &copy));
                }
                Ok(properties)
            }
            [original, Ok(Some(properties))] => {
                warn!("{}; restoring it from {NODE_COPY_FILE}", problem(&first, &original));
                Ok(properties)
            }
            [Err(error), _] | [_, Err(error)] if error.kind() != io::ErrorKind::InvalidData => Err(unusable(error)),
            [original, copy] => {
                let properties =
                    Self { cluster_id: None, quorum_id: None, node_id, storage_id: StorageId(Uuid::new_v4()) };
                if original.is_err() || copy.is_err() || has_been_used(directory).map_err(unusable)? {
                    let replacement = encode_versioned(NODE_FILE_VERSION, &properties).map_err(unusable)?;
                    return Err(DirectoryError::NodeFileLost {
                        path: directory.to_owned(),
                        cause: problem(&first, &original),
                        replacement: String::from_utf8_lossy(&replacement).into_owned(),
                    });
                }
                properties.write(directory).map_err(unusable)?;
                Ok(properties)
            }
        }
    }

    /// Writes both copies, and succeeds if the first one is on disk.
    fn write(&self, directory: &Path) -> io::Result<()> {
        self.write_copy(&directory.join(NODE_FILE))?;
        self.repair_copies(directory);
        Ok(())
    }

    /// Rewrites each copy that differs. One valid copy is enough to run, so an error such as a full disk is only
    /// logged.
    fn repair_copies(&self, directory: &Path) {
        for path in [NODE_FILE, NODE_COPY_FILE].map(|name| directory.join(name)) {
            if let Err(error) = self.write_copy(&path) {
                warn!("cannot write {}: {error}; the next start tries again", path.display());
            }
        }
    }

    fn write_copy(&self, path: &Path) -> io::Result<()> {
        let contents = encode_versioned(NODE_FILE_VERSION, self)?;
        if fs::read(path).is_ok_and(|found| found == contents) {
            return Ok(());
        }
        replace_file_with_mode(path, &contents, NODE_FILE_MODE)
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

/// Replaces a file atomically and durably. A crash leaves either the old or the new contents.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace_file_with_mode(path, contents, 0o666)
}

fn replace_file_with_mode(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
    if let Err(error) = file.write_all(contents).and_then(|()| file.sync_data()) {
        // On a full disk, the partial file would use up the last free space.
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

/// Encodes `contents` as a JSON file with a format version, and a checksum of both.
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

/// The envelope of every format version. An unknown field counts as damage, because it may be the checksum with a
/// corrupted name.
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
