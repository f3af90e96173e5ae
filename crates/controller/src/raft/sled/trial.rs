//! Reads the Raft log once in a child process, before the node opens it.
//!
//! sled panics on some damaged files, such as one with a flipped bit in an old segment. A panic ends the process, so
//! without this check the node would crash at every start, and never copy the log from the other voters.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::error::damage;

/// The subcommand with which a program runs [`run_trial_read`] on the path that follows.
pub const TRIAL_READ_COMMAND: &str = "read-controller-log";
/// With this exit code, the child prints the operating system's error number.
const SYSTEM_ERROR: u8 = 3;
/// With this exit code, the child prints a description of the damage.
const DAMAGED: u8 = 4;
const PANICKED: u8 = 101;
/// This limit ends a read that loops for ever. Time spent waiting for a slow disk does not count.
const CPU_SECONDS: u64 = 60;

/// Reads the log. This is the main function of the child process.
pub fn run_trial_read(path: &Path) -> ExitCode {
    let _ = setrlimit(Resource::Cpu, Rlimit { current: Some(CPU_SECONDS), maximum: Some(CPU_SECONDS + 1) });
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let Err(error) = super::read_through(path) else { return ExitCode::SUCCESS };
    let (code, text) = match error.raw_os_error() {
        Some(number) => (SYSTEM_ERROR, number.to_string()),
        None if error.kind() == io::ErrorKind::InvalidData => (DAMAGED, error.to_string()),
        // The node will get any other error itself when it opens the log.
        None => return ExitCode::SUCCESS,
    };
    let _ = write!(io::stdout(), "{text}");
    ExitCode::from(code)
}

/// Blocks until `program` has read the log at `path`.
pub(super) fn read_in_child(program: &Path, path: &Path) -> io::Result<()> {
    let mut command = Command::new(program);
    command.args([TRIAL_READ_COMMAND, "--"]).arg(path).stdin(Stdio::null()).stderr(Stdio::null());
    let output = match command.output() {
        // The program has been removed since the node started. The log is most likely intact.
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            return Ok(());
        }
        output => output?,
    };
    let text = String::from_utf8_lossy(&output.stdout);
    let crashes = [Signal::ABORT, Signal::SEGV, Signal::BUS, Signal::ILL, Signal::XCPU].map(Signal::as_raw);
    let crashed = || damage("its log is damaged so that sled cannot read it");
    match (output.status.code().map(|code| code as u8), output.status.signal()) {
        (Some(0), _) => Ok(()),
        (Some(SYSTEM_ERROR), _) => Err(io::Error::from_raw_os_error(text.parse().map_err(io::Error::other)?)),
        (Some(DAMAGED), _) => Err(damage(text)),
        (Some(PANICKED), _) => Err(crashed()),
        (_, Some(signal)) if crashes.contains(&signal) => Err(crashed()),
        // The child was killed, or lacked the memory or the descriptors to start. That says nothing about the log.
        _ => Err(io::Error::new(
            io::ErrorKind::Interrupted,
            format!("the check of its log ended with {}", output.status),
        )),
    }
}
