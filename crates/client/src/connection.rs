//! One connection to a broker: version negotiation, pipelined requests, and responses in order.
//!
//! [`Connection::open`] is the only place that makes a socket.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use highwater_wire::{Guarded, WireError};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::config::CommonConfig;
use crate::error::{Error, check};

/// Far above any real response, and below what the first four bytes of an HTTP or SSH greeting would mean.
const MAX_RESPONSE_BYTES: usize = 1 << 30;
const READ_BYTES: usize = 16 << 10;
/// The most that is allocated on the word of a size prefix, before the bytes have arrived.
const MAX_RESERVE_BYTES: usize = 64 << 20;

/// A request whose response can be decoded safely.
pub(crate) trait Call: Request<Response: Guarded + Send> + Send + Sync + Clone {}
impl<R: Request<Response: Guarded + Send> + Send + Sync + Clone> Call for R {}

/// Where to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub address: String,
    /// `None` for a bootstrap server.
    pub broker: Option<i32>,
}

/// Dropping it closes the socket.
pub(crate) struct Connection {
    shared: Arc<Shared>,
    client_id: String,
    request_timeout: Duration,
    /// The broker's lowest and highest version, by API key.
    versions: HashMap<i16, (i16, i16)>,
    _task: AbortOnDropHandle<()>,
}

/// The response to a request that has been queued for writing.
pub(crate) struct Response<R> {
    frame: Frame,
    version: i16,
    request: PhantomData<fn() -> R>,
}

/// An undecoded response; or, for a request that has none, an empty one once the request is written.
pub(crate) struct Frame {
    receiver: oneshot::Receiver<Bytes>,
    shared: Arc<Shared>,
}

struct Shared {
    address: String,
    queues: Mutex<Queues>,
    writable: Notify,
    closed: Notify,
}

/// Callers bound these, by the number of requests that they keep in flight.
#[derive(Default)]
struct Queues {
    correlation_id: i32,
    unwritten: BytesMut,
    awaiting_response: VecDeque<(i32, oneshot::Sender<Bytes>)>,
    awaiting_write: Vec<oneshot::Sender<Bytes>>,
    sent_one_way: bool,
    failure: Option<(io::ErrorKind, String)>,
}

impl Connection {
    pub async fn open(target: &Target, config: &CommonConfig) -> Result<Self, Error> {
        let opening = tokio::time::timeout(config.connect_timeout, Self::handshake(&target.address, config));
        let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {:?}", config.connect_timeout));
        opening.await.unwrap_or_else(|_| Err(late())).map_err(|error| Error::Unreachable {
            address: target.address.clone(),
            broker: target.broker,
            kind: error.kind(),
            cause: error.to_string(),
        })
    }

    pub fn address(&self) -> &str {
        &self.shared.address
    }

    pub fn is_open(&self) -> bool {
        self.shared.queues.lock().failure.is_none()
    }

    /// Fails every request in flight, with this as the cause.
    pub fn close(&self, cause: &str) {
        self.shared.fail(io::ErrorKind::ConnectionAborted, cause.to_owned());
    }

    /// The highest version of a request that both sides speak.
    pub fn version<R: Call>(&self) -> Result<i16, Error> {
        let ours = highwater_wire::api::find(R::KEY);
        let common = ours.zip(self.versions.get(&R::KEY)).and_then(|(ours, &(least, most))| {
            let version = most.min(ours.max).min(highest_version(ours.key));
            (version >= least.max(ours.min)).then_some(version)
        });
        common.ok_or_else(|| Error::Unsupported {
            address: self.address().to_owned(),
            api: ours.map_or_else(|| R::KEY.to_string(), |api| format!("{:?}", api.key)),
        })
    }

    /// Sends a request and waits for the response, for at most the request timeout.
    pub async fn call<R: Call>(&self, request: &R) -> Result<R::Response, Error> {
        self.call_waiting(request, self.version::<R>()?, Duration::ZERO).await
    }

    /// Like [`Self::call`], for a request that the broker may rightly hold for `wait`.
    pub async fn call_waiting<R: Call>(&self, request: &R, version: i16, wait: Duration) -> Result<R::Response, Error> {
        self.within(self.request_timeout + wait, self.send(request, version)?).await
    }

