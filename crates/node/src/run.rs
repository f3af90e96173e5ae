//! A node's life cycle: it binds its ports, locks its directory, starts its roles, and stops them in order.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{future, io};

use highwater_broker::{Broker, BrokerConfig, BrokerError, Listener};
use highwater_controller::{
    Controller, ControllerConfig, ControllerError, DiscoveryError, Sled, StoreEngine, VoterSearch, discover_as_broker,
    discover_as_controller,
};
use highwater_env::{Env, Host, net, os};
use highwater_log::power_loss;
use highwater_metadata::Address;
use highwater_metadata::settings::{Settings, keys};
use highwater_rpc::descriptors::DescriptorShares;
use highwater_rpc::known_voters::KnownVoters;
use highwater_security::ListenerSecurity;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::bind::{BindError, bind};
use crate::config::{Security, ZooKeeper};
use crate::directories::{Directories, DirectoriesError};
use crate::disk_faults::{FaultFile, FaultyEngine, FaultyFs};
use crate::http::{Http, HttpAuth};
use crate::logging::{self, LogFilter};
use crate::roles::Roles;
use crate::zookeeper::{self, ZooKeeperError};
use crate::{Config, Note, process};

/// The store recovers from a crash, so a stop need not wait long for it.
const CONTROLLER_STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// Testcontainers and scripts wait for one of these in the log of a Kafka image.
const KAFKAS_WORDS: &str = "Kafka Server started, Transitioning from RECOVERY to RUNNING";

