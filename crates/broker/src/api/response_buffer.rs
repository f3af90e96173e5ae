//! Buffers and sends responses. Without TLS, records go from the log's files to the socket without passing through this
//! process.

use std::io;

use bytes::BytesMut;
use highwater_env::Env;
use highwater_log::CheckedSlice;
use highwater_security::Stream;
use tokio::io::AsyncWriteExt;

/// Records up to this size are copied, which is cheaper than the two system calls that splicing them takes.
const COPY_BELOW: usize = 16 << 10;
/// A response keeps at most this much of such records from their check. The rest is read again when it is sent.
const MAX_CHECKED_BYTES: usize = 1 << 20;
/// `sendfile` runs in the connection's task, so it is used only this soon after the check has filled the page cache.
#[cfg(target_os = "linux")]
const CACHED_FOR: std::time::Duration = std::time::Duration::from_secs(1);
/// At most this many bytes are gathered for one write.
const GATHER_BYTES: usize = 64 << 10;
/// An idle connection keeps a buffer of at most this size.
const KEPT_BYTES: usize = 2 << 10;

#[derive(Default)]
pub struct ResponseBuffer {
    /// Whole response frames, without their records.
    pub buffer: BytesMut,
    /// Records, each with the position in `buffer` that it goes before, in order.
    pub splices: Vec<(usize, CheckedSlice)>,
}

impl ResponseBuffer {
    /// A flush takes this much memory besides the buffer, here and in TLS.
    pub const FLUSH_BYTES: usize = 3 * GATHER_BYTES;

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Returns whether records of this size should stay in memory after their check, and if so adds them to `kept`.
    pub fn should_keep(bytes: usize, kept: &mut usize) -> bool {
        let should_keep = bytes < COPY_BELOW && *kept + bytes <= MAX_CHECKED_BYTES;
        *kept += if should_keep { bytes } else { 0 };
        should_keep
    }

    /// Returns the bytes that a flush will send.
    pub fn total_bytes(&self) -> usize {
        self.buffer.len() + self.splices.iter().map(|(_, slice)| slice.len()).sum::<usize>()
    }

    /// Returns the memory that the splices hold.
    pub fn splice_bytes(&self) -> usize {
        let kept = self.splices.iter().filter_map(|(_, slice)| slice.bytes());
        size_of_val(&self.splices[..]) + kept.map(<[u8]>::len).sum::<usize>()
    }

    /// Writes everything. After an error the peer has part of a frame, so the connection must close.
    pub async fn flush(&mut self, socket: &mut Stream, env: &Env) -> io::Result<()> {
        if self.splices.is_empty() {
            socket.write_all(&self.buffer).await?;
        } else {
            self.write_spliced(socket, env).await?;
        }
        socket.flush().await?;
        self.buffer.clear();
        if self.buffer.capacity() > KEPT_BYTES {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }

    async fn write_spliced(&mut self, socket: &mut Stream, env: &Env) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        let cached_until = tokio::time::Instant::now() + CACHED_FOR;
        let mut gathered = Vec::new();
        let mut taken = 0;
        for (position, slice) in std::mem::take(&mut self.splices) {
            gathered.extend_from_slice(&self.buffer[taken..position]);
            taken = position;
            if let Some(bytes) = slice.bytes() {
                gathered.extend_from_slice(bytes);
                write_if_full(socket, &mut gathered).await?;
                continue;
            }
            let mut range = slice.position()..slice.position() + slice.len() as u64;
            let file = match slice.file_if_open() {
                Some(file) => file,
                None => env.short_job(move || slice.file()).await?,
            };
            #[cfg(target_os = "linux")]
            if let Stream::Plain(socket) = &*socket
                && range.end - range.start >= COPY_BELOW as u64
            {
                highwater_env::os::send_file(&**socket, &mut gathered, &*file, &mut range, cached_until).await?;
            }
            for position in range.clone().step_by(GATHER_BYTES) {
                let start = gathered.len();
                gathered.resize(start + GATHER_BYTES.min((range.end - position) as usize), 0);
                let file = file.clone();
                let read = move || file.read_exact_at(&mut gathered[start..], position).map(|()| gathered);
                gathered = env.short_job(read).await?;
                write_if_full(socket, &mut gathered).await?;
            }
        }
        gathered.extend_from_slice(&self.buffer[taken..]);
        socket.write_all(&gathered).await
    }
}

async fn write_if_full(socket: &mut Stream, gathered: &mut Vec<u8>) -> io::Result<()> {
    if gathered.len() >= GATHER_BYTES - COPY_BELOW {
        socket.write_all(gathered).await?;
        gathered.clear();
    }
    Ok(())
}
