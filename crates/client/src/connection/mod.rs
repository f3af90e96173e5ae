//! One connection to a broker: version negotiation, pipelined requests, and responses in order.
//!
//! [`Connection::open`] is the only place that makes a socket.

mod handshake;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use highwater_security::{Credentials, Stream};
use highwater_wire::{HasLayout, WireError};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Request;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadHalf};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::handshake::{ExpectsTls, Session, Versions};
use crate::config::CommonConfig;
use crate::error::Error;

/// The last version of Fetch that names topics. Later ones use their ids.
pub(crate) const LAST_FETCH_BY_NAME: i16 = 12;
/// This is far above any real response, and below the size that the first four bytes of an HTTP or SSH banner would
/// mean.
const MAX_RESPONSE_BYTES: usize = 1 << 30;
const READ_BYTES: usize = 16 << 10;
/// The most memory that is reserved from a size prefix, before the bytes have arrived.
const MAX_RESERVE_BYTES: usize = 64 << 20;
/// The correlation id of handshake and re-authentication requests, which go ahead of the queued ones.
const HANDSHAKE_ID: i32 = i32::MAX;
/// The first two bytes of a TLS alert.
const TLS_ALERT: [u8; 2] = [0x15, 0x03];
/// The timeout for finding out whether a broker that closed the connection requires SASL.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// A broker with this version of Produce answers a throttled request at once, and leaves the waiting to its client. An
/// older one has already waited when it answers.
const CLIENT_THROTTLES_SINCE: i16 = 6;
/// Whoever waits for a throttle time checks this often whether the connection has failed, which ends the wait.
pub(crate) const THROTTLE_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// A request whose response can be decoded safely.
pub(crate) trait Call: Request<Response: HasLayout + Send> + HasLayout + Send + Sync + Clone {}
impl<R: Request<Response: HasLayout + Send> + HasLayout + Send + Sync + Clone> Call for R {}

/// A request of any type. The code that sends a request takes this, so that it is compiled once for all types.
pub(crate) trait AnyRequest: Sync {
    fn api_key(&self) -> i16;
    fn encode_frame(&self, out: &mut BytesMut, id: i32, client_id: &str, version: i16) -> Result<(), WireError>;
}

impl<R: Call> AnyRequest for R {
    fn api_key(&self) -> i16 {
        R::KEY
    }

    fn encode_frame(&self, out: &mut BytesMut, id: i32, client_id: &str, version: i16) -> Result<(), WireError> {
        highwater_wire::encode_request(out, id, client_id, version, self)
    }
}

/// Where to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub address: String,
    /// `None` for a bootstrap server.
    pub broker: Option<i32>,
}

/// A connection to a broker. Dropping it closes the socket.
pub(crate) struct Connection {
    shared: Arc<Shared>,
    client_id: String,
    request_timeout: Duration,
    versions: Versions,
    _task: AbortOnDropHandle<()>,
}

/// The response to a request that has been queued for writing.
pub(crate) struct Response<R> {
    frame: Frame,
    version: i16,
    request: PhantomData<fn() -> R>,
}

/// The response to an [`AnyRequest`], which the caller decodes.
pub(crate) struct RawResponse {
    frame: Bytes,
    version: i16,
    shared: Arc<Shared>,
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

/// The requests that wait to be written or answered. Callers bound them by limiting their requests in flight.
#[derive(Default)]
struct Queues {
    correlation_id: i32,
    unwritten: BytesMut,
    awaiting_response: VecDeque<(i32, oneshot::Sender<Bytes>)>,
    awaiting_write: Vec<oneshot::Sender<Bytes>>,
    awaiting_handshake: Option<oneshot::Sender<Bytes>>,
    sent_one_way: bool,
    /// Whether any request after the handshake has had a response.
    served: bool,
    /// The end of the latest throttle time. The broker reads no request until then.
    throttled_until: Option<Instant>,
    failure: Option<Error>,
}

impl Target {
    fn unreachable(&self, error: &io::Error) -> Error {
        let address = self.address.clone();
        let broker = self.broker;
        Error::Unreachable { address, broker, kind: error.kind(), cause: error.to_string() }
    }
}

impl RawResponse {
    pub fn decode<R: Call>(self) -> Result<R::Response, Error> {
        self.shared.decode::<R>(self.frame, self.version)
    }
}

impl Connection {
    pub async fn open(target: &Target, config: &CommonConfig, credentials: &Credentials) -> Result<Self, Error> {
        let opening = Session::open(target, &config.client_id, credentials, &config.dialer);
        let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {:?}", config.connect_timeout));
        let opened = tokio::time::timeout(config.connect_timeout, opening).await;
        let (session, reader) = opened.map_err(|_| target.unreachable(&late()))??;
        Ok(Self {
            shared: session.shared.clone(),
            client_id: config.client_id.clone(),
            request_timeout: config.request_timeout,
            versions: session.versions.clone(),
            _task: AbortOnDropHandle::new(tokio::spawn(Running(session).run(reader, target.clone()))),
        })
    }

