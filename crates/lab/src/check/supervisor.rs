//! The process between a check and the service. It sees to it that nothing of the service outlives either of them.
//!
//! A byte on its standard input asks the service to stop, and the end of that input kills it. The input ends however
//! the check dies. On Linux the supervisor adopts the service's orphans, so it also finds those that left the process
//! group.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::{fs, io};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, wait};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

/// The hidden subcommand of `highwater` that calls [`supervise`].
pub const SUPERVISE_COMMAND: &str = "supervise";

/// Runs a command until it and all its descendants have ended. Returns its exit code, as a shell reports it.
pub async fn supervise(command: &[OsString]) -> io::Result<ExitCode> {
    let (program, arguments) = command.split_first().ok_or_else(|| io::Error::other("there is no command"))?;
    let mut child_ended = signal(SignalKind::child())?;
    let mut terminated = signal(SignalKind::terminate())?;
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let child = Command::new(program).args(arguments).stdin(Stdio::null()).process_group(0).spawn();
    let child = child.map_err(|error| io::Error::other(format!("cannot run {}: {error}", program.display())))?;
    let service = Pid::from_child(&child);

    let mut input = tokio::io::stdin();
    let mut code = 0;
    let mut is_stopping = false;
    let mut is_killing = false;
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == service => {
                code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1);
                // A wrapper dies of SIGTERM at once, while the program that it started is still closing.
                is_killing |= !is_stopping;
                continue;
            }
            Ok(Some(_)) => continue,
            Ok(None) => {}
            Err(_) => return Ok(ExitCode::from(code as u8)),
        }
        // Signals fail only for processes that are already gone.
        if is_killing {
            let _ = kill_process_group(service, Signal::KILL);
            children().for_each(|child| _ = kill_process(child, Signal::KILL));
        }
        tokio::select! {
            _ = child_ended.recv() => {}
            _ = terminated.recv() => is_killing = true,
            read = input.read_u8(), if !is_killing => match read {
                Ok(_) => {
                    is_stopping = true;
                    let _ = kill_process_group(service, Signal::TERM);
                }
                Err(_) => is_killing = true,
            },
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent follow the program's name, which is in parentheses and may hold any byte.
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let parent = Pid::from_raw(after_name.split_whitespace().nth(1)?.parse().ok()?)?;
        (parent == getpid()).then_some(pid)
    })
}
