//! A child process that cleans up after `highwater up`, even if that is killed.
//!
//! The cleaner makes a temporary directory and leads a process group. When its standard input ends, it deletes the
//! directory and kills the group.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, getpid, kill_process_group};
use tempfile::TempDir;

use crate::local::Signals;

pub const CLEANER_COMMAND: &str = "clean-up-after-parent";
/// The nodes of a killed parent go on writing for a moment, which can fail a deletion.
const ATTEMPTS: usize = 50;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A running cleaner. Dropping it waits until it has cleaned up.
pub struct Cleaner {
    process: Child,
    directory: PathBuf,
}

impl Cleaner {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(CLEANER_COMMAND).process_group(0).stdin(Stdio::piped());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut path = Vec::new();
        BufReader::new(process.stdout.take().expect("it is piped")).read_until(0, &mut path)?;
        if path.pop() != Some(0) {
            let message = String::from_utf8_lossy(&process.wait_with_output()?.stderr).into_owned();
            let cause = message.trim().trim_start_matches("error: ");
            return Err(io::Error::other(format!("cannot create a temporary directory: {cause}")));
        }
        Ok(Self { process, directory: OsString::from_vec(path).into() })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns the process group whose members are killed at the end.
    pub fn process_group(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

impl Drop for Cleaner {
    fn drop(&mut self) {
        // `wait` closes the cleaner's standard input. The directory is still there if the cleaner was killed.
        let _ = self.process.wait();
        let _ = fs::remove_dir_all(&self.directory);
    }
}

/// Runs the cleaner itself.
pub async fn run_cleaner() -> io::Result<ExitCode> {
    // The signals that `up` passes on to the group must not end the cleaner.
    let _ignored = Signals::new()?;
    let directory = TempDir::with_prefix("highwater-")?;
    let mut output = io::stdout();
    output.write_all(&[directory.path().as_os_str().as_bytes(), b"\0"].concat())?;
    output.flush()?;

    // An error ends the input too.
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    for _ in 0..ATTEMPTS {
        match fs::remove_dir_all(directory.path()) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => thread::sleep(RETRY_PAUSE),
            _ => break,
        }
    }
    kill_process_group(getpid(), Signal::KILL)?;
    Ok(ExitCode::SUCCESS)
}
