//! What commands do with a controller's own directory, given its configuration.

use std::io;
use std::sync::Arc;

use futures_util::future::join_all;
use highwater_controller::{Recovery, RecoveryError, Sled, holds_store, write_initial_voters};
use highwater_env::directory::Owner;
use highwater_env::{Env, os};
use highwater_metadata::{Address, MetadataOffset, NodeId, StorageId, Voters};
use highwater_rpc::controller::v1::{DescribeVotersRequest, Identity};
use highwater_rpc::known_voters::describe_voters;
use tokio::runtime::Handle;

use crate::config::parse_voters;
use crate::directories::{Directories, DirectoriesError};
use crate::{Config, Problem};

#[derive(Debug, thiserror::Error)]
pub enum QuorumToolError {
    #[error("node {0} is not a controller; give the configuration of one")]
    NotAController(NodeId),
    #[error("node {0} has no data directory yet; start it first")]
    NeverStarted(NodeId),
    #[error("node {0} has no controller listener with a fixed port; add CONTROLLER://HOST:PORT to listeners")]
    NoListener(NodeId),
    #[error(
        "controller {0} at {1} is running. If a majority can be started, use `highwater controller remove`. Otherwise \
         stop every controller, and recover the one whose last entry is the latest"
    )]
    OtherVoterRuns(NodeId, Address),
    #[error(transparent)]
    Voters(#[from] Problem),
    #[error(transparent)]
    Directory(#[from] DirectoriesError),
    #[error(transparent)]
    Recovery(#[from] RecoveryError),
    #[error("cannot write to the data directory: {0}")]
    Write(#[from] io::Error),
}

/// What a store held before its recovery.
pub struct StoreSummary {
    pub voters: Vec<NodeId>,
    pub term: u64,
    pub position: MetadataOffset,
}

/// With whom a controller may form a cluster, as the options of `kafka-storage format` say.
pub enum InitialVoters {
    Standalone,
    /// Entries of the form `id@host:port`.
    Listed(Vec<String>),
    None,
}

/// Reads a stopped controller's store. With `apply`, it makes that controller the only voter.
pub async fn recover(config: &Config, apply: bool) -> Result<StoreSummary, QuorumToolError> {
    storage_id(config)?;
    let env = Env::new(os::host(), Handle::current());
    let directories = Directories::open(&env.host, config)?;
    let mut quorum = config.quorum();
    if quorum.voters.is_empty() && quorum.bootstrap_servers.is_empty() {
        quorum.voters.extend(config.advertised_controller().map(|address| (config.node_id, address.clone())));
    }
    let known = directories.known_voters(quorum);
    known.learn(highwater_controller::discovered_voters(&directories.controller));
    let engine = Arc::new(Sled { trial_program: std::env::current_exe().ok() });
    let recovery = Recovery::open(&env, engine, directories.controller.clone(), known).await?;
    let (term, position) = recovery.last_entry;
    let summary = StoreSummary { voters: recovery.voters.keys().copied().collect(), term, position };
    if !apply {
        recovery.close().await;
        return Ok(summary);
    }

    let others = recovery.others();
    let ask =
        |address| describe_voters(&env, address, &config.security.to_controllers, DescribeVotersRequest::default());
    let answers = join_all(others.values().map(ask)).await;
    let own = Identity::of(&directories.controller);
    // A controller with an empty store cannot go on with the old quorum.
    let running = others
        .iter()
        .zip(answers)
        .find(|(_, answer)| answer.as_ref().is_some_and(|it| it.identity.as_ref().is_none_or(|theirs| *theirs == own)));
    if let Some(((id, address), _)) = running {
        recovery.close().await;
        return Err(QuorumToolError::OtherVoterRuns(*id, address.clone()));
    }
    recovery.apply(&env).await?;
    Ok(summary)
}

/// Records with whom a new controller may form a cluster. This matters only if it has bootstrap servers to ask, and
/// no store yet.
pub fn format(config: &Config, initial: InitialVoters) -> Result<(), QuorumToolError> {
    if config.listeners.controller.is_none() || config.bootstrap_servers.is_empty() {
        return Ok(());
    }
    let voters = match initial {
        InitialVoters::Standalone => {
            let own = config.advertised_controller().ok_or(QuorumToolError::NoListener(config.node_id))?;
            Voters::from([(config.node_id, own.clone())])
        }
        InitialVoters::Listed(entries) => parse_voters("--initial-controllers", entries)?,
        InitialVoters::None => Voters::new(),
    };
    let directory = Directories::open(&os::host(), config)?.controller;
    if !holds_store(directory.fs(), directory.path())? {
        write_initial_voters(&directory, &voters)?;
    }
    Ok(())
}

/// Returns the id of a controller's directory. The controller may be running.
pub fn storage_id(config: &Config) -> Result<StorageId, QuorumToolError> {
    if config.listeners.controller.is_none() {
        return Err(QuorumToolError::NotAController(config.node_id));
    }
    let owner = config.metadata_directory.iter().chain([&config.directory]).find_map(|path| Owner::of(os::FS, path));
    Ok(owner.ok_or(QuorumToolError::NeverStarted(config.node_id))?.storage_id)
}