    pub async fn call_private(&self, json: &[u8]) -> Result<Bytes, Error> {
        let encode = |out: &mut _, id| highwater_wire::private::encode_request(out, id, &self.client_id, json);
        let frame = self.within(self.request_timeout, self.enqueue(true, encode)?).await?;
        Ok(highwater_wire::private::decode_response(frame).map_err(Error::protocol)?.1)
    }

    /// Queues a request behind those already sent. An error means that nothing of it was sent.
    pub fn send<R: Call>(&self, request: &R, version: i16) -> Result<Response<R>, Error> {
        let encode = |out: &mut _, id| highwater_wire::encode_request(out, id, &self.client_id, version, request);
        Ok(Response { frame: self.enqueue(true, encode)?, version, request: PhantomData })
    }

    /// Like [`Self::send`], for a request that has no response.
    pub fn send_one_way<R: Call>(&self, request: &R, version: i16) -> Result<Frame, Error> {
        self.enqueue(false, |out, id| highwater_wire::encode_request(out, id, &self.client_id, version, request))
    }

    fn enqueue(
        &self,
        answered: bool,
        encode: impl FnOnce(&mut BytesMut, i32) -> Result<(), WireError>,
    ) -> Result<Frame, Error> {
        let (sender, receiver) = oneshot::channel();
        let mut queues = self.shared.queues.lock();
        if queues.failure.is_some() {
            drop(queues);
            return Err(self.shared.disconnected());
        }
        let id = queues.correlation_id.checked_add(1).unwrap_or(0);
        queues.correlation_id = id;
        encode(&mut queues.unwritten, id).map_err(Error::protocol)?;
        if answered {
            queues.awaiting_response.push_back((id, sender));
        } else {
            queues.sent_one_way = true;
            queues.awaiting_write.push(sender);
        }
        drop(queues);
        self.shared.writable.notify_one();
        Ok(Frame { receiver, shared: self.shared.clone() })
    }

    /// Responses come in order, so one that is overdue makes the whole connection useless.
    async fn within<T>(&self, limit: Duration, response: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::time::timeout(limit, response).await.unwrap_or_else(|_| {
            self.close(&format!("the request timed out after {limit:?}"));
            Err(self.shared.disconnected())
        })
    }

    async fn handshake(address: &str, config: &CommonConfig) -> io::Result<Self> {
        let unresolved = |error| io::Error::new(io::ErrorKind::NotFound, error);
        let resolved: Vec<_> = tokio::net::lookup_host(address).await.map_err(unresolved)?.collect();
        let stream = TcpStream::connect(&resolved[..]).await?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        let mut connection = Self::start(address, config, reader, writer);

        // Every broker answers version 0, and later ones add nothing that this client uses.
        let listed = async { connection.send(&ApiVersionsRequest::default(), 0)?.await }.await;
        let listed = listed.and_then(|listed| check(listed.error_code, "ApiVersions").map(|()| listed.api_keys));
        let listed = listed.map_err(|error| match connection.shared.queues.lock().failure.clone() {
            Some((kind, cause)) => io::Error::new(kind, cause),
            None => io::Error::new(io::ErrorKind::InvalidData, error),
        })?;
        connection.versions = listed.iter().map(|api| (api.api_key, (api.min_version, api.max_version))).collect();
        Ok(connection)
    }

    fn start(
        address: &str,
        config: &CommonConfig,
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            address: address.to_owned(),
            queues: Mutex::default(),
            writable: Notify::new(),
            closed: Notify::new(),
        });
        let running = Running(shared.clone());
        let task = tokio::spawn(async move {
            let shared = &running.0;
            let result = tokio::select! {
                biased;
                () = shared.closed.notified() => Ok(()),
                result = shared.write_requests(writer) => result,
                result = shared.read_responses(reader) => result,
            };
            if let Err(error) = result {
                tracing::debug!(address = shared.address, %error, "connection ended");
                shared.fail(error.kind(), error.to_string());
            }
        });
        Self {
            shared,
            client_id: config.client_id.clone(),
            request_timeout: config.request_timeout,
            versions: HashMap::new(),
            _task: AbortOnDropHandle::new(task),
        }
    }
}

