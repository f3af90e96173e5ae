//! The directory of a cluster, with a folder for each node.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::node_ids::NodeIds;
use crate::{Error, Role};

const LOCK_FILE: &str = ".cluster.lock";
/// Marks a node's folder as the lab's, which may then overwrite and delete what is in it.
const MARK_FILE: &str = "lab-node.v1";
/// The ids of the nodes, as a JSON list. It exists once a node has been added or removed.
const NODES_FILE: &str = "lab-nodes.v1.json";
/// The files that earlier releases, which wrote no mark, left in each node's folder.
const UNMARKED_NODE_FILES: [&str; 2] = ["server.properties", "output.log"];

#[derive(Debug)]
pub(crate) struct ClusterDir {
    pub path: PathBuf,
    lock: File,
    _temporary: Option<TempDir>,
}

impl ClusterDir {
    /// Locks `path`, or else a temporary directory that is deleted on drop. This changes nothing if one of the nodes'
    /// folders is not the lab's.
    pub fn open(path: Option<&Path>, nodes: &NodeIds) -> Result<Self, Error> {
        let (path, temporary) = match path {
            Some(path) => (path.to_owned(), None),
            None => {
                let made = TempDir::with_prefix("highwater-").map_err(Error::io("create a temporary directory"))?;
                (made.path().to_owned(), Some(made))
            }
        };
        nodes.iter().try_for_each(|(role, id)| check_folder(&path, &node_folder(&path, role, id)))?;
        let unusable = || Error::io(format!("use the data directory {}", path.display()));
        let lock = fs::create_dir_all(&path).and_then(|()| File::create(path.join(LOCK_FILE))).map_err(unusable())?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.canonicalize().map_err(unusable())?, lock, _temporary: temporary }),
            Err(TryLockError::WouldBlock) => Err(Error::DirectoryInUse(path)),
            Err(TryLockError::Error(source)) => Err(unusable()(source)),
        }
    }

    pub fn folder(&self, role: Role, id: i32) -> PathBuf {
        node_folder(&self.path, role, id)
    }

    /// Refuses a node's folder that is not the lab's.
    pub fn check(&self, role: Role, id: i32) -> Result<(), Error> {
        check_folder(&self.path, &self.folder(role, id))
    }

    /// Returns the nodes that were last given to [`Self::record_nodes`]. Their folders are checked.
    pub fn recorded_nodes(&self) -> Result<Option<NodeIds>, Error> {
        let path = self.path.join(NODES_FILE);
        let read = || Ok(serde_json::from_slice::<NodeIds>(&fs::read(&path)?)?);
        let Some(ids) = path.exists().then(read).transpose().map_err(Error::io(format!("read {}", path.display())))?
        else {
            return Ok(None);
        };
        ids.iter().try_for_each(|(role, id)| self.check(role, id))?;
        Ok(Some(ids))
    }

    pub fn record_nodes(&self, ids: &NodeIds) -> Result<(), Error> {
        let path = self.path.join(NODES_FILE);
        let text = serde_json::to_string(ids).expect("numbers are valid JSON");
        replace_file(&path, &text).map_err(Error::io(format!("write {}", path.display())))
    }

    /// Deletes the folder of a node that has been claimed.
    pub fn delete(&self, role: Role, id: i32) -> Result<(), Error> {
        let folder = self.folder(role, id);
        fs::remove_dir_all(&folder).map_err(Error::io(format!("delete {}", folder.display())))
    }

    /// Makes the folder of a node, which has been checked, and marks it.
    pub fn claim(&self, role: Role, id: i32) -> Result<(), Error> {
        let folder = self.folder(role, id);
        let marked = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(MARK_FILE), ""));
        marked.map_err(Error::io(format!("write to {}", folder.display())))
    }
}

/// Replaces a file, so that a reader finds either its old or its new text.
pub(crate) fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    fs::write(&temporary, text)?;
    fs::rename(&temporary, path)
}

fn node_folder(cluster_dir: &Path, role: Role, id: i32) -> PathBuf {
    cluster_dir.join(format!("{role}-{id}"))
}

fn check_folder(cluster_dir: &Path, folder: &Path) -> Result<(), Error> {
    let is_unused = match fs::read_dir(folder) {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        Err(error) => return Err(Error::io(format!("use {}", folder.display()))(error)),
    };
    let predates_marks =
        cluster_dir.join(LOCK_FILE).exists() && UNMARKED_NODE_FILES.iter().all(|name| folder.join(name).exists());
    if is_unused || folder.join(MARK_FILE).exists() || predates_marks {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{} was not made by a local cluster, and is left untouched; move it, or choose another data directory",
        folder.display()
    )))
}

impl Drop for ClusterDir {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread is starting shares the file.
        let _ = self.lock.unlock();
    }
}
