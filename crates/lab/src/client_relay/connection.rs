//! One client's connection through a relay.
//!
//! Two loops run side by side. The first passes requests to the broker, and queues a [`Call`] for each. The second
//! takes the calls in order, and answers each. What is not a request that brokers serve, such as a TLS handshake, passes
//! unread with all that follows it, so that it is the broker that decides what becomes of it.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use highwater_metadata::display::{Seconds, Text};
use kafka_protocol::messages::ApiKey;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Relay;
use super::append_watch::AppendWatch;
use super::armed::Claim;
use super::exchange::Outcome;
use super::frames::{Frame, FrameReader, SIZE_BYTES};
use super::links::{ClientLink, Direction};
use super::names::{api_name, error_name};
use super::open_exchanges::{ExchangeId, OpenExchanges};
use super::request::Request;
use super::rule::{Action, Callback, HeldRequest, Moment, Release};
use crate::fault_history::FaultRecord;
use crate::values::millis;

/// This is the default of `socket.request.max.bytes`.
const MAX_REQUEST_BYTES: usize = 100 << 20;
/// This is more than a broker sends, and less than the start of a TLS record when that is read as a size.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

struct Connection {
    relay: Arc<Relay>,
    exchanges: OpenExchanges,
    /// The `client.id` of the latest request.
    client_id: Mutex<Option<Arc<str>>>,
    client_closed: CancellationToken,
    broker_closed: CancellationToken,
}

/// A request that waits for its turn to be answered.
struct Call {
    id: ExchangeId,
    request: Request,
    /// This keeps the request's room in the window.
    frame: Frame,
    plan: Plan,
}

/// What is to be done when a call's turn comes.
enum Plan {
    Answer,
    Inject(Claim),
    LoseReply(Claim),
    Delay(Claim, Duration),
    Late(Claim, Duration),
    /// Tells the first loop when the broker has answered, and keeps the answer until that loop releases it.
    Hold {
        answered: oneshot::Sender<()>,
        released: oneshot::Receiver<()>,
    },
    Close,
}

/// Why the loops have ended.
enum End {
    Closed(Outcome),
    /// The connection is to close, and this request is to be delivered afterwards.
    Late(Box<LateRequest>),
}

struct LateRequest {
    id: ExchangeId,
    request: Request,
    bytes: Bytes,
    claim: Claim,
    delay: Duration,
}

/// What the first loop does after a request.
enum Next {
    Continue,
    /// The connection closes when this request's turn comes, so no later one is passed on.
    Stop,
    /// The request is yet to be delivered, so not even the client's close is passed on.
    Wait,
    Close,
}

pub(super) async fn run(relay: Arc<Relay>, client: TcpStream, broker: TcpStream) {
    let _ = client.set_nodelay(true).and(broker.set_nodelay(true));
    let number = relay.state.connections.fetch_add(1, Ordering::Relaxed);
    let request_memory = relay.request_memory.clone();
    let response_memory = relay.response_memory.clone();
    let connection = Connection {
        exchanges: OpenExchanges::new(relay.clone(), number),
        relay,
        client_id: Mutex::default(),
        client_closed: CancellationToken::new(),
        broker_closed: CancellationToken::new(),
    };
    let (from_client, mut to_client) = client.into_split();
    let (from_broker, mut to_broker) = broker.into_split();
    let mut requests =
        FrameReader::start(from_client, MAX_REQUEST_BYTES, request_memory, connection.client_closed.clone());
    let mut responses =
        FrameReader::start(from_broker, MAX_RESPONSE_BYTES, response_memory, connection.broker_closed.clone());
    let (calls, mut queued_calls) = mpsc::unbounded_channel();
    let end = tokio::select! {
        biased;
        end = connection.forward(&mut requests, &mut to_broker, &calls) => end,
        end = connection.respond(&mut responses, &mut to_client, &mut queued_calls) => end,
    };
    while let Some(frame) = requests.next_buffered() {
        connection.open(&frame);
    }
    match end {
        End::Closed(outcome) => connection.exchanges.end_all(outcome),
        End::Late(late) => {
            let LateRequest { id, request, bytes, claim, delay } = *late;
            drop((requests, to_client));
            let _ = timeout(delay, claim.fault.disarmed()).await;
            if !connection.broker_closed.is_cancelled() {
                connection.deliver(id, &bytes, &mut to_broker).await;
            }
            if request.expects_answer {
                connection.receive(id, &request, &mut responses).await;
            }
            connection.exchanges.end_all(Outcome::FaultClosed);
        }
    }
}

