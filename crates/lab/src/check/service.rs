//! The processes of the user's service, and their output.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Check;
use super::supervisor::SUPERVISE_COMMAND;
use crate::{Cluster, Error};

/// How long a process has after SIGTERM.
const STOP_LIMIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const TAIL_BYTES: u64 = 8192;
const TAIL_LINES: usize = 20;

/// The file that every process of the service prints to.
pub(super) struct ServiceLog {
    path: PathBuf,
    file: File,
}

/// One process of the service, with whatever it starts. Dropping it kills them all.
pub(super) struct Instance {
    /// Its number in the journal.
    pub process: u32,
    pub started_at: Instant,
    supervisor: Child,
}

impl ServiceLog {
    pub fn create(check: &Check, cluster: &Cluster) -> Result<Self, Error> {
        let path = check.service_log.clone().unwrap_or_else(|| cluster.directory().join("service.log"));
        let file = File::create(&path).map_err(Error::io(format!("write {}", path.display())))?;
        Ok(Self { path, file })
    }

    /// Returns the last lines. There are none if the log is a terminal or a pipe.
    pub fn tail(&self) -> Vec<String> {
        let read = || {
            let metadata = self.file.metadata()?;
            let mut tail = Vec::new();
            if metadata.is_file() {
                let mut file = File::open(&self.path)?;
                file.seek(SeekFrom::Start(metadata.len().saturating_sub(TAIL_BYTES)))?;
                file.take(TAIL_BYTES).read_to_end(&mut tail)?;
            }
            io::Result::Ok(tail)
        };
        let tail = read().unwrap_or_default();
        let lines: Vec<_> = String::from_utf8_lossy(&tail).lines().map(str::to_owned).collect();
        lines[lines.len().saturating_sub(TAIL_LINES)..].to_vec()
    }
}

impl Instance {
    /// Starts the service. `instance` is 1, or 2 for the second one of a rebalance.
    pub fn start(check: &Check, servers: &str, log: &ServiceLog, instance: u8, process: u32) -> Result<Self, Error> {
        let spawn = || {
            let mut command = Command::new(&check.program);
            command.args([SUPERVISE_COMMAND, "--"]).args(&check.command);
            command.env("BOOTSTRAP_SERVERS", servers).env("HIGHWATER_BOOTSTRAP_SERVER", servers);
            command.env("HIGHWATER_INSTANCE", instance.to_string());
            command.stdin(Stdio::piped()).stdout(log.file.try_clone()?).stderr(log.file.try_clone()?);
            // In a group of its own, the supervisor survives whatever is sent to the check's group.
            command.process_group(0).spawn()
        };
        let supervisor = spawn().map_err(Error::io(format!("run the program {}", check.program.display())))?;
        Ok(Self { process, started_at: Instant::now(), supervisor })
    }

    /// Returns the exit code, once it has ended.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.supervisor.try_wait().ok()?.map(|status| status.code().unwrap_or(1))
    }

    /// Sends SIGKILL, and waits until every process is gone.
    pub async fn kill(&mut self) {
        self.supervisor.stdin = None;
        while matches!(self.supervisor.try_wait(), Ok(None)) {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Sends SIGTERM, and SIGKILL if that does not end it.
    pub async fn stop(&mut self) {
        let deadline = Instant::now() + STOP_LIMIT;
        let was_asked = self.supervisor.stdin.as_mut().is_some_and(|input| input.write_all(b"\n").is_ok());
        while was_asked && self.exit_code().is_none() && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
        }
        self.kill().await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // This closes the supervisor's input first. It fails only for a process that is already gone.
        let _ = self.supervisor.wait();
    }
}
