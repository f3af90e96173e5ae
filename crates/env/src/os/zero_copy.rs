//! Sends a file's bytes to a socket without passing them through this process.

use std::io;

use rustix::net::SendFlags;
use tokio::io::Interest;

use crate::fs::File;
use crate::net::Socket;

/// Sends `head`, and then `length` bytes of `file` from `position` on. Returns false, and sends nothing, unless both the
/// socket and the file are the operating system's.
pub async fn send_file(
    socket: &dyn Socket,
    mut head: &[u8],
    file: &dyn File,
    mut position: u64,
    mut length: usize,
) -> io::Result<bool> {
    let (Some(socket), Some(file)) = (socket.as_tcp(), file.as_os_file()) else { return Ok(false) };
    while !head.is_empty() {
        // The head shares its packet with what follows.
        let send = || Ok(rustix::net::send(socket, head, SendFlags::MORE | SendFlags::NOSIGNAL)?);
        head = &head[socket.async_io(Interest::WRITABLE, send).await?..];
    }
    while length > 0 {
        let send = || Ok(rustix::fs::sendfile(socket, file, Some(&mut position), length)?);
        match socket.async_io(Interest::WRITABLE, send).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            sent => length -= sent,
        }
    }
    Ok(true)
}
