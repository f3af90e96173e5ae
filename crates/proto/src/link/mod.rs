//! A broker's link to the controller quorum: its registration, heartbeats, requests and committed images.
//!
//! The link attends every voter (`attend`), and so learns at once which of them is active. It follows that one's log
//! (`follow`), unless that log has gone back (`continuity`), and sends requests there (`call`).

mod attend;
mod call;
mod continuity;
mod follow;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::directory::{DataDirectory, DirectoryError};
use highwater_metadata::protocol::{QuorumStatus, Refusal, RefusalKind, Registration, Reply, Request};
use highwater_metadata::{Address, BrokerEpoch, BrokerState, Image, NodeId, Position, Voters};
use highwater_security::Credentials;
use tokio::runtime::Handle;
use tokio::sync::{SetOnce, watch};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::continuity::Continuity;
use crate::channel::Channel;
use crate::controller::v1::Identity;
use crate::controller::v1::controller_client::ControllerClient;

pub struct LinkConfig {
    pub voters: Voters,
    pub credentials: Credentials,
    pub registration: Registration,
    pub heartbeat_interval: Duration,
    pub directory: Arc<DataDirectory>,
}

/// The link closes when its last clone is dropped.
#[derive(Clone)]
pub struct ControllerLink {
    link: Arc<Link>,
    _close: Arc<DropGuard>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub reply: Reply,
    /// An image at this position or later shows the outcome.
    pub position: Position,
    /// Whether an earlier copy of the request may have been applied, so that the reply is to a repetition.
    pub repeated: bool,
}

/// Why the broker cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// The controllers are another cluster's, or the stamp cannot be written.
    #[error(transparent)]
    Directory(Arc<DirectoryError>),
    /// Another process runs with this id, for instance.
    #[error("the controller refuses this broker: {0}")]
    Refused(Refusal),
    #[error("another process has registered as broker {0}; give each broker its own node.id")]
    Replaced(NodeId),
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
    /// Starts to send heartbeats, register and follow. The tasks run on `runtime`; the methods may be used from any.
    pub fn start(config: LinkConfig, runtime: &Handle) -> Self {
        let link = Arc::new(Link {
            continuity: Continuity::open(&config.directory),
            config,
            claims: watch::Sender::default(),
            images: watch::Sender::default(),
            applied: watch::Sender::default(),
            epoch: SetOnce::new(),
            failure: SetOnce::new(),
            closed: CancellationToken::new(),
        });
        for (&voter, address) in &link.config.voters {
            link.spawn(runtime, attend::run(link.clone(), voter, address.clone()));
        }
        link.spawn(runtime, follow::run(link.clone()));
        link.spawn(runtime, continuity::save_applied(link.clone()));
        link.spawn(runtime, link.clone().stay_registered());
        Self { _close: Arc::new(link.closed.clone().drop_guard()), link }
    }

    /// Waits for this process's registration, however long that takes. By then the directory has the cluster's stamp.
    pub async fn registered(&self) -> BrokerEpoch {
        *self.link.epoch.wait().await
    }

    /// Waits for a reason why the broker must stop. The link has closed by then.
    pub async fn failed(&self) -> LinkError {
        self.link.failure.wait().await.clone()
    }

    /// The committed images, starting with an empty one. Their position never goes back.
    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.link.images.subscribe()
    }

    /// Whether the published images are shown to descend from what this data directory has applied before. It is
    /// false if the directory has no record of that, or if the controller's lineage does not reach back far enough.
    /// It is set before the image that decides it is published, and once false after an image it stays so.
    pub fn is_continuous(&self) -> bool {
        self.link.continuity.is_shown()
    }

    /// Sets the position that heartbeats report. A fenced broker reports it at once, since that may unfence it.
    pub fn applied(&self, position: Position) {
        let id = self.link.config.registration.id;
        let fenced = self.link.images.borrow().brokers.get(&id).is_some_and(|it| it.state == BrokerState::Fenced);
        self.link.applied.send_if_modified(|applied| {
            *applied = position.max(*applied);
            fenced
        });
    }

    /// Has the active controller decide a request. It is repeated across failovers, and while the controller answers
    /// [`NotYet`](RefusalKind::NotYet).
    pub async fn call(&self, request: Request, timeout: Duration) -> Result<Answer, CallError> {
        self.link.decide(&request, timeout).await
    }

    pub async fn quorum(&self, timeout: Duration) -> Result<QuorumStatus, CallError> {
        self.link.describe_quorum(timeout).await
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.link.claims.borrow().active().map(|active| active.voter)
    }

    /// Ends the heartbeats, which tells the controllers that this broker is gone. It then blocks to record the last
    /// image that the broker was given.
    pub fn close(&self) {
        self.link.closed.cancel();
        continuity::save_latest(&self.link);
    }
}

