//! Cuts what a client sends into frames, without copying them.

use std::io;

use bytes::{Buf, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::ReadHalf;

use super::connection::Closed;

const SIZE_PREFIX: usize = 4;
/// The bounds on the room for one read. Between them, it is sized for several frames like the last.
const LEAST_ROOM: usize = 4 << 10;
const MOST_ROOM: usize = 128 << 10;
const FRAMES_PER_READ: usize = 8;
/// A frame's declared size is believed up to this much beyond what has arrived. Past that, its buffer doubles as it
/// fills.
const TRUSTED_BYTES: usize = 1 << 20;

pub struct Input {
    buffer: BytesMut,
    max_frame: usize,
    last_frame: usize,
}

impl Input {
    pub fn new(max_frame: usize) -> Self {
        Self { buffer: BytesMut::new(), max_frame, last_frame: 0 }
    }

    /// The next whole frame, without its size prefix.
    pub fn next_frame(&mut self) -> Result<Option<BytesMut>, Closed> {
        let Some(size) = self.declared_size()?.filter(|size| self.buffer.len() >= SIZE_PREFIX + size) else {
            return Ok(None);
        };
        self.last_frame = size;
        self.buffer.advance(SIZE_PREFIX);
        Ok(Some(self.buffer.split_to(size)))
    }

    /// Whether the next frame is still incomplete.
    pub fn wants_more(&self) -> bool {
        self.declared_size().is_ok_and(|size| size.is_none_or(|size| self.buffer.len() < SIZE_PREFIX + size))
    }

    /// Reads once. Returns whether the client may send more. It is safe to cancel.
    pub async fn fill(&mut self, socket: &mut ReadHalf<'_>) -> io::Result<bool> {
        // Waiting first keeps an idle connection from holding a buffer that it may never use.
        socket.readable().await?;
        self.make_room();
        Ok(socket.read_buf(&mut self.buffer).await? > 0)
    }

    fn make_room(&mut self) {
        let size = self.declared_size().ok().flatten();
        let missing = size.map_or(0, |size| (SIZE_PREFIX + size).saturating_sub(self.buffer.len()));
        let needed = missing.min(TRUSTED_BYTES.max(self.buffer.len()));
        let spare = self.buffer.capacity() - self.buffer.len();
        if spare >= needed.clamp(LEAST_ROOM / 4, TRUSTED_BYTES) {
            return;
        }
        // What is read beyond a large frame has to be copied to the next one's buffer, so that is kept short.
        let typical = size.unwrap_or(self.last_frame);
        let ahead =
            if typical > MOST_ROOM / 2 { LEAST_ROOM } else { (typical * FRAMES_PER_READ).clamp(LEAST_ROOM, MOST_ROOM) };
        if !self.buffer.try_reclaim(needed + ahead)
            || self.buffer.capacity() > 2 * (self.buffer.len() + needed + MOST_ROOM)
        {
            let mut fresh = BytesMut::with_capacity(self.buffer.len() + needed + ahead);
            fresh.extend_from_slice(&self.buffer);
            self.buffer = fresh;
        }
    }

    fn declared_size(&self) -> Result<Option<usize>, Closed> {
        let Some(prefix) = self.buffer.first_chunk() else { return Ok(None) };
        let declared = i32::from_be_bytes(*prefix);
        let size = usize::try_from(declared).ok().filter(|size| *size <= self.max_frame);
        size.map(Some).ok_or(Closed::FrameSize { declared, limit: self.max_frame })
    }
}
