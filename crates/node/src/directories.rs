//! The directories that a node locks: `log.dirs` for its broker, and `metadata.log.dir` for its controller.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_controller::{carry_store_over, holds_store};
use highwater_metadata::directory::{DataDirectory, DirectoryError};
use highwater_metadata::settings::keys;

use crate::Config;

/// They are one and the same unless the node has both roles and `metadata.log.dir` names another.
pub(crate) struct Directories {
    pub broker: Arc<DataDirectory>,
    pub controller: Arc<DataDirectory>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DirectoriesError {
    #[error(transparent)]
    Data(#[from] DirectoryError),
    #[error("{0} (this one is metadata.log.dir, which takes the place of log.dirs for the controller)")]
    Metadata(DirectoryError),
    #[error("cannot move the controller's store from log.dirs, {old}, to metadata.log.dir, {new}: {source}")]
    Move { old: PathBuf, new: PathBuf, source: io::Error },
}

impl Directories {
    pub fn open(config: &Config) -> Result<Self, DirectoriesError> {
        let path = config.metadata_directory.as_deref();
        let is_broker = !config.listeners.broker.is_empty();
        let data = if is_broker || path.is_none() { Some(open_one(config, &config.directory)?) } else { None };
        let path = path.unwrap_or(&config.directory);
        if let Some(data) = &data
            && is_same(data.path(), path)
        {
            return Ok(Self { broker: data.clone(), controller: data.clone() });
        }

        let controller = open_one(config, path).map_err(DirectoriesError::Metadata)?;
        let old = match &data {
            Some(data) => Some(data.clone()),
            None => open_former_directory(config, &controller)?,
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
        carry_store_over(old.as_deref().map(DataDirectory::path), controller.path())
            .map_err(|source| DirectoriesError::Move { old: config.directory.clone(), new: path.to_owned(), source })?;
        Ok(Self { broker: data.unwrap_or_else(|| controller.clone()), controller })
    }
}

fn open_one(config: &Config, path: &Path) -> Result<Arc<DataDirectory>, DirectoryError> {
    let directory = DataDirectory::open(path, config.node_id)?;
    if let Some(cluster_id) = config.settings.get(keys::CLUSTER_ID) {
        directory.join(&cluster_id)?;
    }
    Ok(Arc::new(directory))
}

/// The `log.dirs` of a node that is only a controller, if its store is still there. That is often the default, which
/// another node or cluster on the machine may have taken.
fn open_former_directory(
    config: &Config,
    current: &DataDirectory,
) -> Result<Option<Arc<DataDirectory>>, DirectoryError> {
    if !holds_store(&config.directory) || is_same(&config.directory, current.path()) {
        return Ok(None);
    }
    // Once this node has its store in the new place, whatever keeps it out of the old one does not matter.
    let is_settled = holds_store(current.path());
    match open_one(config, &config.directory) {
        Ok(old) if current.quorum_id().is_some_and(|own| old.quorum_id() != Some(own)) => Ok(None),
        Ok(old) => Ok(Some(old)),
        Err(error @ DirectoryError::Unusable { .. }) if !is_settled => Err(error),
        Err(error) => {
            if !is_settled {
                tracing::info!("the controller's store in log.dirs is not this node's, and is left alone: {error}");
            }
            Ok(None)
        }
    }
}

fn is_same(one: &Path, other: &Path) -> bool {
    one == other || matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}
