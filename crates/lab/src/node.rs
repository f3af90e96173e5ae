//! One node of a local cluster: its files, its ports and its process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::{env, thread};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::sync::watch;

use crate::cluster_dir::replace_file;
use crate::disk_fault::DiskFaultFile;
use crate::ports::Port;
use crate::{Error, Exit, Role};

/// A node of a [`Cluster`](crate::Cluster). Its addresses stay the same across restarts.
#[derive(Debug)]
pub struct Node {
    id: i32,
    role: Role,
    rack: Option<String>,
    program: PathBuf,
    folder: PathBuf,
    ports: Arc<Ports>,
    process: Arc<Mutex<Option<Process>>>,
    /// The process, from its start until it is killed or ends.
    running: watch::Sender<Option<Pid>>,
    /// Whether it is being removed, or has been. It cannot be started then.
    is_leaving: Arc<AtomicBool>,
    pub(crate) disk_fault: Arc<DiskFaultFile>,
}

#[derive(Debug)]
struct Ports {
    /// The port in its address. For a broker, a relay listens there.
    advertised: Port,
    /// Where the relay for clients finds a broker.
    own: Option<Port>,
    http: Port,
    /// Where the relay for other brokers finds a broker.
    replication: Option<Port>,
}

/// A process that is running, or whose exit has not been reported yet.
#[derive(Debug)]
struct Process {
    child: Child,
    paused: bool,
    /// Whether the process has answered the lab, which shows that it has finished starting.
    has_answered: bool,
    /// Whether a caller is ending the process, and waits for its exit.
    exit_expected: bool,
}

impl Node {
    /// Returns the node's `node.id`.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// Returns the node's role.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Returns a broker's `broker.rack`, if it has one.
    pub fn rack(&self) -> Option<&str> {
        self.rack.as_deref()
    }

    /// Returns the `host:port` at which a broker serves clients, through its relay, and a controller the other nodes.
    pub fn address(&self) -> String {
        format!("localhost:{}", self.ports.advertised.number)
    }

    /// Returns the `host:port` of its health checks and metrics.
    pub fn http_address(&self) -> String {
        format!("localhost:{}", self.ports.http.number)
    }

    /// Returns the id of its process, unless that has ended.
    pub fn pid(&self) -> Option<u32> {
        self.process().as_mut().and_then(|process| process.is_alive().then(|| process.child.id()))
    }

    /// Returns whether its process is frozen by [`Cluster::pause`](crate::Cluster::pause).
    pub fn is_paused(&self) -> bool {
        self.process().as_mut().is_some_and(|process| process.paused && process.is_alive())
    }