impl Connection {
    /// Passes the client's requests to the broker, and then its close.
    async fn forward(
        &self,
        requests: &mut FrameReader,
        broker: &mut OwnedWriteHalf,
        calls: &mpsc::UnboundedSender<Call>,
    ) -> End {
        let mut is_understood = true;
        let mut has_reached_broker = false;
        while let Some(frame) = requests.next().await {
            let opened = is_understood.then(|| self.open(&frame)).flatten();
            is_understood = opened.is_some();
            if !self.cross(Direction::ToBroker, frame.read_at, &self.client_closed).await {
                break;
            }
            has_reached_broker = true;
            let Some((id, request)) = opened else {
                let _ = broker.write_all(&frame.bytes).await;
                continue;
            };
            match self.forward_request(Call { id, request, frame, plan: Plan::Answer }, broker, calls).await {
                Next::Continue => {}
                Next::Stop => break,
                Next::Wait => return pending().await,
                Next::Close => return End::Closed(Outcome::FaultClosed),
            }
        }
        self.client_closed.cancelled().await;
        if !has_reached_broker {
            return End::Closed(Outcome::ClientClosed);
        }
        while let Some(frame) = requests.next_buffered() {
            self.open(&frame);
        }
        self.exchanges.end_all(Outcome::ClientClosed);
        self.cross(Direction::ToBroker, Instant::now(), &self.broker_closed).await;
        let _ = broker.shutdown().await;
        // A client that has closed only its own side still gets its answers.
        pending().await
    }

    async fn forward_request(
        &self,
        mut call: Call,
        broker: &mut OwnedWriteHalf,
        calls: &mpsc::UnboundedSender<Call>,
    ) -> Next {
        let state = &self.relay.state;
        let id = call.id;
        let claim = state.faults.claim(&call.request, &state.metadata);
        let action = claim.as_ref().map(|claim| claim.fault.rule().action.clone());
        let mut hold = None;
        call.plan = match claim.zip(action) {
            None => Plan::Answer,
            Some((claim, Action::LoseReply)) => Plan::LoseReply(claim),
            Some((claim, Action::Delay(delay))) => Plan::Delay(claim, delay),
            Some((claim, Action::Fail(_))) => Plan::Inject(claim),
            Some((claim, Action::Late(delay))) => Plan::Late(claim, delay),
            Some((claim, Action::Hold(Moment::Before, callback))) => {
                let is_released = self.call_back(id, &call.request, claim, &callback).await == Release::Continue;
                // The callback may have cut this very link.
                let has_crossed =
                    is_released && self.cross(Direction::ToBroker, Instant::now(), &self.client_closed).await;
                if has_crossed { Plan::Answer } else { Plan::Close }
            }
            Some((claim, Action::Hold(Moment::After, callback))) => {
                let (answered, has_answer) = oneshot::channel();
                let (release, released) = oneshot::channel();
                let watch =
                    AppendWatch::start(self.relay.route.broker_port, &call.request, &self.relay.state.metadata).await;
                hold = Some((call.request.clone(), claim, callback, watch, has_answer, release));
                Plan::Hold { answered, released }
            }
        };
        let (is_delivered, next) = match call.plan {
            Plan::Answer | Plan::Delay(..) | Plan::Hold { .. } => (true, Next::Continue),
            Plan::LoseReply(_) => (true, Next::Stop),
            Plan::Inject(_) if call.request.expects_answer => (false, Next::Continue),
            Plan::Inject(_) | Plan::Close => (false, Next::Stop),
            Plan::Late(..) => (false, Next::Wait),
        };
        if is_delivered {
            self.deliver(id, &call.frame.bytes, broker).await;
        }
        // No response can overtake this: nothing else has run on this thread since the last byte was written.
        let _ = calls.send(call);
        if let Some((request, claim, callback, watch, has_answer, release)) = hold {
            tokio::select! {
                Ok(()) = has_answer, if request.expects_answer => {}
                () = watch.appended(), if request.api() == Some(ApiKey::Produce) => {}
                () = claim.fault.disarmed() => {}
            }
            if !claim.fault.is_disarmed() && self.call_back(id, &request, claim, &callback).await == Release::Drop {
                return Next::Close;
            }
            let _ = release.send(());
        }
        next
    }