impl CallError {
    pub fn certainly_not_applied(&self) -> bool {
        *self == Self::NotApplied
    }
}

/// How long a starting broker waits for the controller before it says so.
const QUIET_WAIT: Duration = Duration::from_secs(3);

struct Link {
    config: LinkConfig,
    continuity: Continuity,
    claims: watch::Sender<Claims>,
    images: watch::Sender<Arc<Image>>,
    /// Its receivers are woken only when a heartbeat is due at once.
    applied: watch::Sender<Position>,
    epoch: SetOnce<BrokerEpoch>,
    failure: SetOnce<LinkError>,
    closed: CancellationToken,
}

/// The voters that say they are active. A frozen or isolated one goes on saying so.
#[derive(Default)]
struct Claims {
    by_voter: BTreeMap<NodeId, Claim>,
    /// The latest leadership that was ever claimed. All earlier ones are over.
    latest: (u64, NodeId),
}

#[derive(Clone)]
struct Claim {
    voter: NodeId,
    term: u64,
    /// Counts the connections to this voter.
    session: u64,
    client: ControllerClient<Channel>,
}

impl Claims {
    fn active(&self) -> Option<&Claim> {
        let (term, voter) = self.latest;
        self.by_voter.get(&voter).filter(|claim| claim.term == term)
    }
}

impl Claim {
    fn key(&self) -> (NodeId, u64, u64) {
        (self.voter, self.term, self.session)
    }
}

impl Link {
    fn spawn(&self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        runtime.spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    fn identity(&self) -> Option<Identity> {
        Some(Identity::of(&self.config.directory))
    }

    fn fail(&self, error: LinkError) {
        self.closed.cancel();
        // The first failure is the cause of any other.
        let _ = self.failure.set(error);
    }

    fn set_claim(&self, voter: NodeId, claim: Option<Claim>) {
        self.claims.send_if_modified(|claims| {
            let before = claims.active().map(Claim::key);
            claims.by_voter.remove(&voter);
            if let Some(claim) = claim {
                claims.latest = claims.latest.max((claim.term, voter));
                claims.by_voter.insert(voter, claim);
            }
            claims.active().map(Claim::key) != before
        });
    }

    /// Waits until there is an active controller.
    async fn active(&self) -> Claim {
        let mut claims = self.claims.subscribe();
        loop {
            if let Some(claim) = claims.borrow_and_update().active() {
                return claim.clone();
            }
            let _ = claims.changed().await;
        }
    }

    /// Waits until another controller is active, or this one can be reached only through a new connection.
    async fn superseded(&self, claim: &Claim) {
        let other = |claims: &Claims| claims.active().is_some_and(|active| active.key() != claim.key());
        let _ = self.claims.subscribe().wait_for(other).await;
    }

    async fn stay_registered(self: Arc<Self>) {
        let epoch = match self.register().await {
            Ok(epoch) => epoch,
            Err(error) => return self.fail(error),
        };
        let _ = self.epoch.set(epoch);
        let id = self.config.registration.id;
        let replaced = |image: &Arc<Image>| image.brokers.get(&id).is_some_and(|broker| broker.epoch > epoch);
        let _ = self.images.subscribe().wait_for(replaced).await;
        self.fail(LinkError::Replaced(id));
    }

    async fn register(&self) -> Result<BrokerEpoch, LinkError> {
        let request = Request::Register(self.config.registration.clone());
        let registration = async {
            loop {
                match self.decide(&request, Duration::from_secs(30)).await.map(|answer| answer.reply) {
                    Ok(Reply::Registered(epoch)) => return Ok(epoch),
                    Ok(Reply::Refused(refusal)) if refusal.kind != RefusalKind::NotYet => {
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
            () = sleep(QUIET_WAIT) => {}
        }
        let active = self.claims.borrow().active().map(|claim| claim.voter);
        if let Some(voter) = active {
            tracing::info!("waiting for controller {voter} to register this broker");
        } else {
            let voters = self.config.voters.iter().map(|(id, address)| format!("{id}@{address}"));
            let voters = voters.collect::<Vec<_>>().join(", ");
            tracing::warn!("waiting for an active controller; a majority of {voters} must be running and reachable");
        }
        registration.await
    }
}
