//! The user's command, which `highwater up -- COMMAND` runs beside its cluster.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use highwater_lab::internal::Server;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::cleaner::Cleaner;
use crate::local::{Signals, cannot_run, exit_code, user_command};
use crate::output::remark;

/// Runs the command to its end, and returns its exit code. The first signal is passed on to it, and the second kills it.
pub async fn run(
    words: &[OsString],
    server: &Server,
    cleaner: &Cleaner,
    signals: &mut Signals,
) -> io::Result<ExitCode> {
    let mut command = user_command(words, server.cluster());
    command.env("HIGHWATER_LAB", server.address());
    // Only the foreground process group may read from a terminal, so there the command stays in this one.
    let group = (!io::stdin().is_terminal()).then(|| cleaner.process_group());
    if let Some(group) = group {
        command.process_group(group.as_raw_pid());
    }
    let mut child = command.spawn().map_err(|error| cannot_run(words, error))?;
    let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).expect("it has not been waited for");
    let mut was_signalled = false;
    loop {
        let signal = tokio::select! {
            status = child.wait() => return Ok(exit_code(status?)),
            exit = server.cluster().exited() => {
                remark(format_args!("highwater: {exit}"));
                continue;
            }
            signal = signals.next_signal() => signal,
        };
        // Sending fails only if the command has just ended.
        let _ = match (group, signal) {
            _ if was_signalled => kill_process(pid, Signal::KILL),
            (Some(group), _) => kill_process_group(group, signal),
            // The terminal has sent Ctrl-C to the command too.
            (None, Signal::INT) => Ok(()),
            (None, _) => kill_process(pid, signal),
        };
        was_signalled = true;
    }
}
