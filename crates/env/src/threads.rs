//! The seam for work that may block. Most code reaches it through [`Env`](crate::Env).

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

pub type Job = Box<dyn FnOnce() + Send>;
/// Work on a file, which returns what is to be done with its result.
pub type ShortJob = Box<dyn FnOnce() -> Job + Send>;
pub type Task = BoxFuture<'static, ()>;

/// An implementation may run everything on the runtime's own thread, one job at a time. So a job must never wait for
/// another job or for a task. Work that has to do so is written as a [`Task`], which awaits instead.
pub trait Threads: Send + Sync {
    /// Returns the number of cores that the node may use.
    fn cores(&self) -> usize;

    /// Runs a job away from the threads that serve the runtime's sockets.
    fn spawn_blocking(&self, runtime: &Handle, job: Job);

    /// Does the same for a task that blocks between its awaits. It may use the runtime's sockets and timers.
    fn spawn_blocking_task(&self, runtime: &Handle, task: Task);

    /// Runs a job on the threads for partitions' files. However many of those hang, other blocking work goes on.
    fn spawn_disk_job(&self, runtime: &Handle, job: Job);

    /// Does the same, and blocks until the job has ended or `patience` has passed. A job may call this.
    fn run_disk_job(&self, job: Job, patience: Duration);

    /// Runs a job that the page cache serves in microseconds, but that may hang. It does not have to wait for another
    /// thread, and if it does hang, the runtime goes on without it. What it returns must not block.
    fn spawn_short_job(&self, runtime: &Handle, job: ShortJob);

    /// Runs a long-lived task on a thread of its own. It may block and use timers, but cannot open sockets.
    fn spawn_thread(&self, name: &'static str, task: Task) -> io::Result<()>;

    /// Returns a function that runs jobs on at most `threads` threads, which do nothing else.
    fn pool(&self, name: &'static str, threads: usize) -> Box<dyn Fn(Job) + Send + Sync>;

    /// Calls `work` on this thread and on up to `threads - 1` others, and blocks until all calls have returned.
    fn run_in_parallel(&self, name: &'static str, threads: usize, work: &(dyn Fn() + Sync));

    /// Delays the job that calls it. An implementation in which jobs take no time returns at once, so a job must not
    /// repeat this until the clock has moved.
    fn sleep(&self, duration: Duration);
}
