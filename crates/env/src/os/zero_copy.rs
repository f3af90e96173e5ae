//! Sends a file's bytes to a socket without passing them through this process.

use std::io;
use std::ops::Range;

use rustix::net::SendFlags;
use tokio::io::Interest;
use tokio::time::Instant;

use crate::fs::File;
use crate::net::Socket;

/// Sends `head`, and then the `range` of `file`, and takes what it has sent out of both. It reads nothing from the file
/// after `until`, and sends nothing unless both the socket and the file are the operating system's.
pub async fn send_file(
    socket: &dyn Socket,
    head: &mut Vec<u8>,
    file: &dyn File,
    range: &mut Range<u64>,
    until: Instant,
) -> io::Result<()> {
    let (Some(socket), Some(file)) = (socket.as_tcp(), file.as_os_file()) else { return Ok(()) };
    while !head.is_empty() {
        // The head shares its packet with what follows.
        let send = || Ok(rustix::net::send(socket, head, SendFlags::MORE | SendFlags::NOSIGNAL)?);
        let sent = socket.async_io(Interest::WRITABLE, send).await?;
        head.drain(..sent);
    }
    while !range.is_empty() {
        let length = (range.end - range.start) as usize;
        let send = || {
            let sent =
                (Instant::now() < until).then(|| rustix::fs::sendfile(socket, file, Some(&mut range.start), length));
            Ok(sent.transpose()?)
        };
        match socket.async_io(Interest::WRITABLE, send).await? {
            None => break,
            Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Some(_) => {}
        }
    }
    Ok(())
}
