//! Real controllers and links in one process. Each has a thread and a runtime of its own, to be killed or frozen.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use highwater_controller::{Controller, ControllerConfig, ControllerError, Sled};
use highwater_env::directory::DataDirectory;
use highwater_metadata::protocol::{AdminRequest, NewTopic, RegistrationRequest, Reply, Request};
use highwater_metadata::settings::Settings;
use highwater_metadata::{
    Address, BrokerInfo, BrokerState, FeatureLevel, IncarnationId, MetadataImage, NodeId, TopicId, Voters,
};
use highwater_rpc::controller_link::{CallError, ControllerLink, ControllerResponse, LinkConfig};
use highwater_rpc::known_voters::{KnownVoters, QuorumConfig};
use tempfile::TempDir;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use uuid::Uuid;

pub const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Cluster {
    pub voters: Voters,
    pub running: BTreeMap<i32, (Controller, Process)>,
    /// The ports stay bound for the whole test, so that no other test takes a dead voter's port. A dead voter therefore
    /// never refuses connections.
    listeners: BTreeMap<i32, TcpListener>,
    settings: Arc<Settings>,
    root: TempDir,
}

/// A simulated process. Dropping it acts as a kill: its tasks end at once, and its sockets close.
pub struct Process {
    pub runtime: Handle,
    kill: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

pub struct Broker {
    pub link: ControllerLink,
    pub process: Process,
}

impl Cluster {
    /// Creates voters 1 to `voters` without starting them.
    pub fn new(voters: i32, settings: &[(&str, &str)]) -> Self {
        let listeners: BTreeMap<_, _> =
            (1..=voters).map(|id| (id, TcpListener::bind("127.0.0.1:0").unwrap())).collect();
        let address =
            |listener: &TcpListener| Address { host: "localhost".into(), port: listener.local_addr().unwrap().port() };
        Self {
            voters: listeners.iter().map(|(id, listener)| (NodeId(*id), address(listener))).collect(),
            running: BTreeMap::new(),
            listeners,
            settings: Arc::new(Settings::new(settings.iter().copied()).unwrap()),
            root: tempfile::tempdir().unwrap(),
        }
    }

    /// Starts the voters, and returns when all of them vote.
    pub fn started(voters: i32, settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(voters, settings);
        (1..=voters).for_each(|id| cluster.start(id));
        cluster.await_ready();
        cluster
    }

    /// Returns a voter's listener, for the process that plays that voter.
    pub fn listener(&self, id: i32, process: &Process) -> tokio::net::TcpListener {
        let listener = self.listeners[&id].try_clone().unwrap();
        listener.set_nonblocking(true).unwrap();
        let _inside = process.runtime.enter();
        listener.try_into().unwrap()
    }

    pub fn path(&self, id: i32) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    pub fn directory(&self, id: i32) -> Arc<DataDirectory> {
        Arc::new(until("the directory's lock", || {
            DataDirectory::open(highwater_env::os::host(), &self.path(id), NodeId(id)).ok()
        }))
    }

    fn known_voters(&self, directory: &Arc<DataDirectory>) -> Arc<KnownVoters> {
        KnownVoters::open(QuorumConfig { voters: self.voters.clone(), ..Default::default() }, vec![directory.clone()])
    }

    pub fn start(&mut self, id: i32) {
        let process = Process::new();
        let directory = self.directory(id);
        // The disk thread of a killed voter lets go of its files a moment after the rest.
        let controller = until("the store's lock", || {
            let listener = Box::new(self.listener(id, &process));
            let directory = directory.clone();
            let settings = self.settings.clone();
            let voters = self.known_voters(&directory);
            match process.run(Controller::start(ControllerConfig {
                directory,
                settings,
                voters,
                listener,
                guard: Default::default(),
                credentials: Default::default(),
                engine: Arc::new(Sled::default()),
            })) {
                Err(error) if error.to_string().contains("could not acquire lock") => None,
                started => Some(started.unwrap()),
            }
        });
        self.running.insert(id, (controller, process));
    }

    pub fn kill(&mut self, id: i32) {
        self.running.remove(&id).unwrap();
    }

    pub fn stop(&mut self, id: i32) {
        let (controller, process) = self.running.remove(&id).unwrap();
        process.run(async move { controller.shutdown().await });
    }

    pub fn wipe(&mut self, id: i32) {
        self.stop(id);
        std::fs::remove_dir_all(self.path(id)).unwrap();
    }

    pub fn controller(&self, id: i32) -> &Controller {
        &self.running[&id].0
    }

    pub fn failure(&self, id: i32) -> ControllerError {
        let controller = self.controller(id).clone();
        self.running[&id].1.run(async move { controller.failed().await })
    }

    pub fn await_ready(&self) {
        until("every running voter is ready", || self.running.values().all(|(it, _)| it.status().ready).then_some(()));
        self.active();
    }

