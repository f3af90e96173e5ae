//! A simulated node's wall clock, random numbers and threads.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::threads::{Job, ShortJob, Task, Threads};
use highwater_env::{Random, WallClock};
use highwater_metadata::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::sleep;
use uuid::Uuid;

/// The wall-clock time at which every cluster starts.
const START: Timestamp = Timestamp(1_700_000_000_000);
const LONGEST_JOB_DELAY_MILLIS: u64 = 3;

#[derive(Default)]
pub struct Clock(Mutex<Duration>);

pub struct SeededRandom(Mutex<fastrand::Rng>);

/// Runs blocking work on the node's runtime, because paused time cannot account for a real thread. A job starts after a
/// random delay, and then takes no time.
#[derive(Clone)]
pub struct InlineThreads(pub Arc<dyn Random>);

impl Clock {
    pub fn elapsed(&self) -> Duration {
        *self.0.lock()
    }

    pub fn advance(&self, duration: Duration) {
        *self.0.lock() += duration;
    }
}

impl WallClock for Clock {
    fn now(&self) -> Timestamp {
        Timestamp(START.0 + self.elapsed().as_millis() as i64)
    }
}

impl SeededRandom {
    pub fn new(random: fastrand::Rng) -> Self {
        Self(Mutex::new(random))
    }
}

impl Random for SeededRandom {
    fn u64(&self) -> u64 {
        self.0.lock().u64(..)
    }

    fn uuid(&self) -> Uuid {
        uuid::Builder::from_random_bytes(self.0.lock().u128(..).to_be_bytes()).into_uuid()
    }
}

impl Threads for InlineThreads {
    fn cores(&self) -> usize {
        1
    }

    fn spawn_blocking(&self, runtime: &Handle, job: Job) {
        self.spawn_blocking_task(runtime, Box::pin(async { job() }));
    }

    fn spawn_blocking_task(&self, runtime: &Handle, task: Task) {
        // The delay is never zero, so that time passes even while a job keeps starting itself again.
        let delay = Duration::from_millis(1 + self.0.u64() % LONGEST_JOB_DELAY_MILLIS);
        runtime.spawn(async move {
            sleep(delay).await;
            task.await;
        });
    }

    fn spawn_disk_job(&self, runtime: &Handle, job: Job) {
        self.spawn_blocking(runtime, job);
    }

    fn run_disk_job(&self, job: Job, _: Duration) {
        job();
    }

    /// Other work gets its turn between the job and its follow-up.
    fn spawn_short_job(&self, runtime: &Handle, job: ShortJob) {
        let threads = self.clone();
        self.spawn_blocking(runtime, Box::new(move || threads.spawn_blocking(&Handle::current(), job())));
    }

    fn spawn_thread(&self, _: &'static str, task: Task) -> io::Result<()> {
        tokio::spawn(task);
        Ok(())
    }

    fn pool(&self, _: &'static str, _: usize) -> Box<dyn Fn(Job) + Send + Sync> {
        let threads = self.clone();
        Box::new(move |job| threads.spawn_blocking(&Handle::current(), job))
    }

    fn run_in_parallel(&self, _: &'static str, _: usize, work: &(dyn Fn() + Sync)) {
        work();
    }

    fn sleep(&self, _: Duration) {}
}