    /// Returns the node's `log.dirs`.
    pub fn data_directory(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// Returns the node's `server.properties`, which is rewritten when a cluster starts or its nodes change.
    pub fn config_file(&self) -> PathBuf {
        self.folder.join("server.properties")
    }

    /// Returns the file with the output of all its runs.
    pub fn log_file(&self) -> PathBuf {
        self.folder.join("output.log")
    }

    pub(crate) fn new(
        id: i32,
        role: Role,
        rack: Option<String>,
        program: PathBuf,
        folder: PathBuf,
        port: Port,
    ) -> Result<Self, Error> {
        let for_broker = || (role == Role::Broker).then(Port::free).transpose();
        let ports = Ports { advertised: port, own: for_broker()?, http: Port::free()?, replication: for_broker()? };
        Ok(Self {
            id,
            role,
            rack,
            program,
            disk_fault: Arc::new(DiskFaultFile::new(&folder)),
            folder,
            ports: Arc::new(ports),
            process: Arc::default(),
            running: watch::Sender::default(),
            is_leaving: Arc::default(),
        })
    }

    /// Returns another handle to this node. It is not `Clone`, so that no user can keep a process beyond its cluster.
    pub(crate) fn share(&self) -> Self {
        Self {
            id: self.id,
            role: self.role,
            rack: self.rack.clone(),
            program: self.program.clone(),
            folder: self.folder.clone(),
            ports: self.ports.clone(),
            process: self.process.clone(),
            running: self.running.clone(),
            is_leaving: self.is_leaving.clone(),
            disk_fault: self.disk_fault.clone(),
        }
    }

    pub(crate) fn set_leaving(&self, is_leaving: bool) {
        // The lock lets a start that is under way finish first.
        let _process = self.process();
        self.is_leaving.store(is_leaving, Ordering::Relaxed);
    }

    pub(crate) fn check_not_leaving(&self) -> Result<(), Error> {
        match self.is_leaving.load(Ordering::Relaxed) {
            true => Err(Error::Unavailable(format!("{} {} is being removed", self.role, self.id))),
            false => Ok(()),
        }
    }

    pub(crate) fn replication_port(&self) -> Option<u16> {
        self.ports.replication.as_ref().map(|port| port.number)
    }

    pub(crate) fn program(&self) -> &Path {
        &self.program
    }

    /// Returns a watch on its process, which is cleared just before a kill, and right after any other end.
    pub(crate) fn watch_process(&self) -> watch::Receiver<Option<Pid>> {
        self.running.subscribe()
    }

    /// Kills its process, and waits for that.
    pub(crate) fn kill_now(&self) {
        *self.process() = None;
    }

    /// Returns the port that the node itself listens on. No fault touches what is sent there.
    pub(crate) fn port(&self) -> u16 {
        self.ports.own.as_ref().unwrap_or(&self.ports.advertised).number
    }

    /// Returns the port in its [`address`](Self::address).
    pub(crate) fn advertised_port(&self) -> u16 {
        self.ports.advertised.number
    }

    pub(crate) fn configure(&self, settings: &BTreeMap<String, String>) -> Result<(), Error> {
        let escape = |text: &str| text.replace('\\', r"\\").replace('\n', r"\n").replace('#', r"\#");
        let lines: String =
            settings.iter().map(|(name, value)| format!("{}={}\n", escape(name), escape(value))).collect();
        let path = self.config_file();
        replace_file(&path, &lines).map_err(Error::io(format!("write {}", path.display())))
    }

    pub(crate) fn spawn(&self) -> Result<(), Error> {
        let mut process = self.process();
        if process.as_mut().is_some_and(Process::is_alive) {
            return Err(Error::AlreadyRunning(self.id));
        }
        self.check_not_leaving()?;
        if self.role == Role::Broker {
            let data = self.data_directory();
            highwater_log::power_loss::watch(&data).map_err(Error::io(format!("write to {}", data.display())))?;
        }
        let log = self.log_file();
        let output = File::options().create(true).append(true).open(&log);
        let output = output.map_err(Error::io(format!("write {}", log.display())))?;
        let mut command = Command::new(&self.program);
        // Settings in the environment would beat the node's file.
        for (name, _) in env::vars_os() {
            if ["KAFKA_", "HIGHWATER_", "CLUSTER_ID"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        // However this process dies, the pipe closes and the node exits. A process group of its own keeps Ctrl-C from
        // the node, so that the cluster can stop in order.
        command.arg("server").arg(self.config_file()).arg("--exit-with-stdin").process_group(0);
        command.arg("--disk-fault-file").arg(self.disk_fault.path());
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(output);
        let started = Process::start(command, self.running.clone());
        *process = Some(started.map_err(Error::io(format!("run the program {}", self.program.display())))?);
        Ok(())
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<(), Error> {
        let mut process = self.process();
        // Only `is_alive` reaps, so under this lock the id cannot pass to another process.
        let process = process.as_mut().and_then(|process| process.is_alive().then_some(process));
        let process = process.ok_or(Error::NotRunning(self.id))?;
        if signal == Signal::KILL {
            self.running.send_replace(None);
        }
        let sent = kill_process(Pid::from_child(&process.child), signal).map_err(io::Error::from);
        sent.map_err(Error::io(format!("send a signal to node {}", self.id)))?;
        match signal {
            Signal::STOP => process.paused = true,
            Signal::CONT => process.paused = false,
            _ => process.exit_expected = true,
        }
        Ok(())
    }

    /// Returns whether it has been sent SIGSTOP, and some of its threads may still run.
    pub(crate) fn is_pausing(&self) -> bool {
        let mut process = self.process();
        let Some(process) = process.as_mut().and_then(|it| (it.paused && it.is_alive()).then_some(it)) else {
            return false;
        };
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::Pid(Pid::from_child(&process.child)), options), Ok(None))
    }

    /// Changes the node's files while it has no process, and prevents a start meanwhile.
    pub(crate) fn with_files<T>(&self, change: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Error> {
        let mut process = self.process();
        if process.as_mut().is_some_and(Process::is_alive) {
            return Err(Error::AlreadyRunning(self.id));
        }
        let data = self.data_directory();
        change(&data).map_err(Error::io(format!("change the files in {}", data.display())))
    }

    /// Returns whether it was started and has been neither paused nor told to end.
    pub(crate) fn should_answer(&self) -> bool {
        self.process().as_ref().is_some_and(|process| !process.paused && !process.exit_expected)
    }

    pub(crate) fn mark_answered(&self) {
        self.process().iter_mut().for_each(|process| process.has_answered = true);
    }

    /// Returns whether there is a known reason for it to keep a request waiting.
    pub(crate) fn may_hang(&self) -> bool {
        self.disk_fault.get().is_some() || self.process().as_ref().is_none_or(|it| it.paused || !it.has_answered)
    }

    /// Takes the exit of the node's process, if it has exited and `exit_expected` says rightly whether that was
    /// requested.
    pub(crate) fn take_exit(&self, exit_expected: bool) -> Option<Exit> {
        let mut process = self.process();
        let status =
            process.as_mut().filter(|process| process.exit_expected == exit_expected)?.child.try_wait().ok()??;
        *process = None;
        Some(Exit { node: self.id, role: self.role, status, last_line: self.last_line().unwrap_or_default() })
    }

    fn last_line(&self) -> io::Result<String> {
        const TAIL_BYTES: u64 = 2048;
        let mut file = File::open(self.log_file())?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        let mut tail = Vec::new();
        file.take(TAIL_BYTES).read_to_end(&mut tail)?;
        let tail = String::from_utf8_lossy(&tail);
        Ok(tail.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned())
    }

    fn process(&self) -> MutexGuard<'_, Option<Process>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Process {
    /// Spawns the process from a dedicated thread. On Linux, a paused node is woken when its parent thread ends. The
    /// caller's thread may end at any time, so each node gets a thread that lives as long as the process.
    fn start(mut command: Command, running: watch::Sender<Option<Pid>>) -> io::Result<Self> {
        let (started, child) = mpsc::channel();
        thread::Builder::new().name("node-parent".into()).spawn(move || {
            let child = command.spawn();
            let pid = child.as_ref().ok().map(Pid::from_child);
            running.send_replace(pid);
            let _ = started.send(child);
            let Some(pid) = pid else { return };
            // This leaves the exit status for `Child`. It fails if that has taken the status already.
            let _ = retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
            running.send_if_modified(|running| running.take_if(|running| *running == pid).is_some());
        })?;
        Ok(Self {
            child: child.recv().map_err(io::Error::other)??,
            paused: false,
            has_answered: false,
            exit_expected: false,
        })
    }

    fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either can fail only for a process that is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
