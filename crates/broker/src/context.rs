//! What every part of a running broker shares.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use highwater_log::Storage;
use highwater_metadata::access::Authorizer;
use highwater_metadata::directory::DataDirectory;
use highwater_metadata::protocol::{BrokerRequest, Reply, Request};
use highwater_metadata::settings::Settings;
use highwater_metadata::{AwakeClock, BrokerEpoch, NodeId, Position, Timestamp, Voters};
use highwater_proto::link::{Answer, CallError, ControllerLink};
use highwater_security::Credentials;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::api::{ControllerPosition, ProducerIds, RequestTimes};
use crate::courier::Courier;
use crate::groups::Groups;
use crate::lanes::Lanes;
use crate::maintenance::Damaged;
use crate::replication::Upstreams;
use crate::timers::Timers;
use crate::view::View;

pub struct Context {
    pub me: NodeId,
    pub settings: Arc<Settings>,
    /// `replica.lag.time.max.ms`.
    pub lag_limit: Duration,
    /// `message.max.decompressed.bytes`.
    pub max_decompressed_bytes: usize,
    /// `fetch.max.bytes`.
    pub max_fetch_bytes: usize,
    pub authorizer: Authorizer,
    pub directory: Arc<DataDirectory>,
    pub storage: Storage,
    pub link: ControllerLink,
    pub voters: Voters,
    /// For other brokers.
    pub credentials: Credentials,
    /// Set before any replica gets a role.
    pub registration: OnceLock<BrokerEpoch>,
    pub views: watch::Sender<Arc<View>>,
    /// The runtime that carries data, for threads outside it.
    pub runtime: Handle,
    pub clock: AwakeClock,
    pub timers: Timers,
    pub courier: Courier,
    pub groups: Groups,
    pub lanes: Lanes,
    pub damaged: Damaged,
    pub upstreams: Upstreams,
    pub producer_ids: ProducerIds,
    pub controller_position: ControllerPosition,
    pub request_times: RequestTimes,
    /// Notified when a high watermark moves.
    pub checkpoint_due: Notify,
    /// Notified when a log or a topic has been deleted.
    pub removal_due: Notify,
    /// Cancelled once the broker has joined the cluster, and may answer clients.
    pub ready: CancellationToken,
    /// Cancelled once the broker has handed over what it could.
    pub stopped: CancellationToken,
}

impl Context {
    pub fn view(&self) -> Arc<View> {
        self.views.borrow().clone()
    }

    /// Waits until the view satisfies `holds`.
    pub async fn view_where(&self, mut holds: impl FnMut(&View) -> bool) -> Arc<View> {
        let mut views = self.views.subscribe();
        views.wait_for(|view| holds(view)).await.expect("the sender is in this context").clone()
    }

    /// Waits until this broker shows what the controller committed at `position`.
    pub async fn view_at(&self, position: Position) -> Arc<View> {
        self.view_where(|view| view.image.position >= position).await
    }

    pub fn broker_epoch(&self) -> BrokerEpoch {
        self.registration.get().copied().unwrap_or_default()
    }

    /// Asks the controller under this broker's registration.
    pub async fn ask(&self, request: BrokerRequest, timeout: Duration) -> Result<Answer, CallError> {
        self.link.call(Request::Broker { id: self.me, epoch: self.broker_epoch(), request }, timeout).await
    }

    /// Whether the controller took the request.
    pub async fn tell(&self, request: BrokerRequest, timeout: Duration) -> bool {
        self.ask(request, timeout).await.is_ok_and(|answer| !matches!(answer.reply, Reply::Refused(_)))
    }

    /// Runs a task until it ends or the broker stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Runs work that may wait for the disk, off the threads that serve sockets.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match self.runtime.spawn_blocking(work).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop the caller.
            Err(_) => std::future::pending().await,
        }
    }
}

pub fn wall_clock() -> Timestamp {
    SystemTime::now().into()
}
