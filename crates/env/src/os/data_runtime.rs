//! The runtime for clients and replication, and how it survives a file that hangs.
//!
//! A write that the page cache takes costs less than a hop to another thread, so a short job runs on the thread that
//! asks for it. That thread first lets go of the runtime. If the job then hangs, it holds no task, and another thread
//! takes the runtime over.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::num::NonZero;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::threads::{DiskThreads, OsThreads, RunInPlace};
use crate::Host;
use crate::fs::Fs;
use crate::threads::{Job, ShortJob};

/// A job that is found running at two checks in a row loses its thread's place.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// After this many checks without a job, the checks end until the next job.
const IDLE_CHECKS: u32 = 10;
/// Each short job of a multi-threaded runtime may take one of its blocking threads, which other work needs too.
const MAX_JOBS_IN_PLACE: usize = 64;
/// This is what the main thread usually has.
const STACK_BYTES: usize = 8 << 20;

pub struct DataRuntime(Kind);

enum Kind {
    /// One worker avoids switches between threads.
    SingleThreaded(Arc<Worker>),
    MultiThreaded(Runtime),
}

/// The place of the one thread that runs the tasks and the short jobs in turn.
struct Worker {
    runtime: Runtime,
    disk: Arc<DiskThreads>,
    state: Mutex<WorkerState>,
    /// This wakes the thread that checks on the worker.
    attention: Condvar,
}

#[derive(Default)]
struct WorkerState {
    queued: VecDeque<ShortJob>,
    /// What finished jobs have returned. It runs inside the runtime, where waking a task takes no system call.
    follow_ups: VecDeque<Job>,
    waker: Option<Waker>,
    /// The number of jobs that have begun.
    begun: u64,
    job: JobState,
    is_unwatched: bool,
    has_ended: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum JobState {
    #[default]
    None,
    Running,
    /// The job's thread has been replaced. Until it returns, short jobs go to the disk threads, since they may well
    /// hang too.
    Stuck,
}

impl DataRuntime {
    /// Leaves half the cores to the kernel's network and disk work.
    pub fn new() -> io::Result<Self> {
        Self::with_workers(thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2))
    }

    fn with_workers(workers: usize) -> io::Result<Self> {
        if workers > 1 {
            let runtime =
                Builder::new_multi_thread().worker_threads(workers).enable_all().thread_name("data").build()?;
            return Ok(Self(Kind::MultiThreaded(runtime)));
        }
        let runtime = Builder::new_current_thread().enable_all().thread_name("data-blocking").build()?;
        let worker = Worker { runtime, disk: Arc::default(), state: Mutex::default(), attention: Condvar::new() };
        Ok(Self(Kind::SingleThreaded(Arc::new(worker))))
    }

    /// Returns this machine, for a node on this runtime, with the file system that `wrap` makes of the real one.
    pub fn host(&self, wrap: impl FnOnce(Arc<dyn Fs>) -> Arc<dyn Fs>) -> Arc<Host> {
        let threads = match &self.0 {
            Kind::SingleThreaded(worker) => {
                let worker = worker.clone();
                OsThreads { disk: worker.disk.clone(), run_in_place: Box::new(move |_, job| worker.enqueue(job)) }
            }
            Kind::MultiThreaded(_) => {
                let disk = Arc::<DiskThreads>::default();
                OsThreads { disk: disk.clone(), run_in_place: with_block_in_place(disk) }
            }
        };
        super::host_on(threads, wrap)
    }

    /// Runs `main` to its end. The process should then exit, since nothing waits for tasks or threads that are left.
    pub fn run<T: Send + 'static>(self, main: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
        match self.0 {
            Kind::MultiThreaded(runtime) => {
                let result = runtime.block_on(main);
                runtime.shutdown_background();
                Ok(result)
            }
            Kind::SingleThreaded(worker) => {
                let (done, result) = std::sync::mpsc::channel();
                let ending = EndGuard(worker.clone());
                worker.runtime.spawn(async move {
                    let _ending = ending;
                    _ = done.send(main.await);
                });
                worker.start_thread()?;
                worker.watch();
                result.recv().map_err(|_| io::Error::other("the node's main task has failed"))
            }
        }
    }
}

/// With several workers, tokio can hand one's place to another thread. The job does not wait for that.
fn with_block_in_place(disk: Arc<DiskThreads>) -> RunInPlace {
    let shared = Arc::new((Semaphore::new(MAX_JOBS_IN_PLACE), disk));
    Box::new(move |runtime, job| {
        let shared = shared.clone();
        runtime.spawn(async move {
            let (permits, disk) = &*shared;
            let Ok(_permit) = permits.try_acquire() else { return disk.submit_short(job) };
            block_in_place(job)();
        });
        Ok(())
    })
}

