//! What a component runs on: a host, a runtime, a clock, and the signal to stop.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::select;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::AbortHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::threads::{Job, Task};
use crate::{Host, PauseAwareClock, WhenWoken};

/// A group of tasks that stop together. It dereferences to its [`Host`]. Clones share everything.
#[derive(Clone)]
pub struct Env {
    pub host: Arc<Host>,
    /// This runs only while [`tick_clock`](Self::tick_clock), or another task, ticks it.
    pub clock: Arc<PauseAwareClock>,
    pub stopped: CancellationToken,
    runtime: Handle,
    tasks: TaskTracker,
}

/// Threads for one kind of job.
pub struct BlockingPool {
    /// Jobs wait here and not in the pool, so that a waiting job is dropped with its caller.
    permits: Arc<Semaphore>,
    submit: Box<dyn Fn(Job) + Send + Sync>,
}

impl Env {
    pub fn new(host: Arc<Host>, runtime: Handle) -> Self {
        let clock = {
            let _inside = runtime.enter();
            Arc::default()
        };
        Self { host, clock, stopped: CancellationToken::new(), runtime, tasks: TaskTracker::new() }
    }

    /// Runs a task until it ends or is stopped. Any thread may call this.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.spawn_boxed(Box::pin(task))
    }

    /// All tasks share the code of this function, which keeps the fast path small.
    fn spawn_boxed(&self, task: Task) -> AbortHandle {
        let stopped = self.stopped.clone();
        let until_stopped = async move {
            if !stopped.is_cancelled() {
                select(task, WhenWoken::new(stopped.cancelled())).await;
            }
        };
        self.tasks.spawn_on(until_stopped, &self.runtime).abort_handle()
    }

    /// Starts work that may wait for the disk, off the threads that serve sockets. A stop does not interrupt it.
    pub fn spawn_blocking(&self, work: impl FnOnce() + Send + 'static) {
        let token = self.tasks.token();
        let job = move || {
            let _token = token;
            work();
        };
        self.host.threads.spawn_blocking(&self.runtime, Box::new(job));
    }

    /// Like [`spawn_blocking`](Self::spawn_blocking), but waits for the result. A panic is resumed in the caller.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, outcome) = oneshot::channel();
        self.spawn_blocking(move || _ = done.send(catch_unwind(AssertUnwindSafe(work))));
        join(outcome).await
    }

    /// Like [`blocking`](Self::blocking), for work that also awaits. A stop ends it at its next await.
    pub async fn blocking_task<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        let (done, outcome) = oneshot::channel();
        let task = self.stopped.clone().run_until_cancelled_owned(async move {
            _ = done.send(AssertUnwindSafe(work).catch_unwind().await);
        });
        self.host.threads.spawn_blocking_task(&self.runtime, Box::pin(self.tasks.track_future(task.map(drop))));
        join(outcome).await
    }

    /// Starts work on one partition's files. A stop does not interrupt it.
    pub fn spawn_disk_job(&self, work: impl FnOnce() + Send + 'static) {
        let token = self.tasks.token();
        let job = move || {
            let _token = token;
            work();
        };
        self.host.threads.spawn_disk_job(&self.runtime, Box::new(job));
    }

    /// Like [`spawn_disk_job`](Self::spawn_disk_job), but the future gives the result. The job starts at once.
    pub fn disk_job<T, F>(&self, work: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (done, outcome) = oneshot::channel();
        self.spawn_disk_job(move || _ = done.send(catch_unwind(AssertUnwindSafe(work))));
        join(outcome)
    }

    /// Starts `work` as a [short job](crate::threads::Threads::spawn_short_job), and gives its result to `then`, which
    /// must not block.
    pub fn spawn_short_job<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(T) + Send + 'static,
    ) {
        let job = move || -> Job {
            let result = work();
            Box::new(move || then(result))
        };
        self.host.threads.spawn_short_job(&self.runtime, Box::new(job));
    }

    /// Runs a short job, and waits for the result.
    pub async fn short_job<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, outcome) = oneshot::channel();
        self.spawn_short_job(|| catch_unwind(AssertUnwindSafe(work)), move |result| _ = done.send(result));
        join(outcome).await
    }

    /// Cancels the tasks at once, and returns a future that waits until they and the blocking jobs have ended.
    pub fn stop(&self) -> impl Future<Output = ()> {
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait()
    }

    /// Keeps the clock going for as long as the runtime that polls this does.
    pub async fn tick_clock(self) {
        loop {
            self.clock.tick();
            sleep(PauseAwareClock::TICK).await;
        }
    }
}

impl Deref for Env {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl BlockingPool {
    pub fn new(host: &Host, name: &'static str, threads: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(threads)), submit: host.threads.pool(name, threads) }
    }

    /// Runs a job. The job holds its thread until it ends, even if the caller has been cancelled.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let permit = self.permits.clone().acquire_owned().await.expect("nothing closes it");
        let (done, outcome) = oneshot::channel();
        (self.submit)(Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(work));
            drop(permit);
            _ = done.send(outcome);
        }));
        join(outcome).await
    }
}

async fn join<T>(outcome: oneshot::Receiver<std::thread::Result<T>>) -> T {
    match outcome.await {
        Ok(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
        // The work was dropped by a stop or with the runtime, and the caller is about to be dropped too.
        Err(_) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_stop_drops_the_tasks_and_waits_for_the_blocking_jobs() {
        let env = Env::new(crate::os::host(), Handle::current());
        let (held, dropped) = oneshot::channel::<()>();
        env.spawn(async move {
            let _held = held;
            std::future::pending().await
        });
        let (release, released) = mpsc::channel();
        env.spawn_blocking(move || released.recv().unwrap());

        let mut stopping = Box::pin(env.stop());
        assert!(dropped.await.is_err());
        assert_eq!((&mut stopping).now_or_never(), None);
        release.send(()).unwrap();
        stopping.await;
    }
}
