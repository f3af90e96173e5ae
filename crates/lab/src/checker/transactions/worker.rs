//! The background task of a transactional client, and its progress.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;
use crate::checker::POLL_INTERVAL;

/// The task of a writer or of the copier. Dropping it stops the task at once.
#[derive(Debug)]
pub(super) struct Worker {
    id: String,
    status: Arc<WorkerStatus>,
    task: AbortOnDropHandle<()>,
}

/// What a worker shares with its task.
#[derive(Debug, Default)]
pub(super) struct WorkerStatus {
    commits: AtomicUsize,
    last_error: Mutex<Option<String>>,
    /// Asks the task to end after its current transaction.
    pub stop: CancellationToken,
}

impl Worker {
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        id: String,
        run: impl FnOnce(Arc<WorkerStatus>) -> F,
    ) -> Self {
        let status = Arc::<WorkerStatus>::default();
        Self { id, task: AbortOnDropHandle::new(tokio::spawn(run(status.clone()))), status }
    }

    fn commits(&self) -> usize {
        self.status.commits.load(Ordering::Relaxed)
    }

    /// Waits until the task has ended its current transaction.
    pub async fn finish(self) {
        self.status.stop.cancel();
        if let Err(error) = self.task.await
            && let Ok(panic) = error.try_into_panic()
        {
            std::panic::resume_unwind(panic);
        }
    }
}

impl WorkerStatus {
    pub fn count_commit(&self) {
        self.commits.fetch_add(1, Ordering::Relaxed);
    }

    /// Keeps an error, to explain a later lack of progress.
    pub fn note(&self, error: &impl Display) {
        *self.last_error.lock() = Some(error.to_string());
    }
}

/// Waits until each worker has committed `count` more transactions. It fails if one commits none for `limit`.
pub(super) async fn wait_for_commits(workers: Vec<&Worker>, count: usize, limit: Duration) -> Result<(), Error> {
    let goals: Vec<_> = workers.iter().map(|worker| worker.commits() + count).collect();
    for (worker, goal) in workers.into_iter().zip(goals) {
        let mut reached = worker.commits();
        let mut deadline = Instant::now() + limit;
        while reached < goal {
            sleep(POLL_INTERVAL).await;
            if worker.commits() > reached {
                reached = worker.commits();
                deadline = Instant::now() + limit;
            } else if Instant::now() > deadline {
                let waited = limit.as_secs();
                let cause = worker.status.last_error.lock().clone();
                let cause = cause.map(|error| format!("; its last error was: {error}")).unwrap_or_default();
                return Err(Error::Unavailable(format!(
                    "{} committed no transaction for {waited} s{cause}",
                    worker.id
                )));
            }
        }
    }
    Ok(())
}