    /// Answers the calls in order, and then passes on the broker's close.
    async fn respond(
        &self,
        responses: &mut FrameReader,
        client: &mut OwnedWriteHalf,
        calls: &mut mpsc::UnboundedReceiver<Call>,
    ) -> End {
        loop {
            tokio::select! {
                biased;
                Some(call) = calls.recv() => if let Err(end) = self.answer(call, responses, client).await {
                    return end;
                },
                unasked = responses.next() => match unasked {
                    Some(frame) => drop(client.write_all(&frame.bytes).await),
                    None => return self.pass_broker_close().await,
                },
            }
        }
    }

    async fn answer(&self, call: Call, responses: &mut FrameReader, client: &mut OwnedWriteHalf) -> Result<(), End> {
        let Call { id, request, frame, plan } = call;
        let mut response = None;
        if request.expects_answer && !matches!(plan, Plan::Inject(_) | Plan::Late(..) | Plan::Close) {
            response = self.receive(id, &request, responses).await;
            if response.is_none() {
                return Err(self.pass_broker_close().await);
            }
        }
        let mut outcome = Outcome::Answered;
        let mut answer = response.as_ref().map(|response| (response.bytes.clone(), response.read_at));
        match plan {
            Plan::Answer => {}
            Plan::Close => return Err(End::Closed(Outcome::FaultClosed)),
            Plan::LoseReply(mut claim) => {
                self.fire(id, &request, &mut claim);
                return Err(End::Closed(Outcome::FaultClosed));
            }
            Plan::Late(mut claim, delay) => {
                self.fire(id, &request, &mut claim);
                return Err(End::Late(Box::new(LateRequest { id, request, bytes: frame.bytes, claim, delay })));
            }
            Plan::Inject(mut claim) => {
                self.fire(id, &request, &mut claim);
                // A broker that refuses a write with `acks=0` closes the connection, for lack of an answer.
                let injected = claim.injected.take().filter(|_| request.expects_answer);
                let injected = injected.ok_or(End::Closed(Outcome::FaultClosed))?;
                self.exchanges.update(id, |exchange| exchange.response = Some(injected.slice(SIZE_BYTES..)));
                outcome = Outcome::Injected;
                answer = Some((injected, Instant::now()));
            }
            Plan::Delay(mut claim, delay) => {
                self.fire(id, &request, &mut claim);
                let _ = timeout(delay, claim.fault.disarmed()).await;
            }
            Plan::Hold { answered, released } => {
                let _ = answered.send(());
                let _ = released.await;
            }
        }
        match answer {
            Some((bytes, sent_at)) => self.send_answer(id, &bytes, sent_at, outcome, client).await,
            None => {
                self.exchanges.end(id, Outcome::NoAnswerExpected);
                Ok(())
            }
        }
    }

    async fn send_answer(
        &self,
        id: ExchangeId,
        bytes: &Bytes,
        sent_at: Instant,
        outcome: Outcome,
        client: &mut OwnedWriteHalf,
    ) -> Result<(), End> {
        if !self.cross(Direction::ToClient, sent_at, &self.broker_closed).await {
            return Err(self.pass_broker_close().await);
        }
        self.exchanges.end(id, if self.client_closed.is_cancelled() { Outcome::ClientClosed } else { outcome });
        // If the client is gone, the first loop sees that.
        let _ = client.write_all(bytes).await;
        Ok(())
    }

