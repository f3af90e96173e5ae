//! Decompresses batches away from the threads that serve sockets, a few at a time, so that the memory is bounded.
//!
//! A batch's size is known only after decompression. So a job starts with a small buffer, and if that is not enough it
//! starts again on a worker for large batches. A queue of huge batches thus delays no ordinary one.

use std::cell::RefCell;

use highwater_env::{BlockingPool, Host};

const SMALL_BYTES: usize = 8 << 20;
/// The worker for large batches reserves this much at once. The memory costs nothing until it is written to, and the
/// allocator returns a block of this size straight to the system.
const LARGE_BYTES: usize = 64 << 20;
const MAX_THREADS: usize = 4;

thread_local! {
    static SMALL_BUFFER: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(SMALL_BYTES + 1));
}

/// The workers have threads of their own, because the allocator keeps what a codec frees for the thread that used it.
pub struct DecompressionPool {
    writes: BlockingPool,
    recompressions: BlockingPool,
    searches: BlockingPool,
    large: BlockingPool,
    large_recompressions: BlockingPool,
}

/// What a batch is decompressed for. Each purpose has its own workers for small batches.
#[derive(Clone, Copy)]
pub enum Purpose {
    Write,
    /// A write that also compresses, which at a high level takes a hundred times as long.
    Recompression,
    /// A search by timestamp may wait for the disk.
    Search,
}

impl DecompressionPool {
    pub fn new(host: &Host) -> Self {
        let workers = |threads| BlockingPool::new(host, "decompress", threads);
        let writers = (host.threads.cores() / 2).clamp(1, MAX_THREADS);
        Self {
            writes: workers(writers),
            recompressions: workers(writers),
            searches: workers(1),
            large: workers(1),
            large_recompressions: workers(1),
        }
    }

    /// Runs `work`, which gets a limit and a buffer to decompress into, and returns `None` if it needs more space. This
    /// function returns `None` if even `limit` is too little.
    pub async fn run<T, W>(&self, purpose: Purpose, limit: usize, mut work: W) -> Option<T>
    where
        T: Send + 'static,
        W: FnMut(usize, &mut Vec<u8>) -> Option<T> + Send + 'static,
    {
        let (small, large) = match purpose {
            Purpose::Write => (&self.writes, &self.large),
            Purpose::Recompression => (&self.recompressions, &self.large_recompressions),
            Purpose::Search => (&self.searches, &self.large),
        };
        let first_try = move || (SMALL_BUFFER.with_borrow_mut(|buffer| work(limit.min(SMALL_BYTES), buffer)), work);
        let (result, mut work) = small.run(first_try).await;
        if result.is_some() || limit <= SMALL_BYTES {
            return result;
        }
        large.run(move || work(limit, &mut Vec::with_capacity(LARGE_BYTES + 1))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_job_gets_its_whole_limit_only_after_the_small_buffer_was_too_little() {
        let pool = DecompressionPool::new(&highwater_env::os::host());
        let needing = |bytes| move |limit, _: &mut Vec<u8>| (limit >= bytes).then_some(limit);
        assert_eq!(pool.run(Purpose::Write, LARGE_BYTES, needing(1)).await, Some(SMALL_BYTES));
        assert_eq!(pool.run(Purpose::Write, LARGE_BYTES, needing(SMALL_BYTES + 1)).await, Some(LARGE_BYTES));
        assert_eq!(pool.run(Purpose::Search, 100, needing(101)).await, None);
    }
}
