//! Starts a controller, keeps its voter running, and stops it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_env::net::Listener;
use highwater_metadata::MetadataImage;
use highwater_metadata::settings::Settings;
use highwater_rpc::channel::MAX_MESSAGE_BYTES;
use highwater_rpc::controller::v1::controller_server::ControllerServer;
use highwater_rpc::controller::v1::discovery_server::DiscoveryServer;
use highwater_rpc::known_voters::KnownVoters;
use highwater_rpc::raft::v1::raft_server::RaftServer;
use highwater_rpc::server;
use highwater_rpc::whole_messages::whole_messages;
use highwater_security::{Credentials, ListenerSecurity};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::context::{Context, Status};
use crate::discovery::DiscoveryService;
use crate::error::{ControllerError, Failure};
use crate::listener::Acceptor;
use crate::observer;
use crate::raft::{self, Phase, RaftService, Store, StoreEngine};
use crate::service::{BrokerService, event_loop};

pub struct ControllerConfig {
    /// The controller runs on this directory's host.
    pub directory: Arc<DataDirectory>,
    pub settings: Arc<Settings>,
    pub voters: Arc<KnownVoters>,
    /// It must have been bound for the runtime that the controller runs on.
    pub listener: Box<dyn Listener>,
    pub guard: Arc<ListenerSecurity>,
    /// The credentials for connecting to the other voters.
    pub credentials: Credentials,
    /// What keeps the Raft log. A node passes [`Sled`](crate::Sled).
    pub engine: Arc<dyn StoreEngine>,
}

/// A handle to a running controller. Its methods may be used from any runtime.
#[derive(Clone)]
pub struct Controller {
    context: Arc<Context>,
    engine: Arc<dyn StoreEngine>,
    phase: watch::Sender<Phase>,
    failure: Failure,
    stop: CancellationToken,
    stopped: CancellationToken,
}

/// A broker uses one connection for its heartbeats, its metadata stream and all its requests.
const MAX_STREAMS: u32 = 1024;
const QUEUED_REQUESTS: usize = 1024;
const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);
/// The retry delay grows to this while the disk keeps filling up, as under a quota that the free space does not show.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// With less free space than this, a voter would fill its disk again at once.
const RESUME_BYTES: u64 = 2 << 20;

