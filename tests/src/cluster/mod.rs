//! Whole nodes in one process. Everything above the seams of `highwater-env` is the production code, and everything
//! below them is in memory.
//!
//! Each node has a paused runtime of its own, and so has the client. One thread runs them in turns, a tick at a time.

mod disk;
pub(crate) mod host;
pub(crate) mod network;
mod store;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use highwater_env::fs::Fs;
use highwater_env::net::Net;
use highwater_env::{Host, WallClock};
use highwater_metadata::Timestamp;
use highwater_node::{Config, NodeError, Platform, Sources};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::disk::Disk;
use self::host::{Clock, InlineThreads, SeededRandom};
use self::network::Network;
use self::store::LogEngine;

/// Every node's `log.dirs`.
pub const DATA_DIRECTORY: &str = "/data";

const BROKER_PORT: u16 = 9092;
const CONTROLLER_PORT: u16 = 9093;
/// The client has the address that a node with this id would have.
const CLIENT_ID: u8 = 200;
/// A message takes up to this long, because its receiver may have had its turn already.
const TICK: Duration = Duration::from_millis(5);
/// A wait fails after this much simulated time.
const WAIT_LIMIT: Duration = Duration::from_secs(600);

/// A cluster whose nodes are both brokers and controllers, with ids from 1.
pub struct Cluster {
    disks: BTreeMap<u8, Disk>,
    running: BTreeMap<u8, Process>,
    settings: Vec<String>,
    network: Network,
    clock: Arc<Clock>,
    random: fastrand::Rng,
    client: Runtime,
}

struct Process {
    runtime: Runtime,
    stop: CancellationToken,
    outcome: JoinHandle<Result<(), NodeError>>,
}

impl Cluster {
    /// Starts the nodes. Each setting is `name=value`.
    pub fn start(seed: u64, nodes: u8, settings: &[&str]) -> Self {
        let mut cluster = Self {
            disks: (1..=nodes).map(|id| (id, new_disk())).collect(),
            running: BTreeMap::new(),
            settings: settings.iter().map(|setting| setting.to_string()).collect(),
            network: Network::default(),
            clock: Arc::default(),
            random: fastrand::Rng::with_seed(seed),
            client: paused_runtime(),
        };
        (1..=nodes).for_each(|id| cluster.start_node(id));
        cluster
    }

    /// Returns the address of a node's Kafka listener.
    pub fn address(id: u8) -> SocketAddr {
        SocketAddr::new(ip(id), BROKER_PORT)
    }

    /// Returns the network as the client sees it.
    pub fn client_net(&self) -> Arc<dyn Net> {
        self.network.interface(ip(CLIENT_ID))
    }

    pub fn disk(&self, id: u8) -> &dyn Fs {
        &self.disks[&id]
    }

    /// Returns the simulated time since the cluster started.
    pub fn elapsed(&self) -> Duration {
        self.clock.elapsed()
    }

    pub fn wall_clock(&self) -> Timestamp {
        self.clock.now()
    }

