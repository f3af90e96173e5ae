//! One HTTP request to a node or a lab, which is all the client that this crate needs.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_RESPONSE_BYTES: u64 = 1 << 20;

/// Sends a request, and returns the status and the body. With HTTP/1.0, the body is never chunked.
pub async fn send(address: &str, method: &str, path: &str, json: &str) -> io::Result<(u16, String)> {
    let mut socket = TcpStream::connect(address).await?;
    let headers = format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}", json.len());
    socket.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{json}").as_bytes()).await?;
    let mut response = String::new();
    socket.take(MAX_RESPONSE_BYTES).read_to_string(&mut response).await?;
    let parse = || {
        let (head, body) = response.strip_prefix("HTTP/")?.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
    };
    parse().ok_or_else(|| io::Error::other("its answer is not HTTP"))
}
