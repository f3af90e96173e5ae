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

/// A frame with its size. It takes up room in the window until it is dropped.
pub(super) struct Frame {
    pub bytes: Bytes,
    pub read_at: Instant,
    /// This is false once the stream has stopped making sense as frames. Its bytes then come in any pieces.
    pub is_whole: bool,
    _room: OwnedSemaphorePermit,
}

/// The frames that one side sends. Dropping this stops the reading.
pub(super) struct FrameReader {
    frames: mpsc::UnboundedReceiver<Frame>,
    _task: AbortOnDropHandle<()>,
}

impl FrameReader {
    /// Starts to read. `closed` is cancelled when the sender closes, which can be before its last frames are taken.
    pub fn start(socket: OwnedReadHalf, max_frame_bytes: usize, closed: CancellationToken) -> Self {
        let (sender, frames) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            read(socket, max_frame_bytes, &sender).await;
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

async fn read(mut socket: OwnedReadHalf, max_frame_bytes: usize, frames: &mpsc::UnboundedSender<Frame>) -> Option<()> {
    let window = Arc::new(Semaphore::new(WINDOW_BYTES));
    let mut buffer = BytesMut::new();
    let mut is_whole = true;
    loop {
        let size = buffer.chunk().try_get_u32().ok().map(|size| size as usize);
        is_whole &= size.is_none_or(|size| size <= max_frame_bytes);
        let wanted = if is_whole { SIZE_BYTES + size.unwrap_or(0) } else { buffer.len().max(1) };
        if buffer.len() < wanted {
            // A large frame gets its room at once, so that its bytes are not moved again.
            if buffer.capacity() < wanted {
                buffer.reserve(wanted - buffer.len() + READ_BYTES);
            }
            socket.read_buf(&mut buffer).await.ok().filter(|&count| count > 0)?;
            continue;
        }
        let bytes = buffer.split_to(wanted).freeze();
        if wanted > WINDOW_BYTES {
            // What is left would keep the whole of that frame's memory.
            buffer = BytesMut::from(&buffer[..]);
        }
        let cost = (wanted + OVERHEAD_BYTES).min(WINDOW_BYTES) as u32;
        let room = window.clone().acquire_many_owned(cost).await.ok()?;
        frames.send(Frame { bytes, read_at: Instant::now(), is_whole, _room: room }).ok()?;
    }
}
