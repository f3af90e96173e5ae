//! Whole nodes in one process. Everything above the seams of `highwater-env` is the production code, and everything
//! below them is in memory.
//!
//! Each node has a paused runtime of its own, and so has the client. One thread runs them in turns, a tick at a time.

mod dialer;
mod disk;
pub(crate) mod host;
mod layout;
pub(crate) mod network;
mod store;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use highwater_env::fs::Fs;
use highwater_env::net::Net;
use highwater_env::{Host, WallClock};
use highwater_metadata::Timestamp;
use highwater_node::{NodeError, Platform};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{advance, sleep};
use tokio_util::sync::CancellationToken;

pub use self::dialer::dialer;
use self::disk::CrashPoint;
pub use self::disk::{Call, Disk, Failures};
pub use self::host::DiskSpeed;
use self::host::{Clock, Drift, Halt, InlineThreads, SeededRandom, SkewedClock};
pub use self::layout::{DATA_DIRECTORY, Layout, broker_address, controller_address, ip};
use self::network::{LinkFault, Network};
use self::store::LogEngine;

/// The client has the address that a node with this id would have.
const CLIENT_ID: u8 = 200;
/// A message takes up to this long, because its receiver may have had its turn already.
const TICK: Duration = Duration::from_millis(5);
/// A wait fails after this much simulated time.
const WAIT_LIMIT: Duration = Duration::from_secs(600);

thread_local! {
    static RUNNING_NODE: Cell<Option<u8>> = const { Cell::new(None) };
}

/// The machines of a cluster, the processes that run on them, and the network between them.
pub struct Cluster {
    layout: Layout,
    machines: BTreeMap<u8, Machine>,
    running: BTreeMap<u8, Process>,
    settings: Vec<String>,
    network: Network,
    clock: Arc<Clock>,
    random: fastrand::Rng,
    client: Runtime,
}

/// What outlives a node's process.
struct Machine {
    disk: Disk,
    disk_speed: Arc<Mutex<DiskSpeed>>,
    clock: Arc<SkewedClock>,
    drift: Drift,
}

struct Process {
    runtime: Runtime,
    stop: CancellationToken,
    halt: Halt,
    is_frozen: bool,
    /// The time that has passed since the runtime last had a turn.
    missed: Duration,
    outcome: JoinHandle<Result<(), NodeError>>,
}

/// Returns the node whose turn it is on this thread.
pub fn running_node() -> Option<u8> {
    RUNNING_NODE.get()
}

impl Cluster {
    /// Starts nodes that are both brokers and controllers, with ids from 1. Each setting is `name=value`.
    pub fn start(seed: u64, nodes: u8, settings: &[&str]) -> Self {
        let ids = Vec::from_iter(1..=nodes);
        let layout = Layout { brokers: ids.clone(), controllers: ids.clone(), voters: ids };
        Self::start_with(seed, layout, settings.iter().map(|setting| setting.to_string()).collect())
    }

    pub fn start_with(seed: u64, layout: Layout, settings: Vec<String>) -> Self {
        let clock = Arc::<Clock>::default();
        let nodes = layout.nodes();
        let machine = || Machine {
            disk: new_disk(),
            disk_speed: Arc::default(),
            clock: Arc::new(SkewedClock { clock: clock.clone(), skew_millis: 0.into() }),
            drift: Drift::default(),
        };
        let mut cluster = Self {
            layout,
            machines: nodes.iter().map(|&id| (id, machine())).collect(),
            running: BTreeMap::new(),
            settings,
            network: Network::default(),
            clock,
            random: fastrand::Rng::with_seed(seed),
            client: paused_runtime(),
        };
        nodes.into_iter().for_each(|id| cluster.start_node(id));
        cluster
    }

    /// Returns the address of a node's Kafka listener.
    pub fn address(id: u8) -> SocketAddr {
        broker_address(id)
    }

    /// Returns the network as the client sees it.
    pub fn client_net(&self) -> Arc<dyn Net> {
        self.network.interface(ip(CLIENT_ID))
    }

    pub fn disk(&self, id: u8) -> &dyn Fs {
        &self.machines[&id].disk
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
        let machine = &self.machines[&id];
        let random = Arc::new(SeededRandom::new(self.random.fork()));
        let halt = Halt::default();
        self.network.power_on(ip(id));
        let host = Arc::new(Host {
            fs: Arc::new(machine.disk.clone()),
            page_cache: Arc::new(highwater_env::UnknownPageCache),
            net: self.network.process_interface(ip(id), halt.clone()),
            threads: Arc::new(InlineThreads { random: random.clone(), disk_speed: machine.disk_speed.clone() }),
            time: machine.clock.clone(),
            random,
            log_limits: Default::default(),
            log_levels: Default::default(),
        });
        let runtime = paused_runtime();
        let engine = Arc::new(LogEngine(host.fs.clone()));
        let platform = Platform { host, control: runtime.handle().clone(), engine };
        let stop = CancellationToken::new();
        let config = self.layout.config(id, &self.settings);
        let outcome = runtime.spawn(highwater_node::serve(config, platform, stop.clone()));
        self.running.insert(id, Process { runtime, stop, halt, is_frozen: false, missed: Duration::ZERO, outcome });
    }