    async fn pass_broker_close(&self) -> End {
        if self.client_closed.is_cancelled() {
            return End::Closed(Outcome::ClientClosed);
        }
        // The port closes first, because the client will connect again at once.
        self.relay.check_port().await;
        let has_crossed = self.cross(Direction::ToClient, Instant::now(), &self.client_closed).await;
        End::Closed(if has_crossed { Outcome::BrokerClosed } else { Outcome::ClientClosed })
    }

    /// Begins an exchange, if the frame is a request.
    fn open(&self, frame: &Frame) -> Option<(ExchangeId, Request)> {
        let mut request = frame.is_whole.then(|| Request::parse(&frame.bytes))??;
        request.fetch_session = request.decode().and_then(|fetch| self.relay.fetch_sessions.apply(&fetch));
        *self.client_id.lock() = Some(request.client_id.clone());
        Some((self.exchanges.open(&request, frame.read_at), request))
    }

    async fn deliver(&self, id: ExchangeId, bytes: &[u8], broker: &mut OwnedWriteHalf) {
        self.exchanges.update(id, |exchange| exchange.delivered_at = Some(Instant::now()));
        // If the broker is gone, the second loop sees that.
        let _ = broker.write_all(bytes).await;
    }

    /// Waits for the broker's response. Returns `None` if its side closes first.
    async fn receive(&self, id: ExchangeId, request: &Request, responses: &mut FrameReader) -> Option<Frame> {
        let frame = responses.next().await.filter(|frame| frame.is_whole)?;
        let response = frame.bytes.slice(SIZE_BYTES..);
        if request.api_key == ApiKey::Metadata as i16 {
            self.relay.state.metadata.learn(response.clone(), request.version);
        }
        if let Some(session) = &request.fetch_session {
            self.relay.fetch_sessions.learn_id(session, response.clone(), request.version);
        }
        self.exchanges.update(id, |exchange| exchange.response = Some(response));
        Some(frame)
    }

    async fn cross(&self, direction: Direction, sent_at: Instant, abandoned: &CancellationToken) -> bool {
        let Some(client) = self.client_id.lock().clone() else { return true };
        let link = ClientLink { client, broker: self.relay.route.broker, direction };
        self.relay.state.links.cross(&link, sent_at, abandoned).await
    }

    /// Fires a hold. The callback has a task of its own, so that the end of the connection does not cut it short.
    async fn call_back(&self, id: ExchangeId, request: &Request, mut claim: Claim, callback: &Callback) -> Release {
        self.fire(id, request, &mut claim);
        let held = HeldRequest { client_id: request.client_id.to_string(), broker: self.relay.route.broker };
        let run = callback.run.clone();
        let task = tokio::spawn(async move {
            let released = run(held).await;
            let release = released.map_err(|error| claim.fault.set_error(error));
            drop(claim);
            release.unwrap_or(Release::Continue)
        });
        task.await.unwrap_or(Release::Drop)
    }

    fn fire(&self, id: ExchangeId, request: &Request, claim: &mut Claim) {
        let now = Instant::now();
        let broker = self.relay.route.broker;
        let rule = claim.fault.rule();
        let subject = format!(
            "the {} request of client {} to broker {broker}",
            api_name(rule.filter.api),
            Text(&request.client_id)
        );
        let message = match &rule.action {
            Action::LoseReply => format!("lost the reply to {subject}"),
            Action::Fail(error) => format!("answered {subject} with {}", error_name(*error)),
            Action::Delay(delay) => format!("delayed the reply to {subject} by {}", Seconds(millis(*delay))),
            Action::Late(delay) => format!("closed the connection, and held {subject} for {}", Seconds(millis(*delay))),
            Action::Hold(Moment::Before, _) => format!("held {subject}"),
            Action::Hold(Moment::After, _) => format!("held the reply to {subject}"),
        };
        let record = FaultRecord::new(now, claim.fault.to_string(), message, vec![broker]);
        self.relay.state.history.add(FaultRecord { client: Some(request.client_id.to_string()), ..record });
        self.exchanges.update(id, |exchange| exchange.fault = Some(claim.fault.text()));
        claim.mark_fired(now);
    }
}
