//! A broker's client for the controller quorum: registration, heartbeats, requests and committed metadata images.
//!
//! The link sends heartbeats to every voter (`heartbeat`), and so learns at once which of them is active. It fetches
//! the metadata log from that voter (`metadata_fetcher`), checks that the log was not rolled back (`rollback`), and
//! sends requests there (`request`). It follows changes of the voters (`voters`).

mod contacts;
mod heartbeat;
mod metadata_fetcher;
mod request;
mod rollback;
mod voter_reports;
mod voters;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use highwater_env::Env;
use highwater_env::directory::{DataDirectory, DirectoryError};
use highwater_metadata::protocol::{QuorumStatus, RegistrationRequest, Reply, Request, RequestError, RequestErrorKind};
use highwater_metadata::{
    Address, BrokerEpoch, BrokerHealth, BrokerState, MetadataImage, MetadataOffset, NodeId, Suspicions,
};
use highwater_security::Credentials;
use tokio::runtime::Handle;
use tokio::sync::{SetOnce, watch};
use tokio::time::sleep;
use tokio_util::sync::DropGuard;

use self::contacts::Contacts;
use self::rollback::RollbackDetector;
use crate::channel::Channel;
use crate::controller::v1::Identity;
use crate::controller::v1::controller_client::ControllerClient;
use crate::known_voters::KnownVoters;

pub struct LinkConfig {
    pub voters: Arc<KnownVoters>,
    pub credentials: Credentials,
    pub registration: RegistrationRequest,
    pub heartbeat_interval: Duration,
    /// The link runs on this directory's host.
    pub directory: Arc<DataDirectory>,
}

/// A handle to the link. The link closes when the last clone is dropped.
#[derive(Clone)]
pub struct ControllerLink {
    link: Arc<Link>,
    _close: Arc<DropGuard>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ControllerResponse {
    pub reply: Reply,
    /// An image at this position or later shows the request's effect.
    pub position: MetadataOffset,
    /// Whether an earlier attempt may have been applied, in which case this is the reply to a duplicate.
    pub repeated: bool,
}

/// A fatal error, after which the broker must stop.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// The controllers belong to another cluster, or the cluster's identity cannot be stored.
    #[error(transparent)]
    Directory(Arc<DirectoryError>),
    /// The registration was refused, for example because another process runs with this id.
    #[error("the controller refuses this broker: {0}")]
    Refused(RequestError),
    #[error("another process has registered as broker {0}; give each broker its own node.id")]
    Replaced(NodeId),
    #[error("broker {0} was removed from the cluster while it was cut off; start it again to join as a new broker")]
    Unregistered(NodeId),
    #[error("the controller at {address} is node {found}, not node {wanted}; correct controller.quorum.voters")]
    OtherVoter { address: Address, found: NodeId, wanted: NodeId },
    #[error("cannot read the controller's metadata: {0}; run the same release on all nodes")]
    Unreadable(String),
    #[error(
        "the controllers' metadata has gone back, as after a restore from an older backup: {evidence}. This broker has \
         changed nothing. Give the controllers their latest data, or accept the older metadata: remove {} and start \
         this node again",
        file.display()
    )]
    RolledBack { evidence: String, file: PathBuf },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The request has had no effect, and never will.
    #[error("no controller could take the request in time")]
    NotApplied,
    /// The request may have taken effect, or may yet.
    #[error("the controller did not answer in time, and may still carry out the request")]
    Unknown,
}

impl ControllerLink {
    /// Starts to send heartbeats, register and fetch metadata. The tasks run on `runtime`, and the methods may be
    /// called from any runtime.
    pub fn start(config: LinkConfig, runtime: &Handle) -> Self {
        let link = Arc::new(Link {
            contacts: Contacts::default(),
            health: OnceLock::new(),
            rollback_detector: RollbackDetector::open(&config.directory),
            env: Env::new(config.directory.host().clone(), runtime.clone()),
            config,
            controllers: watch::Sender::default(),
            images: watch::Sender::default(),
            applied: watch::Sender::default(),
            epoch: SetOnce::new(),
            failure: SetOnce::new(),
        });
        link.env.spawn(voters::follow(link.clone()));
        link.env.spawn(voters::search(link.clone()));
        link.env.spawn(link.config.voters.clone().keep_saved(link.env.clone()));
        link.env.spawn(metadata_fetcher::run(link.clone()));
        link.env.spawn(rollback::save_applied(link.clone()));
        link.env.spawn(link.clone().stay_registered());
        Self { _close: Arc::new(link.env.stopped.clone().drop_guard()), link }
    }

