//! A network in memory. A connection has a bounded buffer in each direction and closes when one end is dropped. A port
//! without a listener refuses connections.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use highwater_env::net::{Listener, Net, Socket};
use highwater_metadata::Address;
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, DuplexStream, ReadBuf};
use tokio::sync::mpsc;

const BUFFER_BYTES: usize = 64 << 10;

type Incoming = (Box<dyn Socket>, SocketAddr);

#[derive(Clone, Default)]
pub struct Network {
    listeners: Arc<Mutex<BTreeMap<SocketAddr, mpsc::UnboundedSender<Incoming>>>>,
}

/// One machine's access to the network. Host names must be IP addresses.
struct Interface {
    network: Network,
    ip: IpAddr,
    next_port: AtomicU16,
}

struct Port {
    address: SocketAddr,
    incoming: mpsc::UnboundedReceiver<Incoming>,
}

#[derive(Debug)]
struct Pipe(BufReader<DuplexStream>);

impl Network {
    pub fn interface(&self, ip: IpAddr) -> Arc<dyn Net> {
        Arc::new(Interface { network: self.clone(), ip, next_port: AtomicU16::new(32768) })
    }
}

impl Net for Interface {
    fn resolve<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async { Ok(vec![SocketAddr::new(address.host.parse().map_err(io::Error::other)?, address.port)]) })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let (near, far) = tokio::io::duplex(BUFFER_BYTES);
            let own = SocketAddr::new(self.ip, self.next_port.fetch_add(1, Ordering::Relaxed));
            let listeners = self.network.listeners.lock();
            let listener = listeners.get(&address).ok_or(ErrorKind::ConnectionRefused)?;
            listener.send((Pipe::boxed(far), own)).map_err(|_| ErrorKind::ConnectionRefused)?;
            Ok(Pipe::boxed(near))
        })
    }

    fn bind(&self, Address { host, port }: &Address) -> io::Result<Box<dyn Listener>> {
        if !host.is_empty() && host.parse() != Ok(self.ip) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let address = SocketAddr::new(self.ip, *port);
        let mut listeners = self.network.listeners.lock();
        if listeners.get(&address).is_some_and(|listener| !listener.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (listener, incoming) = mpsc::unbounded_channel();
        listeners.insert(address, listener);
        Ok(Box::new(Port { address, incoming }))
    }
}

impl Listener for Port {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn poll_accept(&mut self, task: &mut Context<'_>) -> Poll<io::Result<Incoming>> {
        self.incoming.poll_recv(task).map(|incoming| incoming.ok_or_else(|| ErrorKind::NetworkDown.into()))
    }
}

impl Pipe {
    fn boxed(stream: DuplexStream) -> Box<dyn Socket> {
        Box::new(Self(BufReader::new(stream)))
    }
}

impl Socket for Pipe {
    fn poll_readable(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_peek(task).map_ok(drop)
    }

    fn poll_peek(&mut self, task: &mut Context<'_>) -> Poll<io::Result<Option<u8>>> {
        Pin::new(&mut self.0).poll_fill_buf(task).map_ok(|bytes| bytes.first().copied())
    }

    fn as_tcp(&self) -> Option<&tokio::net::TcpStream> {
        None
    }
}

impl AsyncRead for Pipe {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(task, buffer)
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(task)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_connection_pushes_back_and_closes_and_a_closed_port_refuses() {
        let net = Network::default().interface([192, 0, 2, 1].into());
        let mut listener = net.bind(&Address { host: String::new(), port: 1 }).unwrap();
        let address = listener.local_addr().unwrap();
        let mut near = net.connect(address).await.unwrap();
        let (mut far, _) = listener.accept().await.unwrap();
        assert!(near.write_all(&[7; BUFFER_BYTES + 1]).now_or_never().is_none());

        drop((near, listener));
        assert_eq!(far.read_to_end(&mut Vec::new()).await.unwrap(), BUFFER_BYTES);
        assert_eq!(far.write(b"late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(net.connect(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}
