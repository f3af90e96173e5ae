//! Real threads.

use std::num::NonZero;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::{Builder, Handle, Runtime};

use crate::threads::{Job, ShortJob, Task, Threads};

/// A thread of a pool ends, and frees its buffers, when it has been idle for this long.
const POOL_IDLE: Duration = Duration::from_secs(600);

/// This many files may hang before the work on others has to wait.
const DISK_THREADS: usize = 512;

/// Offers a short job to the thread that asks for it. A job that is given back goes to a disk thread.
pub(super) type RunInPlace = Box<dyn Fn(&Handle, ShortJob) -> Result<(), ShortJob> + Send + Sync>;

pub(super) struct OsThreads {
    pub disk: Arc<DiskThreads>,
    pub run_in_place: RunInPlace,
}

pub(super) struct DiskThreads(LazyLock<Pool>);

/// A runtime of which only the blocking threads are used.
struct Pool(Option<Runtime>);

impl Threads for OsThreads {
    fn cores(&self) -> usize {
        thread::available_parallelism().map_or(1, NonZero::get)
    }

    fn spawn_blocking(&self, runtime: &Handle, job: Job) {
        runtime.spawn_blocking(job);
    }

    fn spawn_blocking_task(&self, runtime: &Handle, task: Task) {
        runtime.spawn_blocking(|| Handle::current().block_on(task));
    }

    fn spawn_disk_job(&self, _: &Handle, job: Job) {
        self.disk.0.submit(job);
    }

    fn run_disk_job(&self, job: Job, patience: Duration) {
        let (running, ended) = mpsc::channel::<()>();
        self.disk.0.submit(Box::new(move || {
            job();
            drop(running);
        }));
        _ = ended.recv_timeout(patience);
    }

    fn spawn_short_job(&self, runtime: &Handle, job: ShortJob) {
        if let Err(job) = (self.run_in_place)(runtime, job) {
            self.disk.submit_short(job);
        }
    }

    fn spawn_thread(&self, name: &'static str, task: Task) -> io::Result<()> {
        let run = || runtime(Builder::new_current_thread().enable_time()).block_on(task);
        thread::Builder::new().name(name.into()).spawn(run).map(drop)
    }

    fn pool(&self, name: &'static str, threads: usize) -> Box<dyn Fn(Job) + Send + Sync> {
        let mut builder = Builder::new_current_thread();
        builder.thread_name(name).max_blocking_threads(threads).thread_keep_alive(POOL_IDLE);
        let pool = Pool(Some(runtime(&mut builder)));
        Box::new(move |job| pool.submit(job))
    }

    fn run_in_parallel(&self, name: &'static str, threads: usize, work: &(dyn Fn() + Sync)) {
        thread::scope(|scope| {
            for _ in 1..threads {
                // This thread works too, so a failure to start more only slows the work down.
                _ = thread::Builder::new().name(name.into()).spawn_scoped(scope, work);
            }
            work();
        });
    }

    fn sleep(&self, duration: Duration) {
        thread::sleep(duration);
    }
}

impl Default for OsThreads {
    fn default() -> Self {
        Self { disk: Arc::default(), run_in_place: Box::new(|_, job| Err(job)) }
    }
}

impl DiskThreads {
    pub fn submit_short(&self, job: ShortJob) {
        self.0.submit(Box::new(move || job()()));
    }
}

impl Default for DiskThreads {
    fn default() -> Self {
        Self(LazyLock::new(|| {
            Pool(Some(runtime(Builder::new_current_thread().thread_name("disk").max_blocking_threads(DISK_THREADS))))
        }))
    }
}

impl Pool {
    fn submit(&self, job: Job) {
        self.0.as_ref().expect("it is there until the drop").spawn_blocking(job);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // Dropping a runtime would wait for its threads, which a task may not do.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn runtime(builder: &mut Builder) -> Runtime {
    builder.build().expect("a runtime without sockets needs nothing from the system")
}