    pub fn address(&self) -> &str {
        &self.shared.address
    }

    pub fn is_open(&self) -> bool {
        self.shared.queues.lock().failure.is_none()
    }

    /// Returns the end of the broker's throttle time, if that is still to come. No request should be sent before it.
    pub fn throttled_until(&self) -> Option<Instant> {
        let until = self.shared.open_queues().ok()?.throttled_until?;
        let produce = self.versions.get(&(ApiKey::Produce as i16));
        (until > Instant::now() && produce.is_some_and(|&(_, most)| most >= CLIENT_THROTTLES_SINCE)).then_some(until)
    }

    /// Fails every request in flight, with this as the cause.
    pub fn close(&self, cause: &str) {
        self.shared.fail(self.shared.disconnected(cause));
    }

    /// Returns the highest version of a request that both sides speak.
    pub fn version<R: Call>(&self) -> Result<i16, Error> {
        common_version(R::KEY, &self.versions, self.address())
    }

    /// Returns the highest of these versions of an API that both sides speak.
    pub fn version_among(&self, key: i16, wanted: RangeInclusive<i16>) -> Result<i16, Error> {
        common_version_among(key, wanted, &self.versions, self.address())
    }

    /// Sends a request and waits for the response, for at most the request timeout.
    pub async fn call<R: Call>(&self, request: &R) -> Result<R::Response, Error> {
        self.call_raw(request, Duration::ZERO).await?.decode::<R>()
    }

    /// Like [`Self::call`], for a request that the broker may legitimately hold for `wait`.
    pub async fn call_waiting<R: Call>(&self, request: &R, version: i16, wait: Duration) -> Result<R::Response, Error> {
        self.exchange(request, version, wait).await?.decode::<R>()
    }

    /// Sends a request in the highest common version, and waits for at most the request timeout and `wait`.
    pub async fn call_raw(&self, request: &dyn AnyRequest, wait: Duration) -> Result<RawResponse, Error> {
        self.exchange(request, common_version(request.api_key(), &self.versions, self.address())?, wait).await
    }

    #[cfg(feature = "inspect")]
    pub async fn call_private(&self, json: &[u8]) -> Result<Bytes, Error> {
        let encode = |out: &mut _, id| highwater_wire::private::encode_request(out, id, &self.client_id, json);
        let frame = self.enqueue(true, &encode)?;
        let frame = self.within(self.request_timeout, frame).await?;
        Ok(highwater_wire::private::decode_response(frame).map_err(Error::protocol)?.1)
    }

    /// Queues a request behind those already sent. An error means that nothing of it was sent.
    pub fn send<R: Call>(&self, request: &R, version: i16) -> Result<Response<R>, Error> {
        let frame = self.enqueue(true, &|out, id| request.encode_frame(out, id, &self.client_id, version))?;
        Ok(Response { frame, version, request: PhantomData })
    }

    /// Like [`Self::send`], for a request that has no response.
    pub fn send_one_way(&self, request: &dyn AnyRequest, version: i16) -> Result<Frame, Error> {
        self.enqueue(false, &|out, id| request.encode_frame(out, id, &self.client_id, version))
    }

