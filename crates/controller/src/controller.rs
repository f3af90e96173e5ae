//! Starts a controller, keeps its voter running, and stops it.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream;
use highwater_metadata::directory::DataDirectory;
use highwater_metadata::settings::Settings;
use highwater_metadata::{MetadataImage, NodeId, Voters};
use highwater_rpc::channel::MAX_MESSAGE_BYTES;
use highwater_rpc::controller::v1::controller_server::ControllerServer;
use highwater_rpc::json::run_blocking;
use highwater_rpc::raft::v1::raft_server::RaftServer;
use highwater_security::{Credentials, ListenerSecurity};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::error::{ControllerError, Failure};
use crate::listener;
use crate::raft::{self, Phase, RaftService, Store};
use crate::service::{BrokerService, event_loop};

pub struct ControllerConfig {
    pub directory: Arc<DataDirectory>,
    pub settings: Arc<Settings>,
    pub voters: Voters,
    pub listener: TcpListener,
    pub guard: Arc<ListenerSecurity>,
    /// The credentials for connecting to the other voters.
    pub credentials: Credentials,
    /// A program that has the subcommand [`TRIAL_READ_COMMAND`](crate::TRIAL_READ_COMMAND). Without one, some damage
    /// to the log is a panic.
    pub trial_program: Option<PathBuf>,
}

/// A handle to a running controller. Its methods may be used from any runtime.
#[derive(Clone)]
pub struct Controller {
    context: Arc<Context>,
    failure: Failure,
    stop: CancellationToken,
    stopped: CancellationToken,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub term: u64,
    /// The Raft leader, if this voter hears from one or leads a majority itself.
    pub leader: Option<NodeId>,
    /// Whether this voter is the active controller.
    pub active: bool,
    /// Whether this voter is part of a working quorum. This stays true through a normal leader change.
    pub ready: bool,
}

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
        let ControllerConfig { directory, settings, voters, listener, guard, credentials, trial_program } = config;
        let context = Arc::new(Context::new(directory, settings, voters, credentials, trial_program));
        if !context.voters.contains_key(&context.id) {
            return Err(ControllerError::NotAVoter(context.id));
        }
        let listener = listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
        let listener = listener.map_err(|error| ControllerError::Listener(error.into()))?;
        let store = match Store::open(context.clone()).await {
            Err(error) if !error.is_shortage() && error.damage().is_none() => return Err(error),
            store => store,
        };
        let controller = Self {
            context,
            failure: Failure::default(),
            stop: CancellationToken::new(),
            stopped: CancellationToken::new(),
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
        Status { active: self.context.active.borrow().is_some() && status.leader == Some(self.context.id), ..status }
    }

    /// Returns the latest image that this voter has applied.
    pub fn image(&self) -> Arc<MetadataImage> {
        self.context.committed.borrow().image.clone()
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

    async fn run(
        self,
        listener: tokio::net::TcpListener,
        guard: Arc<ListenerSecurity>,
        store: Result<Store, ControllerError>,
    ) -> Result<(), ControllerError> {
        let context = &self.context;
        let (requests, mut queue) = mpsc::channel(QUEUED_REQUESTS);
        let raft = RaftServer::new(RaftService::new(context.clone()));
        let brokers = ControllerServer::new(BrokerService { context: context.clone(), requests });
        let sockets = CancellationToken::new();
        let _teardown = Teardown { context, sockets: &sockets };
        let (admitted, mut incoming) = mpsc::channel(1);
        let server = listener::server()
            .add_service(raft.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(brokers.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .serve_with_incoming(stream::poll_fn(|task| {
                incoming.poll_recv(task).map(|it| it.map(Ok::<_, Infallible>))
            }));
        tokio::select! {
            outcome = self.vote_while_possible(store, &mut queue) => outcome,
            outcome = server => Err(ControllerError::Broken(format!("its gRPC server has ended: {outcome:?}"))),
            never = listener::accept(context, listener, guard, &sockets, admitted) => match never {},
            () = context.tick() => Ok(()),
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
                    Some(cause) => match raft::replace_lost_store(&self.context, &cause).await {
                        Ok(()) => return Ok(()),
                        Err(error) => error,
                    },
                    None => error,
                };
                if !error.is_shortage() {
                    return Err(error);
                }
                let directory = self.context.directory.clone();
                if error.is_full_disk() && run_blocking(move || raft::release_spare(directory.path())).await {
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
            store = Store::open(self.context.clone()).await;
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
            let path = self.context.directory.path().to_owned();
            if run_blocking(move || raft::free_bytes(&path)).await.map_or(true, |free| free >= RESUME_BYTES) {
                return;
            }
            sleep(SHORTAGE_PAUSE).await;
        }
    }
}

/// Releases everything when the controller's task ends, even if it panics or its runtime is dropped.
struct Teardown<'a> {
    context: &'a Context,
    sockets: &'a CancellationToken,
}

impl Drop for Teardown<'_> {
    fn drop(&mut self) {
        self.sockets.cancel();
        self.context.clear_role();
        // This breaks the reference cycle between the context and the voter.
        self.context.phase.send_replace(Phase::Closed);
    }
}