    /// Waits for this process's registration, without a timeout. By then the data directory has the cluster's identity.
    pub async fn registered(&self) -> BrokerEpoch {
        *self.link.epoch.wait().await
    }

    /// Waits for a fatal error. The link has closed by then.
    pub async fn failed(&self) -> LinkError {
        self.link.failure.wait().await.clone()
    }

    /// Subscribes to the committed images, starting with an empty one. Their position never decreases.
    pub fn images(&self) -> watch::Receiver<Arc<MetadataImage>> {
        self.link.images.subscribe()
    }

    /// Returns whether the published images are known to descend from the metadata that this data directory applied
    /// earlier. This is false if the directory has no record of that, or if the controller's lineage does not reach
    /// back far enough. The value is set before the image that decides it is published. Once it is false after an
    /// image, it stays false.
    pub fn is_continuous(&self) -> bool {
        self.link.rollback_detector.is_verified()
    }

    /// Sets the applied position that heartbeats report. A fenced broker sends a heartbeat at once, because that may
    /// unfence it.
    pub fn applied(&self, position: MetadataOffset) {
        let id = self.link.config.registration.id;
        let fenced = self.link.images.borrow().brokers.get(&id).is_some_and(|it| it.state == BrokerState::Fenced);
        self.link.applied.send_if_modified(|applied| {
            *applied = position.max(*applied);
            fenced
        });
    }

    /// Sets the source of the health that heartbeats report. It is called on the link's runtime, and must not wait.
    pub fn report_health(&self, report: impl Fn() -> Option<BrokerHealth> + Send + Sync + 'static) {
        _ = self.link.health.set(Box::new(report));
    }

    /// Returns the trouble that the active controller sees in the heartbeats of all the brokers.
    pub fn suspicions(&self) -> Suspicions {
        let LinkConfig { registration, heartbeat_interval, .. } = &self.link.config;
        let from = |active| self.link.contacts.suspicions(registration.id, active, *heartbeat_interval);
        self.active_controller().map(from).unwrap_or_default()
    }

    /// Returns each voter, and whether it answers this broker's heartbeats.
    pub fn answering_voters(&self) -> BTreeMap<NodeId, bool> {
        self.link.contacts.answering(self.link.config.heartbeat_interval)
    }

    /// Returns the unfenced brokers that this broker's heartbeats report as silent.
    pub fn silent_brokers(&self) -> BTreeSet<NodeId> {
        let health = self.link.health.get().and_then(|report| report());
        health.iter().flat_map(|health| &health.silent_peers).map(|(id, _)| *id).collect()
    }

    /// Sends a request to the active controller. The request is retried across failovers, and while the controller
    /// answers [`NotYet`](RequestErrorKind::NotYet).
    pub async fn call(&self, request: Request, timeout: Duration) -> Result<ControllerResponse, CallError> {
        self.link.decide(&request, timeout).await
    }

    pub async fn quorum(&self, timeout: Duration) -> Result<QuorumStatus, CallError> {
        self.link.describe_quorum(timeout).await
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.link.controllers.borrow().active().map(|active| active.voter)
    }

    /// Ends the heartbeats, which tells the controllers that this broker is gone.
    pub fn close(&self) {
        self.link.env.stopped.cancel();
    }

    /// Records the last image that the broker received. This blocks.
    pub fn save_latest_entry(&self) {
        rollback::save_latest(&self.link);
    }
}

/// A starting broker logs a message after it has waited this long for the controller.
const LOG_WAIT_AFTER: Duration = Duration::from_secs(3);

struct Link {
    /// The link is closed once this has stopped.
    env: Env,
    config: LinkConfig,
    rollback_detector: RollbackDetector,
    contacts: Contacts,
    health: OnceLock<Box<dyn Fn() -> Option<BrokerHealth> + Send + Sync>>,
    controllers: watch::Sender<ActiveControllers>,
    images: watch::Sender<Arc<MetadataImage>>,
    /// The receivers are notified only when a heartbeat must be sent at once.
    applied: watch::Sender<MetadataOffset>,
    epoch: SetOnce<BrokerEpoch>,
    failure: SetOnce<LinkError>,
}

