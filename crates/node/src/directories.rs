//! The directories that a node locks: `log.dirs` for its broker, and `metadata.log.dir` for its controller.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use highwater_controller::{carry_store_over, holds_store, store_folder};
use highwater_env::Host;
use highwater_env::directory::{DataDirectory, DirectoryError, Owner};
use highwater_env::fs::Fs;
use highwater_metadata::settings::keys;
use highwater_rpc::known_voters::{KnownVoters, QuorumConfig};

use crate::Config;

/// A node's directories. They are the same unless the node has both roles and `metadata.log.dir` differs.
pub(crate) struct Directories {
    pub broker: Arc<DataDirectory>,
    pub controller: Arc<DataDirectory>,
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoriesError {
    #[error(transparent)]
    Data(DirectoryError),
    #[error(
        "cannot use the data directory {path} as user {user}: {source}; make it writable with `chown -R {user}` (for a \
         container, on the host's folder that is mounted there, or mount a named volume instead), or set log.dirs to \
         another"
    )]
    NotWritable { path: PathBuf, user: u32, source: io::Error },
    #[error("{0} (this one is metadata.log.dir, which takes the place of log.dirs for the controller)")]
    Metadata(DirectoryError),
    #[error(
        "log.dirs holds a controller's store that may be this node's, so the node does not start without it: {0} (if \
         the store is another node's, set log.dirs to another directory)"
    )]
    Former(DirectoryError),
    #[error("{setting} is inside {store}, the folder of the controller's store; set it to a directory outside of that")]
    InsideStore { setting: &'static str, store: PathBuf },
    #[error("cannot move the controller's store from log.dirs, {old}, to metadata.log.dir, {new}: {source}")]
    Move { old: PathBuf, new: PathBuf, source: io::Error },
}

impl From<DirectoryError> for DirectoriesError {
    fn from(error: DirectoryError) -> Self {
        match error {
            DirectoryError::Unusable { path, source } if source.kind() == io::ErrorKind::PermissionDenied => {
                Self::NotWritable { path, user: rustix::process::geteuid().as_raw(), source }
            }
            other => Self::Data(other),
        }
    }
}

impl Directories {
    /// Returns the voters that the directories remember, or else those of the configuration.
    pub fn known_voters(&self, config: QuorumConfig) -> Arc<KnownVoters> {
        let mut directories = vec![self.controller.clone(), self.broker.clone()];
        directories.dedup_by(|one, other| Arc::ptr_eq(one, other));
        KnownVoters::open(config, directories)
    }

    pub fn open(host: &Arc<Host>, config: &Config) -> Result<Self, DirectoriesError> {
        let fs = &*host.fs;
        let is_broker = !config.listeners.broker.is_empty();
        let path = metadata_directory(fs, config, is_broker)?;
        let data = if is_broker || path.is_none() { Some(open_one(host, config, &config.directory)?) } else { None };
        let path = path.unwrap_or(&config.directory);
        if let Some(data) = &data
            && is_same(fs, data.path(), path)
        {
            return Ok(Self { broker: data.clone(), controller: data.clone() });
        }

        let controller = open_one(host, config, path).map_err(DirectoriesError::Metadata)?;
        let old = match &data {
            Some(data) => Some(data.clone()),
            None => open_former_directory(config, &controller).map_err(DirectoriesError::Former)?,
        };
        // A controller whose own directory is new must know that its node belongs to a cluster.
        if let Some(old) = &old
            && let Some(cluster_id) = old.cluster_id()
        {
            let joined = match old.quorum_id() {
                Some(quorum_id) => controller.join_quorum(&cluster_id, &quorum_id),
                None => controller.join(&cluster_id),
            };
            joined.map_err(DirectoriesError::Metadata)?;
        }
        carry_store_over(fs, old.as_deref().map(DataDirectory::path), controller.path())
            .map_err(|source| DirectoriesError::Move { old: config.directory.clone(), new: path.to_owned(), source })?;
        Ok(Self { broker: data.unwrap_or_else(|| controller.clone()), controller })
    }
}

/// `metadata.log.dir`, unless that names the very folder which the store has in `log.dirs`. The store then stays there.
fn metadata_directory<'a>(
    fs: &dyn Fs,
    config: &'a Config,
    is_broker: bool,
) -> Result<Option<&'a Path>, DirectoriesError> {
    let Some(path) = config.metadata_directory.as_deref() else { return Ok(None) };
    let old_store = store_folder(&config.directory);
    if is_same(fs, path, &old_store) {
        return Ok(None);
    }
    if resolve(fs, path).starts_with(resolve(fs, &old_store)) {
        return Err(DirectoriesError::InsideStore { setting: keys::METADATA_LOG_DIR.name(), store: old_store });
    }
    let new_store = store_folder(path);
    let is_in_use = is_broker || holds_store(fs, &config.directory).unwrap_or(true);
    if is_in_use && resolve(fs, &config.directory).starts_with(resolve(fs, &new_store)) {
        return Err(DirectoriesError::InsideStore { setting: "log.dirs", store: new_store });
    }
    Ok(Some(path))
}

fn open_one(host: &Arc<Host>, config: &Config, path: &Path) -> Result<Arc<DataDirectory>, DirectoryError> {
    let directory = DataDirectory::open(host.clone(), path, config.node_id)?;
    if let Some(cluster_id) = config.settings.get(keys::CLUSTER_ID) {
        directory.join(&cluster_id)?;
    }
    Ok(Arc::new(directory))
}

/// Returns the `log.dirs` of a node that is only a controller, if its store is still there. That is often the default,
/// which another node or cluster on the machine may have taken.
fn open_former_directory(
    config: &Config,
    current: &DataDirectory,
) -> Result<Option<Arc<DataDirectory>>, DirectoryError> {
    let fs = current.fs();
    let path = &config.directory;
    let may_hold_store = match holds_store(fs, path) {
        Ok(holds) => holds,
        // Once the node has its store in the new place, it need not be able to look into the old one.
        Err(_) if holds_store(fs, current.path()).unwrap_or(false) => false,
        Err(error) => error.kind() != io::ErrorKind::NotADirectory,
    };
    if !may_hold_store || is_same(fs, path, current.path()) {
        return Ok(None);
    }
    if Owner::of(fs, path).is_some_and(|owner| is_stranger(owner, current)) {
        tracing::info!("the controller's store in {} is another node's, and is left alone", path.display());
        return Ok(None);
    }
    open_one(current.host(), config, path).map(Some)
}

fn is_stranger(owner: Owner, current: &DataDirectory) -> bool {
    let differ = |one: Option<String>, other: Option<String>| one.zip(other).is_some_and(|(one, other)| one != other);
    owner.node_id != current.node_id()
        || differ(owner.cluster_id, current.cluster_id())
        || differ(owner.quorum_id, current.quorum_id())
}

fn is_same(fs: &dyn Fs, one: &Path, other: &Path) -> bool {
    resolve(fs, one) == resolve(fs, other)
}

/// Returns the absolute path without links and dots. Its end need not exist yet.
fn resolve(fs: &dyn Fs, path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path).as_deref().unwrap_or(path).components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = fs.canonicalize(&resolved).unwrap_or(resolved);
        }
    }
    resolved
}
