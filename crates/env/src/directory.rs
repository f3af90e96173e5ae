//! A node's data directory: its lock, and its `node.json` (Kafka's `meta.properties`).

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_metadata::{NodeId, StorageId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::Host;
use crate::fs::{DEFAULT_DIRECTORY_MODE, File, Fs, OpenOptions};
use crate::versioned::{encode_versioned, read_versioned};

/// The mode of a directory that the node creates. Other users are kept out, because reading the files bypasses
/// authentication and ACLs.
const DIRECTORY_MODE: u32 = 0o750;
const LOCK_FILE: &str = ".lock";
pub const NODE_FILE: &str = "node.json";
/// The copy is written second, so it is never newer than [`NODE_FILE`].
pub const NODE_COPY_FILE: &str = "node.copy.json";
const NODE_FILE_VERSION: u32 = 1;
/// The file holds the quorum id, which only the nodes may know.
const NODE_FILE_MODE: u32 = 0o600;
/// Any of these shows that a node has used the directory, and so does a folder that holds [`TOPIC_FILE`].
const SIGNS_OF_USE: [&str; 5] =
    ["controller/log", "controller/snapshot", "high-watermarks.json", "clean-stop.json", "applied-metadata.json"];
pub const TOPIC_FILE: &str = "topic.json";
/// Apache Kafka's counterpart of `node.json`.
const KAFKA_META_FILE: &str = "meta.properties";
/// Apache Kafka creates this in each of its `log.dirs` when it starts.
const KAFKA_CHECKPOINT_FILE: &str = "recovery-point-offset-checkpoint";
/// The first line of `meta.properties` if it is ours.
const OWN_META_FILE_HEADING: &str = "# Written by Highwater, only for Kafka's tools to read.\n";

/// A data directory that this process has locked, and that belongs to this node.
#[derive(Debug)]
pub struct DataDirectory {
    host: Arc<Host>,
    path: PathBuf,
    node_id: NodeId,
    storage_id: StorageId,
    properties: Mutex<MetaProperties>,
    /// This is held while `node.json` is written, so that readers of its contents need not wait for the disk.
    writing: Mutex<()>,
    _lock: Arc<dyn File>,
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
    pub storage_id: StorageId,
    pub cluster_id: Option<String>,
    pub quorum_id: Option<String>,
}

impl Owner {
    /// Reads `node.json` without locking or writing anything. Returns `None` if neither copy can be read.
    pub fn of(fs: &dyn Fs, directory: &Path) -> Option<Self> {
        let read = |name| read_versioned::<MetaProperties>(fs, &directory.join(name), NODE_FILE_VERSION).ok().flatten();
        let MetaProperties { node_id, cluster_id, quorum_id, storage_id } =
            read(NODE_FILE).or_else(|| read(NODE_COPY_FILE))?;
        Some(Self { node_id, storage_id, cluster_id, quorum_id })
    }
}

impl DataDirectory {
    /// Locks `path`. A new directory is created and gets a `node.json`.
    pub fn open(host: Arc<Host>, path: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let fs = &*host.fs;
        let unusable = |source| DirectoryError::Unusable { path: path.to_owned(), source };
        let meta_file = path.join(KAFKA_META_FILE);
        let is_own = || fs.read(&meta_file).is_ok_and(|text| text.starts_with(OWN_META_FILE_HEADING.as_bytes()));
        // In a directory of ours that Kafka has never run in, a file without the heading is only damaged.
        let may_be_kafkas = || !fs.exists(&path.join(NODE_FILE)) || fs.exists(&path.join(KAFKA_CHECKPOINT_FILE));
        if fs.exists(&meta_file) && !is_own() && may_be_kafkas() {
            return Err(DirectoryError::Kafka(path.to_owned()));
        }
        path.parent().map_or(Ok(()), |parent| fs.create_dir_all(parent, DEFAULT_DIRECTORY_MODE)).map_err(unusable)?;
        fs.create_dir_all(path, DIRECTORY_MODE).map_err(unusable)?;
        let lock = fs.open(&path.join(LOCK_FILE), OpenOptions::TRUNCATE).map_err(unusable)?;
        if !lock.try_lock().map_err(unusable)? {
            return Err(DirectoryError::Locked(path.to_owned()));
        }
        let properties = MetaProperties::read_or_create(&host, path, node_id)?;
        if properties.node_id != node_id {
            return Err(DirectoryError::OtherNode {
                path: path.to_owned(),
                found: properties.node_id,
                wanted: node_id,
            });
        }
        properties.repair_copies(fs, path);
        let storage_id = properties.storage_id;
        let properties = Mutex::new(properties);
        Ok(Self { host, path: path.to_owned(), node_id, storage_id, properties, writing: Mutex::new(()), _lock: lock })
    }

    /// Returns the machine that the directory is on.
    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub fn fs(&self) -> &dyn Fs {
        &*self.host.fs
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

    /// Writes the file from which `kafka-metadata-quorum add-controller` takes the directory's id.
    pub fn write_kafka_meta_file(&self) -> io::Result<()> {
        let cluster_id = self.cluster_id().unwrap_or_default();
        let text = format!(
            "{OWN_META_FILE_HEADING}version=1\ncluster.id={}\nnode.id={}\ndirectory.id={}\n",
            cluster_id.escape_default(),
            self.node_id,
            self.storage_id.to_base64()
        );
        self.fs().replace_file(&self.path.join(KAFKA_META_FILE), text.as_bytes())
    }

    fn properties(&self) -> MetaProperties {
        self.properties.lock().clone()
    }

    fn store_identity(&self, cluster_id: &str, quorum_id: Option<&str>) -> Result<(), DirectoryError> {
        let _writing = self.writing.lock();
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
            new.write(self.fs(), &path).map_err(|source| DirectoryError::Unusable { path, source })?;
            *self.properties.lock() = new;
        }
        Ok(())
    }
}

impl MetaProperties {
    fn read_or_create(host: &Host, directory: &Path, node_id: NodeId) -> Result<Self, DirectoryError> {
        let fs = &*host.fs;
        let unusable = |source| DirectoryError::Unusable { path: directory.to_owned(), source };
        let [first, second] = [NODE_FILE, NODE_COPY_FILE].map(|name| directory.join(name));
        let problem = |path: &Path, read: &io::Result<Option<Self>>| match read {
            Ok(_) => format!("{} is missing", path.display()),
            Err(error) => error.to_string(),
        };
        match [&first, &second].map(|path| read_versioned::<Self>(fs, path, NODE_FILE_VERSION)) {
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
                    Self { cluster_id: None, quorum_id: None, node_id, storage_id: StorageId(host.random.uuid()) };
                if original.is_err() || copy.is_err() || has_been_used(fs, directory).map_err(unusable)? {
                    let replacement = encode_versioned(NODE_FILE_VERSION, &properties).map_err(unusable)?;
                    return Err(DirectoryError::NodeFileLost {
                        path: directory.to_owned(),
                        cause: problem(&first, &original),
                        replacement: String::from_utf8_lossy(&replacement).into_owned(),
                    });
                }
                properties.write(fs, directory).map_err(unusable)?;
                Ok(properties)
            }
        }
    }

    /// Writes both copies, and succeeds if the first one is on disk.
    fn write(&self, fs: &dyn Fs, directory: &Path) -> io::Result<()> {
        self.write_copy(fs, &directory.join(NODE_FILE))?;
        self.repair_copies(fs, directory);
        Ok(())
    }

    /// Rewrites each copy that differs. One valid copy is enough to run, so an error such as a full disk is only
    /// logged.
    fn repair_copies(&self, fs: &dyn Fs, directory: &Path) {
        for path in [NODE_FILE, NODE_COPY_FILE].map(|name| directory.join(name)) {
            if let Err(error) = self.write_copy(fs, &path) {
                warn!("cannot write {}: {error}; the next start tries again", path.display());
            }
        }
    }

    fn write_copy(&self, fs: &dyn Fs, path: &Path) -> io::Result<()> {
        let contents = encode_versioned(NODE_FILE_VERSION, self)?;
        if fs.read(path).is_ok_and(|found| found == contents) {
            return Ok(());
        }
        fs.replace_file_with_mode(path, &contents, NODE_FILE_MODE)
    }
}

fn has_been_used(fs: &dyn Fs, directory: &Path) -> io::Result<bool> {
    let topic_files = fs.read_dir(directory)?.into_iter().map(|entry| Path::new(&entry.name).join(TOPIC_FILE));
    Ok(topic_files.chain(SIGNS_OF_USE.map(PathBuf::from)).any(|name| fs.exists(&directory.join(name))))
}