/// The voters that report themselves as active. A frozen or isolated voter may still be listed after it was deposed.
#[derive(Default)]
struct ActiveControllers {
    by_voter: BTreeMap<NodeId, ActiveController>,
    /// The highest term and voter that were ever reported as active. All earlier leaderships are over.
    latest: (u64, NodeId),
}

#[derive(Clone)]
struct ActiveController {
    voter: NodeId,
    term: u64,
    /// Counts the connections to this voter.
    session: u64,
    client: ControllerClient<Channel>,
}

impl ActiveControllers {
    fn active(&self) -> Option<&ActiveController> {
        let (term, voter) = self.latest;
        self.by_voter.get(&voter).filter(|controller| controller.term == term)
    }
}

impl ActiveController {
    fn key(&self) -> (NodeId, u64, u64) {
        (self.voter, self.term, self.session)
    }
}

impl Link {
    fn identity(&self) -> Option<Identity> {
        Some(Identity::of(&self.config.directory))
    }

    fn fail(&self, error: LinkError) {
        self.env.stopped.cancel();
        // Only the first failure is kept, because it causes any later one.
        let _ = self.failure.set(error);
    }

    fn set_active(&self, voter: NodeId, controller: Option<ActiveController>) {
        self.controllers.send_if_modified(|controllers| {
            let before = controllers.active().map(ActiveController::key);
            controllers.by_voter.remove(&voter);
            if let Some(controller) = controller {
                controllers.latest = controllers.latest.max((controller.term, voter));
                controllers.by_voter.insert(voter, controller);
            }
            controllers.active().map(ActiveController::key) != before
        });
    }

    /// Waits until there is an active controller.
    async fn active(&self) -> ActiveController {
        let mut controllers = self.controllers.subscribe();
        loop {
            if let Some(controller) = controllers.borrow_and_update().active() {
                return controller.clone();
            }
            let _ = controllers.changed().await;
        }
    }

    /// Waits until another controller is active, or until the connection to this one has been replaced.
    async fn superseded(&self, controller: &ActiveController) {
        let other = |controllers: &ActiveControllers| {
            controllers.active().is_some_and(|active| active.key() != controller.key())
        };
        let _ = self.controllers.subscribe().wait_for(other).await;
    }

    async fn stay_registered(self: Arc<Self>) {
        let epoch = match self.register().await {
            Ok(epoch) => epoch,
            Err(error) => return self.fail(error),
        };
        let _ = self.epoch.set(epoch);
        let id = self.config.registration.id;
        let has_ended = |image: &Arc<MetadataImage>| match image.brokers.get(&id) {
            Some(broker) => broker.epoch > epoch,
            None => image.latest_broker_epoch() >= epoch,
        };
        let is_gone = self.images.subscribe().wait_for(has_ended).await.is_ok_and(|it| !it.brokers.contains_key(&id));
        self.fail(if is_gone { LinkError::Unregistered(id) } else { LinkError::Replaced(id) });
    }

    async fn register(&self) -> Result<BrokerEpoch, LinkError> {
        let request = Request::Register(self.config.registration.clone());
        let registration = async {
            loop {
                match self.decide(&request, Duration::from_secs(30)).await.map(|answer| answer.reply) {
                    Ok(Reply::Registered(epoch)) => return Ok(epoch),
                    Ok(Reply::Refused(refusal)) if refusal.kind != RequestErrorKind::NotYet => {
                        return Err(LinkError::Refused(refusal));
                    }
                    Ok(other) => return Err(LinkError::Unreadable(format!("{other:?} answers a registration"))),
                    // A closed link fails every call at once, and drops this task when it yields.
                    Err(_) => tokio::task::yield_now().await,
                }
            }
        };
        tokio::pin!(registration);
        tokio::select! {
            outcome = &mut registration => return outcome,
            () = sleep(LOG_WAIT_AFTER) => {}
        }
        let active = self.controllers.borrow().active().map(|controller| controller.voter);
        if let Some(voter) = active {
            tracing::info!("waiting for controller {voter} to register this broker");
        } else {
            let set = self.config.voters.get();
            let voters = set.voters.keys().filter_map(|id| Some(format!("{id}@{}", self.config.voters.address(*id)?)));
            let voters = voters.collect::<Vec<_>>().join(", ");
            tracing::warn!("waiting for an active controller; a majority of {voters} must be running and reachable");
        }
        registration.await
    }
}
