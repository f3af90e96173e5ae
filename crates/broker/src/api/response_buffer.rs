//! Buffers and sends responses. Without TLS, records go from the log's files to the socket without passing through this
//! process.

use std::io;

use bytes::BytesMut;
use highwater_log::CheckedSlice;
use highwater_security::Stream;
use tokio::io::AsyncWriteExt;

/// Records up to this size are copied, which is cheaper than the two system calls that splicing them takes.
const COPY_BELOW: usize = 16 << 10;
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

    /// Writes everything. After an error the peer has part of a frame, so the connection must close.
    pub async fn flush(&mut self, socket: &mut Stream) -> io::Result<()> {
        if self.splices.is_empty() {
            socket.write_all(&self.buffer).await?;
        } else {
            self.write_spliced(socket).await?;
        }
        socket.flush().await?;
        self.buffer.clear();
        if self.buffer.capacity() > KEPT_BYTES {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }

    async fn write_spliced(&mut self, socket: &mut Stream) -> io::Result<()> {
        let mut gathered = Vec::new();
        let mut taken = 0;
        for (position, slice) in std::mem::take(&mut self.splices) {
            gathered.extend_from_slice(&self.buffer[taken..position]);
            taken = position;
            let file = slice.file()?;
            #[cfg(target_os = "linux")]
            if let (Stream::Plain(socket), COPY_BELOW..) = (&*socket, slice.len())
                && highwater_env::os::send_file(&**socket, &gathered, &*file, slice.position(), slice.len()).await?
            {
                gathered.clear();
                continue;
            }
            for done in (0..slice.len()).step_by(GATHER_BYTES) {
                let start = gathered.len();
                gathered.resize(start + GATHER_BYTES.min(slice.len() - done), 0);
                file.read_exact_at(&mut gathered[start..], slice.position() + done as u64)?;
                if gathered.len() >= GATHER_BYTES - COPY_BELOW {
                    socket.write_all(&gathered).await?;
                    gathered.clear();
                }
            }
        }
        gathered.extend_from_slice(&self.buffer[taken..]);
        socket.write_all(&gathered).await
    }
}
