//! Process-wide set-up: logging, panics, limits, runtimes and signals.

use std::backtrace::Backtrace;
use std::io::{self, IsTerminal};
use std::{env, future, panic, process, thread};

use highwater_metadata::settings::{Settings, keys};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Rust exits with the same code after a panic in the main thread.
const PANIC_EXIT_CODE: i32 = 101;
/// What macOS allows when its hard limit claims to be infinite.
const FALLBACK_OPEN_FILES: u64 = 10_240;

/// Prints Highwater's own messages to standard error. Those of its libraries, which report every failed attempt to
/// reach a peer, appear only if `RUST_LOG` asks for them.
pub(crate) fn start_logging(settings: &Settings) {
    let more = env::var("RUST_LOG").unwrap_or_default();
    let (filter, ignored) = log_filter(&settings.get(keys::LOGGING_LEVEL), &more);
    let registry = tracing_subscriber::registry().with(filter);
    let logger = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    if settings.get(keys::LOGGING_FORMAT) == "json" {
        registry.with(logger.json().flatten_event(true)).init();
    } else {
        let has_colors = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
        registry.with(logger.with_target(false).with_ansi(has_colors)).init();
    }
    for directive in ignored {
        warn!("ignoring {directive:?} in RUST_LOG; use a level, or a target and a level such as openraft=debug");
    }
}

/// Returns the filter for Highwater's own level and the directives of `RUST_LOG`, and the directives that are invalid.
fn log_filter<'a>(level: &str, more: &'a str) -> (Targets, Vec<&'a str>) {
    let directives = more.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    let (valid, invalid): (Vec<_>, _) = directives.partition(|directive| directive.parse::<Targets>().is_ok());
    let own = format!("highwater={level}");
    let filter = [&[own.as_str()], &valid[..]].concat().join(",").parse().expect("each directive is valid");
    (filter, invalid)
}

/// Makes any panic end the process. A node that has lost one of its tasks could keep sending heartbeats while it does
/// no work, whereas its peers can handle a dead node.
pub(crate) fn exit_on_panic() {
    panic::set_hook(Box::new(|panic| {
        error!("stopping, because of a bug in Highwater: {panic}\n{}", Backtrace::force_capture());
        process::exit(PANIC_EXIT_CODE);
    }));
}

/// Raises the soft limit on open files, which is often 1024 for the sake of `select`. A node also works under a low
/// limit.
pub(crate) fn raise_open_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(FALLBACK_OPEN_FILES);
    if current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        warn!("cannot raise the limit on open files to {wanted}: {error}");
    }
}

/// Makes glibc keep freed batch buffers. By default it returns each to the kernel at once, and the next batch pays for
/// new pages. Three nodes took 16,000 to 125,000 page faults for 600 MiB of large batches.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "no safe interface sets the allocator's thresholds")]
pub(crate) fn keep_freed_buffers() {
    const LARGEST_KEPT: libc::c_int = 4 << 20;
    const MOST_KEPT: libc::c_int = 16 << 20;
    // SAFETY: mallopt takes two integers, and changes only the allocator's own settings, under its lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_KEPT);
        libc::mallopt(libc::M_TRIM_THRESHOLD, MOST_KEPT);
    }
}

/// Starts a runtime on its own thread, where no data load delays Raft or a heartbeat.
pub(crate) fn control_runtime() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().thread_name("control-disk").build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new().name("control".into()).spawn(move || runtime.block_on(future::pending::<()>()))?;
    Ok(handle)
}

/// Returns a token that the first SIGTERM or SIGINT cancels. The second ends the process.
pub(crate) fn stop_on_signal(control: &Handle) -> io::Result<CancellationToken> {
    let _inside = control.enter();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stop = CancellationToken::new();
    let token = stop.clone();
    control.spawn(async move {
        loop {
            let name = tokio::select! {
                _ = terminate.recv() => "SIGTERM",
                _ = interrupt.recv() => "SIGINT",
            };
            if stop.is_cancelled() {
                warn!("exiting at once on a second signal, {name}");
                process::exit(1);
            }
            info!("stopping on {name}");
            stop.cancel();
        }
    });
    Ok(token)
}

/// Ends the process when its standard input does, which a parent's death brings about however it dies.
pub fn exit_with_standard_input() -> io::Result<()> {
    // A paused process must be woken to notice. The hang-up of an orphaned process group does that too, but not if the
    // pause is still taking effect, nor if process 1 of a container is in the same session.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::CONT))?;
    let watch = || {
        // An error ends the input too.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    };
    thread::Builder::new().name("parent".into()).spawn(watch).map(drop)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn rust_log_adds_to_the_configured_level() {
        let (filter, _) = log_filter("info", "");
        assert!(filter.would_enable("highwater_broker::api", &Level::INFO));
        assert!(!filter.would_enable("highwater_broker::api", &Level::DEBUG));
        assert!(!filter.would_enable("openraft", &Level::ERROR));

        let (filter, ignored) = log_filter("info", "openraft=debug, h2=loud,highwater=trace");
        assert!(filter.would_enable("openraft::core", &Level::DEBUG));
        assert!(filter.would_enable("highwater_log", &Level::TRACE));
        assert_eq!(ignored, ["h2=loud"]);
    }
}