    /// Runs the cluster until the client's `work` is done.
    pub fn run<T: Send + 'static>(&mut self, work: impl Future<Output = T> + Send + 'static) -> T {
        let work = self.client.spawn(work);
        self.run_until("the client is done", |_| work.is_finished());
        finish(work)
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.elapsed() + duration;
        while self.elapsed() < end {
            self.tick();
        }
    }

    /// Runs the cluster until `condition` holds, and panics if that takes too long.
    pub fn run_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let deadline = self.elapsed() + WAIT_LIMIT;
        while !condition(self) {
            assert!(self.elapsed() < deadline, "waited {WAIT_LIMIT:?} in vain until {what}");
            self.tick();
        }
    }

    pub fn start_node(&mut self, id: u8) {
        assert!(!self.running.contains_key(&id), "node {id} is running");
        let random = Arc::new(SeededRandom::new(self.random.fork()));
        let host = Arc::new(Host {
            fs: Arc::new(self.disks[&id].clone()),
            net: self.network.interface(ip(id)),
            threads: Arc::new(InlineThreads(random.clone())),
            time: self.clock.clone(),
            random,
            log_limits: Default::default(),
            log_levels: Default::default(),
        });
        let runtime = paused_runtime();
        let engine = Arc::new(LogEngine(host.fs.clone()));
        let platform = Platform { host, control: runtime.handle().clone(), engine };
        let stop = CancellationToken::new();
        let outcome = runtime.spawn(highwater_node::serve(self.config(id), platform, stop.clone()));
        self.running.insert(id, Process { runtime, stop, outcome });
    }

    /// Stops a node as SIGTERM does.
    pub fn stop(&mut self, id: u8) {
        self.running[&id].stop.cancel();
        self.run_until("the node has stopped", |cluster| cluster.running[&id].outcome.is_finished());
        finish(self.end_process(id, Disk::after_kill)).unwrap_or_else(|error| panic!("node {id} has failed: {error}"));
    }

    /// Ends a node at once. Its disk keeps everything that was written.
    pub fn kill(&mut self, id: u8) {
        self.end_process(id, Disk::after_kill);
    }

    /// Ends a node at once. Its disk keeps only what was synced.
    pub fn cut_power(&mut self, id: u8) {
        self.end_process(id, Disk::after_power_loss);
    }

    /// The disk is copied first, so that nothing that the node's destructors do reaches the next start.
    fn end_process(&mut self, id: u8, remains: fn(&Disk) -> Disk) -> JoinHandle<Result<(), NodeError>> {
        self.disks.insert(id, remains(&self.disks[&id]));
        self.running.remove(&id).unwrap_or_else(|| panic!("node {id} is not running")).outcome
    }

    fn tick(&mut self) {
        for runtime in self.running.values().map(|process| &process.runtime).chain([&self.client]) {
            runtime.block_on(async { sleep(TICK).await });
        }
        self.clock.advance(TICK);
        let has_failed = |process: &Process| process.outcome.is_finished() && !process.stop.is_cancelled();
        if let Some((id, process)) = self.running.extract_if(.., |_, process| has_failed(process)).next() {
            panic!("node {id} has ended by itself: {:?}", finish(process.outcome));
        }
    }

    fn config(&self, id: u8) -> Config {
        let voters = Vec::from_iter(self.disks.keys().map(|&id| format!("{id}@{}:{CONTROLLER_PORT}", ip(id))));
        let own = [
            format!("node.id={id}"),
            "process.roles=broker,controller".to_owned(),
            format!("listeners=PLAINTEXT://{},CONTROLLER://{}:{CONTROLLER_PORT}", Self::address(id), ip(id)),
            "controller.listener.names=CONTROLLER".to_owned(),
            format!("controller.quorum.voters={}", voters.join(",")),
            format!("log.dirs={DATA_DIRECTORY}"),
        ];
        let sources = Sources { overrides: [&own[..], &self.settings].concat(), ..Sources::default() };
        Config::load(&sources).unwrap_or_else(|error| panic!("{error}"))
    }
}

/// The addresses exist only in the cluster's [`Network`].
fn ip(id: u8) -> IpAddr {
    IpAddr::from([192, 0, 2, id])
}

/// Returns a disk with an empty data directory, like a mounted volume.
fn new_disk() -> Disk {
    let disk = Disk::default();
    let fs: &dyn Fs = &disk;
    fs.create_dir(Path::new(DATA_DIRECTORY), 0o750).and_then(|()| fs.sync_directory(Path::new("/"))).unwrap();
    disk
}

/// The runtime has no I/O driver, so code that goes around the seams to a real socket panics.
fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// Returns the result of a finished task, or passes on its panic.
fn finish<T>(task: JoinHandle<T>) -> T {
    task.now_or_never()
        .expect("the task is finished")
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