    /// Waits for an active controller.
    pub fn active(&self) -> i32 {
        until("an active controller", || {
            let active = self.running.iter().filter(|(_, (controller, _))| controller.status().active);
            active.max_by_key(|(_, (controller, _))| controller.status().term).map(|(id, _)| *id)
        })
    }

    pub fn followers(&self) -> Vec<i32> {
        let active = self.active();
        self.running.keys().copied().filter(|id| *id != active).collect()
    }

    /// Starts a broker, and waits until it is unfenced.
    pub fn broker(&self, id: i32) -> Broker {
        let broker = self.broker_in(self.directory(id));
        let link = broker.link.clone();
        let epoch = broker.process.run(async move { link.registered().await });
        broker.await_image("it is unfenced", |image| image.active_epoch(NodeId(id)) == Some(epoch));
        broker
    }

    pub fn broker_in(&self, directory: Arc<DataDirectory>) -> Broker {
        self.broker_with(directory, BrokerInfo::default())
    }

    /// Starts a broker without replicas, which applies each image at once.
    pub fn broker_with(&self, directory: Arc<DataDirectory>, profile: BrokerInfo) -> Broker {
        let registration = RegistrationRequest {
            feature_level: FeatureLevel::LATEST,
            id: directory.node_id(),
            cluster_id: directory.cluster_id(),
            incarnation: IncarnationId(Uuid::new_v4()),
            storage: directory.storage_id(),
            profile,
            stopped_cleanly: None,
        };
        let heartbeat_interval = Duration::from_millis(200);
        let process = Process::new();
        let config = LinkConfig {
            voters: self.known_voters(&directory),
            registration,
            heartbeat_interval,
            directory,
            credentials: Default::default(),
        };
        let link = ControllerLink::start(config, &process.runtime);
        let applier = link.clone();
        let mut images = link.images();
        process.runtime.spawn(async move {
            loop {
                let position = images.borrow_and_update().position;
                applier.applied(position);
                images.changed().await.unwrap();
                assert!(images.borrow().position > position);
            }
        });
        Broker { link, process }
    }
}

impl Broker {
    pub fn call(&self, request: Request, timeout: Duration) -> Result<ControllerResponse, CallError> {
        let link = self.link.clone();
        self.process.run(async move { link.call(request, timeout).await })
    }

    /// Creates a topic, and waits until this broker sees it.
    pub fn create(&self, name: &str, partitions: i32) {
        let answer = self.call(creation(name, partitions, false), TIMEOUT).unwrap();
        assert!(matches!(&answer.reply, Reply::Created(results) if results[0].is_ok()), "{answer:?}");
        let image = self.await_image("the answer's position", |image| image.position >= answer.position);
        assert!(image.topic_named(name).is_some());
    }

    pub fn image(&self) -> Arc<MetadataImage> {
        self.link.images().borrow().clone()
    }

    pub fn await_image(&self, what: &str, holds: impl Fn(&MetadataImage) -> bool) -> Arc<MetadataImage> {
        until(what, || Some(self.image()).filter(|image| holds(image)))
    }

    pub fn await_fenced(&self, id: i32) -> Arc<highwater_metadata::BrokerRegistration> {
        let fenced =
            |image: &MetadataImage| image.brokers.get(&NodeId(id)).is_some_and(|it| it.state == BrokerState::Fenced);
        self.await_image("the broker is fenced", fenced).brokers[&NodeId(id)].clone()
    }
}

impl Process {
    pub fn new() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (handle, (kill, killed)) = (runtime.handle().clone(), oneshot::channel());
        let thread = thread::spawn(move || drop(runtime.block_on(killed)));
        Self { runtime: handle, kill: Some((kill, thread)) }
    }

    pub fn run<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> T {
        let (done, outcome) = mpsc::channel();
        self.runtime.spawn(async move { drop(done.send(task.await)) });
        outcome.recv_timeout(TIMEOUT * 2).expect("the task ends")
    }

    /// Stops the process until the result is dropped.
    pub fn freeze(&self) -> mpsc::Sender<()> {
        let ((thaw, thawed), (frozen, is_frozen)) = (mpsc::channel(), mpsc::channel());
        self.runtime.spawn(async move {
            frozen.send(()).unwrap();
            let _ = thawed.recv();
        });
        is_frozen.recv().unwrap();
        thaw
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let (kill, thread) = self.kill.take().unwrap();
        drop(kill);
        thread.join().unwrap();
    }
}

pub fn creation(name: &str, partitions: i32, validate_only: bool) -> Request {
    let topic = NewTopic {
        id: TopicId(Uuid::new_v4()),
        name: name.into(),
        partitions: Some(partitions),
        replication_factor: Some(1),
        assignment: Vec::new(),
        overrides: BTreeMap::new(),
        automatic: false,
    };
    Request::Admin { request: AdminRequest::CreateTopics(vec![topic]), validate_only }
}

#[track_caller]
pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "not within {TIMEOUT:?}: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn stays(what: &str, duration: Duration, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + duration;
    while Instant::now() < deadline {
        assert!(holds(), "no longer true: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
