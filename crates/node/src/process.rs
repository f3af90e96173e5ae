//! Process-wide set-up: panics, limits, runtimes and signals.

use std::backtrace::Backtrace;
use std::{future, io, panic, process, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

/// Rust exits with the same code after a panic in the main thread.
const PANIC_EXIT_CODE: i32 = 101;
/// What macOS allows when its hard limit claims to be infinite.
const FALLBACK_OPEN_FILES: u64 = 10_240;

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
    // The table of descriptors grows now, because that takes milliseconds once there are several threads.
    drop(highwater_env::os::high_descriptor(io::stderr()));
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
