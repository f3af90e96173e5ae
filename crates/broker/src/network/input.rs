//! Cuts what a client sends into frames, without copying them. The buffer grows with the bytes that have arrived, never
//! because of a size prefix alone.

use bytes::{Buf, BytesMut};

use super::CloseReason;
use super::config::Limit;

const SIZE_PREFIX: usize = 4;
/// These bound the space for one read. Between them, the space is sized for several frames like the last.
const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 128 << 10;
const FRAMES_PER_READ: usize = 8;
/// A client that has sent a frame is believed when it declares another like it, up to this size. A larger frame has a
/// buffer to itself, which doubles as it fills.
const TRUSTED_BYTES: usize = 1 << 20 | 64 << 10;
/// How a TLS handshake begins.
const TLS_RECORD: [u8; 2] = [0x16, 0x03];

pub struct Input {
    pub buffer: BytesMut,
    pub max_frame: Limit,
    /// The size of the allocation that `buffer` keeps alive.
    allocated: usize,
    /// The size of the last frame, if that lies in this allocation.
    last_frame: usize,
    /// The size of recent frames. It falls slowly, since clients mix small requests with their large ones.
    usual_frame: usize,
}

impl Input {
    pub fn new(max_frame: Limit) -> Self {
        Self { buffer: BytesMut::new(), max_frame, allocated: 0, last_frame: 0, usual_frame: 0 }
    }

    /// Returns the next whole frame, without its size prefix.
    pub fn next_frame(&mut self) -> Result<Option<BytesMut>, CloseReason> {
        let Some(size) = self.declared_size()?.filter(|size| self.buffer.len() >= SIZE_PREFIX + size) else {
            return Ok(None);
        };
        self.usual_frame = size.max(self.usual_frame - self.usual_frame / 4).min(TRUSTED_BYTES);
        self.buffer.advance(SIZE_PREFIX);
        let frame = self.buffer.split_to(size);
        self.last_frame = size;
        if size > TRUSTED_BYTES {
            self.move_to(self.buffer.len());
        }
        Ok(Some(frame))
    }

    /// Returns whether the next frame is still incomplete.
    pub fn wants_more(&self) -> bool {
        self.declared_size().is_ok_and(|size| size.is_none_or(|size| self.buffer.len() < SIZE_PREFIX + size))
    }

    pub fn allocated(&self) -> usize {
        self.allocated
    }

    /// Returns how much of [`Self::allocated`] the last frame takes, which its request counts too.
    pub fn shared_with_last_frame(&self) -> usize {
        self.last_frame
    }

    /// Returns the size that the next frame declares, or 0.
    pub fn next_size(&self) -> usize {
        self.declared_size().ok().flatten().unwrap_or(0)
    }

    /// Returns whether the client has shown that it finishes frames like the next.
    pub fn is_proven(&self) -> bool {
        self.next_size() <= 2 * self.usual_frame
    }

    /// Returns the capacity that the buffer needs before the next read, unless it has room.
    pub fn wanted_capacity(&self) -> Option<usize> {
        let arrived = self.buffer.len();
        let size = self.next_size();
        let missing = (SIZE_PREFIX + size).saturating_sub(arrived);
        let spare = self.buffer.capacity() - arrived;
        let believed =
            if self.is_proven() { TRUSTED_BYTES.max(arrived) } else { (3 * arrived).min(TRUSTED_BYTES).max(arrived) };
        let needed = missing.min(believed);
        if spare >= missing.max(if arrived == 0 { MIN_READ_BYTES / 4 } else { 0 }) || !self.is_proven() && spare > 0 {
            return None;
        }
        // What is read beyond a large frame has to be copied to the next one's buffer, so that is kept short.
        let ahead = if self.usual_frame > MAX_READ_BYTES / 2 { 0 } else { self.usual_frame * FRAMES_PER_READ };
        let wanted = arrived + needed + ahead.clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        // A frame that cannot have all its room at once first fills what it has.
        (needed == missing || spare == 0).then_some(wanted)
    }

    pub fn grow(&mut self, capacity: usize) {
        self.last_frame = 0;
        if self.allocated > 2 * capacity || !self.buffer.try_reclaim(capacity - self.buffer.len()) {
            self.move_to(capacity);
        }
    }

    /// Frees an empty buffer, so that an idle connection holds almost no memory.
    pub fn shrink(&mut self) {
        if self.buffer.is_empty() && self.allocated > 2 * MIN_READ_BYTES {
            self.move_to(0);
        }
    }

    /// Frees the spare room of a buffer that will not be read into for a while.
    pub fn shrink_to_fit(&mut self) {
        if self.allocated > self.buffer.len() + 2 * MIN_READ_BYTES {
            self.move_to(self.buffer.len());
        }
    }

    fn move_to(&mut self, capacity: usize) {
        let mut fresh = BytesMut::with_capacity(capacity);
        fresh.extend_from_slice(&self.buffer);
        self.buffer = fresh;
        self.allocated = capacity;
        self.last_frame = 0;
    }

    fn declared_size(&self) -> Result<Option<usize>, CloseReason> {
        let Some(prefix) = self.buffer.first_chunk() else { return Ok(None) };
        let declared = i32::from_be_bytes(*prefix);
        let Limit { value: limit, setting } = self.max_frame;
        match usize::try_from(declared) {
            Ok(size) if size <= limit => Ok(Some(size)),
            _ if prefix.starts_with(&TLS_RECORD) => Err(CloseReason::UnexpectedTls),
            _ => Err(CloseReason::FrameSize { declared, setting, limit }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_out_whole_and_memory_follows_the_bytes_that_have_arrived() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sizes: Vec<_> = (0..12).map(|_| random.usize(..3 << 20) >> random.u32(..22)).collect();
            let framed = |(n, size): (usize, &usize)| [(*size as u32).to_be_bytes().to_vec(), vec![n as u8; *size]];
            let sent = sizes.iter().enumerate().flat_map(framed).collect::<Vec<_>>().concat();
            let mut input = Input::new(Limit { value: 4 << 20, setting: "" });
            let mut at = 0;
            let mut frames = 0;
            while at < sent.len() {
                input.shrink();
                if let Some(capacity) = input.wanted_capacity() {
                    input.grow(capacity);
                }
                assert!(input.allocated() <= 2 * MIN_READ_BYTES + FRAMES_PER_READ * 2 * at, "seed {seed}");
                let spare = input.buffer.capacity() - input.buffer.len();
                let count = (random.usize(1..1 << 20) >> random.u32(..20)).clamp(1, spare).min(sent.len() - at);
                input.buffer.extend_from_slice(&sent[at..at + count]);
                at += count;
                while let Some(frame) = input.next_frame().unwrap() {
                    assert!(frame == vec![frames as u8; sizes[frames]], "seed {seed}");
                    frames += 1;
                }
            }
            input.shrink();
            assert!(frames == sizes.len() && input.allocated() <= 2 * MIN_READ_BYTES, "seed {seed}");
        }
    }
}
