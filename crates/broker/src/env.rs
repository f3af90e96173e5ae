//! What every component of a broker runs on: a runtime, a clock, and the signal to stop.

use std::sync::Arc;
use std::time::SystemTime;

use highwater_metadata::{PauseAwareClock, Timestamp};
use tokio::runtime::Handle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// Clones share the clock and the signal.
#[derive(Clone)]
pub struct Env {
    /// The runtime that carries data. Threads outside it start their tasks through this handle.
    pub runtime: Handle,
    pub clock: Arc<PauseAwareClock>,
    /// This is cancelled once the broker has handed over what it could.
    pub stopped: CancellationToken,
}

impl Env {
    pub fn new(runtime: Handle) -> Self {
        Self { runtime, clock: Arc::default(), stopped: CancellationToken::new() }
    }

    /// Runs a task until it ends or the broker stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Runs work that may wait for the disk, off the threads that serve sockets.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match self.runtime.spawn_blocking(work).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop the caller.
            Err(_) => std::future::pending().await,
        }
    }

    /// Keeps the clock going for as long as the runtime that hears the followers does.
    pub async fn tick_clock(self) {
        loop {
            self.clock.tick();
            sleep(PauseAwareClock::TICK).await;
        }
    }
}

pub fn wall_clock() -> Timestamp {
    SystemTime::now().into()
}