    /// Sends a request in this version once any throttle time is over, and then waits for at most the request timeout
    /// and `wait`.
    pub async fn exchange(&self, request: &dyn AnyRequest, version: i16, wait: Duration) -> Result<RawResponse, Error> {
        while let Some(until) = self.throttled_until() {
            tokio::time::sleep_until(until.min(Instant::now() + THROTTLE_CHECK_INTERVAL)).await;
        }
        let frame = self.enqueue(true, &|out, id| request.encode_frame(out, id, &self.client_id, version))?;
        let frame = self.within(self.request_timeout + wait, frame).await?;
        Ok(RawResponse { frame, version, shared: self.shared.clone() })
    }

    fn enqueue(
        &self,
        answered: bool,
        encode: &dyn Fn(&mut BytesMut, i32) -> Result<(), WireError>,
    ) -> Result<Frame, Error> {
        let (sender, receiver) = oneshot::channel();
        let mut queues = self.shared.open_queues()?;
        let id = (queues.correlation_id + 1) % HANDSHAKE_ID;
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

    /// Waits for a response, and closes the connection on a timeout. Responses come in order, so an overdue one blocks
    /// all the others.
    async fn within(&self, limit: Duration, response: Frame) -> Result<Bytes, Error> {
        tokio::time::timeout(limit, response).await.unwrap_or_else(|_| {
            self.close(&format!("the request timed out after {limit:?}"));
            Err(self.shared.failure())
        })
    }
}

/// Marks the connection as closed however its task ends, also when the runtime goes away.
struct Running(Session);

impl Running {
    async fn run(mut self, reader: ReadHalf<Stream>, target: Target) {
        let shared = self.0.shared.clone();
        let Err(error) = tokio::select! {
            biased;
            () = shared.closed.notified() => return,
            result = self.write_requests() => result,
            result = shared.read_responses(reader, false) => result,
        };
        tracing::debug!(address = shared.address, %error, "connection ended");
        let mut explained = None;
        if shared.first_request_is_unanswered() {
            explained = tokio::time::timeout(PROBE_TIMEOUT, self.0.missing_login(&target)).await.ok().flatten();
        }
        shared.fail(explained.unwrap_or_else(|| shared.disconnected(&error.to_string())));
    }

