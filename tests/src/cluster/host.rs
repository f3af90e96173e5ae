//! A simulated node's wall clock, random numbers and threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use highwater_env::threads::{Job, ShortJob, Task, Threads};
use highwater_env::{Random, WallClock};
use highwater_metadata::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::sleep;
use uuid::Uuid;

/// The wall-clock time at which every cluster starts.
pub const START: Timestamp = Timestamp(1_700_000_000_000);
const LONGEST_JOB_DELAY_MILLIS: u64 = 3;
const HUNG_DISK_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Clock(Mutex<Duration>);

/// One machine's wall clock, which may be wrong.
pub struct SkewedClock {
    pub clock: Arc<Clock>,
    pub skew_millis: AtomicI64,
}

/// How a machine's clocks drift away from the true time.
#[derive(Default)]
pub struct Drift {
    percent: i64,
    gained_micros: i64,
}

/// Once this is set, nothing that a process does has any effect outside of it.
#[derive(Clone, Default)]
pub struct Halt(Arc<AtomicBool>);

/// How long the jobs of one machine wait for its disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskSpeed {
    #[default]
    Normal,
    /// Each job waits for up to this long.
    Slow(Duration),
    Hung,
    /// Only the jobs on partitions' files hang, so the node goes on following the metadata.
    PartitionsHung,
}

pub struct SeededRandom(Mutex<fastrand::Rng>);

/// Runs blocking work on the node's runtime, because paused time cannot account for a real thread. A job starts after a
/// random delay, and then takes no time.
#[derive(Clone)]
pub struct InlineThreads {
    pub random: Arc<dyn Random>,
    pub disk_speed: Arc<Mutex<DiskSpeed>>,
}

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

impl WallClock for SkewedClock {
    fn now(&self) -> Timestamp {
        Timestamp(self.clock.now().0 + self.skew_millis.load(Ordering::Relaxed))
    }
}

impl Drift {
    pub fn new(percent: i64) -> Self {
        Self { percent, gained_micros: 0 }
    }

    pub fn gained_millis(&self) -> i64 {
        self.gained_micros / 1000
    }

    /// Lets true time pass, and returns how many milliseconds more than that the machine has counted.
    pub fn advance(&mut self, duration: Duration) -> i64 {
        let before = self.gained_millis();
        self.gained_micros += duration.as_micros() as i64 * self.percent / 100;
        self.gained_millis() - before
    }
}

impl Halt {
    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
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

impl InlineThreads {
    pub fn new(random: Arc<dyn Random>) -> Self {
        Self { random, disk_speed: Arc::default() }
    }

    fn without_disk(&self) -> Self {
        Self::new(self.random.clone())
    }

    /// Starts a task after a random delay, and not while the disk has one of the speeds `held_by`.
    fn spawn(&self, runtime: &Handle, held_by: &'static [DiskSpeed], task: impl Future<Output = ()> + Send + 'static) {
        // The delay is never zero, so that time passes even while a job keeps starting itself again.
        let longest = match *self.disk_speed.lock() {
            DiskSpeed::Slow(longest) => longest.as_millis() as u64,
            DiskSpeed::Normal | DiskSpeed::Hung | DiskSpeed::PartitionsHung => LONGEST_JOB_DELAY_MILLIS,
        };
        let delay = Duration::from_millis(1 + self.random.u64() % longest);
        let disk_speed = self.disk_speed.clone();
        runtime.spawn(async move {
            sleep(delay).await;
            while held_by.contains(&disk_speed.lock()) {
                sleep(HUNG_DISK_POLL_INTERVAL).await;
            }
            task.await;
        });
    }
}

impl Threads for InlineThreads {
    fn cores(&self) -> usize {
        1
    }

    fn spawn_blocking(&self, runtime: &Handle, job: Job) {
        self.spawn(runtime, &[DiskSpeed::Hung], async { job() });
    }

    fn spawn_blocking_task(&self, runtime: &Handle, task: Task) {
        self.spawn(runtime, &[DiskSpeed::Hung], task);
    }

    fn spawn_disk_job(&self, runtime: &Handle, job: Job) {
        self.spawn(runtime, &[DiskSpeed::Hung, DiskSpeed::PartitionsHung], async { job() });
    }

    fn run_disk_job(&self, job: Job, _: Duration) {
        job();
    }

    /// Other work gets its turn between the job and its follow-up.
    fn spawn_short_job(&self, runtime: &Handle, job: ShortJob) {
        let threads = self.without_disk();
        self.spawn_disk_job(runtime, Box::new(move || threads.spawn_blocking(&Handle::current(), job())));
    }

    fn spawn_thread(&self, _: &'static str, task: Task) -> io::Result<()> {
        tokio::spawn(task);
        Ok(())
    }

    fn pool(&self, _: &'static str, _: usize) -> Box<dyn Fn(Job) + Send + Sync> {
        let threads = self.without_disk();
        Box::new(move |job| threads.spawn_blocking(&Handle::current(), job))
    }

    fn run_in_parallel(&self, _: &'static str, _: usize, work: &(dyn Fn() + Sync)) {
        work();
    }

    fn sleep(&self, _: Duration) {}
}