impl Worker {
    fn enqueue(&self, job: ShortJob) -> Result<(), ShortJob> {
        let mut state = self.state.lock();
        if state.job == JobState::Stuck {
            return Err(job);
        }
        state.queued.push_back(job);
        state.wake();
        Ok(())
    }

    fn start_thread(self: &Arc<Self>) -> io::Result<()> {
        let worker = self.clone();
        thread::Builder::new().name("data".into()).stack_size(STACK_BYTES).spawn(move || worker.work()).map(drop)
    }

    /// Returns when this thread has been replaced.
    fn work(&self) {
        let _context = self.runtime.enter();
        loop {
            self.runtime.block_on(poll_fn(|task| self.poll_queued(task)));
            let mut deadline = None;
            while let Some(job) = self.begin_job(&mut deadline) {
                let follow_up = job();
                let mut state = self.state.lock();
                state.follow_ups.push_back(follow_up);
                if mem::take(&mut state.job) == JobState::Stuck {
                    return state.wake();
                }
            }
        }
    }

    /// Runs the follow-ups, and is ready when a job is queued. The tasks that the follow-ups wake get their turn first.
    fn poll_queued(&self, task: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        if !state.queued.is_empty() && state.follow_ups.is_empty() {
            return Poll::Ready(());
        }
        while let Some(follow_up) = state.follow_ups.pop_front() {
            MutexGuard::unlocked(&mut state, follow_up);
        }
        if state.queued.is_empty() {
            state.waker = Some(task.waker().clone());
        } else {
            task.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Many jobs that are merely slow would hold up the tasks too. So those that are left at the deadline go elsewhere.
    fn begin_job(&self, deadline: &mut Option<Instant>) -> Option<ShortJob> {
        let mut state = self.state.lock();
        if state.queued.len() > 1 && Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + CHECK_INTERVAL)
        {
            state.queued.drain(..).for_each(|job| self.disk.submit_short(job));
        }
        let job = state.queued.pop_front()?;
        state.begun += 1;
        state.job = JobState::Running;
        if mem::take(&mut state.is_unwatched) {
            self.attention.notify_one();
        }
        Some(job)
    }

    /// Replaces the worker's thread whenever a job holds it up, until the main task has ended.
    fn watch(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let mut idle_checks = 0;
        while !state.has_ended {
            let begun = state.begun;
            if idle_checks < IDLE_CHECKS {
                self.attention.wait_for(&mut state, CHECK_INTERVAL);
            } else {
                state.is_unwatched = true;
                self.attention.wait(&mut state);
            }
            if state.begun != begun {
                idle_checks = 0;
            } else if state.job != JobState::Running {
                idle_checks += 1;
            } else if self.start_thread().is_ok() {
                state.job = JobState::Stuck;
                state.queued.drain(..).for_each(|job| self.disk.submit_short(job));
            }
        }
    }
}

impl WorkerState {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// Ends [`Worker::watch`] when the main task ends, however it does.
struct EndGuard(Arc<Worker>);

impl Drop for EndGuard {
    fn drop(&mut self) {
        self.0.state.lock().has_ended = true;
        self.0.attention.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::runtime::Handle;
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::Env;

    fn run<F: Future<Output = ()> + Send + 'static>(workers: usize, test: impl FnOnce(Env) -> F + Send + 'static) {
        let runtime = DataRuntime::with_workers(workers).unwrap();
        let host = runtime.host(|fs| fs);
        runtime.run(async move { test(Env::new(host, Handle::current())).await }).unwrap();
    }

    #[test]
    fn a_short_job_runs_on_a_thread_of_the_runtime() {
        for workers in [1, 2] {
            run(workers, async |env| {
                assert_eq!(env.short_job(|| thread::current().name().unwrap().to_owned()).await, "data");
            });
        }
    }

    #[test]
    fn tasks_timers_and_other_jobs_go_on_while_jobs_hang() {
        for workers in [1, 2] {
            run(workers, async |env| {
                // The second round shows that the runtime is as it was.
                for _ in 0..2 {
                    let (finished, mut results) = tokio::sync::mpsc::unbounded_channel();
                    let hang = |number| {
                        let (release, released) = mpsc::channel::<()>();
                        let finished = finished.clone();
                        env.spawn_short_job(move || released.recv(), move |_| finished.send(number).unwrap());
                        release
                    };
                    let releases: Vec<_> = (0..100).map(hang).collect();
                    sleep(Duration::from_millis(1)).await;
                    assert_eq!(env.short_job(|| 7).await, 7);
                    assert!(results.is_empty());

                    drop(releases);
                    for _ in 0..100 {
                        timeout(Duration::from_secs(30), results.recv()).await.unwrap();
                    }
                }
            });
        }
    }
}
