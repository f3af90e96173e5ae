//! Decompression away from the threads that serve sockets, a few batches at a time, so that its memory is bounded.
//!
//! Only decompressing a batch shows how large it is. So work starts in a narrow lane, and if that has too little room
//! it starts again in the one wide lane. A queue of huge batches thus holds up no ordinary one.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::context::Context;

const NARROW_BYTES: usize = 8 << 20;
/// So much is reserved for the wide lane at once. It costs nothing until it is written to, and the allocator gives a
/// block of this size straight back to the system.
const WIDE_BYTES: usize = 64 << 20;
const MOST_TURNS: usize = 4;

pub struct Lanes {
    /// For batches that producers send.
    pub writes: Lane,
    /// For stored batches. It may wait for the disk.
    pub searches: Lane,
    wide: Arc<Semaphore>,
}

/// A narrow lane.
pub struct Lane {
    turns: Arc<Semaphore>,
    /// At most one for each turn.
    buffers: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Default for Lanes {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let lane = |turns| Lane { turns: Arc::new(Semaphore::new(turns)), buffers: Arc::default() };
        Self { writes: lane((cores / 2).clamp(1, MOST_TURNS)), searches: lane(1), wide: Arc::new(Semaphore::new(1)) }
    }
}

impl Lane {
    /// Runs `work`, which is given a limit and a buffer to decompress into, and returns `None` if it needs more room.
    /// So does this, if `limit` is too little.
    pub async fn run<T, W>(&self, context: &Context, limit: usize, mut work: W) -> Option<T>
    where
        T: Send + 'static,
        W: FnMut(usize, &mut Vec<u8>) -> Option<T> + Send + 'static,
    {
        let buffers = self.buffers.clone();
        let (mut work, result) = in_turn(context, &self.turns, move || {
            let mut buffer = buffers.lock().pop().unwrap_or_else(|| Vec::with_capacity(NARROW_BYTES + 1));
            let result = work(limit.min(NARROW_BYTES), &mut buffer);
            buffers.lock().push(buffer);
            (work, result)
        })
        .await;
        if result.is_some() || limit <= NARROW_BYTES {
            return result;
        }
        in_turn(context, &context.lanes.wide, move || work(limit, &mut Vec::with_capacity(WIDE_BYTES + 1))).await
    }
}

/// The turn lasts as long as the work does, also if the caller has gone.
async fn in_turn<T: Send + 'static>(
    context: &Context,
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let turn = turns.clone().acquire_owned().await.expect("nothing closes it");
    context
        .blocking(move || {
            let _turn = turn;
            work()
        })
        .await
}