    /// Stops a node as SIGTERM does.
    pub fn stop(&mut self, id: u8) {
        self.begin_stop(id);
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

    /// Cuts a node off from the other nodes for good. The client still reaches it.
    pub fn isolate(&self, id: u8) {
        for &other in self.machines.keys().filter(|&&other| other != id) {
            self.network.add_fault(ip(id), ip(other), LinkFault::Cut);
            self.network.add_fault(ip(other), ip(id), LinkFault::Cut);
        }
    }

    /// The disk is copied first, so that nothing that the node's destructors do reaches the next start.
    fn end_process(&mut self, id: u8, remains: fn(&Disk) -> Disk) -> JoinHandle<Result<(), NodeError>> {
        self.replace_disk(id, remains(&self.machines[&id].disk));
        let process = self.running.remove(&id).unwrap_or_else(|| panic!("node {id} is not running"));
        process.halt.set();
        self.network.close_all(ip(id));
        process.outcome
    }

    fn tick(&mut self) {
        self.step();
        let has_failed = |process: &Process| process.outcome.is_finished() && !process.stop.is_cancelled();
        if let Some((id, process)) = self.running.extract_if(.., |_, process| has_failed(process)).next() {
            panic!("node {id} has ended by itself: {:?}", finish(process.outcome));
        }
    }
}

/// The controls for a caller that runs the cluster a step at a time, and deals with nodes that end.
impl Cluster {
    /// Gives each node a turn, in a random order, and then the client.
    pub(crate) fn step(&mut self) {
        let mut turns = Vec::from_iter(&mut self.running);
        self.random.shuffle(&mut turns);
        for (&id, process) in turns {
            let machine = self.machines.get_mut(&id).expect("the node exists");
            let gained = machine.drift.advance(TICK);
            machine.clock.skew_millis.fetch_add(gained, Ordering::Relaxed);
            let tick = Duration::from_millis((TICK.as_millis() as i64 + gained).cast_unsigned());
            if process.is_frozen || process.halt.is_set() {
                process.missed += tick;
                continue;
            }
            let missed = std::mem::take(&mut process.missed);
            RUNNING_NODE.set(Some(id));
            process.runtime.block_on(async {
                if !missed.is_zero() {
                    advance(missed).await;
                }
                sleep(tick).await;
            });
        }
        RUNNING_NODE.set(None);
        self.client.block_on(async { sleep(TICK).await });
        self.clock.advance(TICK);
        self.network.advance_to(self.clock.elapsed());
    }

    pub(crate) fn is_running(&self, id: u8) -> bool {
        self.running.contains_key(&id)
    }

    /// Returns how a node has ended, if it has just done so.
    pub(crate) fn take_outcome(&mut self, id: u8) -> Option<Result<(), NodeError>> {
        let process = self.running.get(&id)?;
        let has_ended = process.outcome.is_finished() && !process.halt.is_set();
        has_ended.then(|| finish(self.end_process(id, Disk::after_kill)))
    }

    pub(crate) fn begin_stop(&self, id: u8) {
        self.running[&id].stop.cancel();
    }

    pub(crate) fn set_frozen(&mut self, id: u8, is_frozen: bool) {
        if let Some(process) = self.running.get_mut(&id) {
            process.is_frozen = is_frozen;
        }
    }

    /// Makes a node halt in the middle of its work, just before a call to its disk. The caller then kills it.
    pub(crate) fn set_crash_point(&self, id: u8, call: Call, calls_left: u32) {
        self.machines[&id].disk.set_crash_point(CrashPoint { call, calls_left, halt: self.running[&id].halt.clone() });
    }

    pub(crate) fn has_halted(&self, id: u8) -> bool {
        self.running.get(&id).is_some_and(|process| process.halt.is_set())
    }

    pub fn simulated_disk(&self, id: u8) -> &Disk {
        &self.machines[&id].disk
    }

    /// The node's next process gets this disk.
    pub(crate) fn replace_disk(&mut self, id: u8, disk: Disk) {
        self.machines.get_mut(&id).expect("the node exists").disk = disk;
    }

    pub fn set_disk_speed(&self, id: u8, speed: DiskSpeed) {
        *self.machines[&id].disk_speed.lock() = speed;
    }

    pub(crate) fn shift_wall_clock(&self, id: u8, millis: i64) {
        self.machines[&id].clock.skew_millis.fetch_add(millis, Ordering::Relaxed);
    }

    /// Returns by how many milliseconds a machine's wall clock is ahead.
    pub(crate) fn wall_clock_skew(&self, id: u8) -> i64 {
        self.machines[&id].clock.skew_millis.load(Ordering::Relaxed)
    }

    /// Makes both clocks of a machine run faster or slower. The wall clock first loses what an earlier drift has added.
    pub(crate) fn set_clock_drift(&mut self, id: u8, percent: i64) {
        let machine = self.machines.get_mut(&id).expect("the node exists");
        let earlier = std::mem::replace(&mut machine.drift, Drift::new(percent));
        self.shift_wall_clock(id, -earlier.gained_millis());
    }

    pub(crate) fn network(&self) -> &Network {
        &self.network
    }

    pub(crate) fn clock(&self) -> &Arc<Clock> {
        &self.clock
    }

    pub(crate) fn client_runtime(&self) -> &Handle {
        self.client.handle()
    }
}

/// Returns a disk with an empty data directory, like a mounted volume.
pub(crate) fn new_disk() -> Disk {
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