    async fn write_requests(&mut self) -> io::Result<Infallible> {
        let session = &mut self.0;
        let mut writing = BytesMut::new();
        loop {
            session.shared.writable.notified().await;
            session.renew().await?;
            let awaiting_write = {
                let mut queues = session.shared.queues.lock();
                std::mem::swap(&mut writing, &mut queues.unwritten);
                std::mem::take(&mut queues.awaiting_write)
            };
            session.writer.write_all(&writing).await?;
            session.writer.flush().await?;
            writing.clear();
            for sender in awaiting_write {
                let _ = sender.send(Bytes::new());
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.shared.fail(self.0.shared.disconnected("the client closed the connection"));
    }
}

impl Shared {
    fn new(address: &str) -> Arc<Self> {
        let address = address.to_owned();
        Arc::new(Self { address, queues: Mutex::default(), writable: Notify::new(), closed: Notify::new() })
    }

    fn open_queues(&self) -> Result<MutexGuard<'_, Queues>, Error> {
        let queues = self.queues.lock();
        queues.failure.clone().map_or(Ok(queues), Err)
    }

    fn fail(&self, error: Error) {
        let mut queues = self.queues.lock();
        queues.failure.get_or_insert(error);
        queues.awaiting_response.clear();
        queues.awaiting_write.clear();
        queues.awaiting_handshake = None;
        self.closed.notify_one();
    }

    fn failure(&self) -> Error {
        self.queues.lock().failure.clone().unwrap_or_else(|| self.disconnected("the write failed"))
    }

    fn disconnected(&self, cause: &str) -> Error {
        Error::Disconnected { address: self.address.clone(), cause: cause.to_owned() }
    }

    fn first_request_is_unanswered(&self) -> bool {
        let queues = self.queues.lock();
        !queues.served && !queues.awaiting_response.is_empty()
    }

    fn decode<R: Call>(&self, frame: Bytes, version: i16) -> Result<R::Response, Error> {
        let throttle_time = highwater_wire::throttle_time::get(&frame, R::KEY, version);
        if !throttle_time.is_zero() {
            self.queues.lock().throttled_until = Some(Instant::now() + throttle_time);
        }
        let malformed = |error| Error::protocol(format_args!("{} sent a bad response: {error}", self.address));
        highwater_wire::decode_response::<R>(frame, version).map(|(_, response)| response).map_err(malformed)
    }

    async fn read_responses(&self, mut reader: impl AsyncRead + Unpin, is_new: bool) -> io::Result<Infallible> {
        let mut buffer = BytesMut::new();
        loop {
            fill(&mut reader, &mut buffer, 4).await?;
            if is_new && buffer.starts_with(&TLS_ALERT) {
                return Err(io::Error::other(ExpectsTls));
            }
            let size = buffer.get_u32() as usize;
            if !(4..=MAX_RESPONSE_BYTES).contains(&size) {
                return Err(not_kafka());
            }
            // The id is checked first, to avoid waiting for the rest of something that is not a Kafka response.
            fill(&mut reader, &mut buffer, 4).await?;
            let id = (&buffer[..4]).get_i32();
            let waiting = self.waiting_for(id)?;
            fill(&mut reader, &mut buffer, size).await?;
            let frame = buffer.split_to(size).freeze();
            if waiting && let Some(sender) = self.take_waiter(id) {
                let _ = sender.send(frame);
            }
        }
    }

    fn waiting_for(&self, correlation_id: i32) -> io::Result<bool> {
        let queues = self.queues.lock();
        let expected = match correlation_id {
            HANDSHAKE_ID => queues.awaiting_handshake.is_some(),
            _ => queues.awaiting_response.front().is_some_and(|(id, _)| *id == correlation_id),
        };
        // Some servers answer even a request that asks for no response.
        if expected || queues.sent_one_way { Ok(expected) } else { Err(not_kafka()) }
    }

    fn take_waiter(&self, correlation_id: i32) -> Option<oneshot::Sender<Bytes>> {
        let mut queues = self.queues.lock();
        if correlation_id == HANDSHAKE_ID {
            return queues.awaiting_handshake.take();
        }
        queues.served = true;
        queues.awaiting_response.pop_front().map(|(_, sender)| sender)
    }
}

impl Future for Frame {
    type Output = Result<Bytes, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.receiver).poll(context).map_err(|_| self.shared.failure())
    }
}

impl<R: Call> Future for Response<R> {
    type Output = Result<R::Response, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let frame = ready!(Pin::new(&mut self.frame).poll(context))?;
        Poll::Ready(self.frame.shared.decode::<R>(frame, self.version))
    }
}

fn common_version(key: i16, versions: &Versions, address: &str) -> Result<i16, Error> {
    let highest = highwater_wire::api::find(key).map_or(0, |api| highest_version(api.key));
    common_version_among(key, 0..=highest, versions, address)
}

fn common_version_among(
    key: i16,
    wanted: RangeInclusive<i16>,
    versions: &Versions,
    address: &str,
) -> Result<i16, Error> {
    let ours = highwater_wire::api::find(key);
    let common = ours.zip(versions.get(&key)).and_then(|(ours, &(least, most))| {
        let version = most.min(ours.max).min(*wanted.end());
        // An older version would silently drop fields, such as a rule's pattern.
        (version >= least.max(ours.oldest_coded()).max(*wanted.start())).then_some(version)
    });
    common.ok_or_else(|| Error::Unsupported {
        address: address.to_owned(),
        api: ours.map_or_else(|| key.to_string(), |api| format!("{:?}", api.key)),
    })
}

/// Returns the highest version that this client sends, unless a call names its own. Later versions add little, some change
/// shape for batching, and librdkafka's mock cluster advertises but misreads the compact encoding of others.
fn highest_version(key: ApiKey) -> i16 {
    match key {
        ApiKey::FindCoordinator | ApiKey::LeaveGroup => 2,
        ApiKey::SyncGroup | ApiKey::Heartbeat | ApiKey::OffsetForLeaderEpoch => 3,
        ApiKey::JoinGroup | ApiKey::OffsetFetch | ApiKey::DeleteTopics => 5,
        ApiKey::OffsetCommit => 7,
        ApiKey::Produce | ApiKey::Metadata => 12,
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
