//! Cuts one direction of a connection into Kafka's frames, and reads only so far ahead.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::OwnedReadHalf;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub(super) const SIZE_BYTES: usize = 4;
/// What one direction holds at most, besides the frame that is being read. Beyond it, the sender has to wait.
const WINDOW_BYTES: usize = 8 << 20;
/// Each frame counts this much on top of its bytes, so that the window also bounds the number of frames.
const OVERHEAD_BYTES: usize = 512;
const READ_BYTES: usize = 16 << 10;
/// What one direction of a connection may hold outside its relay's [`MemoryPool`], so that small requests always pass.
const OWN_BYTES: usize = 64 << 10;
const POOL_BYTES: usize = 256 << 20;

/// The memory that all connections of one relay share, in one direction. A request is held until it is answered, so
/// responses must not wait for the memory of requests.
#[derive(Clone, Debug)]
pub(super) struct MemoryPool(Arc<Semaphore>);

/// A frame with its size. It takes up room in the window until it is dropped.
pub(super) struct Frame {
    pub bytes: Bytes,
    pub read_at: Instant,
    /// This is false once the stream has stopped making sense as frames. Its bytes then come in any pieces.
    pub is_whole: bool,
    _room: OwnedSemaphorePermit,
    _memory: OwnedSemaphorePermit,
}

/// The frames that one side sends. Dropping this stops the reading.
pub(super) struct FrameReader {
    frames: mpsc::UnboundedReceiver<Frame>,
    _task: AbortOnDropHandle<()>,
}

impl Default for MemoryPool {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(POOL_BYTES)))
    }
}

impl MemoryPool {
    async fn take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().acquire_many_owned(bytes.min(POOL_BYTES) as u32).await.ok()
    }
}

impl FrameReader {
    /// Starts to read. `closed` is cancelled when the sender closes, which can be before its last frames are taken.
    pub fn start(socket: OwnedReadHalf, max_frame_bytes: usize, pool: MemoryPool, closed: CancellationToken) -> Self {
        let (sender, frames) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            read(socket, max_frame_bytes, &pool, &sender).await;
            closed.cancel();
        });
        Self { frames, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns `None` after the last frame. This is cancel-safe.
    pub async fn next(&mut self) -> Option<Frame> {
        self.frames.recv().await
    }

    /// Returns a frame that has been read already.
    pub fn next_buffered(&mut self) -> Option<Frame> {
        self.frames.try_recv().ok()
    }
}

async fn read(
    mut socket: OwnedReadHalf,
    max_frame_bytes: usize,
    pool: &MemoryPool,
    frames: &mpsc::UnboundedSender<Frame>,
) -> Option<()> {
    let window = Arc::new(Semaphore::new(WINDOW_BYTES));
    let own = Arc::new(Semaphore::new(OWN_BYTES));
    let mut buffer = BytesMut::new();
    let mut is_whole = true;
    // The memory of the large frame that is being read.
    let mut reserved = None;
    loop {
        let size = buffer.chunk().try_get_u32().ok().map(|size| size as usize);
        is_whole &= size.is_none_or(|size| size <= max_frame_bytes);
        let wanted = if is_whole { SIZE_BYTES + size.unwrap_or(0) } else { buffer.len().max(1) };
        let cost = wanted + OVERHEAD_BYTES;
        // A size alone takes nothing from the pool: the start of the frame must have come too.
        if cost > OWN_BYTES && reserved.is_none() && buffer.len() >= READ_BYTES {
            reserved = Some(pool.take(cost).await?);
        }
        if buffer.len() < wanted {
            // A large frame then gets its room at once, so that its bytes are not moved again.
            let room = if cost > OWN_BYTES && reserved.is_none() { READ_BYTES } else { wanted };
            if buffer.capacity() < room {
                buffer.reserve(room - buffer.len() + READ_BYTES);
            }
            socket.read_buf(&mut buffer).await.ok().filter(|&count| count > 0)?;
            continue;
        }
        let bytes = buffer.split_to(wanted).freeze();
        let memory = match reserved.take() {
            Some(memory) => {
                // What is left would keep the whole of that frame's memory.
                buffer = BytesMut::from(&buffer[..]);
                memory
            }
            None => tokio::select! {
                biased;
                memory = own.clone().acquire_many_owned(cost as u32) => memory.ok()?,
                memory = pool.take(cost) => memory?,
            },
        };
        let room = window.clone().acquire_many_owned(cost.min(WINDOW_BYTES) as u32).await.ok()?;
        frames.send(Frame { bytes, read_at: Instant::now(), is_whole, _room: room, _memory: memory }).ok()?;
    }
}