/// What a node runs on, besides the runtime that polls it.
pub struct Platform {
    pub host: Arc<Host>,
    /// The runtime for Raft and heartbeats.
    pub control: Handle,
    pub engine: Arc<dyn StoreEngine>,
}

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error(transparent)]
    Directory(#[from] DirectoriesError),
    #[error(transparent)]
    Controller(#[from] ControllerError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    #[error(transparent)]
    ZooKeeper(#[from] ZooKeeperError),
    #[error("cannot set up the process: {0}")]
    System(#[from] io::Error),
}

/// Runs a node until a signal stops it or it fails. It takes over the process: its output, signals and panics.
///
/// The lab gives its nodes a `disk_fault_file`, through which it breaks their disks.
pub fn run(config: Config, disk_fault_file: Option<PathBuf>) -> ExitCode {
    let log_filter = logging::start(&config.settings);
    process::exit_on_panic();
    match run_to_end(config, log_filter, disk_fault_file.map(FaultFile::new)) {
        Ok(()) => {
            info!("stopped");
            ExitCode::SUCCESS
        }
        Err(error) => {
            error!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// The ports, directories and other resources that the operating system may refuse. All are acquired before any role
/// starts.
struct Resources {
    settings: Arc<Settings>,
    directories: Directories,
    voters: Arc<KnownVoters>,
    listeners: Vec<Listener>,
    inter_broker_listener: String,
    controller: Option<(Box<dyn net::Listener>, Arc<ListenerSecurity>)>,
    /// The client port of a controller that stands in for one of several ZooKeeper servers.
    zookeeper_clients: Option<Box<dyn net::Listener>>,
    http: Option<Http>,
}

fn run_to_end(config: Config, log_filter: LogFilter, faults: Option<FaultFile>) -> Result<(), NodeError> {
    process::raise_open_file_limit();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    process::keep_freed_buffers();
    let control = process::control_runtime()?;
    let stop = process::stop_on_signal(&control)?;
    let data = os::DataRuntime::new()?;
    let host = data.host(|fs| {
        let inner = power_loss::wrap_if_watched(fs, &config.directory);
        match faults.clone() {
            Some(faults) => Arc::new(FaultyFs { inner, faults }),
            None => inner,
        }
    });
    log_filter.follow(&host.log_levels);
    let mut engine: Arc<dyn StoreEngine> = Arc::new(Sled { trial_program: std::env::current_exe().ok() });
    if let Some(faults) = faults {
        engine = Arc::new(FaultyEngine { inner: engine, faults });
    }
    data.run(serve(config, Platform { host, control, engine }, stop))?
}

/// Runs a node until `stop` is cancelled or the node fails. The broker runs on the runtime that polls this.
pub async fn serve(mut config: Config, platform: Platform, stop: CancellationToken) -> Result<(), NodeError> {
    while let Some(next) = serve_as(config, &platform, stop.clone()).await? {
        config = next;
    }
    Ok(())
}

/// Runs a node with one configuration. Returns another if the node has stopped in order to take that on.
async fn serve_as(
    mut config: Config,
    platform: &Platform,
    stop: CancellationToken,
) -> Result<Option<Config>, NodeError> {
    let Platform { host, control, engine } = platform;
    let env = Env::new(host.clone(), Handle::current());
    let Some(role) = stop.run_until_cancelled(zookeeper::settle(&env, &mut config)).await else { return Ok(None) };
    let role = role?;
    let resources = Resources::take(host, control, &config)?;
    let watch = role.into_watch(&env, &config, &resources.directories.broker);
    let Some(watch) = stop.run_until_cancelled(watch).await.transpose()? else { return Ok(None) };
    for note in config.notes() {
        match note {
            Note::Warning(_) => warn!("{note}"),
            Note::Ignored(_) => info!("{note}"),
        }
    }
    info!(
        "Highwater {} is starting as node {} ({}) on {}, with its data in {}",
        env!("CARGO_PKG_VERSION"),
        config.node_id,
        config.settings.get(keys::PROCESS_ROLES).join(", "),
        config.settings.get(keys::LISTENERS).join(", "),
        resources.directories.broker.path().display(),
    );
    let Resources {
        settings,
        directories,
        voters,
        listeners,
        inter_broker_listener,
        controller,
        zookeeper_clients,
        http,
    } = resources;
    let broker_address = listeners.iter().find(|it| it.name == inter_broker_listener).map(|it| it.advertised.clone());
    let Security { to_controllers, to_brokers, guarded, .. } = config.security;
    let roles = Arc::new(Roles {
        broker_address,
        to_brokers: to_brokers.clone(),
        controller: OnceLock::new(),
        broker: OnceLock::new(),
        stop,
    });
    if let Some(http) = http {
        http.start(env.clone(), roles.clone());
    }
    let must_ask = voters.get().voters.is_empty();
    if let Some((mut listener, guard)) = controller {
        if let ZooKeeper::StandIn { client_port } = config.zookeeper {
            info!("this controller stands in for ZooKeeper, on port {client_port}");
            listener =
                zookeeper::stand_in(&Env::new(host.clone(), control.clone()), &roles, listener, zookeeper_clients)?;
        }
        let mut config = ControllerConfig {
            directory: directories.controller,
            settings: settings.clone(),
            voters: voters.clone(),
            listener,
            guard,
            credentials: to_controllers.clone(),
            engine: engine.clone(),
        };
        if must_ask {
            let search = roles.stop.clone().run_until_cancelled_owned(with_voters(config));
            let Some(found) = on(control, search).await else { return Ok(None) };
            config = found?;
        }
        let started = on(control, Controller::start(config)).await?;
        roles.controller.get_or_init(|| started);
    } else if must_ask {
        let search = discover_as_broker(&env, config.node_id, &voters, &to_controllers);
        let Some(found) = roles.stop.run_until_cancelled(search).await else { return Ok(None) };
        found?;
    }
    if roles.is_broker() {
        let control = control.clone();
        let broker_config = BrokerConfig {
            directory: directories.broker,
            settings: settings.clone(),
            listeners,
            inter_broker_listener,
            voters,
            to_controllers,
            to_brokers,
            guarded,
            initial_topics: config.initial_topics,
            forecaster: highwater_controller::what_if::forecast,
            control,
        };
        let started = Broker::start(broker_config).await?;
        let broker = roles.broker.get_or_init(|| started).clone();
        if config.in_image {
            let id = config.node_id;
            env.spawn(async move {
                broker.wait_until_ready().await;
                info!("for tools that wait for Kafka's words: [KafkaServer id={id}] started, {KAFKAS_WORDS}");
            });
        }
    }

    // After a failure there is no controlled shutdown and no clean-shutdown mark, so the node's peers see a crash.
    let next = tokio::select! {
        () = roles.stop.cancelled() => Ok(None),
        next = watch.run(&env, &roles) => next.map(Some),
        () = logging::follow_setting(host.clone(), roles.clone(), config.node_id, settings) => Ok(None),
        error = controller_failure(&roles) => return Err(error.into()),
        Some(error) = async { Some(roles.broker.get()?.failed().await) } => return Err(error.into()),
    };
    if let Some(broker) = roles.broker.get() {
        broker.shutdown().await;
    }
    if let Some(controller) = roles.controller.get().cloned() {
        let stopping = on(control, async move { controller.shutdown().await });
        if timeout(CONTROLLER_STOP_TIMEOUT, stopping).await.is_err() {
            warn!("stopping without closing the controller's store, because its disk does not answer");
        }
    }
    Ok(next?)
}

async fn with_voters(mut config: ControllerConfig) -> Result<ControllerConfig, DiscoveryError> {
    let ControllerConfig { directory, settings, listener, guard, credentials, voters, .. } = &mut config;
    let search = VoterSearch { directory, settings, listener, guard, credentials, voters };
    discover_as_controller(search).await?;
    Ok(config)
}

/// Waits for a failure of the controller that the node cannot go on with.
async fn controller_failure(roles: &Roles) -> ControllerError {
    if let Some(controller) = roles.controller.get() {
        let error = controller.failed().await;
        if !(roles.is_broker() && error.broker_can_continue()) {
            return error;
        }
        error!("this node goes on as a broker only: {error}");
    }
    future::pending().await
}

async fn on<T: Send + 'static>(runtime: &Handle, work: impl Future<Output = T> + Send + 'static) -> T {
    runtime.spawn(work).await.expect("the control runtime lasts as long as the process, which a panic ends")
}

impl Resources {
    fn take(host: &Arc<Host>, control: &Handle, config: &Config) -> Result<Self, NodeError> {
        let net = &*host.net;
        let guard = |name: &String| config.security.guards[name].clone();
        let mut listeners = Vec::new();
        for listener in &config.listeners.broker {
            let socket = bind(net, keys::LISTENERS.name(), &listener.bind)?;
            let mut advertised = listener.advertised.clone();
            if advertised.port == 0 {
                advertised.port = socket.local_addr()?.port();
            }
            listeners.push(Listener { name: listener.name.clone(), socket, advertised, guard: guard(&listener.name) });
        }
        let controller = config.listeners.controller.as_ref();
        let controller = {
            let _inside = control.enter();
            controller.map(|address| bind(net, keys::LISTENERS.name(), address)).transpose()?
        };
        let zookeeper_clients = match (&config.zookeeper, &config.listeners.controller) {
            (&ZooKeeper::StandIn { client_port: port }, Some(own)) if own.port != port => {
                let _inside = control.enter();
                Some(bind(net, "ZooKeeper's client port", &Address { host: String::new(), port })?)
            }
            _ => None,
        };
        let http = config.http.as_ref().map(|address| bind(net, keys::HTTP_LISTENER.name(), address)).transpose()?;

        let mut quorum = config.quorum();
        if let Some(socket) =
            controller.as_ref().filter(|_| quorum.voters.is_empty() && quorum.bootstrap_servers.is_empty())
        {
            let own = socket.local_addr()?;
            let host = if own.ip().is_unspecified() { "127.0.0.1".to_owned() } else { own.ip().to_string() };
            quorum.voters.insert(config.node_id, Address { host, port: own.port() });
        }
        let directories = Directories::open(host, config)?;
        Ok(Self {
            settings: Arc::new(config.settings.clone()),
            voters: directories.known_voters(quorum),
            directories,
            listeners,
            inter_broker_listener: config.listeners.inter_broker.clone(),
            controller: controller.map(|socket| (socket, guard(&config.listeners.quorum))),
            zookeeper_clients,
            http: http.map(|socket| Http {
                socket,
                tls: config.security.https.clone(),
                descriptors: DescriptorShares::new(&config.settings).http,
                auth: HttpAuth::new(&config.settings, &config.security, !config.listeners.broker.is_empty()),
            }),
        })
    }
}