/// Marks the connection as closed however its task ends, also when the runtime goes away.
struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.fail(io::ErrorKind::ConnectionAborted, "the client closed the connection".to_owned());
    }
}

impl Shared {
    fn fail(&self, kind: io::ErrorKind, cause: String) {
        let mut queues = self.queues.lock();
        queues.failure.get_or_insert((kind, cause));
        queues.awaiting_response.clear();
        queues.awaiting_write.clear();
        self.closed.notify_one();
    }

    fn disconnected(&self) -> Error {
        let cause =
            self.queues.lock().failure.clone().map_or_else(|| "the write failed".to_owned(), |(_, cause)| cause);
        Error::Disconnected { address: self.address.clone(), cause }
    }

    async fn write_requests(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut writing = BytesMut::new();
        loop {
            self.writable.notified().await;
            let awaiting_write = {
                let mut queues = self.queues.lock();
                std::mem::swap(&mut writing, &mut queues.unwritten);
                std::mem::take(&mut queues.awaiting_write)
            };
            writer.write_all(&writing).await?;
            writer.flush().await?;
            writing.clear();
            for sender in awaiting_write {
                let _ = sender.send(Bytes::new());
            }
        }
    }

    async fn read_responses(&self, mut reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        loop {
            fill(&mut reader, &mut buffer, 4).await?;
            let size = buffer.get_u32() as usize;
            if !(4..=MAX_RESPONSE_BYTES).contains(&size) {
                return Err(not_kafka());
            }
            // Checking the id first spares a wait for the rest of something that is no response.
            fill(&mut reader, &mut buffer, 4).await?;
            let waiting = self.waiting_for((&buffer[..4]).get_i32())?;
            fill(&mut reader, &mut buffer, size).await?;
            let frame = buffer.split_to(size).freeze();
            if waiting && let Some((_, sender)) = self.queues.lock().awaiting_response.pop_front() {
                let _ = sender.send(frame);
            }
        }
    }

    fn waiting_for(&self, correlation_id: i32) -> io::Result<bool> {
        let queues = self.queues.lock();
        let expected = queues.awaiting_response.front().is_some_and(|(id, _)| *id == correlation_id);
        // Some servers answer even a request that asks for no response.
        if expected || queues.sent_one_way { Ok(expected) } else { Err(not_kafka()) }
    }
}

impl Future for Frame {
    type Output = Result<Bytes, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.receiver).poll(context).map_err(|_| self.shared.disconnected())
    }
}

impl<R: Call> Future for Response<R> {
    type Output = Result<R::Response, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let frame = ready!(Pin::new(&mut self.frame).poll(context))?;
        let decoded = highwater_wire::decode_response::<R>(frame, self.version);
        let malformed =
            |error| Error::protocol(format_args!("{} sent a bad response: {error}", self.frame.shared.address));
        Poll::Ready(decoded.map(|(_, response)| response).map_err(malformed))
    }
}

/// Later versions of these add nothing that this client uses. Some change shape in order to batch, and librdkafka's mock
/// cluster lists but misreads the compact encoding of others.
fn highest_version(key: ApiKey) -> i16 {
    match key {
        ApiKey::FindCoordinator | ApiKey::LeaveGroup => 2,
        ApiKey::SyncGroup | ApiKey::Heartbeat | ApiKey::OffsetForLeaderEpoch => 3,
        ApiKey::JoinGroup | ApiKey::OffsetFetch | ApiKey::DeleteTopics => 5,
        ApiKey::OffsetCommit => 7,
        _ => i16::MAX,
    }
}

async fn fill(reader: &mut (impl AsyncRead + Unpin), buffer: &mut BytesMut, length: usize) -> io::Result<()> {
    while buffer.len() < length {
        let missing = (length - buffer.len()).min(MAX_RESERVE_BYTES);
        if buffer.capacity() - buffer.len() < missing.max(READ_BYTES / 16) {
            buffer.reserve(missing + READ_BYTES);
        }
        if reader.read_buf(buffer).await? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side closed the connection"));
        }
    }
    Ok(())
}

fn not_kafka() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the answer is not in the Kafka protocol")
}