impl Controller {
    /// Opens the store and starts to serve, on the current runtime. That should carry no data load.
    ///
    /// The future is boxed so that openraft's generic code is compiled in this crate, and not again in each that awaits
    /// it.
    pub fn start(config: ControllerConfig) -> BoxFuture<'static, Result<Self, ControllerError>> {
        Box::pin(Self::open_and_start(config))
    }

    async fn open_and_start(config: ControllerConfig) -> Result<Self, ControllerError> {
        let ControllerConfig { directory, settings, voters, listener, guard, credentials, engine } = config;
        let env = Env::new(directory.host().clone(), Handle::current());
        let folder = raft::store_folder(directory.path());
        let context = Arc::new(Context::new(env, directory, settings, voters, credentials, folder));
        let controller = Self {
            context,
            engine,
            phase: watch::Sender::default(),
            failure: Failure::default(),
            stop: CancellationToken::new(),
            stopped: CancellationToken::new(),
        };
        let store = match controller.open_store().await {
            Err(error) if !error.is_shortage() && error.damage().is_none() => return Err(error),
            store => store,
        };
        let task = tokio::spawn(controller.clone().run(listener, guard, store));
        let handle = controller.clone();
        tokio::spawn(async move {
            if let Err(error) = task.await.unwrap_or_else(|panic| Err(ControllerError::Broken(panic.to_string()))) {
                handle.failure.report(error);
            }
            handle.stopped.cancel();
        });
        Ok(controller)
    }

    pub fn status(&self) -> Status {
        let status = *self.context.status.borrow();
        let is_observing = self.context.is_observer() && matches!(*self.phase.borrow(), Phase::Running(_));
        Status {
            active: self.context.active.borrow().is_some() && status.leader == Some(self.context.id),
            ready: status.ready || is_observing,
            ..status
        }
    }

    /// Returns the latest image that this voter has applied.
    pub fn image(&self) -> Arc<MetadataImage> {
        self.context.committed.borrow().image.clone()
    }

    /// Waits for an image in which the dynamic settings may differ from those in `seen`.
    pub async fn settings_changed(&self, seen: &MetadataImage) -> Arc<MetadataImage> {
        let mut committed = self.context.committed.subscribe();
        let changed = committed.wait_for(|applied| !applied.image.has_same_settings(seen)).await;
        changed.expect("the sender is borrowed").image.clone()
    }

    /// Waits until the controller fails permanently. Running out of disk space or another resource does not count,
    /// because the controller waits and resumes.
    pub async fn failed(&self) -> ControllerError {
        self.failure.wait().await
    }

    /// Transfers leadership if this is the active controller, and then closes the listener and the store.
    pub async fn shutdown(&self) {
        self.stop.cancel();
        self.stopped.cancelled().await;
    }

    async fn open_store(&self) -> Result<Store, ControllerError> {
        Store::open(self.context.clone(), self.engine.clone(), self.phase.clone()).await
    }

    async fn run(
        self,
        mut listener: Box<dyn Listener>,
        guard: Arc<ListenerSecurity>,
        store: Result<Store, ControllerError>,
    ) -> Result<(), ControllerError> {
        let context = &self.context;
        let (requests, mut queue) = mpsc::channel(QUEUED_REQUESTS);
        let raft = RaftServer::new(RaftService::new(context.clone(), self.phase.clone()));
        let brokers = BrokerService { context: context.clone(), phase: self.phase.clone(), requests };
        let discovery = DiscoveryService { context: context.clone() };
        let routes = Routes::new(raft.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(DiscoveryServer::new(discovery))
            .add_service(ControllerServer::new(brokers).max_decoding_message_size(MAX_MESSAGE_BYTES));
        let service = ServiceExt::<Request<Body>>::map_request(routes.prepare(), |request| {
            whole_messages(request, MAX_MESSAGE_BYTES)
        });
        let (admitted, incoming) = mpsc::channel(1);
        let server = server::serve(server::Service::new(service), MAX_STREAMS, incoming);
        let acceptor = Acceptor::new(context.clone(), guard, admitted);
        let _teardown = Teardown { controller: &self, acceptor: &acceptor };
        tokio::select! {
            outcome = self.vote_while_possible(store, &mut queue) => outcome,
            outcome = server => Err(ControllerError::Broken(format!("its gRPC server has ended: {outcome:?}"))),
            never = acceptor.run(&mut listener) => match never {},
            () = context.tick() => Ok(()),
            () = context.voters.clone().keep_saved(context.env.clone()) => Ok(()),
            () = observer::run(context) => Ok(()),
        }
    }

    async fn vote_while_possible(
        &self,
        mut store: Result<Store, ControllerError>,
        requests: &mut mpsc::Receiver<event_loop::QueuedRequest>,
    ) -> Result<(), ControllerError> {
        let mut was_short = false;
        let mut pause = Duration::ZERO;
        loop {
            let started = Instant::now();
            let outcome = match store {
                Ok(store) => {
                    if std::mem::take(&mut was_short) {
                        tracing::info!("the shortage has passed, and the controller has opened its store");
                    }
                    let outcome = self.vote(&store, requests).await.map_err(|error| store.failure.or(error));
                    self.context.clear_role();
                    store.close().await;
                    outcome
                }
                Err(error) => Err(error),
            };
            let Err(error) = outcome else { return Ok(()) };
            let recovery = async {
                let error = match error.damage() {
                    Some(cause) => match raft::replace_lost_store(&self.context, &self.phase, &cause).await {
                        Ok(()) => return Ok(()),
                        Err(error) => error,
                    },
                    None => error,
                };
                if !error.is_shortage() {
                    return Err(error);
                }
                let directory = self.context.directory.clone();
                let release = move || raft::release_spare(directory.fs(), directory.path());
                if error.is_full_disk() && self.context.env.blocking(release).await {
                    tracing::warn!("the controller's disk is full, so it draws on its reserve");
                    return Ok(());
                }
                if !std::mem::replace(&mut was_short, true) {
                    tracing::error!("{error}");
                }
                if !error.is_full_disk() {
                    sleep(SHORTAGE_PAUSE).await;
                } else {
                    pause = if started.elapsed() < LONGEST_PAUSE { pause * 2 } else { Duration::ZERO };
                    pause = pause.clamp(SHORTAGE_PAUSE, LONGEST_PAUSE);
                    self.wait_for_free_space(pause).await;
                }
                Ok(())
            };
            if self.stop.run_until_cancelled(recovery).await.transpose()?.is_none() {
                return Ok(());
            }
            store = self.open_store().await;
        }
    }

    /// Runs the voter until the controller is told to stop or the voter fails.
    async fn vote(
        &self,
        store: &Store,
        requests: &mut mpsc::Receiver<event_loop::QueuedRequest>,
    ) -> Result<(), ControllerError> {
        let Some(voter) = self.stop.run_until_cancelled(store.start()).await.transpose()? else { return Ok(()) };
        let stop = async {
            self.stop.cancelled().await;
            voter.hand_over().await;
        };
        tokio::select! {
            () = stop => Ok(()),
            error = store.failure.wait() => Err(error),
            error = voter.run() => Err(error),
            never = event_loop::run(&self.context, &voter, requests) => match never {},
        }
    }

    async fn wait_for_free_space(&self, pause: Duration) {
        sleep(pause).await;
        loop {
            let directory = self.context.directory.clone();
            let disk = self.context.env.blocking(move || directory.fs().disk_space(directory.path())).await;
            if disk.map_or(true, |disk| disk.free >= RESUME_BYTES) {
                return;
            }
            sleep(SHORTAGE_PAUSE).await;
        }
    }
}

/// Releases everything when the controller's task ends, even if it panics or its runtime is dropped.
struct Teardown<'a> {
    controller: &'a Controller,
    acceptor: &'a Acceptor,
}

impl Drop for Teardown<'_> {
    fn drop(&mut self) {
        self.acceptor.close();
        self.controller.context.clear_role();
        // This lets go of the voter, which the handles of the controller would keep alive.
        self.controller.phase.send_replace(Phase::Closed);
    }
}
