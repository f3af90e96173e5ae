//! Decompression away from the threads that serve sockets, a few batches at a time, so that its memory is bounded.
//!
//! Only decompressing a batch shows how large it is. So work starts in a narrow lane, and if that has too little room
//! it starts again in the one wide lane. A queue of huge batches thus holds up no ordinary one.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

const NARROW_BYTES: usize = 8 << 20;
/// So much is reserved for the wide lane at once. It costs nothing until it is written to, and the allocator gives a
/// block of this size straight back to the system.
const WIDE_BYTES: usize = 64 << 20;
const MOST_THREADS: usize = 4;
/// A lane's thread ends, and frees its buffer, when it has had no work for so long.
const IDLE: Duration = Duration::from_secs(600);

thread_local! {
    static NARROW_BUFFER: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(NARROW_BYTES + 1));
}

pub struct Lanes {
    writes: Lane,
    searches: Lane,
    wide: Lane,
}

/// Whose batch it is. Each has its own narrow lane.
#[derive(Clone, Copy)]
pub enum Purpose {
    Write,
    /// It may wait for the disk.
    Search,
}

/// It has threads of its own, because the allocator keeps what a codec frees for the thread that used it.
struct Lane {
    threads: usize,
    /// Work waits here and not in the pool, so that it goes with its caller.
    turns: Arc<Semaphore>,
    /// Only its blocking threads are used.
    pool: OnceLock<Runtime>,
}

impl Default for Lanes {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let lane = |threads| Lane { threads, turns: Arc::new(Semaphore::new(threads)), pool: OnceLock::new() };
        Self { writes: lane((cores / 2).clamp(1, MOST_THREADS)), searches: lane(1), wide: lane(1) }
    }
}

impl Lanes {
    /// Runs `work`, which is given a limit and a buffer to decompress into, and returns `None` if it needs more room.
    /// So does this, if `limit` is too little.
    pub async fn run<T, W>(&self, purpose: Purpose, limit: usize, mut work: W) -> Option<T>
    where
        T: Send + 'static,
        W: FnMut(usize, &mut Vec<u8>) -> Option<T> + Send + 'static,
    {
        let narrow = match purpose {
            Purpose::Write => &self.writes,
            Purpose::Search => &self.searches,
        };
        let first_try = move || (NARROW_BUFFER.with_borrow_mut(|buffer| work(limit.min(NARROW_BYTES), buffer)), work);
        let (result, mut work) = narrow.run(first_try).await;
        if result.is_some() || limit <= NARROW_BYTES {
            return result;
        }
        self.wide.run(move || work(limit, &mut Vec::with_capacity(WIDE_BYTES + 1))).await
    }
}

impl Lane {
    /// The turn lasts as long as the work does, also if the caller has gone.
    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let turn = self.turns.clone().acquire_owned().await.expect("nothing closes it");
        let pool = self.pool.get_or_init(|| {
            let mut builder = Builder::new_current_thread();
            builder.thread_name("decompress").max_blocking_threads(self.threads).thread_keep_alive(IDLE);
            builder.build().expect("a runtime without drivers needs nothing from the system")
        });
        let running = pool.spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        running.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // Dropping a runtime would wait for its threads, which a task may not do.
        if let Some(pool) = self.pool.take() {
            pool.shutdown_background();
        }
    }
}
