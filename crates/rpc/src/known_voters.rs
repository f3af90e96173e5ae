//! The voters as this node knows them, and the address at which it dials each.
//!
//! The configuration gives only a first guess. A node replaces that with each newer committed set that it hears of, and
//! keeps the latest on disk, so that it finds the quorum after all the voters in its configuration are gone. The set
//! only says whom to ask. Who votes is decided by the Raft log.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_env::versioned::{read_versioned, write_versioned};
use highwater_metadata::{Address, Json, NodeId, VoterSet, VoterSetVersion, Voters};
use highwater_security::Credentials;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::channel;
use crate::controller::v1::discovery_client::DiscoveryClient;
use crate::controller::v1::{DescribeVotersRequest, DescribeVotersResponse, Identity};

/// The file is written only once the voters have been changed.
const FILE: &str = "quorum.json";
const FILE_VERSION: u32 = 1;
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// What a node's configuration says about the quorum.
#[derive(Clone, Debug, Default)]
pub struct QuorumConfig {
    pub voters: Voters,
    pub bootstrap_servers: Vec<Address>,
    /// The addresses of controllers that need not be voters.
    pub addresses: Voters,
    /// The address at which other machines reach this node's controller.
    pub advertised: Option<Address>,
    /// Whether this node's controller has no configured listener, so that only its own broker can find it.
    pub is_private: bool,
}

/// The roles of a node share one of these.
pub struct KnownVoters {
    pub config: QuorumConfig,
    /// Each holds a copy, so that the set outlives the loss of one disk.
    directories: Vec<Arc<DataDirectory>>,
    set: watch::Sender<Arc<VoterSet>>,
    /// The version in the files. The lock is held while they are written.
    saved: Mutex<Option<VoterSetVersion>>,
}

impl KnownVoters {
    /// Starts from the stored set, or else from the configured voters. This blocks.
    pub fn open(config: QuorumConfig, directories: Vec<Arc<DataDirectory>>) -> Arc<Self> {
        let joined = directories.iter().filter(|directory| directory.quorum_id().is_some());
        let stored = joined.filter_map(|directory| {
            read_versioned::<VoterSet>(directory.fs(), &directory.path().join(FILE), FILE_VERSION)
                .inspect_err(|error| tracing::warn!("going on without {FILE}: {error}"))
                .ok()?
        });
        let set = stored.max_by_key(|set| set.version);
        let set = set.unwrap_or_else(|| VoterSet { version: None, voters: config.voters.clone() });
        Arc::new(Self { config, directories, set: watch::Sender::new(Arc::new(set)), saved: Mutex::default() })
    }

    pub fn get(&self) -> Arc<VoterSet> {
        self.set.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<VoterSet>> {
        self.set.subscribe()
    }

    /// Returns the address that this node's configuration gives for a controller. It wins over any other.
    pub fn configured_address(&self, id: NodeId) -> Option<Address> {
        self.config.addresses.get(&id).or_else(|| self.config.voters.get(&id)).cloned()
    }

    pub fn address(&self, id: NodeId) -> Option<Address> {
        self.configured_address(id).or_else(|| self.set.borrow().voters.get(&id).cloned())
    }

    /// Adopts a set of this node's cluster, if it is newer.
    pub fn learn(&self, mut set: VoterSet) {
        self.set.send_if_modified(|known| {
            if set.voters.is_empty() || (set.version <= known.version && !known.voters.is_empty()) {
                return false;
            }
            for (id, address) in &mut set.voters {
                // A controller may know itself only by an address that means nothing on another machine.
                let earlier = known.voters.get(id).filter(|earlier| address.is_loopback() && !earlier.is_loopback());
                if let Some(earlier) = earlier {
                    address.clone_from(earlier);
                }
            }
            *known = Arc::new(set);
            true
        });
    }

    /// Adopts the set that a controller has told, if that is newer and the controller may be of this node's cluster.
    pub fn learn_from(&self, teller: Option<&Identity>, encoded: Option<&Bytes>) {
        let is_ours = teller.is_some_and(|teller| !teller.quorum_id.is_empty() && !self.is_foreign(teller));
        if let Some(Ok(set)) = encoded.filter(|_| is_ours).map(|json| VoterSet::from_json(json)) {
            self.learn(set);
        }
    }

    /// Returns whether a controller is known to be of another cluster than this node.
    pub fn is_foreign(&self, controller: &Identity) -> bool {
        self.directories.iter().any(|directory| controller.contradicts(&Identity::of(directory)))
    }

    /// Asks every controller that this node has heard of, once, and adopts the newest set.
    pub async fn refresh(&self, env: &Env, credentials: &Credentials, request: &DescribeVotersRequest) {
        let set = self.get();
        let known = set.voters.keys().chain(self.config.voters.keys()).filter_map(|id| self.address(*id));
        let mut addresses = Vec::new();
        for address in known.chain(self.config.bootstrap_servers.iter().cloned()) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        let questions = addresses.iter().map(|address| describe_voters(env, address, credentials, request.clone()));
        let mut answers = FuturesUnordered::from_iter(questions);
        while let Some(answer) = answers.next().await {
            if let Some(answer) = answer {
                self.learn_from(answer.identity.as_ref(), answer.voter_set.as_ref());
            }
        }
    }

    /// Keeps the files up to date, without end. A full disk only delays the write.
    pub async fn keep_saved(self: Arc<Self>, env: Env) {
        let mut sets = self.subscribe();
        loop {
            let is_changed = sets.borrow_and_update().is_changed();
            let saver = self.clone();
            if is_changed && let Err(error) = env.blocking(move || saver.save()).await {
                tracing::debug!("cannot write {FILE}: {error}");
                sleep(SAVE_RETRY_PAUSE).await;
            } else {
                _ = sets.changed().await;
            }
        }
    }

    /// Writes the files, unless they are up to date. This blocks.
    pub fn save(&self) -> std::io::Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        let set = self.get();
        if set.version > *saved {
            for directory in &self.directories {
                write_versioned(directory.fs(), &directory.path().join(FILE), FILE_VERSION, &*set)?;
            }
            *saved = set.version;
        }
        Ok(())
    }
}

/// Asks the controller at `address` for the voters. Returns `None` if it does not answer in time.
pub async fn describe_voters(
    env: &Env,
    address: &Address,
    credentials: &Credentials,
    request: DescribeVotersRequest,
) -> Option<DescribeVotersResponse> {
    let question = async {
        let mut client = DiscoveryClient::new(channel::connect(&env.host, address, credentials).await.ok()?);
        Some(client.describe_voters(request).await.ok()?.into_inner())
    };
    timeout(ANSWER_TIMEOUT, question).await.ok()?
}
