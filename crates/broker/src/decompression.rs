//! Decompresses batches away from the threads that serve sockets, a few at a time, so that the memory is bounded.
//!
//! A batch's size is known only after decompression. So a job starts with a small buffer, and if that is not enough it
//! starts again on the one worker for large batches. A queue of huge batches thus delays no ordinary one.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

const SMALL_BYTES: usize = 8 << 20;
/// The worker for large batches reserves this much at once. The memory costs nothing until it is written to, and the
/// allocator returns a block of this size straight to the system.
const LARGE_BYTES: usize = 64 << 20;
const MAX_THREADS: usize = 4;
/// A worker thread ends, and frees its buffer, when it has been idle for this long.
const IDLE: Duration = Duration::from_secs(600);

thread_local! {
    static SMALL_BUFFER: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(SMALL_BYTES + 1));
}

pub struct DecompressionPool {
    writes: Workers,
    searches: Workers,
    large: Workers,
}

/// What a batch is decompressed for. Each purpose has its own workers for small batches.
#[derive(Clone, Copy)]
pub enum Purpose {
    Write,
    /// A search by timestamp may wait for the disk.
    Search,
}

/// Workers have threads of their own, because the allocator keeps what a codec frees for the thread that used it.
struct Workers {
    threads: usize,
    /// Jobs wait here and not in the pool, so that a waiting job is dropped with its caller.
    permits: Arc<Semaphore>,
    /// Only the blocking threads of this runtime are used.
    pool: OnceLock<Runtime>,
}

impl Default for DecompressionPool {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = |threads| Workers { threads, permits: Arc::new(Semaphore::new(threads)), pool: OnceLock::new() };
        Self { writes: workers((cores / 2).clamp(1, MAX_THREADS)), searches: workers(1), large: workers(1) }
    }
}

impl DecompressionPool {
    /// Runs `work`, which gets a limit and a buffer to decompress into, and returns `None` if it needs more space. This
    /// function returns `None` if even `limit` is too little.
    pub async fn run<T, W>(&self, purpose: Purpose, limit: usize, mut work: W) -> Option<T>
    where
        T: Send + 'static,
        W: FnMut(usize, &mut Vec<u8>) -> Option<T> + Send + 'static,
    {
        let small = match purpose {
            Purpose::Write => &self.writes,
            Purpose::Search => &self.searches,
        };
        let first_try = move || (SMALL_BUFFER.with_borrow_mut(|buffer| work(limit.min(SMALL_BYTES), buffer)), work);
        let (result, mut work) = small.run(first_try).await;
        if result.is_some() || limit <= SMALL_BYTES {
            return result;
        }
        self.large.run(move || work(limit, &mut Vec::with_capacity(LARGE_BYTES + 1))).await
    }
}

impl Workers {
    /// Runs a job. The job holds its permit until it ends, even if the caller has been cancelled.
    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let permit = self.permits.clone().acquire_owned().await.expect("nothing closes it");
        let pool = self.pool.get_or_init(|| {
            let mut builder = Builder::new_current_thread();
            builder.thread_name("decompress").max_blocking_threads(self.threads).thread_keep_alive(IDLE);
            builder.build().expect("a runtime without drivers needs nothing from the system")
        });
        let running = pool.spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        running.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // Dropping a runtime would wait for its threads, which a task may not do.
        if let Some(pool) = self.pool.take() {
            pool.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_job_gets_its_whole_limit_only_after_the_small_buffer_was_too_little() {
        let pool = DecompressionPool::default();
        let needing = |bytes| move |limit, _: &mut Vec<u8>| (limit >= bytes).then_some(limit);
        assert_eq!(pool.run(Purpose::Write, LARGE_BYTES, needing(1)).await, Some(SMALL_BYTES));
        assert_eq!(pool.run(Purpose::Write, LARGE_BYTES, needing(SMALL_BYTES + 1)).await, Some(LARGE_BYTES));
        assert_eq!(pool.run(Purpose::Search, 100, needing(101)).await, None);
    }
}
